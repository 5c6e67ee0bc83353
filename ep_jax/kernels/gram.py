"""The Gram matrix, whose derivative is taken in chunks of rows."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ep_jax.chunks import in_chunks
from ep_jax.kernels.base import Kernel
from ep_jax.kernels.points import Points
from ep_jax.linalg import with_diagonal

_CHUNK_ENTRIES = 2**17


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
