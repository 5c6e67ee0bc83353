"""Kernels that do not look at the inputs."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ep_jax import constraints
from ep_jax.fields import field
from ep_jax.inputs import Numbers, dtype_of
from ep_jax.kernels.base import Dims, MatrixKernel, as_dims
from ep_jax.kernels.points import Points
from ep_jax.linalg import with_diagonal


class _VarianceOnly(MatrixKernel):
    variance: Float[Array, ""] = field("parameter", constraint=constraints.positive)
    dims: tuple[int, ...] | None = eqx.field(static=True, kw_only=True)

    def __init__(
        self,
        *numbers: Numbers,
        lengthscale: Numbers = None,
        variance: Numbers = None,
        dims: Dims = None,
    ) -> None:
        """The arguments of every kernel, or the variance alone. A lengthscale has no effect."""
        if len(numbers) > (2 if variance is None else 1):
            raise TypeError(f"{type(self).__name__} takes at most a lengthscale and a variance")
        given: Numbers = numbers[-1] if numbers else 1.0
        self.variance = given if variance is None else variance
        self.dims = as_dims(dims)

    def zeros(self, a: Points, b: Points | None) -> Float[Array, "n m"]:
        return jnp.zeros((len(a.X), len((b or a).X)), dtype_of(a))


class Constant(_VarianceOnly):
    """`variance` for every pair of points: an unknown offset.

    >>> print(ep.kernels.Constant(variance=2.0)([0.0], [1.0, 5.0]))
    [[2. 2.]]
    """

    def matrix(self, a: Points, b: Points | None = None) -> Float[Array, "n m"]:
        return self.zeros(a, b) + self.variance


class White(_VarianceOnly):
    """Independent noise on the latent value of every row, also where two rows are equal.

    Predicted variances include it.

    >>> print(ep.kernels.White(variance=2.0)([1.0, 1.0]))
    [[2. 0.]
     [0. 2.]]
    """

    def matrix(self, a: Points, b: Points | None = None) -> Float[Array, "n m"]:
        zeros = self.zeros(a, b)
        return with_diagonal(zeros, self.variance) if b is None else zeros
