"""The dense structure, as the engine sees it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax.factors.base import Power, is_one
from ep_jax.families import MultivariateNormal, Normal, NormalSite
from ep_jax.families.multivariate_normal import multivariate
from ep_jax.families.normal import normal
from ep_jax.linalg import diagonal, matmul, symmetric, with_diagonal
from ep_jax.priors.base import Conditioned, Structure, Surrogate
from ep_jax.priors.dense import derivatives, surrogates
from ep_jax.priors.dense.factorization import Factorization, factorize
from ep_jax.priors.dense.tracker import DenseTracker


class Dense(Structure):
    """`N(mean, K)`. A factorisation costs N³."""

    mean: Float[Array, " n"]
    K: Float[Array, "n n"]

    def marginals(self) -> Normal:
        return normal(self.mean, prior_variance(self.K))

    def factorize(self, sites: NormalSite) -> Factorization:
        return factorize(self.K, prior_variance(self.K), sites.precision)

    def slope(self, sites: NormalSite) -> Float[Array, " n"]:
        """The derivative of each log site at the prior's mean."""
        return sites.precision_mean - sites.precision * self.mean

    def weights(self, sites: NormalSite, factorization: Factorization) -> Float[Array, " n"]:
        """`a = K⁻¹(μ − mean)`, with `μ` the mean of `q`."""
        return derivatives.weights(self.K, sites.precision, factorization, self.slope(sites))

    def condition(
        self, sites: NormalSite, power: Power, factorization: Factorization
    ) -> Conditioned:
        known, slope = (self.K, sites.precision, factorization), self.slope(sites)
        offset, variance = derivatives.influence(*known, slope), derivatives.cavity_variance(*known)
        a = (slope - sites.precision * offset) / (1 + sites.precision * variance)
        # The factor knows nothing of the variance that a fixed coordinate is given.
        slack = lax.stop_gradient(prior_variance(self.K) - diagonal(self.K))
        terms = a * (offset + a * variance) + jnp.log1p(sites.precision * slack)
        log_share = -(jnp.sum(terms) + derivatives.log_determinant(*known)) / 2
        if self.K.dtype == jnp.float32:
            log_share += _steadying(
                *lax.stop_gradient((self.K, a, offset + a * variance, variance))
            )

        alone = normal(self.mean + offset, variance)
        marginals = alone * sites
        cavities = alone if is_one(power) else alone * sites ** (1 - power)

        # Rounding K by ε moves a cavity's variance by about ε Kᵢᵢ, and its mean by (δK a)ᵢ.
        own, width, a = lax.stop_gradient((prior_variance(self.K), jnp.abs(variance), a))
        error = own / width + jnp.sqrt(own / width * jnp.sum(own * a * a))
        rounding = jnp.finfo(own.dtype).eps * error
        return Conditioned(marginals, marginals, cavities, log_share, rounding)

    def distribution(self, sites: NormalSite, factorization: Factorization) -> MultivariateNormal:
        marginals = self.condition(sites, 1.0, factorization).marginals
        off = symmetric(derivatives.off_diagonal(self.K, sites.precision, factorization))
        return multivariate(marginals.mean, with_diagonal(off, marginals.variance))

    def evidence_tangent(
        self, tangent: "Dense", sites: NormalSite, factorization: Factorization
    ) -> Float[Array, ""]:
        # Rasmussen and Williams (2006), equation 5.27, with the mean's term added.
        a = self.weights(sites, factorization)
        change = jnp.zeros((), a.dtype)
        if tangent.mean is not None:
            change += jnp.sum(a * tangent.mean)
        if tangent.K is not None:
            W = derivatives.data_precision(self.K, sites.precision, factorization)
            change += matmul(jnp.ravel(a[:, None] * a - W), tangent.K.ravel()) / 2
        return change

    def joint_gap(self, conditioned: Conditioned, change: NormalSite) -> float:
        return 0.0

    def tracker(self, at: tuple[NormalSite, Conditioned, Factorization] | None) -> DenseTracker:
        zeros = jnp.zeros_like(self.mean)
        if at is None:
            return DenseTracker(self.K, self.marginals(), self.marginals(), zeros, zeros)
        _, now, factorization = at
        covariance = with_diagonal(factorization.off_diagonal(), now.marginals.variance)
        return DenseTracker(covariance, now.marginals, now.cavities, zeros, zeros)

    def response(
        self, sites: NormalSite, conditioned: Conditioned, factorization: Factorization
    ) -> Surrogate:
        return surrogates.response(sites, conditioned, factorization)

    def sketch(self) -> Surrogate:
        return surrogates.sketch(self.marginals(), self.K)


def _steadying(K: Array, a: Array, shift: Array, cavity_variance: Array) -> Float[Array, ""]:
    """`aᵀ(K a − shift)/2`, which is zero but for rounding, and makes `aᵀ shift` stationary in `a`.

    Far from the prior's mean, the rounding of `a` outweighs that of this product. Elsewhere it is
    left out.
    """
    without = jnp.linalg.norm(shift**2 / cavity_variance)
    helps = jnp.sum(a * a * diagonal(K)) < without
    return jnp.where(helps, jnp.sum(a * (matmul(K, a) - shift)) / 2, 0)


def prior_variance(K: Float[Array, "n n"]) -> Float[Array, " n"]:
    """K's diagonal, where a coordinate that the prior fixes gets a negligible variance."""
    return floored(diagonal(K))


def floored(variance: Float[Array, " n"]) -> Float[Array, " n"]:
    """A negligible variance in the place of zero."""
    return jnp.where(variance == 0, jnp.finfo(variance.dtype).tiny ** (1 / 3), variance)
