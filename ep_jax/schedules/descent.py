"""The double loop's outer iteration: steps of the sites that lower the energy.

Each step leads downhill, and is shortened until it gains a fixed share of what its slope promises
(Armijo's rule). The energy of bounded factors is bounded below, so limit points are stationary.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ep_jax import trees
from ep_jax.engine import resolution
from ep_jax.engine.problem import Iterate, Problem
from ep_jax.engine.schedule import Move
from ep_jax.families import Site
from ep_jax.families.quadratic import displacement, inner
from ep_jax.priors.base import Conditioned
from ep_jax.schedules.direction import direction
from ep_jax.schedules.energy import Level, level
from ep_jax.schedules.secant import Secants

_SUFFICIENT = 1e-3
_MOST_TRIALS = 20
# The descent ends after this many sweeps that lower neither the energy nor the residual.
_PATIENCE = 30


class Point(NamedTuple):
    """Sites at which `q` is proper. Their cavities need not be.

    Attributes:
        factorization: `None` if the schedule has no use for it.
    """

    sites: Site
    conditioned: Conditioned
    factorization: Any
    level: Level

    @property
    def residual(self) -> Float[Array, ""]:
        """The energy's largest standardised gradient at any site. It is like a gap."""
        return jnp.sqrt(inner(self.level.descent, self.level.descent).max())

    @property
    def proper(self) -> Bool[Array, ""]:
        return self.conditioned.cavities.is_proper().all()

    @property
    def lost(self) -> Bool[Array, ""]:
        """Whether the energy is infinite, or not known yet."""
        return jnp.isinf(self.level.energy)

    @property
    def downhill(self) -> Site:
        """Minus the energy's gradient in the moments."""
        return self.conditioned.marginals.unstandardize(self.level.descent)


class Descent(NamedTuple):
    """What the outer iteration remembers.

    Attributes:
        secants: how each site's maximising cavity has moved with its marginal.
        change: of the sites, that the next sweep tries.
        radius: how far that may move `q`.
        share: what the latest sweep took of its change.
        least: the smallest residual so far.
        idle: how many sweeps in a row have brought nothing.
        rejected: how many trials the latest sweep turned down.
    """

    point: Point
    secants: Secants
    change: Site
    radius: Float[Array, ""]
    share: Float[Array, ""]
    least: Float[Array, ""]
    idle: Int[Array, ""]
    rejected: Int[Array, ""]

    @property
    def exhausted(self) -> Bool[Array, ""]:
        return self.idle >= _PATIENCE

    def move(self, iterate: Iterate) -> Move:
        """The run waits at `iterate` while a cavity is improper, as that is no valid posterior."""
        shown = self.point.proper | self.exhausted
        sites = trees.select(shown, self.point.sites, iterate.sites)
        settled = self.point.residual <= resolution.noise(iterate).max()
        settled &= self.point.proper & ~self.point.lost & (self.idle > 1)
        share = jnp.where(shown, self.share, 0)
        return Move(sites, share, self.rejected, last=self.exhausted, settled=settled)


def descent_from(sites: Site, conditioned: Conditioned, factorization: Any) -> Descent:
    """A descent that has not evaluated the energy yet, and so accepts any proper first step."""
    infinity, zero = jnp.full_like(conditioned.log_share, jnp.inf), jnp.zeros((), jnp.int32)
    one, neutral = jnp.ones_like(infinity), conditioned.cavities.neutral()
    unknown = Level(infinity, one, neutral, conditioned.cavities)
    point = Point(sites, conditioned, factorization, unknown)
    return Descent(point, Secants.empty(neutral), neutral, one, one, infinity, zero, zero)


def no_descent(problem: Problem, factorized: bool) -> Descent:
    """Zeros in the shape of a descent, with or without room for a factorisation."""

    def example() -> Descent:
        sites, power = problem.neutral(), problem.likelihood.power
        factorization = problem.structure.factorize(sites)
        conditioned = problem.structure.condition(sites, power, factorization)
        return descent_from(sites, conditioned, factorization if factorized else None)

    return trees.zeros_for(example)


