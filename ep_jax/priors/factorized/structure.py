"""The factorised structures, as the engine sees them."""

from typing import Any, NamedTuple, cast

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax import trees
from ep_jax.factors.base import Power
from ep_jax.families import Distribution, Normal, NormalSite
from ep_jax.families.entries import stored
from ep_jax.families.normal import normal
from ep_jax.families.structured import BlockNormal, Independent, LowRankNormal, Structured, Vector
from ep_jax.priors.base import Conditioned, OnWeights, Surrogate, Tracker
from ep_jax.priors.dense.structure import floored
from ep_jax.priors.factorized import means, messages
from ep_jax.priors.factorized.forms import Blocks, Form
from ep_jax.priors.factorized.low_rank import Subspace, random_start
from ep_jax.priors.factorized.means import System
from ep_jax.priors.factorized.messages import Network, Round
from ep_jax.priors.factorized.parts import Grouped, Parts, Singles, Table
from ep_jax.priors.factorized.touched import Touched, narrowed
from ep_jax.priors.factorized.trackers import tracker_of
from ep_jax.priors.factorized.weights import Weights, in_form
from ep_jax.priors.subtraction import centred
from ep_jax.rows import Design


class Solved(NamedTuple):
    """The two inner solutions at some sites, and the error, as a gap, that they may have.

    Attributes:
        others: for each part, the cavity variance of the rest of its row.
        shift: the mean of `q` less the prior's.
    """

    others: Table
    shift: Vector
    error: Float[Array, ""]


class _Conditioned(Conditioned):
    """With `q`, and the diagonal of the full precision, against which `joint_gap` measures."""

    q: Structured = eqx.field(kw_only=True)
    curvature: Vector = eqx.field(kw_only=True)


class Kept(NamedTuple):
    """What a posterior keeps. The messages depend on the run's power, which queries do not know."""

    conditioned: _Conditioned
    power: Power


