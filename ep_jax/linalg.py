"""Matrix operations at full precision. GPUs and TPUs shorten float32 products by default."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float


def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def contracted(a: Float[Array, "n p"], b: Float[Array, "n q"]) -> Float[Array, "p q"]:
    """`aᵀ b`, with no transposed copy."""
    return jnp.tensordot(a, b, (0, 0), precision=lax.Precision.HIGHEST)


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