def descend(
    problem: Problem, start: Descent, target: Site, wanted: Bool[ArrayLike, ""] = True
) -> Descent:
    """One step, if it is `wanted`. While there is no energy to go by, it heads for `target`."""
    old = start.point
    change = trees.select(old.lost, target / old.sites, start.change)
    new, share, size, accepted, trials = _backtrack(problem, start, change, wanted)

    # At both ends the tilted moments are the marginal's, so each site has measured its curvature.
    frame = new.conditioned.marginals
    secants = start.secants.add(
        frame.standardize(old.level.cavities / new.level.cavities),
        displacement(frame, old.conditioned.marginals),
        problem.likelihood.mask & ~old.lost,
    )
    radius = jnp.where(trials > 1, size, jnp.maximum(start.radius, 2 * size))
    radius = jnp.where(old.lost, 1, radius)
    at = new.sites, frame, new.factorization
    change = direction(problem, at, new.level.descent, secants, radius)

    # A rise within the noise is only that of the sum: the slopes have shown a fall.
    energy = jnp.minimum(jnp.where(accepted, new.level.energy, jnp.inf), old.level.energy)
    kept = None if old.factorization is None else new.factorization
    new = new._replace(level=new.level._replace(energy=energy), factorization=kept)
    point = trees.select(accepted, new, old)
    closer = ~point.lost & (point.residual < 0.9 * start.least)
    idle = jnp.where(closer | (energy < old.level.energy - old.level.noise), 0, start.idle + 1)
    # A step that fails is followed by the plain natural gradient. If that fails too, all would.
    plain = old.downhill ** (1 / jnp.maximum(old.residual, 1))
    return Descent(
        point,
        secants.forget(jnp.broadcast_to(~accepted, secants.scale.shape)),
        trees.select(accepted, change, plain),
        jnp.where(accepted, radius, start.radius),
        share=jnp.where(accepted, share, 0),
        least=jnp.where(closer, point.residual, start.least),
        idle=jnp.where(accepted | (start.share > 0), idle, _PATIENCE),
        rejected=trials - accepted,
    )


class _Trial(NamedTuple):
    """The point after `share` of a change, which has moved `q` by `size`."""

    point: Point
    share: Float[Array, ""]
    size: Float[Array, ""]
    accepted: Bool[Array, ""]
    trials: Int[Array, ""]


def _backtrack(problem: Problem, start: Descent, change: Site, wanted: ArrayLike) -> _Trial:
    old, structure, likelihood = start.point, problem.structure, problem.likelihood
    frame, (energy, noise, _, cavities) = old.conditioned.marginals, old.level

    def halve(last: _Trial) -> _Trial:
        share = last.share / 2
        sites = old.sites * change**share
        factorization = structure.factorize(sites)
        now = structure.condition(sites, likelihood.power, factorization)
        guess = trees.select(old.lost & now.cavities.is_proper(), now.cavities, cavities)
        new = Point(sites, now, factorization, level(likelihood, now, guess, energy + noise))

        # The energy's slopes at both ends of the step, from the gradients there.
        moved = displacement(frame, now.marginals)
        before, after, size = (
            inner(frame.standardize(site), moved).sum()
            for site in (old.downhill, new.downhill, change**share)
        )
        # Where noise hides the fall of the energy, those slopes or the residual still tell it.
        hidden = jnp.abs(energy - new.level.energy) <= noise
        fall = jnp.where(hidden, (before + after) / 2, energy - new.level.energy)
        accepted = fall > _SUFFICIENT * jnp.abs(before)
        accepted |= hidden & (new.residual < 0.7 * start.least)
        accepted = jnp.where(old.lost, new.proper, accepted & ~new.lost)
        return _Trial(new, share, jnp.sqrt(jnp.abs(size)), accepted, last.trials + 1)

    def unfinished(last: _Trial) -> Array:
        return ~start.exhausted & wanted & ~last.accepted & (last.trials < _MOST_TRIALS)

    blank = old._replace(factorization=trees.zeros_for(lambda: structure.factorize(old.sites)))
    two = jnp.full_like(start.radius, 2)
    return lax.while_loop(unfinished, halve, _Trial(blank, two, two, two < 0, jnp.int32(0)))
