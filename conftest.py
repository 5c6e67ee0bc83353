"""Names for the examples in docstrings and docs, which run in JAX's default float32."""

import jax
import jax.numpy as jnp
import pytest

import ep_jax as ep


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(ep=ep, jax=jax, jnp=jnp)
    with jnp.printoptions(precision=3):
        yield
