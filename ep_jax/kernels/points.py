"""Kernel inputs, and differences between them that keep their digits."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Float

from ep_jax.inputs import Numbers, as_floats, concrete, dtype_of

_COLUMNS_A_PASS = 8


class Points(eqx.Module):
    """Inputs `X + remainder`, one a row.

    `remainder` is what narrowing to float32 took from `X`, and `None` in float64. With it the
    difference of two Unix times is right to float32's relative precision.
    """

    X: Float[Array, "n d"]
    remainder: Float[Array, "n d"] | None = None

    def columns(self, dims: tuple[int, ...] | None) -> "Points":
        if dims is None:
            return self
        width = self.X.shape[1]
        if not all(-width <= dim < width for dim in dims):
            raise ValueError(f"dims {dims} names a column that X, with {width} columns, lacks")
        return jax.tree.map(lambda x: x[:, np.array(dims)], self)


def as_points(X: Numbers, name: str, dtype: np.dtype | None = None) -> Points:
    """Check `X` and split it for `dtype`, by default its own. A vector is one column."""
    X = as_floats(X, name)
    if np.ndim(X) > 2 or np.shape(X)[1:] == (0,):
        raise ValueError(f"{name} must have one row a point, but has shape {np.shape(X)}")
    if np.ndim(X) < 2:
        X = np.reshape(X, (-1, 1))
    known = concrete(X)
    if not isinstance(known, Tracer) and not np.isfinite(known).all():
        row, column = np.argwhere(~np.isfinite(known))[0]
        raise ValueError(f"{name} must be finite, but row {row} has {known[row, column]:g}")
    dtype = dtype_of(X) if dtype is None else dtype
    narrow = X.astype(dtype)
    if dtype != np.float32:
        return Points(narrow)
    remainder = jnp.zeros_like(narrow) if isinstance(known, Tracer) else known - known.astype(dtype)
    return Points(narrow, remainder.astype(dtype))


def sum_over_columns(
    term: Callable[..., Float[Array, "n m"]], a: Points, b: Points, *parameters: Float[Array, "..."]
) -> Float[Array, "n m"]:
    """`Σₖ term(aₖ − bₖ, *parametersₖ)` for every pair of rows, where `term(0, ...)` is zero.

    Expanding `|a − b|²` into a matrix product would cancel for close points far from the origin.
    Here a few columns at a time make one fused pass, so no N × M × D array exists, and the
    gradient recomputes the differences instead of storing them.
    """
    width = a.X.shape[1]
    passes = -(-width // _COLUMNS_A_PASS)
    size = -(-width // passes)
    padding = passes * size - width

    def grouped_points(x: Array) -> Array:
        return jnp.pad(x.T, ((0, padding), (0, 0))).reshape(passes, size, len(x))

    def grouped(parameter: Array) -> Array:
        full = jnp.broadcast_to(parameter, (width,))
        return jnp.concatenate([full, jnp.ones(padding, full.dtype)]).reshape(passes, size)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def one_pass(left: Points, right: Points, values: list[Array]) -> Array:
        def column(k: int) -> Array:
            difference = left.X[k][:, None] - right.X[k]
            if left.remainder is not None and right.remainder is not None:
                difference += left.remainder[k][:, None] - right.remainder[k]
            return term(difference, *(value[k] for value in values))

        return jax.tree.reduce(jnp.add, [column(k) for k in range(size)])

    groups = (*jax.tree.map(grouped_points, (a, b)), [grouped(p) for p in parameters])
    if passes == 1:
        return one_pass(*jax.tree.map(lambda x: x[0], groups))
    zeros = jnp.zeros((len(a.X), len(b.X)), dtype_of(groups))
    return lax.scan(lambda total, group: (total + one_pass(*group), None), zeros, groups)[0]
