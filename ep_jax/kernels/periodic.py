"""The periodic kernel."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from ep_jax import constraints
from ep_jax.fields import field
from ep_jax.inputs import Numbers
from ep_jax.kernels.base import Dims, ScaledKernel
from ep_jax.kernels.points import Points, sum_over_columns


class Periodic(ScaledKernel):
    """`variance · exp(−2 Σₖ sin²(π (xₖ − x′ₖ) / periodₖ) / lengthscaleₖ²)`. A matrix costs N·M·D.

    >>> print(ep.kernels.Periodic(period=7.0)([0.0], [3.5, 14.0]))
    [[0.135 1.   ]]
    """

    period: Float[Array, "*d"] = field("parameter", constraint=constraints.positive, rank=None)

    def __init__(
        self,
        lengthscale: Numbers = 1.0,
        variance: Numbers = 1.0,
        *,
        period: Numbers = 1.0,
        dims: Dims = None,
    ) -> None:
        super().__init__(lengthscale, variance, dims=dims)
        self.period = period

    def matrix(self, a: Points, b: Points | None = None) -> Float[Array, "n m"]:
        def term(difference: Array, period: Array, weight: Array) -> Array:
            # Whole periods come off first, so that π's rounding is not multiplied by their number.
            phase = difference - period * jnp.round(difference / period)
            return jnp.square(weight * jnp.sin(math.pi / period * phase))

        total = sum_over_columns(term, *self.inputs(a, b), self.period, 1 / self.lengthscale)
        return self.variance * jnp.exp(-2 * total)
