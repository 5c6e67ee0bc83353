"""What a kernel is, and sums and products of kernels."""

import abc
import operator
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from ep_jax import constraints
from ep_jax.compilation import compiled
from ep_jax.fields import Declared, field
from ep_jax.inputs import Numbers, cast, dtype_of
from ep_jax.kernels.points import Points, as_points


class Kernel(Declared):
    """A covariance function. To write one, declare its fields and give `evaluate`.

    >>> class Brownian(ep.kernels.Kernel):
    ...     rate: jax.Array = ep.field("parameter", constraint=ep.constraints.positive)
    ...     def evaluate(self, x1, x2):
    ...         return self.rate * jnp.minimum(x1[0], x2[0])
    >>> print(Brownian(2.0)([1.0, 3.0]))
    [[2. 2.]
     [2. 6.]]
    """

    @abc.abstractmethod
    def evaluate(self, x1: Float[Array, " d"], x2: Float[Array, " d"]) -> Float[Array, ""]:
        """The covariance of the function's values at two points."""

    def __call__(self, X1: Numbers, X2: Numbers | None = None) -> Float[Array, "n m"]:
        """The covariances between the rows of `X1` and `X2`, or among those of `X1`."""
        points = [as_points(X, name) for name, X in [("X1", X1), ("X2", X2)] if X is not None]
        if points[0].X.shape[1] != points[-1].X.shape[1]:
            raise ValueError("X1 and X2 must have the same number of columns")
        return _matrix(*cast((self, *points), dtype_of((self, points))))

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: "Kernel") -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else NotImplemented

    def matrix(self, a: Points, b: Points | None = None) -> Float[Array, "n m"]:
        """The covariances between two sets of points, or within `a` if there is no `b`."""
        row = jax.vmap(self.evaluate, (None, 0))
        # A user's `x1 @ x2` at an accelerator's default precision would not give a covariance.
        with jax.default_matmul_precision("highest"):
            return jax.vmap(row, (0, None))(a.X, (b or a).X)

    def diagonal(self, a: Points) -> Float[Array, " n"]:
        """The diagonal of `matrix(a)`."""
        return jax.vmap(lambda p: self.matrix(jax.tree.map(lambda x: x[None], p))[0, 0])(a)

    def is_built_in(self) -> bool:
        """Whether it is known to be a covariance, and to lose nothing to float32 inputs."""
        return False

    def rough_columns(self, width: int) -> set[int]:
        """The columns, among `width`, along which its functions are known to have no derivative."""
        return set().union(*(part.rough_columns(width) for part in self.parts()))

    def parts(self) -> list["Kernel"]:
        """The kernels that it is made of."""
        return [part for part in vars(self).values() if isinstance(part, Kernel)]


@compiled
def _matrix(kernel: Kernel, a: Points, b: Points | None = None) -> Float[Array, "n m"]:
    return kernel.matrix(a, b)


class MatrixKernel(Kernel):
    """A kernel that is written for whole matrices."""

    @abc.abstractmethod
    def matrix(self, a: Points, b: Points | None = None) -> Float[Array, "n m"]: ...

    def evaluate(self, x1: Float[Array, " d"], x2: Float[Array, " d"]) -> Float[Array, ""]:
        return self.matrix(Points(x1.reshape(1, -1)), Points(x2.reshape(1, -1)))[0, 0]

    def is_built_in(self) -> bool:
        return all(part.is_built_in() for part in self.parts())


class Sum(MatrixKernel):
    """`left + right`: the sum of two independent functions."""

    left: Kernel
    right: Kernel

    def matrix(self, a: Points, b: Points | None = None) -> Float[Array, "n m"]:
        return self.left.matrix(a, b) + self.right.matrix(a, b)


class Product(MatrixKernel):
    """`left * right`: points are alike only where both kernels say so."""

    left: Kernel
    right: Kernel

    def matrix(self, a: Points, b: Points | None = None) -> Float[Array, "n m"]:
        return self.left.matrix(a, b) * self.right.matrix(a, b)


Dims = int | Sequence[int] | None


def as_dims(dims: Any) -> tuple[int, ...] | None:
    if dims is None:
        return None
    entries = np.atleast_1d(dims)
    if entries.ndim != 1 or entries.dtype.kind not in "iu":
        raise ValueError(f"dims must be one or more column numbers, but is {dims!r}")
    return tuple(map(operator.index, entries))


class ScaledKernel(MatrixKernel):
    """A kernel with a lengthscale, one number or one a column, on the columns `dims` of X."""

    lengthscale: Float[Array, "*d"] = field("parameter", constraint=constraints.positive, rank=None)
    variance: Float[Array, ""] = field("parameter", constraint=constraints.positive)
    dims: tuple[int, ...] | None = eqx.field(static=True, kw_only=True)

    def __init__(
        self, lengthscale: Numbers = 1.0, variance: Numbers = 1.0, *, dims: Dims = None
    ) -> None:
        self.lengthscale = lengthscale
        self.variance = variance
        self.dims = as_dims(dims)

    def inputs(self, a: Points, b: Points | None) -> tuple[Points, Points]:
        """The columns that this kernel reads."""
        a, b = a.columns(self.dims), (b or a).columns(self.dims)
        width = a.X.shape[1]
        for name, value in self.arrays().items():
            if np.shape(value) not in ((), (1,), (width,)):
                raise self.shape_error(name, f"one number, or one for each of {width} columns")
        return a, b
