"""Matrix operations at full precision. GPUs and TPUs shorten float32 products by default."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float


def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def matvec(A: Float[Array, "... m n"], x: Float[Array, "... n"]) -> Float[Array, "... m"]:
    return matmul(A, x[..., None])[..., 0]


def symmetric(A: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    return (A + A.mT) / 2


def diagonal(A: Float[Array, "... n n"]) -> Float[Array, "... n"]:
    return jnp.diagonal(A, axis1=-2, axis2=-1)


def on_diagonal(n: int) -> Bool[Array, "n n"]:
    return lax.broadcasted_iota(jnp.int32, (n, n), 0) == lax.broadcasted_iota(jnp.int32, (n, n), 1)


def with_diagonal(
    A: Float[Array, "... n n"], entries: Float[Array, "... n"] | float
) -> Float[Array, "... n n"]:
    return jnp.where(on_diagonal(A.shape[-1]), jnp.asarray(entries)[..., None], A)


def cholesky_plus_identity(A: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The Cholesky factor of `I + A` for a symmetric `A`, and NaN if there is none."""
    # LAPACK wants columns, and the transpose of a symmetric matrix is free.
    return lax.linalg.cholesky(jnp.where(on_diagonal(len(A)), A + 1, A).T, symmetrize_input=False)


def solve_lower(L: Float[Array, "... n n"], B: Float[Array, "... n k"]) -> Float[Array, "... n k"]:
    return jax.scipy.linalg.solve_triangular(L, B, lower=True)


def root(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """A lower triangular `L` with `L Lᵀ = covariance` to rounding, also where that is singular.

    Rounding leaves a singular covariance slightly indefinite. The correlation matrix gets the
    least diagonal, in powers of ten, that undoes this.
    """
    n, info = len(covariance), jnp.finfo(covariance.dtype)
    std = jnp.sqrt(jnp.maximum(diagonal(covariance), info.tiny))
    correlation = covariance / std / std[:, None]

    def factor(matrix: Array, extra: Array) -> Array:
        return jnp.linalg.cholesky(with_diagonal(matrix, 1 + extra))

    def too_small(extra: Array) -> Array:
        return jnp.isnan(factor(lax.stop_gradient(correlation), extra)[-1, -1]) & (extra < 0.1)

    extra = lax.while_loop(too_small, lambda extra: 10 * extra, jnp.asarray(n**0.5 * info.eps))
    return std[:, None] * factor(correlation, extra.astype(std.dtype))
