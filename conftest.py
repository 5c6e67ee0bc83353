"""Settings for all tests, and names for the examples, which run in JAX's default float32."""

import gc
import os

import jax
import jax.numpy as jnp
import pytest

import ep_jax as ep

# The tests are many programs on small data, which compile three times as fast without LLVM's
# optimisations. Set XLA_FLAGS, even to nothing, to test with them.
_FLAGS = "--xla_backend_optimization_level=0"
if jax.__version_info__[:2] == (0, 10):
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _FLAGS)


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(ep=ep, jax=jax, jnp=jnp)
    with jnp.printoptions(precision=3):
        yield


@pytest.fixture(scope="session")
def _compile_times():
    seconds = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seconds.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return seconds


@pytest.fixture(autouse=True)
def _release_old_programs(_compile_times):
    """Each compiled kernel maps its own memory, and Linux allows a process 65,530 mappings."""
    if sum(_compile_times) > 60:
        jax.clear_caches()
        gc.collect()
        _compile_times.clear()