class Factorized(OnWeights):
    """EP with a `q` in which parts of the weights are independent, from one scalar site a row.

    Such a site is a Gaussian observation, and EP's fixed point is that of belief propagation on
    these. A site's marginal is its cavity times itself, so it keeps the correlations between the
    parts that its own row makes, which `q` drops. The evidence is Bethe's.

    Attributes:
        touched: the whole model, if `design` and `prior` hold only some of its columns.
        slack: a negligible variance of its own for each row of zeros, and else zero.
        parts: `None` until `for_sites`.
    """

    design: Design
    offset: Float[Array, " n"]
    prior: Structured
    touched: Touched | None
    slack: Float[Array, " n"]
    parts: Parts | None
    power: Power

    def __init__(
        self, design: Design, offset: Float[Array, " n"], weights: Weights, form: Form
    ) -> None:
        self.design, self.prior, self.touched = design, in_form(weights, form), None
        if isinstance(weights, Normal) and not isinstance(form, Blocks):
            self.design, self.prior, self.touched = narrowed(design, self.prior)
        self.offset = offset
        norms = lax.stop_gradient(stored(design.squared()).sum(axis=1))
        self.slack, self.parts, self.power = floored(norms) - norms, None, 1.0

    def for_sites(self, power: Power, copies: Float[Array, " n"]) -> "Factorized":
        if isinstance(self.prior, LowRankNormal):
            start = random_start((self.touched or self).design.shape[1], len(self.prior.core))
            start = start if self.touched is None else trees.take(start, self.touched.columns)
            parts = Subspace(self.design, self.prior, copies.astype(self.slack.dtype), start)
        elif isinstance(self.prior, BlockNormal):
            parts = Grouped(self.design, self.prior)
        else:
            parts = Singles(self.design.squared(), self.prior.own_variance())
        return trees.replace(self, parts=parts, power=power)

    @property
    def centre(self) -> Float[Array, " n"]:
        """The prior's mean of what the sites see."""
        return self.design.times(self.prior.mean) + self.offset

    def marginals(self) -> Normal:
        return normal(self.centre, self.prior.quadratic(self.design) + self.slack)

    def equations(self, sites: NormalSite) -> tuple[Network, System]:
        """For the variances and for the means. In both, the sites are blurred by their `slack`."""
        assert self.parts is not None
        own = centred(sites, self.centre, self.slack)
        return Network(self.parts, own.precision, self.power), System(self.design, self.prior, own)

    def factorize(self, sites: NormalSite) -> Solved:
        network, system = trees.frozen(self.equations(sites))
        others, belief, change = messages.propagate(network)
        shift, error = means.solve(system, network.parts.distribution(system.prior.mean, belief))
        return Solved(others, shift, change + error)

    def condition(
        self, sites: NormalSite, power: Power, factorization: Solved | Kept
    ) -> _Conditioned:
        if isinstance(factorization, Kept):
            now, extra = factorization.conditioned, sites ** (factorization.power - power)
            return trees.replace(now, cavities=now.cavities * extra)
        network, system = self.equations(sites)
        _, shift, now, q = self._moving(sites, factorization)
        marginals, cavities = self.seen(sites, shift, now.total)
        slope = system.sites.precision_mean - system.sites.precision * self.design.times(shift)
        distance = jnp.sum(shift * self.prior.precision_product()(shift))
        slack_share = jnp.sum(self.slack * slope**2 + jnp.log1p(sites.precision * self.slack))
        log_share = -(distance + messages.log_determinant(network, now) + slack_share) / 2
        log_share = trees.nan_unless(jnp.isfinite(factorization.error), log_share)

        rounding = _rounding(*trees.frozen((self.design, sites, marginals, now, factorization)))
        squares = self.design.squared().transposed_times(jnp.abs(sites.precision))
        curvature = lax.stop_gradient(squares + 1 / self.prior.own_variance())
        return _Conditioned(
            marginals, marginals, cavities, log_share, rounding, q=q, curvature=curvature
        )

    def seen(
        self, sites: NormalSite, shift: Vector, variance: Float[Array, " n"]
    ) -> tuple[Normal, Normal]:
        """The marginals and the cavities, given the mean's `shift` and the cavities' variances."""
        mean, power = self.centre + self.design.times(shift), self.power
        slope = sites.precision_mean - sites.precision * mean
        marginals = normal(mean, variance / (1 + power * sites.precision * variance))
        cavities = normal(mean - power * variance * slope, variance)
        alone = normal(mean, self.slack)
        empty = alone * sites, alone * sites ** (1 - power)
        return trees.select(self.slack > 0, empty, (marginals, cavities))

    def _moving(self, sites: NormalSite, known: Solved) -> tuple[Table, Vector, Round, Structured]:
        """`others`, `shift`, their round of messages and `q`, all with their derivatives."""
        network, system = self.equations(sites)
        others = messages.moving(network, known.others)
        now = messages.send(network, others)
        q = network.parts.distribution(self.prior.mean, now.belief)
        shift = means.moving(system, q, known.shift)
        q = trees.replace(q, mean=self.prior.mean + shift)
        return others, shift, now, q if self.touched is None else self.touched.expanded(q)

    def variable(
        self, sites: NormalSite, conditioned: Conditioned, factorization: Solved
    ) -> Normal:
        assert isinstance(conditioned, _Conditioned)
        return normal(conditioned.q.mean, conditioned.q.own_variance())

    @eqx.filter_checkpoint
    def kept(self, sites: NormalSite, factorization: Solved) -> Kept:
        now = self.condition(sites, self.power, factorization)
        return Kept(now, jnp.asarray(self.power, self.slack.dtype))

    def distribution(self, sites: NormalSite, factorization: Kept) -> Any:
        return _shown(factorization.conditioned.q)

    def combinations(
        self, design: Design, sites: NormalSite, factorization: Kept, joint: bool
    ) -> Distribution:
        return factorization.conditioned.q.combinations(design, joint)

    def evidence_tangent(
        self, tangent: "Factorized", sites: NormalSite, factorization: Solved
    ) -> Float[Array, ""]:
        others, shift, _, _ = self._moving(sites, factorization)
        slope = self.equations(sites)[1].sites
        slope = slope.precision_mean - slope.precision * self.design.times(shift)

        def log_partition(own: Factorized) -> Array:
            # It is stationary in `others` and in `shift`, which may therefore stand still.
            network = own.equations(sites)[0]
            log_determinant = messages.log_determinant(network, messages.send(network, others))
            distance = jnp.sum(shift * own.prior.precision_product()(shift))
            log_sites = jnp.sum(slope * (own.centre + own.design.times(shift)))
            return log_sites - (distance + log_determinant) / 2

        return eqx.filter_jvp(log_partition, (self,), (tangent,))[1]

    def joint_gap(self, conditioned: Conditioned, change: NormalSite) -> Float[Array, ""]:
        assert isinstance(conditioned, _Conditioned)
        slope = change.precision_mean - change.precision * conditioned.marginals.mean
        moves = self.design.transposed_times(slope) * lax.rsqrt(conditioned.curvature)
        growth = self.design.squared().transposed_times(change.precision) / conditioned.curvature
        return jnp.maximum(jnp.abs(moves), jnp.abs(growth)).max()

    def tracker(self, at: tuple[NormalSite, Conditioned, Solved] | None) -> Tracker:
        whole = self.touched or self
        q = whole.prior if at is None else cast(_Conditioned, at[1]).q
        return tracker_of(whole.design, self.offset, _shown(q), at)

    def response(
        self, sites: NormalSite, conditioned: Conditioned, factorization: Solved
    ) -> Surrogate:
        variance = conditioned.cavities.variance
        return _Relay(self, factorization.others, variance, factorization.shift)

    def sketch(self) -> Surrogate:
        assert self.parts is not None
        own = self.parts.prior_variances()
        total = own.sum(axis=1)
        return _Relay(self, total[:, None] - own, floored(total), jnp.zeros_like(self.prior.mean))


def _shown(q: Structured) -> Any:
    """In the class that users get."""
    return normal(q.mean, q.variances) if isinstance(q, Independent) else q


def _rounding(
    design: Design, sites: NormalSite, marginals: Normal, now: Round, known: Solved
) -> Float[Array, " n"]:
    # A message is taken out by subtraction, which loses digits as far as it dominates its part.
    lost = jnp.sum(now.cavities * jnp.abs(1 / now.kept - 1), axis=1) / floored(now.total)
    # The terms of a mean may cancel, which matters as far as the site depends on that mean.
    terms = jnp.sqrt(design.squared().times(known.shift**2) / marginals.variance)
    lost = 4 * lost + terms * jnp.minimum(marginals.strength(sites), 1) + now.belief.conditioning
    return jnp.finfo(lost.dtype).eps * lost + known.error


class _Relay(Surrogate):
    """One round of messages and a short solve, from a known solution.

    The caller's iteration stands in for further rounds: `others` follow its guess of the variance.
    """

    structure: Factorized
    others: Table
    variance: Float[Array, " n"]
    shift: Vector

    def cavities(self, sites: NormalSite, marginals: Normal, power: Power) -> Normal:
        network, system = self.structure.equations(sites)
        growth = (marginals / sites**power).variance / self.variance
        growth = jnp.where((growth > 0) & (growth < jnp.inf), growth, 1)
        now = messages.send(network, self.others * growth[:, None])
        q = network.parts.distribution(self.shift, now.belief)
        shift = means.refined(system, q, self.shift)
        return self.structure.seen(sites, shift, now.total)[1]
