"""Products of designs that data space needs. Sparse rows cost their entries, whatever D is."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ep_jax import chunks, trees
from ep_jax.families.entries import scaled, stored
from ep_jax.linalg import matmul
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
    right, left = _narrowed(right, scaled(left, V))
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


def paired(a: Float[Array, "m k"], b: Float[Array, "m k"], joint: bool) -> Array:
    """`a bᵀ` if `joint`, and else its diagonal."""
    return matmul(a, b.T) if joint else (a * b).sum(axis=1)


def rest(new: Design, V: Array, old: Design, A: Float[Array, "m n"], joint: bool) -> Array:
    """`R V Rᵀ` for `R = new − A old` if `joint`, and else its diagonal."""
    outside = 0
    if isinstance(new, Rows) and isinstance(old, Rows) and width(new, V, old) < len(V):
        whole, (old, new) = new, _narrowed(*(scaled(x, jnp.sqrt(V)) for x in (old, new)))
        unused = new.indices == old.size - 1
        apart = trees.replace(whole, values=jnp.where(unused, whole.values, 0))
        outside = outer(apart, V, apart) if joint else own_variances(apart, V)
        new, V = trees.replace(new, values=jnp.where(unused, 0, new.values)), jnp.ones(1, V.dtype)
    R = new.dense() if isinstance(new, Rows) else stored(new)
    R -= jax.vmap(old.transposed_times)(A)
    return outside + paired(R * V if V.ndim == 1 else matmul(R, V), R, joint)


def width(new: Design, V: Array, old: Design) -> int:
    """How many columns `rest` writes out."""
    sparse = isinstance(new, Rows) and V.ndim == 1
    return min(old.indices.size, len(V)) if sparse and isinstance(old, Rows) else len(V)


def _narrowed(rows: Any, *others: Any) -> list[Rows]:
    """With the columns that `rows` uses renumbered, and all others merged, if that leaves fewer."""
    count = rows.indices.size
    if count >= rows.size:
        return [rows, *others]
    slots = jnp.arange(count, dtype=jnp.int32).reshape(rows.indices.shape)
    number = jnp.full(rows.size, count, jnp.int32).at[rows.indices].min(slots)
    return [trees.replace(x, indices=number[x.indices], size=count + 1) for x in (rows, *others)]
