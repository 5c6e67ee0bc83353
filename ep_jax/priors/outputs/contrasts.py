"""Sites that see only differences between the functions, at C·N³.

The precision `diag(p) − p pᵀ / Σp` is that of observing each `f_c + u` with precision `p_c`, for
an offset `u` with a flat prior. Given the offsets the functions are independent, and the offsets
have the posterior precision `P = Σ_c W_c` (Riihimäki, Jylänki and Vehtari 2013, section 3.3).
"""

from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax.linalg import diagonal, matmul, matvec, on_diagonal, with_diagonal
from ep_jax.priors.dense.factorization import Factorization, factorize
from ep_jax.priors.outputs import blocks
from ep_jax.priors.outputs.blocks import ByFunction, ByPoint, Values, Whole, einsum
from ep_jax.priors.outputs.factored import Factored, moved, site_precision


class Contrasts(Factored):
    """`Σ = diag(Σ_c) + G P⁻¹ Gᵀ`, with `Σ_c` the covariance given the offsets and `G_c = Σ_c p_c`.

    Attributes:
        functions: one factorisation for each function, stacked.
        offsets: that of `P`, scaled to a unit diagonal.
    """

    functions: Factorization
    offsets: Factorization

    def __init__(self, K: ByFunction, prior_variance: Values, precision: ByPoint) -> None:
        def one(P: Array, own: tuple[Array, Array, Array]) -> tuple[Array, Any]:
            known = factorize(*own)
            covariance = _covariance(known)
            return P + _data_precision(known, covariance), (known, covariance)

        own = K, prior_variance.T, observed_precisions(precision, prior_variance).T
        P, (self.functions, covariances) = lax.scan(one, jnp.zeros_like(K[0]), own)
        # With these sites the dense factorisation's I + s K s is s P s.
        spread = diagonal(P)
        self.offsets = factorize(with_diagonal(P, 0.0), spread, 1 / spread)

        p = site_precision(self.functions).T
        Z = _through_offsets(self.functions, self.offsets, covariances)
        self.precision = _contrast_precision(p)
        self.covariance = blocks.from_diagonals(
            (self.functions.kept * self.functions.cavity_variance).T
        )
        self.covariance += (Z[:, None] * Z).sum(axis=-1).T
        self.kept = jnp.eye(len(K), dtype=K.dtype) - matmul(self.covariance, self.precision)
        self.log_determinant = (
            self.functions.log_determinant
            + self.offsets.log_determinant
            + jnp.log(spread / p.sum(axis=1)).sum()
        )
        # `P⁻¹` is as large as `K`, and multiplies the rounding of the sum that made `P`.
        self.loss = jnp.sqrt(((K * spread) ** 2).sum(axis=-1).max(axis=0))

    def moved(self, slope: Values) -> tuple[Values, Values]:
        each, p, s = jax.vmap(moved), site_precision(self.functions), self.offsets.scale
        offsets = s * self.offsets.solve(s * (p * each(self.functions, slope.T)[0]).sum(axis=0))
        shift, weights = each(self.functions, slope.T + p * offsets)
        return shift.T, weights.T

    def refined(self, K: ByFunction, slope: Values) -> tuple[Values, Values]:
        # A weak site still has one large `p`, whose terms cancel. The residual has none of them.
        def improve(weights: Values, _: None) -> tuple[Values, None]:
            residual = slope - weights - matvec(self.precision, blocks.functions_times(K, weights))
            return weights + self.moved(residual)[1], None

        weights, _ = lax.scan(improve, jnp.zeros_like(slope), length=2)
        return blocks.functions_times(K, weights), weights

    def between_points(self) -> Whole:
        covariances = lax.map(_covariance, self.functions)
        Z = _through_offsets(self.functions, self.offsets, covariances)
        return blocks.from_functions(covariances) + einsum("cik,djk->cidj", Z, Z)

    def data_precision(self) -> ByFunction:
        def one(known: Factorization) -> Array:
            W = _data_precision(known, _covariance(known))
            Z = _whitened(self.offsets, W)
            return W - matmul(Z, Z.T)

        return lax.map(one, self.functions)

    def explained(
        self, left: Float[Array, "m c n"], right: Float[Array, "m c n"]
    ) -> Float[Array, "m c c"]:
        def parts(known: Factorization, cross: Array) -> tuple[Array, Array]:
            rows = known.scale * cross
            return known.whiten(rows), _whitened(self.offsets, known.scale * known.solve(rows))

        each = jax.vmap(parts, (0, 1), 1)
        (own, shared), (own_too, shared_too) = (each(self.functions, x) for x in (left, right))
        return blocks.from_diagonals((own * own_too).sum(axis=-1)) - matmul(shared, shared_too.mT)


