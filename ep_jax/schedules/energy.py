"""The EP energy of any sites, by the double loop's inner maximisation.

With `α` the power, `mᵢ` the marginals of `q` and `Zᵢ(c) = ∫ factorᵢ^α · c`, it is the free energy
of expectation consistency (Opper and Winther, 2005):

    KL(q ‖ prior) + Σᵢ max over proper c of [−log Zᵢ(c) − KL(mᵢ ‖ c)] / α

Each maximum is concave in the natural parameters of `c`, and is at the cavity whose tilted density
has the moments of `mᵢ`. The energy's gradient in those moments is `siteᵢ − (mᵢ / c)^(1/α)`. It
vanishes exactly at EP's fixed points, where the energy is minus the log evidence.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ep_jax import trees
from ep_jax.engine.likelihood import Likelihood
from ep_jax.families import Distribution, Site, quadratic
from ep_jax.families.quadratic import inner
from ep_jax.priors.base import Conditioned
from ep_jax.schedules.secant import Secants

_MOST_ITERATIONS = 200
# No step takes more than this share of a cavity's precision, so that all stay proper.
_BOUNDARY = 0.9
# A cavity that is this far from its marginal is running away: no tilted density has those moments.
_RUNAWAY = 1e4
# A search has failed if it leaves the tilted moments this far from the marginal's.
_STUCK = 0.3


class Level(NamedTuple):
    """The energy at some sites. It is infinite if a factor rules out its marginal's moments.

    Attributes:
        noise: a rise of the energy that cannot be told from the error of computing it.
        descent: minus the gradient in the moments, as a standardised change of each site.
        cavities: where the maxima are.
    """

    energy: Float[Array, ""]
    noise: Float[Array, ""]
    descent: Site
    cavities: Distribution


class _Point(NamedTuple):
    """One cavity for each site, with the value and the natural gradient of what is maximised.

    Attributes:
        offset: the cavity over the true one, standardised by the marginal.
        noise: what rounding and numerical integration may have left in `value`.
    """

    cavities: Distribution
    offset: Site
    value: Float[Array, " n"]
    noise: Float[Array, " n"]
    gradient: Site


class _Search(NamedTuple):
    """For each site its point, and the step to try from it.

    Attributes:
        restart: where the secants have just been forgotten, and the step is still to be found.
        plain: where nothing has been gained since they were.
    """

    point: _Point
    step: Site
    secants: Secants
    restart: Bool[Array, " n"]
    plain: Bool[Array, " n"]
    active: Bool[Array, " n"]
    iterations: Int[Array, ""]


def level(
    likelihood: Likelihood, now: Conditioned, start: Distribution, ceiling: Float[Array, ""]
) -> Level:
    """Maximise from the proper cavities `start`, or until the energy is known to pass `ceiling`.

    All sites search at once, each by its own quasi-Newton steps. An iteration costs one `tilt` a
    site, and no linear algebra of the prior.
    """
    marginals, power = now.marginals, likelihood.power
    eps = float(jnp.finfo(now.log_share.dtype).eps)
    resolution = 8 * marginals.rounding()

    def energy(values: Array) -> Array:
        return jnp.sum(values / power) - now.log_share

    def evaluate(cavities: Distribution, offset: Site) -> _Point:
        tilted = likelihood.propose(cavities)[0]
        # Up to a term that KL(q ‖ prior) cancels, this is the site's share of the evidence formula.
        own, rest = marginals.log_prob(marginals.mean), cavities.log_prob(marginals.mean)
        value = quadratic.expected_log(offset) + rest - own - tilted.log_normalizer
        magnitude = 1 + jnp.abs(own) + jnp.abs(rest) + jnp.abs(tilted.log_normalizer)
        noise = eps**0.6 * magnitude + (0 if likelihood.stationary else tilted.error)
        gradient = quadratic.displacement(marginals, tilted.matched) ** -1
        return _Point(cavities, offset, value, noise, gradient)

    def direction(point: _Point, secants: Secants) -> Site:
        room = marginals.standardize(quadratic.curvature(point.cavities)) ** _BOUNDARY
        step = secants.times(point.gradient)
        # A step that needs more room is bent along the boundary, in the metric of the Hessian.
        excess = quadratic.shortfall(step * room)
        bent, size = secants.times(excess), inner(excess, excess)
        step *= bent ** jnp.where(size > 0, size / inner(excess, bent), 0)
        return step * quadratic.shortfall(step * room)

    def iterate(last: _Search) -> _Search:
        old, step, first = last.point, last.step, last.iterations == 0
        # A site that has finished gets no cavity, on which a quadrature spends no nodes.
        cavities = trees.nan_unless(last.active, old.cavities * marginals.unstandardize(step))
        new = evaluate(cavities, old.offset * step)
        slope, rise = inner(old.gradient, step), new.value - old.value
        # Where noise hides the rise, the slopes at both ends still tell it.
        hidden = jnp.abs(rise) <= old.noise
        rise = jnp.where(hidden, (slope + inner(new.gradient, step)) / 2, rise)
        better = first | ((rise > 1e-4 * slope) & last.active & trees.finite_rows(new))
        point = trees.select(better, new, old)
        secants = last.secants.add(step, old.gradient / new.gradient, better & ~first)

        full = direction(point, secants)
        distance = inner(point.offset, point.offset)
        reach = (1 + jnp.sqrt(distance)) * lax.rsqrt(inner(full, full))
        # The top of a parabola through what is known of a step that failed.
        shorter = jnp.clip(jnp.nan_to_num(slope / (slope - rise) / 2), 0.1, 0.5)
        step = trees.select(better | last.restart, full ** jnp.minimum(reach, 1), step**shorter)

        # The energy is wanted to a small share of its distance from the fixed point's.
        wanted = eps**0.5 * jnp.minimum(distance.mean(), 1) + resolution**2
        # A search that seems to have ended has one more try, along the plain gradient.
        ended = inner(point.gradient, step) <= wanted
        flat = inner(point.gradient, point.gradient) <= wanted
        again = ended & ~flat & ~last.plain
        active = last.active & (~ended | again) & (distance < _RUNAWAY**2)
        plain = again | (last.plain & ~(better & (rise > wanted)))
        step = trees.select(again, neutral, step)
        return _Search(
            point, step, secants.forget(again), again, plain, active, last.iterations + 1
        )

    def unfinished(search: _Search) -> Array:
        undecided = search.active.any() & (energy(search.point.value) <= ceiling)
        return (search.iterations == 0) | (undecided & (search.iterations < _MOST_ITERATIONS))

    neutral, zeros = marginals.neutral(), jnp.zeros_like(resolution)
    origin = _Point(start, marginals.standardize(start / now.cavities), zeros, zeros, neutral)
    search = _Search(
        origin,
        neutral,
        Secants.empty(neutral),
        zeros > 0,
        zeros > 0,
        zeros == 0,
        jnp.zeros((), jnp.int32),
    )
    point = lax.while_loop(unfinished, iterate, search).point

    total = energy(point.value)
    bounded = (inner(point.offset, point.offset).max() < _RUNAWAY**2) & jnp.isfinite(total)
    # A search that got stuck far below its maximum would pass for a great fall of the energy.
    bounded &= (total > ceiling) | (inner(point.gradient, point.gradient).max() < _STUCK**2)
    errors = point.noise + now.rounding + resolution
    descent = trees.select(likelihood.mask, point.offset ** (-1 / power), neutral)
    return Level(
        jnp.where(bounded, total, jnp.inf), jnp.sum(errors / power), descent, point.cavities
    )
