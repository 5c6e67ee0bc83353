"""Work on some of many sites, at a cost in proportion to their number."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ep_jax import trees

T = TypeVar("T")


def where_pending(
    pending: Bool[Array, " n"], work: Callable[[Any, Array], T], rows: Any, known: T, size: int
) -> T:
    """`known`, with the results of `work` in its `pending` rows.

    `work` gets `size` of the `rows` at a time, and which of them are not padding.
    """
    size = min(size, len(pending))
    count = len(pending)
    ranks = jnp.cumsum(pending, dtype=jnp.int32)
    # The indices of the pending rows in order, and then one that is past the end.
    order = jnp.full(count + size, count, jnp.int32)
    order = order.at[jnp.where(pending, ranks - 1, len(order))].set(
        jnp.arange(count, dtype=jnp.int32), mode="drop"
    )

    def place(chunk: Array, results: T) -> T:
        indices = lax.dynamic_slice_in_dim(order, chunk * size, size)
        part = work(trees.take(rows, indices), indices < count)
        return jax.tree.map(lambda whole, x: whole.at[indices].set(x, mode="drop"), results, part)

    return lax.fori_loop(jnp.int32(0), eqxi.unvmap_max(-(-ranks[-1] // size)), place, known)
