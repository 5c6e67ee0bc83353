"""Every factorisation and solve that the package asks of LAPACK or its counterpart on a device.

Before JAX 0.12, a batched LAPACK call on the CPU blocks one of XLA's threads while the others do
its work. As many such calls at once as there are cores then wait for ever, whether they come from
one run or from several in a user's program. So there the matrices of a batch are taken in turn.
Small matrices go to `small` instead, whose arithmetic can be batched.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, Primitive
from jaxtyping import Array, Float

from ep_jax import programs, small
from ep_jax.linalg import diagonal, matmul, on_diagonal, symmetric, with_diagonal

# The sizes up to which written-out arithmetic beats LAPACK on a batch.
_SMALL = 8
_SMALL_EIGEN = 5
_BATCHES_BLOCK = jax.__version_info__ < (0, 12)
# LAPACK's threads spin after a solve, which slows the work on many rows that comes next.
_SMALL_WHITENING = 64


def in_turn(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, which `vmap` turns into a loop where a batch could hang. It cannot be transposed."""
    if not _BATCHES_BLOCK:
        return fn
    looped = jax.custom_batching.sequential_vmap(fn)
    return lambda *arrays: lax.platform_dependent(*arrays, cpu=looped, default=fn)


def may_hang(jaxpr: Jaxpr) -> bool:
    """Whether a program calls LAPACK outside `in_turn`, so that two batches must not overlap."""
    calls = [value for value in vars(lax.linalg).values() if isinstance(value, Primitive)]
    bare = programs.equations(jaxpr, lambda e: not e.params.get("branches_platforms"))
    return _BATCHES_BLOCK and any(equation.primitive in calls for equation in bare)


def _by_size(A: Array, written_out: Any, lapack: Any, limit: int = _SMALL) -> Callable[..., Any]:
    return written_out if 0 < A.shape[-1] <= limit else in_turn(lapack)


def _linear_solve(A: Array, B: Array, routine: Callable[[bool], Callable[..., Array]]) -> Array:
    """`routine(flip)` solves with one matrix, or with `flip` its transpose."""

    def one(A: Array, B: Array) -> Array:
        known = lax.stop_gradient(A)
        return lax.custom_linear_solve(
            lambda x: matmul(A, x),
            B.astype(jnp.result_type(A, B)),
            lambda _, right: routine(False)(known, right),
            lambda _, right: routine(True)(known, right),
        )

    return jnp.vectorize(one, signature="(n,n),(n,k)->(n,k)")(A, B)


def solve(A: Float[Array, "... n n"], B: Float[Array, "... n k"]) -> Float[Array, "... n k"]:
    one = _by_size(A, small.solve, jnp.linalg.solve)
    return _linear_solve(A, B, lambda flip: lambda M, R: one(M.T if flip else M, R))


def solve_lower(L: Float[Array, "... n n"], B: Float[Array, "... n k"]) -> Float[Array, "... n k"]:
    def routine(flip: bool) -> Callable[..., Array]:
        return _by_size(
            L,
            lambda M, R: small.solve_lower(M, R, flip),
            lambda M, R: jax.scipy.linalg.solve_triangular(M, R, lower=True, trans=int(flip)),
        )

    return _linear_solve(L, B, routine)


def inverse(A: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    return solve(A, jnp.eye(A.shape[-1], dtype=A.dtype))


@jax.custom_jvp
def cholesky(A: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    """The lower factor. If there is none it holds NaN, always in its last entry."""
    one = _by_size(A, small.cholesky, jnp.linalg.cholesky)
    return jnp.vectorize(one, signature="(n,n)->(n,n)")(A)


@cholesky.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # L⁻¹ dA L⁻ᵀ = L⁻¹ dL + (L⁻¹ dL)ᵀ, whose first term is lower triangular.
    L = cholesky(*primals)
    both = solve_lower(L, solve_lower(L, symmetric(tangents[0])).mT)
    return L, matmul(L, with_diagonal(jnp.tril(both), diagonal(both) / 2))


@jax.custom_jvp
def whitening(A: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`L⁻¹` for the lower factor `L`. It holds NaN if there is none."""
    if len(A) <= _SMALL_WHITENING:
        return small.whitening(A)
    return solve_lower(cholesky(A), jnp.eye(len(A), dtype=A.dtype))


@whitening.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    V = whitening(*primals)
    both = matmul(matmul(V, symmetric(tangents[0])), V.T)
    return V, -matmul(with_diagonal(jnp.tril(both), diagonal(both) / 2), V)


def eigen(A: Float[Array, "... n n"]) -> tuple[Float[Array, "... n"], Float[Array, "... n n"]]:
    """The rising eigenvalues and the eigenvectors of a symmetric matrix, with no derivative."""
    one = _by_size(A, small.eigen, lambda M: tuple(jnp.linalg.eigh(M)), _SMALL_EIGEN)
    return jnp.vectorize(one, signature="(n,n)->(n),(n,n)")(lax.stop_gradient(A))


def cholesky_plus_identity(A: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The factor of `I + A` for a symmetric `A`, with no copy. For use inside `in_turn`."""
    # LAPACK wants columns, and the transpose of a symmetric matrix is free.
    return lax.linalg.cholesky(jnp.where(on_diagonal(len(A)), A + 1, A).T, symmetrize_input=False)


def root(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """A lower triangular `L` with `L Lᵀ = covariance` to rounding, also where that is singular.

    Rounding leaves a singular covariance slightly indefinite. The correlation matrix gets the
    least diagonal, in powers of ten, that undoes this.
    """
    n, info = len(covariance), jnp.finfo(covariance.dtype)
    std = jnp.sqrt(jnp.maximum(diagonal(covariance), info.tiny))
    correlation = covariance / std / std[:, None]

    def factor(matrix: Array, extra: Array) -> Array:
        return cholesky(with_diagonal(matrix, 1 + extra))

    def too_small(extra: Array) -> Array:
        return jnp.isnan(factor(lax.stop_gradient(correlation), extra)[-1, -1]) & (extra < 0.1)

    extra = lax.while_loop(too_small, lambda extra: 10 * extra, jnp.asarray(n**0.5 * info.eps))
    return std[:, None] * factor(correlation, extra.astype(std.dtype))
