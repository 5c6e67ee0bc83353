"""Products of designs that data space needs. Sparse rows cost their entries, whatever D is."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ep_jax import chunks, trees
from ep_jax.rows import Design, Matrix, Rows

_CHUNK_ENTRIES = 2**21


def outer(left: Design, V: Float[Array, "d *d"], right: Design) -> Float[Array, "m n"]:
    """`left V rightᵀ`, for a symmetric `V` or its diagonal."""
    if V.ndim == 2:
        return left.times(right.times(V).T)
    if isinstance(right, Matrix):
        return left.times((right.entries * V).T)
    if isinstance(left, Matrix):
        return outer(right, V, left).T
    assert isinstance(left, Rows) and isinstance(right, Rows)
    left = trees.replace(left, values=left.values * V[left.indices])
    right, left = _narrowed(right, left)
    most = max(_CHUNK_ENTRIES // max(right.size, right.values.size), 8)
    return chunks.in_chunks(lambda some: right.times(some.dense().T).T, left, most)


def sandwich(rows: Rows, W: Float[Array, "n n"]) -> Float[Array, " d"]:
    """The diagonal of `rowsᵀ W rows`."""
    (narrow,) = _narrowed(rows)

    def some(part: tuple[Rows, Array]) -> Array:
        own, weights = part
        totals = jnp.zeros((narrow.size, len(weights)), W.dtype)
        totals = totals.at[narrow.indices].add(narrow.values[:, :, None] * weights.T[:, None])
        return own.values * totals[own.indices, jnp.arange(len(weights))[:, None]]

    terms = chunks.in_chunks(some, (narrow, W), max(_CHUNK_ENTRIES // narrow.values.size, 8))
    return jnp.zeros(rows.size, W.dtype).at[rows.indices].add(terms)


def columns(design: Design, chosen: Int[Array, " m"]) -> Float[Array, "m n"]:
    """Some columns of `design`, as rows."""
    if isinstance(design, Matrix):
        return design.entries.T[chosen]
    assert isinstance(design, Rows)
    return (design.values * (design.indices == chosen[:, None, None])).sum(axis=2)


def own_variances(design: Design, V: Float[Array, "d *d"]) -> Float[Array, " n"]:
    """The diagonal of `outer(design, V, design)`, for a prepared design."""
    return design.quadratic(V) if V.ndim == 2 else design.squared().times(V)


def _narrowed(rows: Rows, *others: Rows) -> list[Rows]:
    """With the columns that `rows` uses renumbered, and all others merged, if that leaves fewer."""
    count = rows.indices.size
    if count >= rows.size:
        return [rows, *others]
    slots = jnp.arange(count, dtype=jnp.int32).reshape(rows.indices.shape)
    number = jnp.full(rows.size, count, jnp.int32).at[rows.indices].min(slots)
    return [trees.replace(x, indices=number[x.indices], size=count + 1) for x in (rows, *others)]
