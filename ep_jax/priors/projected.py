"""A normal vector whose sites see other values that are jointly normal with it: site space."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax import trees
from ep_jax.factors.base import Power
from ep_jax.families import MultivariateNormal, Normal, NormalSite
from ep_jax.families.multivariate_normal import multivariate
from ep_jax.families.normal import normal
from ep_jax.linalg import diagonal, symmetric, with_diagonal
from ep_jax.priors.base import Conditioned, Structure, Surrogate, Tracker
from ep_jax.priors.dense import Dense
from ep_jax.priors.dense.factorization import Factorization
from ep_jax.priors.dense.prediction import Predictor
from ep_jax.priors.dense.structure import floored, prior_variance


class Projected(Structure):
    """EP runs on `seen`, and the vector `N(mean, K)` is a prediction. A sweep costs N³.

    Attributes:
        cross: the covariances of the vector with what the sites see.
        blur: the variance that rounding has added to each value in `seen`.
    """

    seen: Dense
    mean: Float[Array, " d"]
    K: Float[Array, "d d"]
    cross: Float[Array, "d n"]
    blur: Float[Array, " n"]

    def predictor(self, sites: NormalSite, factorization: Factorization) -> Predictor:
        return Predictor(self.seen, sites, factorization, rescale=True)

    def marginals(self) -> Normal:
        return self.seen.marginals()

    def factorize(self, sites: NormalSite) -> Factorization:
        return self.seen.factorize(sites)

    def condition(
        self, sites: NormalSite, power: Power, factorization: Factorization
    ) -> Conditioned:
        now = self.seen.condition(sites, power, factorization)
        # The blur of a difference between close points is harmless unless its site can tell.
        share = self.blur / jnp.abs(factorization.cavity_variance)
        error = share * jnp.minimum(now.marginals.strength(sites), 1) ** 2
        rounding = now.rounding + lax.stop_gradient(error)
        return trees.replace(now, rounding=rounding)

    def variable(self, sites: NormalSite, conditioned: Any, factorization: Factorization) -> Normal:
        prior = normal(self.mean, prior_variance(self.K))
        return self.predictor(sites, factorization).at(prior, self.cross)

    def distribution(self, sites: NormalSite, factorization: Factorization) -> MultivariateNormal:
        variable = self.variable(sites, None, factorization)
        covariance = self.K - self.predictor(sites, factorization).explained(self.cross)
        return multivariate(variable.mean, with_diagonal(symmetric(covariance), variable.variance))

    def evidence_tangent(
        self, tangent: "Projected", sites: NormalSite, factorization: Factorization
    ) -> Float[Array, ""]:
        return self.seen.evidence_tangent(tangent.seen, sites, factorization)

    def joint_gap(self, conditioned: Conditioned, change: NormalSite) -> float:
        return self.seen.joint_gap(conditioned, change)

    def tracker(self, at: tuple[NormalSite, Conditioned, Factorization] | None) -> Tracker:
        return self.seen.tracker(at)

    def response(
        self, sites: NormalSite, conditioned: Conditioned, factorization: Factorization
    ) -> Surrogate:
        return self.seen.response(sites, conditioned, factorization)

    def sketch(self) -> Surrogate:
        return self.seen.sketch()


def blurred(mean: Float[Array, " n"], K: Float[Array, "n n"], blur: Float[Array, " n"]) -> Dense:
    """`N(mean, K)` with `blur` on the diagonal, where no variance is left at zero."""
    own = diagonal(K)
    extra = lax.stop_gradient(floored(jnp.maximum(own + blur, 0)) - own)
    return Dense(mean, with_diagonal(symmetric(K), own + extra))
