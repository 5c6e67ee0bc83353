"""The stored entries of a prepared design: N × D of a `Matrix`, and N × K of `Rows`."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ep_jax import trees
from ep_jax.rows import Design, Matrix, Rows


def stored(design: Design) -> Float[Array, "n k"]:
    if isinstance(design, Rows):
        return design.values
    assert isinstance(design, Matrix)
    return design.entries


def storing(design: Design, values: Float[Array, "n k"]) -> Design:
    """The same pattern with other values."""
    return trees.replace(design, **{"values" if isinstance(design, Rows) else "entries": values})


def scaled(design: Design, factors: Float[Array, " d"]) -> Design:
    """Each column times its factor."""
    own = jnp.take(factors, design.indices, mode="clip") if isinstance(design, Rows) else factors
    return storing(design, stored(design) * own)