def _through_offsets(
    functions: Factorization, offsets: Factorization, covariances: ByFunction
) -> ByFunction:
    """`Z` with `Z Zᵀ = G P⁻¹ Gᵀ`. It takes the place of `covariances` in memory."""

    def overwrite(c: Array, Z: ByFunction) -> ByFunction:
        return Z.at[c].set(_whitened(offsets, Z[c] * site_precision(functions)[c]))

    return lax.fori_loop(0, len(covariances), overwrite, covariances)


def _covariance(known: Factorization) -> Float[Array, "n n"]:
    between = known.by_triangle(1.0, known.pivots.dtype)
    return with_diagonal(between, known.kept * known.cavity_variance)


def _data_precision(known: Factorization, covariance: Array) -> Float[Array, "n n"]:
    p = site_precision(known)
    return with_diagonal(-p[:, None] * covariance * p, p * known.kept)


def _whitened(offsets: Factorization, rows: Float[Array, "... n"]) -> Float[Array, "... n"]:
    """`Z` with `Z Zᵀ = rows P⁻¹ rowsᵀ`. Bands of columns skip most of the factor's zeros."""
    n, rows = len(offsets.scale), rows * offsets.scale
    edges = [0, n] if n < 400 else [0, n // 4, n // 2, 3 * n // 4, n]
    bands = [matmul(rows[..., :b], offsets.inverse[:b, a:b]) for a, b in pairwise(edges)]
    return jnp.concatenate(bands, axis=-1) + rows / offsets.pivots


def _contrast_precision(p: Values) -> ByPoint:
    links = with_diagonal(p[:, :, None] * (p / p.sum(axis=1, keepdims=True))[:, None], 0.0)
    return with_diagonal(-links, links.sum(axis=2))


def observed_precisions(precision: ByPoint, prior_variance: Values) -> Values:
    """The `p` of each site. Damping leaves the form, and then it is that of a site nearby.

    Row `k` with the largest diagonal gives the other entries of `p` up to one factor, and the
    links between those give `Σp / p_k − 1`, here `odds`. Neither needs a difference.
    """
    count, eps = precision.shape[-1], jnp.finfo(precision.dtype).eps
    largest = jnp.argmax(diagonal(precision), axis=1)[:, None] == jnp.arange(count)
    links = jnp.where(on_diagonal(count), 0, jnp.maximum(-precision, 0))
    row = jnp.where(largest[:, :, None], links, 0).sum(axis=1)
    total, scale = row.sum(axis=1, keepdims=True), prior_variance.max(axis=1, keepdims=True)
    shares = row / total

    def over_pairs(x: ByPoint) -> Float[Array, "n 1"]:
        others = ~(largest[:, :, None] | largest[:, None] | on_diagonal(count))
        return jnp.where(others, x, 0).sum(axis=(1, 2))[:, None]

    # Between two functions alone any odds give the same site.
    pairs = over_pairs(shares[:, :, None] * shares[:, None])
    odds = jnp.where(pairs > eps**2, jnp.clip(over_pairs(links) / total / pairs, eps, count), 1)
    p = (1 + odds) * jnp.where(largest, total / odds, row)
    # One function observed alone says nothing, as a masked site must, and still fixes the offset.
    return jnp.where(total * scale <= eps**2, largest / scale, p)
