"""The kernel of linear functions."""

from jaxtyping import Array, Float

from ep_jax.kernels.base import ScaledKernel
from ep_jax.kernels.points import Points
from ep_jax.linalg import matmul


class DotProduct(ScaledKernel):
    """`variance · Σₖ xₖ x′ₖ / lengthscaleₖ²`: linear functions through the origin.

    Add a `Constant` for an intercept. A matrix costs N·M·D.

    >>> print(ep.kernels.DotProduct(variance=2.0)([[1.0, 2.0]], [[3.0, 4.0]]))
    [[22.]]
    """

    def matrix(self, a: Points, b: Points | None = None) -> Float[Array, "n m"]:
        a, b = self.inputs(a, b)
        return self.variance * matmul(a.X / self.lengthscale, (b.X / self.lengthscale).T)
