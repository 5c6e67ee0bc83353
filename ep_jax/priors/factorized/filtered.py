"""What follows from a filter's last state, which no product of the prior with sites gives."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from ep_jax import trees
from ep_jax.factors.base import Power
from ep_jax.families import Distribution, Normal, NormalSite
from ep_jax.families.normal import normal
from ep_jax.families.structured import Independent
from ep_jax.priors.base import Conditioned, OnWeights, Surrogate
from ep_jax.priors.filter import Absorbed, Filtered, FilterTracker
from ep_jax.rows import Design

# A cavity is not shown if rounding may have moved it by more than this gap.
_DOUBT = 0.01


class Filterable(OnWeights):
    """`inner`, which also answers for a pass whose `Filtered` is given as the factorization."""

    inner: OnWeights

    def condition(self, sites: NormalSite, power: Power, factorization: Any) -> Conditioned:
        if not isinstance(factorization, Filtered):
            return self.inner.condition(sites, power, factorization)
        weights, q = factorization.weights, factorization.weights.distribution()
        marginals = self.tracker(None).rows.under(weights)
        cavities = _cavities(marginals, factorization.absorbed, power)
        zeros = jnp.zeros_like(marginals.mean)
        # The pass has its own evidence, and the formula does not hold for it.
        share = jnp.full((), jnp.nan, zeros.dtype)
        return Conditioned(normal(q.mean, q.variance), marginals, cavities, share, zeros)

    def variable(self, sites: Any, conditioned: Conditioned, factorization: Any) -> Distribution:
        if isinstance(factorization, Filtered):
            return conditioned.variable
        return self.inner.variable(sites, conditioned, factorization)

    def distribution(self, sites: NormalSite, factorization: Any) -> Distribution:
        if isinstance(factorization, Filtered):
            return factorization.weights.distribution()
        return self.inner.distribution(sites, factorization)

    def combinations(
        self, design: Design, sites: NormalSite, factorization: Any, joint: bool
    ) -> Distribution:
        if not isinstance(factorization, Filtered):
            return self.inner.combinations(design, sites, factorization, joint)
        q = factorization.weights.distribution()
        if isinstance(q, Normal):
            q = trees.build(Independent, mean=q.mean, variances=q.variance)
        return q.combinations(design, joint)

    def for_sites(self, power: Power, copies: Float[Array, " n"]) -> "Filterable":
        return trees.replace(self, inner=self.inner.for_sites(power, copies))

    def kept(self, sites: NormalSite, factorization: Any) -> Any:
        return self.inner.kept(sites, factorization)

    def marginals(self) -> Distribution:
        return self.inner.marginals()

    def factorize(self, sites: NormalSite) -> Any:
        return self.inner.factorize(sites)

    def evidence_tangent(self, tangent: Any, sites: NormalSite, factorization: Any) -> Array:
        return self.inner.evidence_tangent(tangent.inner, sites, factorization)

    def joint_gap(self, conditioned: Conditioned, change: NormalSite) -> Array | float:
        return self.inner.joint_gap(conditioned, change)

    def tracker(self, at: tuple[Any, Conditioned, Any] | None) -> FilterTracker:
        tracker = self.inner.tracker(at)
        assert isinstance(tracker, FilterTracker)
        return tracker

    def response(self, sites: Any, conditioned: Conditioned, factorization: Any) -> Surrogate:
        return self.inner.response(sites, conditioned, factorization)

    def sketch(self) -> Surrogate:
        return self.inner.sketch()


def _cavities(marginals: Normal, absorbed: Absorbed, power: Power) -> Normal:
    """The marginals without what each row's turn did to its own, which is less than its site.

    Where a marginal has widened since, that share of the row is already forgotten.
    """
    before, after = absorbed
    now, then = 1 / marginals.variance, 1 / after.variance
    held = power * jnp.minimum(now, then)
    share = held / then
    variance = 1 / ((now - held) + share / before.variance)
    slope = then * (after.mean - marginals.mean) - (before.mean - marginals.mean) / before.variance
    cavities = normal(marginals.mean - share * variance * slope, variance)
    return trees.nan_unless((now * variance - 1) * cavities.rounding() < _DOUBT, cavities)
