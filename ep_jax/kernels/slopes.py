"""Covariances of a function's partial derivatives, for any kernel that JAX can differentiate."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ep_jax import trees
from ep_jax.kernels.base import Kernel
from ep_jax.kernels.points import Points

Columns = Int[Array, "*n"]
"""For each point, the column along which the derivative is taken, or -1 for the value itself."""


def along(fn: Callable[[Points], Array], points: Points, columns: Columns) -> Float[Array, "n ..."]:
    """`fn(points)`, with each row differentiated along its column.

    Row `i` depends on point `i` alone, so one forward pass serves all rows.
    """
    X, columns = jnp.asarray(points.X), jnp.broadcast_to(columns, len(points.X))
    direction = jax.nn.one_hot(columns, X.shape[1], dtype=X.dtype)
    value, slope = jax.jvp(lambda X: fn(Points(X, points.remainder)), (X,), (direction,))
    return trees.select(columns < 0, value, slope)


def cross(kernel: Kernel, a: Points, b: Points, columns: Columns) -> Float[Array, "m n"]:
    """The covariances of the values at `a` with the derivatives at `b`."""
    return along(lambda own: kernel.matrix(own, a), b, columns).T


def joint(
    kernel: Kernel, points: Points, columns: Columns, K: Float[Array, "n n"]
) -> tuple[Float[Array, "n n"], Float[Array, "n n"]]:
    """The covariances of the values with the derivatives, and among the derivatives.

    Between two plain values they come from `K`, the Gram matrix. Only that holds `White` noise,
    which lies on values and has no derivative.
    """
    plain = jnp.broadcast_to(columns < 0, len(K))
    mixed = jnp.where(plain, K, cross(kernel, points, points, columns))
    both = along(lambda own: cross(kernel, own, points, columns), points, columns)
    return mixed, trees.select(plain, mixed, both)
