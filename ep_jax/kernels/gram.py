"""Work on many points in chunks of rows, and the Gram matrix, whose derivative is such work."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax.kernels.base import Kernel
from ep_jax.kernels.points import Points
from ep_jax.linalg import with_diagonal

T = TypeVar("T")

_CHUNK_ENTRIES = 2**17


def in_chunks(fn: Callable[[Points], T], points: Points, most: int) -> T:
    """`fn` over equal chunks of rows, so that neither it nor its gradient holds them all."""
    count = len(points.X)
    if count <= most:
        return fn(points)
    chunks = -(-count // most)
    size = -(-count // chunks)

    def split(x: Array) -> Array:
        return jnp.pad(x, ((0, chunks * size - count), (0, 0)), "edge").reshape(chunks, size, -1)

    results = lax.map(eqx.filter_checkpoint(fn), jax.tree.map(split, points))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)


@eqx.filter_custom_jvp
def gram(kernel: Kernel, points: Points) -> Float[Array, "n n"]:
    """`kernel.matrix(points)`, whose gradient keeps no N × N intermediates."""
    return kernel.matrix(points)


@gram.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    def by_rows(kernel: Kernel, points: Points) -> Array:
        most = max(_CHUNK_ENTRIES // len(points.X), 16)
        between = in_chunks(lambda chunk: kernel.matrix(chunk, points), points, most)
        return with_diagonal(between, kernel.diagonal(points))

    K = gram(*primals)
    change = eqx.filter_jvp(by_rows, primals, tangents)[1]
    return K, jnp.zeros_like(K) if change is None else change
