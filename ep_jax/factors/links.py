"""Moments of a normal latent value after a link function."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from ep_jax.factors.observation import Observation
from ep_jax.factors.quadrature import Integrand
from ep_jax.families import Normal
from ep_jax.families.normal import normal


def log_normal_moments(
    latent: Normal, scale: Array | float, dispersion: Array | float
) -> tuple[Array, Array]:
    """The moments of data with the mean `μ = scale · eᶠ` and the variance `dispersion · μ²`."""
    mean = scale * jnp.exp(latent.mean + latent.variance / 2)
    return mean, mean**2 * (jnp.expm1(latent.variance) + dispersion * jnp.exp(latent.variance))


def chance_moments(factor: Observation, latent: Normal) -> tuple[Array, Array, Array]:
    """`E[p]`, `E[p (1 − p)]` and the variance of `p`, for a factor that has a `log_chance`."""

    def mass(log_value: Callable[[Any, Array, Any], Array], rows: Array | None = None) -> Array:
        def describe(own: Any, latent: Normal, row: Array | None) -> Integrand:
            marks = jnp.zeros(1, latent.mean.dtype)
            return Integrand(latent, lambda f: log_value(own, f, row), marks, rows is None, 1.0)

        return factor.expectation(describe, latent, rows)

    # The rarer outcome's chance keeps its digits.
    flip = latent.mean > 0
    latent = normal(jnp.where(flip, -latent.mean, latent.mean), latent.variance)
    rare = mass(lambda own, f, _: own.log_chance(f))
    spread = mass(lambda own, f, mean: jnp.log((jnp.exp(own.log_chance(f)) - mean) ** 2), rare)
    return jnp.where(flip, 1 - rare, rare), rare * (1 - rare) - spread, spread
