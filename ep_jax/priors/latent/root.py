"""A square root of a covariance that may be singular, with no jitter and no derivative."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ep_jax import solvers
from ep_jax.linalg import diagonal, matmul, with_diagonal

# A coordinate is fixed by the others once this many roundings of its variance are left.
ROUNDINGS = 4
_BLOCK = 32


class Root(NamedTuple):
    """`K = R Rᵀ`, where `R` is the `used` columns of an invertible `basis` and zero elsewhere.

    Attributes:
        lower: the rows of `basis` in the order of the pivots, where it is triangular. A column that
            is not used is a unit vector.
    """

    lower: Float[Array, "d d"]
    order: Int[Array, " d"]
    used: Bool[Array, " d"]

    @property
    def basis(self) -> Float[Array, "d d"]:
        return self.unordered(self.lower)

    @property
    def matrix(self) -> Float[Array, "d d"]:
        """`R`."""
        return self.basis * self.used

    def unordered(self, x: Float[Array, "d ..."]) -> Float[Array, "d ..."]:
        return jnp.zeros_like(x).at[self.order].set(x)

    def coordinates(self, columns: Float[Array, "d m"]) -> Float[Array, "d m"]:
        """`basis⁻¹ columns`."""
        return solvers.solve_lower(self.lower, columns[self.order])

    def split(self, columns: Float[Array, "d m"]) -> tuple[Array, Array]:
        """`v` and `e` with `columns = R v + e`, where `e` is only what `R` cannot reach."""
        u, used = self.coordinates(columns), self.used[:, None]
        return jnp.where(used, u, 0), self.unordered(jnp.where(used, 0, u))


def pivoted_root(K: Float[Array, "d d"]) -> Root:
    """Cholesky's factorisation of the correlations, which pivots on what is left. Costs D³."""
    K, size = lax.stop_gradient(K), len(K)
    std = jnp.sqrt(jnp.where(diagonal(K) > 0, diagonal(K), 1))
    least, width = ROUNDINGS * jnp.finfo(K.dtype).eps, min(_BLOCK, size)

    def add_block(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple]:
        left, rest = state

        def add_column(own: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], tuple]:
            block, rest = own
            pivot = jnp.argmax(rest)
            used, chosen = rest[pivot] > least, jnp.arange(size) == pivot
            column = jnp.where(chosen, rest, left[pivot] - matmul(block[:, pivot], block))
            column *= lax.rsqrt(jnp.maximum(rest[pivot], least))
            # No covariance exceeds its two deviations. Rounding that says otherwise would grow.
            bound = jnp.where(used & (rest > -jnp.inf), jnp.sqrt(jnp.maximum(rest, 0) + least), 0)
            column = jnp.clip(column, -bound, bound)
            rest = jnp.where(chosen, -jnp.inf, rest - column**2)
            return (block.at[i].set(column), rest), (pivot, used)

        start = jnp.zeros((width, size), K.dtype), rest
        (block, rest), pivots = lax.scan(add_column, start, jnp.arange(width))
        return (left - matmul(block.T, block), rest), (block, *pivots)

    correlation = K / std / std[:, None]
    _, blocks = lax.scan(add_block, (correlation, diagonal(correlation)), length=-(-size // width))
    columns, order, used = (x.reshape(-1, *x.shape[2:])[:size] for x in blocks)
    # The product carries a NaN in K, which marks a kernel that is no covariance, into the root.
    lower = (columns * std).T[order] * (1 + 0 * correlation.sum())
    return Root(
        with_diagonal(lower, jnp.where(used, diagonal(lower), 1 + diagonal(lower))), order, used
    )
