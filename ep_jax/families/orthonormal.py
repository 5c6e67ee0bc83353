"""Orthonormal bases that may lack some columns, and what is left outside them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ep_jax import solvers, trees
from ep_jax.families.entries import stored, storing
from ep_jax.linalg import matmul
from ep_jax.rows import Design, Rows

# What is left of a vector is taken for zero once it is this many roundings of the whole.
_ROUNDINGS = 16


def used(basis: Float[Array, "d k"]) -> Bool[Array, " k"]:
    return (basis != 0).any(axis=0)


def orthonormal(
    columns: Float[Array, "d k"], weights: Float[Array, " d"] | float = 1.0
) -> Float[Array, "d k"]:
    """Gram-Schmidt in the inner product that `weights` give. Costs D·k².

    A column that depends on earlier ones gives a column of zeros, and those come last.
    """
    size, rank = columns.shape
    least = (_ROUNDINGS * jnp.finfo(columns.dtype).eps) ** 2
    identity, metric = jnp.eye(rank, dtype=columns.dtype), lax.stop_gradient(weights)

    def add(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Each row of `mixing` combines the columns into that row of `basis`.
        (basis, mixing), new, mix = state, given[j], identity[j]
        whole = jnp.sum(metric * new * new)
        for _ in range(2):
            overlap = matmul(basis, metric * new)
            new, mix = new - matmul(overlap, basis), mix - matmul(overlap, mixing)
        left = jnp.sum(metric * new * new)
        unit = jnp.where(left <= least * whole, 0, lax.rsqrt(left))
        return basis.at[j].set(unit * new), mixing.at[j].set(unit * mix)

    given = lax.stop_gradient(columns).T
    start = jnp.zeros((rank, size), columns.dtype), jnp.zeros_like(identity)
    basis, mixing = lax.fori_loop(0, rank, add, start)
    basis, mixing = trees.take((basis, mixing), jnp.argsort(~used(basis.T)))

    # The loop has no derivative. Its mixture, made orthonormal once more, has every one.
    near = basis + matmul(mixing, columns.T - given)
    gram = matmul(near * weights, near.T) + identity * ~used(basis.T)
    return matmul(near.T, solvers.solve_lower(solvers.cholesky(gram), identity).T)


def unexplained(basis: Float[Array, "d k"]) -> Float[Array, " d"]:
    """The diagonal of `I − Q Qᵀ`, with all its digits also where it is small."""
    size, rank = basis.shape
    explained = jnp.sum(basis**2, axis=1)
    # At most 2k entries are below one half. They are the squared norms of their columns.
    top = lax.top_k(lax.stop_gradient(explained), min(2 * rank, size))[1]
    rest = (jnp.arange(size)[:, None] == top) - matmul(basis, basis[top].T)
    return (1 - explained).at[top].set(jnp.sum(rest**2, axis=0))


class Remainder(NamedTuple):
    """`R = A − Φ Qᵀ`, which is not sparse and so is never formed.

    Attributes:
        features: `Φ = A Q`.
        squares: of `R` at the stored entries of `A`.
        covered: the squares of `Φ Qᵀ` there, or `None` if every entry is stored.
    """

    basis: Float[Array, "d k"]
    features: Float[Array, "n k"]
    squares: Design
    covered: Design | None

    def rows(self) -> Float[Array, " n"]:
        """The sum of squares of each row."""
        total = stored(self.squares).sum(axis=1)
        if self.covered is None:
            return total
        return total + _rest(jnp.sum(self.features**2, axis=1), stored(self.covered).sum(axis=1))

    def columns(self, weights: Float[Array, " n"]) -> Float[Array, " d"]:
        """The sum of squares of each column, with a weight for each row."""
        total = self.squares.transposed_times(weights)
        if self.covered is None:
            return total
        gram = matmul(self.features.T * weights, self.features)
        whole = jnp.sum(matmul(self.basis, gram) * self.basis, axis=1)
        return total + _rest(whole, self.covered.transposed_times(weights))


def remainder(design: Design, basis: Float[Array, "d k"]) -> Remainder:
    """Costs k for each stored entry of a prepared `design`."""
    features, values = design.times(basis), stored(design)
    if not isinstance(design, Rows):
        squares = (values - matmul(features, basis.T)) ** 2
        return Remainder(basis, features, storing(design, squares), None)
    fitted = jnp.sum(trees.take(basis, design.indices) * features[:, None], axis=2)
    # A zero may pad its row, and then names a column that another entry stands for.
    squares = jnp.where(values != 0, (values - fitted) ** 2, values * (values - 2 * fitted))
    covered = jnp.where(values != 0, fitted**2, 0)
    return Remainder(basis, features, storing(design, squares), storing(design, covered))


def _rest(whole: Array, part: Array) -> Array:
    rest = whole - part
    noise = _ROUNDINGS * jnp.finfo(rest.dtype).eps * whole
    return trees.moving_as(jnp.where(rest <= noise, 0, rest), rest)
