"""Kernels of `r`, the Euclidean distance after dividing by the lengthscale."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ep_jax import constraints
from ep_jax.fields import field
from ep_jax.inputs import Numbers
from ep_jax.kernels.base import Dims, ScaledKernel
from ep_jax.kernels.points import Points, sum_over_columns


class Stationary(ScaledKernel):
    """`variance · correlation(r²)`. A matrix costs N·M·D."""

    @abc.abstractmethod
    def correlation(self, r2: Float[Array, "n m"]) -> Float[Array, "n m"]: ...

    def matrix(self, a: Points, b: Points | None = None) -> Float[Array, "n m"]:
        a, b = self.inputs(a, b)
        if jnp.ndim(self.lengthscale) == 0:
            # Outside the sum, its gradient needs no second pass over the columns.
            r2 = sum_over_columns(jnp.square, a, b) * (1 / self.lengthscale) ** 2
        else:
            r2 = sum_over_columns(lambda d, w: jnp.square(d * w), a, b, 1 / self.lengthscale)
        return self.variance * self.correlation(r2)


class RBF(Stationary):
    """`variance · exp(−r²/2)`: infinitely smooth functions.

    >>> print(ep.kernels.RBF(lengthscale=2.0, variance=3.0)([0.0], [0.0, 2.0]))
    [[3.   1.82]]
    """

    def correlation(self, r2: Float[Array, "n m"]) -> Float[Array, "n m"]:
        return jnp.exp(-r2 / 2)


def _matern(x2: Array, polynomial: Callable[[Array], Array | float]) -> Array:
    """`polynomial(x) · exp(−x)`, with a derivative of zero at zero, where the root has none."""
    x = jnp.sqrt(jnp.where(x2 == 0, 1, x2))
    return jnp.where(x2 == 0, 1, polynomial(x) * jnp.exp(-x))


def _matern12(x2: Array) -> Array:
    return _matern(x2, lambda x: 1.0)


# Each Matérn function's derivative in x² is a multiple of the next rougher one. Through the root
# it would cancel for close points.
@jax.custom_jvp
def _matern32(x2: Array) -> Array:
    return _matern(x2, lambda x: 1 + x)


@jax.custom_jvp
def _matern52(x2: Array) -> Array:
    return _matern(x2, lambda x: 1 + x + x**2 / 3)


_matern32.defjvps(lambda change, _, x2: -_matern12(x2) / 2 * change)
_matern52.defjvps(lambda change, _, x2: -_matern32(x2) / 6 * change)


class Matern12(Stationary):
    """`variance · exp(−r)`: continuous functions with no derivative.

    >>> print(ep.kernels.Matern12()([0.0], [1.0]))
    [[0.368]]
    """

    def correlation(self, r2: Float[Array, "n m"]) -> Float[Array, "n m"]:
        return _matern12(r2)

    def rough_columns(self, width: int) -> set[int]:
        return {dim % width for dim in self.dims or range(width)}


class Matern32(Stationary):
    """`variance · (1 + x) exp(−x)` with `x = √3 r`: functions with one derivative.

    >>> print(ep.kernels.Matern32()([0.0], [1.0]))
    [[0.483]]
    """

    def correlation(self, r2: Float[Array, "n m"]) -> Float[Array, "n m"]:
        return _matern32(3 * r2)


class Matern52(Stationary):
    """`variance · (1 + x + x²/3) exp(−x)` with `x = √5 r`: functions with two derivatives.

    >>> print(ep.kernels.Matern52()([0.0], [1.0]))
    [[0.524]]
    """

    def correlation(self, r2: Float[Array, "n m"]) -> Float[Array, "n m"]:
        return _matern52(5 * r2)


class RationalQuadratic(Stationary):
    """`variance · (1 + r²/(2 alpha))^−alpha`: a mixture of RBF lengthscales.

    >>> print(ep.kernels.RationalQuadratic(alpha=1.0)([0.0], [1.0]))
    [[0.667]]
    """

    alpha: Float[Array, ""] = field("parameter", constraint=constraints.positive)

    def __init__(
        self,
        lengthscale: Numbers = 1.0,
        variance: Numbers = 1.0,
        *,
        alpha: Numbers = 1.0,
        dims: Dims = None,
    ) -> None:
        ScaledKernel.__init__(self, lengthscale, variance, dims=dims)
        self.alpha = alpha

    def correlation(self, r2: Float[Array, "n m"]) -> Float[Array, "n m"]:
        return jnp.exp(-self.alpha * jnp.log1p(r2 / (2 * self.alpha)))
