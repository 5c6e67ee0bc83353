"""Products of a matrix over all values with the two kinds of block diagonal matrix."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax.linalg import on_diagonal

Whole = Float[Array, "c n c n"]
ByFunction = Float[Array, "c n n"]
ByPoint = Float[Array, "n c c"]
Values = Float[Array, "n c"]


def einsum(formula: str, *arrays: Array) -> Array:
    return jnp.einsum(formula, *arrays, precision=lax.Precision.HIGHEST)


def transposed(M: Whole) -> Whole:
    return M.transpose(2, 3, 0, 1)


def times_values(M: Whole, x: Values) -> Values:
    return einsum("cidj,dj->ci", M, x.T).T


def functions_times(blocks: ByFunction, x: Values) -> Values:
    return einsum("cij,jc->ic", blocks, x)


def times_points(M: Whole, blocks: ByPoint) -> Whole:
    rows = blocks.transpose(1, 2, 0)
    # A sum of slices fuses into one pass, where a product would be n tiny ones.
    return sum((M[:, :, a, None] * rows[a] for a in range(1, len(M))), M[:, :, :1] * rows[0])


def times_functions(M: Whole, blocks: ByFunction) -> Whole:
    return einsum("cidj,djk->cidk", M, blocks)


def rotated(M: Whole, blocks: ByPoint) -> Whole:
    """`B M Bᵀ` for a symmetric `M`."""
    return times_points(transposed(times_points(M, blocks.mT)), blocks.mT)


def product(left: Whole, right: Whole) -> Whole:
    """`left rightᵀ`, at (CN)³."""
    return einsum("ciaj,dkaj->cidk", left, right)


def product_by_point(left: Whole, right: Whole) -> ByPoint:
    """Each point's block of `left rightᵀ`, at C³N²."""
    return einsum("ciaj,diaj->icd", left, right)


def product_by_function(left: Whole, right: Whole) -> ByFunction:
    """Each function's block of `left rightᵀ`, at C²N³."""
    return einsum("ciaj,ckaj->cik", left, right)


def with_point_blocks(M: Whole, blocks: ByPoint) -> Whole:
    return jnp.where(on_diagonal(len(blocks))[:, None], blocks.transpose(1, 0, 2)[..., None], M)


def from_functions(blocks: Float[Array, "c m n"]) -> Float[Array, "c m c n"]:
    return jnp.where(on_diagonal(len(blocks))[:, None, :, None], blocks[:, :, None], 0)


def from_diagonals(entries: Float[Array, "... c"]) -> Float[Array, "... c c"]:
    return jnp.where(on_diagonal(entries.shape[-1]), entries[..., None], 0)


def by_points(M: Whole) -> Float[Array, "n c n c"]:
    """In the order of `post.mean`."""
    return M.transpose(1, 0, 3, 2)
