"""Cheap stand-ins for the dense factorisation, which tell the default schedule where to go."""

import equinox.internal as eqxi
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax.factors.base import Power, is_one
from ep_jax.families import Normal, NormalSite
from ep_jax.families.normal import normal, normal_site
from ep_jax.linalg import matmul
from ep_jax.priors.base import Conditioned, Surrogate
from ep_jax.priors.dense.factorization import Factorization
from ep_jax.solvers import cholesky_plus_identity, in_turn


class Response(Surrogate):
    """Cavities linearised in the other sites. An evaluation costs N².

    With `O` the covariance of `q` less its diagonal `σ²`, and `μ` the means after the change:

        Δ cavity precision      = (O∘O) Δτ / σ⁴
        Δ cavity precision_mean = O (Δν − Δτ μ) / σ² + μ · Δ cavity precision

    A fixed point on these cavities is a Newton step for the true one.
    """

    sites: NormalSite
    first_cavities: Normal
    variance: Float[Array, " n"]
    correlation: Float[Array, "n n"]
    squared: Float[Array, "n n"]

    def cavities(self, sites: NormalSite, marginals: Normal, power: Power) -> Normal:
        change = sites / self.sites
        frame = normal(marginals.mean, self.variance)
        own, C = frame.standardize(change), self.correlation
        precision = matmul(own.precision.astype(C.dtype), self.squared)
        slope = matmul(own.precision_mean.astype(C.dtype), C)
        # The linear model may ask for an improper cavity. No cavity widens more than fivefold.
        precision = jnp.maximum(precision, -0.8 * self.variance / self.first_cavities.variance)
        moved = frame.unstandardize(normal_site(precision, slope))
        return self.first_cavities * (moved if is_one(power) else moved * change ** (1 - power))


def response(sites: NormalSite, conditioned: Conditioned, known: Factorization) -> Response:
    variance = conditioned.marginals.variance
    weights = lax.rsqrt(variance)
    # The product is twice as fast in float32, which will do unless it cancels heavily.
    loss = conditioned.rounding.max() / jnp.finfo(variance.dtype).eps
    correlation = lax.cond(
        eqxi.unvmap_any((variance.dtype != jnp.float32) & (loss > 3e5) | known.has_negative),
        lambda: known.by_full_product(weights).astype(jnp.float32),
        lambda: known.by_triangle(weights, jnp.float32),
    )
    return Response(sites, conditioned.cavities, variance, correlation, correlation**2)


class Sketch(Surrogate):
    """`K ≈ featuresᵀ features + diag(rest)`, with K's own diagonal. An evaluation costs N·M²."""

    mean: Float[Array, " n"]
    features: Float[Array, "m n"]
    rest: Float[Array, " n"]

    def cavities(self, sites: NormalSite, marginals: Normal, power: Power) -> Normal:
        # A start need not be exact, and without the negative sites it is always proper.
        precision = jnp.maximum(sites.precision, 0)
        slope = sites.precision_mean - sites.precision * marginals.mean
        slope += precision * (marginals.mean - self.mean)
        # Each site as the low-rank part sees it, blurred by the independent rest.
        blurred = normal_site(precision, slope) ** (1 / (1 + precision * self.rest))
        low_rank = _low_rank_marginals(self.features, blurred)
        low_rank = low_rank / blurred
        cavities = normal(self.mean + low_rank.mean, low_rank.variance + self.rest)
        return cavities if is_one(power) else cavities * sites ** (1 - power)


@in_turn
def _low_rank_marginals(F: Float[Array, "m n"], sites: NormalSite) -> Normal:
    """The marginals of `N(0, FᵀF) × sites`."""
    L = cholesky_plus_identity(matmul(F * sites.precision, F.T))
    Z = lax.linalg.triangular_solve(L, F.T, lower=True, transpose_a=True).T
    return normal(matmul(matmul(Z, sites.precision_mean), Z), (Z * Z).sum(axis=0))


def sketch(prior: Normal, K: Float[Array, "n n"]) -> Sketch:
    """A rank N/10 copy of `K`, from a Cholesky factorisation that pivots on what is left."""
    rank = min(len(K), max(len(K) // 10, 16))
    floor = 100 * jnp.finfo(K.dtype).eps * prior.variance

    def add_row(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        features, rest = state
        pivot = jnp.argmax(rest)
        row = (K[pivot] - matmul(features[:, pivot], features)) * lax.rsqrt(
            rest[pivot] + floor[pivot]
        )
        return features.at[i].set(row), jnp.maximum(rest - row**2, floor)

    start = jnp.zeros((rank, len(K)), K.dtype), prior.variance
    return Sketch(prior.mean, *lax.fori_loop(0, rank, add_row, start))
