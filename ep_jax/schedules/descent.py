"""The double loop's outer iteration: steps of the sites that lower the energy.

A sweep tries a Newton step first. Unless that has cut the residual by a fixed share, steps along
the natural gradient follow, each shortened until it gains a fixed share of what its slope promises.
So either the residual falls geometrically, or the run is a descent with Armijo's rule, whose limit
points are stationary.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ep_jax import trees
from ep_jax.engine.problem import Iterate, Problem
from ep_jax.engine.schedule import Move
from ep_jax.families import Site
from ep_jax.families.quadratic import displacement, inner
from ep_jax.priors.base import Conditioned
from ep_jax.schedules.energy import Level, level

_SUFFICIENT = 1e-3
_CLOSER = 0.7
_GRADIENT_STEPS = 5
# How often a step is halved before it is given up.
_NEWTON_HALVINGS = 2
_HALVINGS = 25
# The descent ends after this many sweeps that lower neither the energy nor the residual.
_PATIENCE = 12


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
        """The largest standardised change that a full step would make. It is like a gap."""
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
        """The change of the sites that a full step along the natural gradient makes."""
        return self.conditioned.marginals.unstandardize(self.level.descent)


class Descent(NamedTuple):
    """What the outer iteration remembers.

    Attributes:
        length: the share of the natural gradient that the next step tries.
        share: what the latest step took of its own full length.
        least: the smallest residual so far.
        idle: how many sweeps in a row have brought nothing.
        rejected: how many trials the latest sweep turned down.
    """

    point: Point
    length: Float[Array, ""]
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
        return Move(sites, jnp.where(shown, self.share, 0), self.rejected, last=self.exhausted)


def descent_from(sites: Site, conditioned: Conditioned, factorization: Any) -> Descent:
    """A descent that has not evaluated the energy yet, and so accepts any proper first step."""
    infinity, zero = jnp.full_like(conditioned.log_share, jnp.inf), jnp.zeros((), jnp.int32)
    one, cavities = jnp.ones_like(infinity), conditioned.cavities
    unknown = Level(infinity, one, cavities.neutral(), cavities)
    point = Point(sites, conditioned, factorization, unknown)
    return Descent(point, one / 2, one, infinity, zero, zero)


class _Sweep(NamedTuple):
    descent: Descent
    newton: Bool[Array, ""]
    halvings: Int[Array, ""]
    steps: Int[Array, ""]
    done: Bool[Array, ""]


def descend(
    problem: Problem, start: Descent, target: Site, wanted: Bool[ArrayLike, ""] = True
) -> Descent:
    """One sweep, if it is `wanted`. The Newton step's `target` counts only at a proper point."""
    towards = target / start.point.sites
    # With no energy to judge them by, full steps could go round in circles.
    first_share = jnp.where(start.point.lost & (start.idle > 0), 0.5, 1)

    def trial(last: _Sweep) -> _Sweep:
        state, newton = last.descent, last.newton
        old = state.point
        share = jnp.where(newton, first_share, state.length) * 0.5**last.halvings
        share = share.astype(state.length.dtype)
        change = trees.select(newton, towards, old.downhill) ** share
        new = _evaluate(problem, old, change, newton)

        # The energy's slopes at both ends of the step, in the moments, from the gradients there.
        frame = old.conditioned.marginals
        moved = displacement(frame, new.conditioned.marginals)
        before, after, size = (
            inner(frame.standardize(site), moved).sum()
            for site in (old.downhill, new.downhill, change)
        )
        # Where rounding hides the fall of the energy, those slopes or the residual still tell it.
        fall = old.level.energy - new.level.energy
        hidden, closer = jnp.abs(fall) <= old.level.noise, new.residual < _CLOSER * state.least
        enough = jnp.where(hidden, (before + after) / 2, fall) >= _SUFFICIENT * jnp.abs(before)
        accept = jnp.where(newton, jnp.where(hidden, closer, fall > 0), enough) & ~new.lost
        accept = jnp.where(old.lost, new.proper, accept)

        energy = jnp.minimum(new.level.energy, old.level.energy)
        point = trees.select(accept, new._replace(level=new.level._replace(energy=energy)), old)
        # The length that would have been best for this step (Barzilai and Borwein, 1988).
        spectral = jnp.where(before > after, size / (before - after), 2 * share)
        stepped = accept & ~newton
        state = state._replace(
            point=point,
            length=jnp.where(stepped, jnp.clip(spectral, share / 10, 100), state.length),
            share=jnp.where(accept, share, state.share),
            least=jnp.where(point.lost, state.least, jnp.minimum(state.least, point.residual)),
            rejected=state.rejected + ~accept,
        )

        again = newton & ~accept & (old.lost | (last.halvings < _NEWTON_HALVINGS))
        halvings = jnp.where(accept | (newton & ~again), 0, last.halvings + 1)
        steps = last.steps + stepped
        done = (accept & newton & (closer | old.lost)) | (steps >= _GRADIENT_STEPS)
        return _Sweep(state, again, halvings, steps, done | (halvings > _HALVINGS))

    zero = jnp.zeros((), jnp.int32)
    fresh = start._replace(share=jnp.zeros_like(start.share), rejected=zero)
    first = _Sweep(fresh, start.point.proper, zero, zero, start.exhausted | ~jnp.asarray(wanted))
    end = lax.while_loop(lambda sweep: ~sweep.done, trial, first).descent

    gained = end.point.level.energy < start.point.level.energy - start.point.level.noise
    idle = jnp.where(gained | (end.least < 0.9 * start.least), 0, start.idle + 1)
    # A sweep that found no step would only be repeated.
    return end._replace(idle=jnp.where(end.share == 0, _PATIENCE, idle))


def _evaluate(problem: Problem, old: Point, change: Site, newton: Bool[Array, ""]) -> Point:
    sites = old.sites * change
    factorization = problem.structure.factorize(sites)
    now = problem.structure.condition(sites, problem.likelihood.power, factorization)
    # A Newton step should end near a fixed point, where the maxima are at the true cavities.
    guess = trees.select(newton & now.cavities.is_proper(), now.cavities, old.level.cavities)
    found = level(problem.likelihood, now, guess, old.level.energy + old.level.noise)
    return Point(sites, now, None if old.factorization is None else factorization, found)
