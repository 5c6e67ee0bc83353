"""A normal vector whose sites see other values that are jointly normal with it: site space."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax import trees
from ep_jax.factors.base import Power
from ep_jax.families import Distribution, MultivariateNormal, Normal, NormalSite, Site
from ep_jax.families.normal import normal
from ep_jax.linalg import diagonal, symmetric, with_diagonal
from ep_jax.priors.base import Conditioned, Structure, Surrogate, Tracker
from ep_jax.priors.dense import Dense
from ep_jax.priors.dense.factorization import Factorization
from ep_jax.priors.dense.prediction import Predictor
from ep_jax.priors.dense.structure import floored, prior_variance
from ep_jax.rows import Design


class OnSeen(Structure):
    """EP runs on `seen`, and what the prior is on is a prediction from it. A sweep costs N³.

    Attributes:
        blur: the variance that rounding has added to each value in `seen`.
    """

    seen: Structure
    blur: Float[Array, " n"]

    def marginals(self) -> Distribution:
        return self.seen.marginals()

    def factorize(self, sites: Site) -> Any:
        return self.seen.factorize(sites)

    def condition(self, sites: Site, power: Power, factorization: Any) -> Conditioned:
        now = self.seen.condition(sites, power, factorization)
        if not isinstance(self.seen, Dense):
            return now
        # The blur of a difference between close points is harmless unless its site can tell.
        share = self.blur / jnp.abs(factorization.cavity_variance)
        error = share * jnp.minimum(now.marginals.strength(sites), 1) ** 2
        return trees.replace(now, rounding=now.rounding + lax.stop_gradient(error))

    def evidence_tangent(
        self, tangent: "OnSeen", sites: Site, factorization: Any
    ) -> Float[Array, ""]:
        return self.seen.evidence_tangent(tangent.seen, sites, factorization)

    def joint_gap(self, conditioned: Conditioned, change: Site) -> Float[Array, ""] | float:
        return self.seen.joint_gap(conditioned, change)

    def tracker(self, at: tuple[Site, Conditioned, Any] | None) -> Tracker:
        return self.seen.tracker(at)

    def response(self, sites: Site, conditioned: Conditioned, factorization: Any) -> Surrogate:
        return self.seen.response(sites, conditioned, factorization)

    def sketch(self) -> Surrogate:
        return self.seen.sketch()


class Projected(OnSeen):
    """The vector `N(mean, K)`, which has the covariances `cross` with what the sites see."""

    mean: Float[Array, " d"]
    K: Float[Array, "d d"]
    cross: Float[Array, "d n"]

    def predictor(self, sites: NormalSite, factorization: Factorization) -> Predictor:
        assert isinstance(self.seen, Dense)
        return Predictor(self.seen, sites, factorization, rescale=True)

    def variable(self, sites: NormalSite, conditioned: Any, factorization: Factorization) -> Normal:
        prior = normal(self.mean, prior_variance(self.K))
        return self.predictor(sites, factorization).at(prior, self.cross)

    def distribution(self, sites: NormalSite, factorization: Factorization) -> MultivariateNormal:
        each = self.variable(sites, None, factorization)
        return self.predictor(sites, factorization).joined(each, self.K, self.cross)


def blur_of(design: Design, variance: Float[Array, " d"], seen: Float[Array, "n n"]) -> Array:
    """Where a row's terms cancel, their rounding could leave its variance too small to be one."""
    cancelled = jnp.maximum(design.squared().times(variance) - diagonal(seen), 0)
    return lax.stop_gradient(4 * jnp.finfo(seen.dtype).eps * cancelled)


def blurred(mean: Float[Array, " n"], K: Float[Array, "n n"], blur: Float[Array, " n"]) -> Dense:
    """`N(mean, K)` with `blur` on the diagonal, where no variance is left at zero."""
    own = diagonal(K)
    extra = lax.stop_gradient(floored(jnp.maximum(own + blur, 0)) - own)
    return Dense(mean, with_diagonal(symmetric(K), own + extra))
