"""Work on many rows a block at a time, so that what it makes of them stays in the cache."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ep_jax import trees

T = TypeVar("T")


def _split(rows: Any, most: int) -> tuple[int, int, int]:
    """The number of rows, of blocks, and of rows in a block."""
    count = len(jax.tree.leaves(rows)[0])
    blocks = max(-(-count // most), 1)
    return count, blocks, -(-count // blocks)


def _block(rows: T, start: Array, size: int) -> T:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), rows)


def in_blocks(work: Callable[[Any], T], rows: Any, most: int) -> T:
    """`work` on equal blocks of `rows`, which are not copied. It is slow in reverse mode."""
    count, blocks, size = _split(rows, most)
    if blocks == 1:
        return work(rows)

    def place(block: Array, results: T) -> T:
        # The last block overlaps the one before it, which spares padding and its copies.
        start = jnp.minimum(block * size, count - size)
        part = work(_block(rows, start, size))
        return jax.tree.map(
            lambda whole, x: lax.dynamic_update_slice_in_dim(whole, x, start, 0), results, part
        )

    return lax.fori_loop(0, blocks, place, trees.zeros_for(lambda: work(rows)))


def summed(add: Callable[[T, Any, Bool[Array, " k"]], T], first: T, rows: Any, most: int) -> T:
    """`first` after `add` has seen each such block, and been told which of its rows are new."""
    count, blocks, size = _split(rows, most)

    def step(block: Array, total: T) -> T:
        start = jnp.minimum(block * size, count - size)
        return add(total, _block(rows, start, size), jnp.arange(size) >= block * size - start)

    return lax.fori_loop(0, blocks, step, first)


def in_chunks(work: Callable[[Any], T], rows: Any, most: int) -> T:
    """As `in_blocks`, on a padded copy of `rows`. Its gradient holds one chunk's work at a time."""
    count, chunks, size = _split(rows, most)
    if chunks == 1:
        return work(rows)

    def split(x: Array) -> Array:
        padding = [(0, chunks * size - count)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding, "edge").reshape(chunks, size, *x.shape[1:])

    results = lax.map(eqx.filter_checkpoint(work), jax.tree.map(split, rows))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)
