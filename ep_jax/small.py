"""Factorisations of one small matrix, written out so that `vmap` makes array arithmetic of them.

A LAPACK call costs up to a microsecond before it does anything. Each routine here is a loop over
the columns with masks, and so compiles to a few kernels at any size. None carries a derivative.
"""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ep_jax.linalg import diagonal, matmul, on_diagonal, symmetric, with_diagonal


def _entry(A: Array, j: Array, axis: int) -> Array:
    """Row or column `j`, with both axes kept."""
    return lax.dynamic_slice_in_dim(A, j, 1, axis, allow_negative_indices=False)


def cholesky(A: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The lower factor. It is NaN from the first pivot on that is not positive."""
    columns = jnp.arange(len(A))

    def eliminate(j: Array, A: Array) -> Array:
        column = _entry(A, j, 1)
        pivot = _entry(column, j, 0)
        column = jnp.where(columns[:, None] < j, 0, column / jnp.sqrt(pivot))
        return jnp.where(columns == j, column, jnp.where(columns > j, A - column * column.T, A))

    return lax.fori_loop(0, len(A), eliminate, symmetric(A))


def solve_lower(L: Float[Array, "n n"], B: Float[Array, "n k"], flip: bool) -> Float[Array, "n k"]:
    """`L⁻¹ B`, or with `flip` `L⁻ᵀ B`."""
    rows = jnp.arange(len(L))[:, None]

    def substitute(step: Array, B: Array) -> Array:
        j = len(L) - 1 - step if flip else step
        column = _entry(L, j, 0).T if flip else _entry(L, j, 1)
        row = _entry(B, j, 0) / _entry(column, j, 0)
        ahead = rows < j if flip else rows > j
        return jnp.where(rows == j, row, jnp.where(ahead, B - column * row, B))

    return lax.fori_loop(0, len(L), substitute, B)


def solve(A: Float[Array, "n n"], B: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """Gauss-Jordan elimination with partial pivoting."""
    n = len(A)
    rows = jnp.arange(n)[:, None]

    def eliminate(j: Array, table: Array) -> Array:
        column = _entry(table, j, 1)
        best = jnp.argmax(jnp.where(rows < j, -1, jnp.abs(column)))
        row = lax.dynamic_slice_in_dim(table, best, 1, allow_negative_indices=False)
        row /= _entry(row, j, 1)
        rest = jnp.where(rows == best, _entry(table, j, 0), table)
        return jnp.where(rows == j, row, rest - _entry(rest, j, 1) * row)

    return lax.fori_loop(0, n, eliminate, jnp.concatenate([A, B], axis=1))[:, n:]


def eigen(A: Float[Array, "n n"]) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """The rising eigenvalues and the eigenvectors, by Jacobi's rotations.

    Small eigenvalues keep their digits where the rows differ much in scale.
    """
    n, index = len(A), jnp.arange(len(A))
    pairs = np.array(list(itertools.combinations(range(n), 2)) * (1 if n == 2 else n + 2), int)

    def rotate(state: tuple[Array, Array], pair: Array) -> tuple[tuple[Array, Array], None]:
        (A, V), (p, q) = state, pair
        upper, lower = _entry(A, p, 0), _entry(A, q, 0)
        first, link, second = _entry(upper, p, 1), _entry(upper, q, 1), _entry(lower, q, 1)
        half = (second - first) / 2
        reach = jnp.abs(half) + jnp.hypot(half, link)
        tangent = jnp.where(half < 0, -link, link) / jnp.where(reach == 0, 1, reach)
        cosine = lax.rsqrt(1 + tangent**2)

        def turned(M: Array) -> Array:
            left, right = _entry(M, p, 1), _entry(M, q, 1)
            M = jnp.where(index == p, cosine * (left - tangent * right), M)
            return jnp.where(index == q, cosine * (right + tangent * left), M)

        return (turned(turned(A).T), turned(V)), None

    V = jnp.eye(n, dtype=A.dtype)
    if n > 1:
        (A, V), _ = lax.scan(rotate, (symmetric(A), V), jnp.asarray(pairs))
    # Sorting by counting, as a batch of tiny sorts is slow.
    values = diagonal(A)
    before = jnp.where(index[:, None] < index, values[:, None] <= values, values[:, None] < values)
    order = (before.sum(axis=0)[:, None] == index).astype(A.dtype)
    return matmul(values, order), matmul(V, order)


def whitening(A: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`L⁻¹` for the lower factor `L`, by elimination in place. NaN where `cholesky` has it."""
    index = jnp.arange(len(A))

    def eliminate(j: Array, table: Array) -> Array:
        # Columns before `j` hold the inverse of a unit triangle, and the others what is left of A.
        column = _entry(table, j, 1)
        factor = jnp.where(index[:, None] > j, column, 0) / _entry(column, j, 0)
        return jnp.where(
            (index == j) & (index[:, None] > j), -factor, table - factor * _entry(table, j, 0)
        )

    table = lax.fori_loop(0, len(A) - 1, eliminate, A, unroll=len(A) <= 8)
    scales = lax.rsqrt(jnp.where(on_diagonal(len(A)), table, 0).sum(axis=1, keepdims=True))
    return with_diagonal(jnp.tril(table), 1.0) * scales
