"""Quasi-random draws of a Student-t vector, which are the same in every call."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

PARTS = 4
"""The draws are shared out in this many equal parts among a proposal's components."""
BLOCKS = 4
"""Each part holds this many evenly spread blocks, whose disagreement estimates the error."""

_BITS = 30


def degrees_of_freedom(size: int) -> int:
    """Tails as heavy as can be had for about a fifth of the draws."""
    return size + 2


def fixed_draws(samples: int, size: int, dtype: Any) -> Float[Array, "parts d s"]:
    """At least `samples` draws, one a column."""
    return jnp.asarray(_draws(-(-samples // (PARTS * BLOCKS)), size), dtype)


@functools.lru_cache(maxsize=16)
def _draws(block: int, size: int) -> np.ndarray:
    # SciPy comes with JAX, and its statistics are slow to import.
    from scipy import stats

    # Sobol' points are evenly spread in each run that starts at a multiple of a power of two.
    bits = (block - 1).bit_length()
    points = stats.qmc.Sobol(size, scramble=False, bits=_BITS).random(PARTS * BLOCKS << bits)
    points = points.reshape(PARTS, BLOCKS, -1, size)[:, :, :block].reshape(PARTS, -1, size)
    # A digital shift takes them off the cube's corner and diagonal, and keeps them even.
    shift = np.random.RandomState(0).randint(2**_BITS, size=size)
    normal = stats.norm.ppf((((points * 2**_BITS).astype(np.int64) ^ shift) + 0.5) / 2**_BITS)

    # Each keeps its direction, and its radius goes to the same quantile of the heavier law.
    squared, df = np.square(normal).sum(axis=-1, keepdims=True), degrees_of_freedom(size)
    wanted = size * stats.f.isf(stats.chi2.sf(squared, size), size, df)
    return (normal * np.sqrt(wanted / squared)).mT
