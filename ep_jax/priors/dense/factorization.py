"""The one N³ step: factor `K` with the site precisions. Nothing here carries a derivative."""

from itertools import pairwise
from typing import Any, NamedTuple

import equinox.internal as eqxi
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ep_jax.linalg import diagonal, matmul, with_diagonal
from ep_jax.solvers import cholesky_plus_identity, in_turn


class Factorization(NamedTuple):
    """`M = S + s K s = L S Lᵀ`, with `s = √|τ|` and `S` the signs of `τ`.

    With no negative site `L` is the Cholesky factor of `I + √τ K √τ`. Otherwise it is triangular
    once the negative sites are put last, and exists exactly when `q` is proper.

    Attributes:
        inverse: `L⁻ᵀ` with its diagonal set to zero.
        pivots: the diagonal of `L`.
        scale: `s`, raised to a negligible positive value where `τ` vanishes. Row `i` of `L` and of
            `inverse` is proportional to `sᵢ`, so dividing by it loses nothing.
        sign: `S`.
        coupled: `Σⱼ Sⱼ inverseᵢⱼ²`.
        cavity_variance: each coordinate's variance without its own site.
    """

    inverse: Float[Array, "n n"]
    pivots: Float[Array, " n"]
    scale: Float[Array, " n"]
    sign: Float[Array, " n"]
    coupled: Float[Array, " n"]
    cavity_variance: Float[Array, " n"]

    @property
    def has_negative(self) -> Bool[Array, ""]:
        return (self.sign < 0).any()

    @property
    def kept(self) -> Float[Array, " n"]:
        """`1 − τᵢ Σᵢᵢ`: the marginal's variance as a share of the cavity's."""
        return 1 / self.pivots**2 + self.sign * self.coupled

    @property
    def log_determinant(self) -> Float[Array, ""]:
        """`log |I + K T|`."""
        return 2 * jnp.log(self.pivots).sum()

    def whiten(self, rows: Float[Array, "... n"]) -> Float[Array, "... n"]:
        """`L⁻¹ x` for each row `x`."""
        return matmul(rows, self.inverse) + rows / self.pivots

    def solve(self, rows: Float[Array, "... n"]) -> Float[Array, "... n"]:
        """`M⁻¹ x` for each row `x`."""
        z = self.sign * self.whiten(rows)
        return matmul(z, self.inverse.T) + z / self.pivots

    def influence(self, slope: Float[Array, " n"]) -> Float[Array, " n"]:
        """`Σⱼ Σᵢⱼ slopeⱼ / keptᵢ` over `j ≠ i`: the move of each cavity's mean."""
        y = self.sign * slope / self.scale
        others = matmul(y, self.inverse)
        total = matmul(self.inverse, self.sign * (others + y / self.pivots))
        off_diagonal = total + self.sign * others / self.pivots - self.coupled * y
        return -self.sign * off_diagonal / (self.scale * self.kept)

    def off_diagonal(self, weights: Float[Array, " n"] | float = 1.0) -> Float[Array, "n n"]:
        """`weightsᵢ Σᵢⱼ weightsⱼ` with a zero diagonal. Costs N³."""
        return lax.cond(
            eqxi.unvmap_any(self.has_negative),
            lambda: self.by_full_product(weights),
            lambda: self.by_triangle(weights, self.pivots.dtype),
        )

    def by_full_product(self, weights: Float[Array, " n"] | float) -> Float[Array, "n n"]:
        rows = self.rows(weights)
        return with_diagonal(matmul(rows * -self.sign, rows.T), 0.0)

    def by_triangle(self, weights: Float[Array, " n"] | float, dtype: Any) -> Float[Array, "n n"]:
        """`off_diagonal` in `dtype` if no site is negative, from 40% of the products."""
        rows, n = self.rows(weights).astype(dtype), len(self.pivots)
        bands = [
            jnp.pad(
                matmul(rows[start:stop, start:], rows[:stop, start:].T), ((0, 0), (0, n - stop))
            )
            for start, stop in pairwise([0, n] if n < 400 else [0, n // 3, 2 * n // 3, n])
        ]
        lower = jnp.tril(jnp.concatenate(bands), -1)
        return -(lower + lower.T)

    def rows(self, weights: Float[Array, " n"] | float) -> Float[Array, "n n"]:
        rows = with_diagonal(self.inverse, 1 / self.pivots)
        return (weights * self.sign / self.scale)[:, None] * rows


def factorize(
    K: Float[Array, "n n"], prior_variance: Float[Array, " n"], precision: Float[Array, " n"]
) -> Factorization:
    K, prior_variance, precision = lax.stop_gradient((K, prior_variance, precision))
    floor = jnp.finfo(K.dtype).eps ** 2 / prior_variance
    negative = precision < -floor
    scale = jnp.sqrt(jnp.maximum(jnp.abs(precision), floor))
    sign = jnp.where(negative, -1, 1).astype(K.dtype)

    # Under `vmap` a batched predicate would run both branches.
    inverse, pivots, explained = lax.cond(
        eqxi.unvmap_any(negative.any()),
        lambda *parts: _add_negative_sites(K, scale, negative, *parts),
        lambda *parts: parts,
        *_factor_positive_sites(K, jnp.where(negative, 0, scale)),
    )
    coupled = matmul(inverse**2, sign)
    # Σᵢᵢ = (1 − keptᵢ) / τᵢ, rearranged so that it cancels neither for weak nor for strong sites.
    variance = (prior_variance - explained / scale**2) / pivots**2 - coupled / scale**2
    kept = 1 / pivots**2 + sign * coupled
    return Factorization(inverse, pivots, scale, sign, coupled, variance / kept)


@in_turn
def _factor_positive_sites(
    K: Float[Array, "n n"], scale: Float[Array, " n"]
) -> tuple[Float[Array, "n n"], Float[Array, " n"], Float[Array, " n"]]:
    L = cholesky_plus_identity(scale[:, None] * K * scale)
    return _inverse_transpose(L), diagonal(L), _off_diagonal_squares(L)


def _off_diagonal_squares(L: Float[Array, "n n"]) -> Float[Array, " n"]:
    return (with_diagonal(L, 0.0) ** 2).sum(axis=1)


def _inverse_transpose(L: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`L⁻ᵀ` less its diagonal. Solving by bands of columns skips half the work on zeros."""
    n = len(L)
    edges = [0, n] if n < 128 else [0, n // 4, n // 2, n]
    bands = []
    for start, stop in pairwise(edges):
        # XLA would hoist a constant identity out of the loop, and keep it in memory.
        identity = jnp.where(jnp.eye(n - start, stop - start, dtype=bool), jnp.sign(L[0, 0]), 0)
        band = lax.linalg.triangular_solve(L[start:, start:], identity, left_side=True, lower=True)
        bands.append(jnp.pad(band.T, ((0, 0), (start, 0))))
    return with_diagonal(jnp.concatenate(bands), 0.0)


@in_turn
def _add_negative_sites(
    K: Float[Array, "n n"],
    scale: Float[Array, " n"],
    negative: Array,
    inverse: Float[Array, "n n"],
    pivots: Float[Array, " n"],
    explained: Float[Array, " n"],
) -> tuple[Float[Array, "n n"], Float[Array, " n"], Float[Array, " n"]]:
    """Extend the positive sites' factor `L₊` to `[[L₊, 0], [C, L₋]]`, by masks and not by sorting.

    `L₋ L₋ᵀ = I − s Σ₊ s`, with `Σ₊` the covariance given the positive sites. Where no site is
    negative, the result is the input to the last bit.
    """
    up, down = jnp.where(negative, 0, scale), jnp.where(negative, scale, 0)
    U = with_diagonal(inverse, 1 / pivots)
    C = matmul(down[:, None] * K * up, U)
    L = cholesky_plus_identity(matmul(C, C.T) - down[:, None] * K * down)
    U = lax.linalg.triangular_solve(L, (U - matmul(U, C.T)).T, left_side=True, lower=True).T
    explained += (C**2).sum(axis=1) - _off_diagonal_squares(L)
    return with_diagonal(U, 0.0), pivots * diagonal(L), explained
