"""EP as the minimisation of its energy."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox.internal as eqxi
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray

from ep_jax import trees
from ep_jax.engine.problem import Iterate, Problem
from ep_jax.engine.schedule import Iterative, Move, Record
from ep_jax.factors.base import Factor, Power
from ep_jax.families import Site
from ep_jax.priors.base import Prior, Surrogate
from ep_jax.schedules.descent import Descent, descend, descent_from, no_descent
from ep_jax.schedules.newton import newton_target
from ep_jax.schedules.sequential import sequential_move

_NEWTON_STARTS = 3


class _State(NamedTuple):
    sketch: Surrogate | None
    descent: Descent
    begun: Bool[Array, ""] | bool
    detoured: Bool[Array, ""] | bool = False


class DoubleLoop(Iterative):
    """The convergent iteration: no sweep raises the EP energy, whose minima are fixed points.

    The inner loop finds, at every site, the cavity whose tilted density has the marginal's moments.
    That is a concave maximisation, and gives the energy with its gradient. The outer loop moves
    the sites downhill, by truncated Newton steps with a line search. `post.history.energy` ends at
    minus the log evidence. If the minimum has an improper cavity, the run fails as "improper".

    A sweep costs about four parallel ones, and ten more `tilt`s of each site.

    >>> prior, factor = ep.Normal(0.0, variance=1.0), ep.factors.Probit([1, 1, 0])
    >>> post = ep.infer(prior, factor, schedule=ep.schedules.DoubleLoop())
    >>> print(f"{post.history.energy[-1]:.1f} {post.log_evidence:.1f}")
    2.5 -2.5
    """

    has_start: ClassVar[bool] = True

    def problem(self, prior: Prior, factors: tuple[Factor, ...], power: Power) -> Problem:
        return Problem(prior, factors, power, any_sites=True)

    def init(self, problem: Problem, key: PRNGKeyArray | None, fresh: bool) -> _State:
        sketch = problem.structure.sketch() if fresh else None
        return _State(sketch, no_descent(problem, factorized=True), begun=False)

    def step(
        self, problem: Problem, iterate: Iterate, last: Record, state: _State
    ) -> tuple[Move, _State]:
        start = trees.select(state.begun, state.descent, descent_from(*iterate.at))
        # A hard constraint puts a wall round the energy, at which a descent can stall. It then
        # looks for a lower point from there as it looked for its start, or else stays where it is.
        detour = (start.share == 0) & ~start.point.lost & ~jnp.asarray(state.detoured)

        def sweep(carry: tuple[Descent, Array]) -> tuple[Descent, Array]:
            before, repeated = carry
            target = _start(problem, before, state.sketch, state.begun | repeated)
            after = descend(problem, before, target)
            higher = after.point.level.energy > start.point.level.energy
            return trees.select(higher, _lost(after, before.idle + 1), after), jnp.array(True)

        # The energy is infinite until every marginal fits inside the constraints, so the first
        # sweep goes on until then.
        descent, _ = lax.while_loop(
            lambda carry: ~carry[1] | (carry[0].point.lost & ~carry[0].exhausted),
            sweep,
            (trees.select(detour, _lost(start, 0 * start.idle), start), jnp.array(False)),
        )
        in_vain = detour & descent.point.lost
        descent = trees.select(in_vain, start, descent)
        move = descent.move(iterate)._replace(energy=descent.point.level.energy)
        return move, _State(state.sketch, descent, begun=True, detoured=in_vain)


def _lost(descent: Descent, tries: Array) -> Descent:
    """The same sites with their energy forgotten, after that many tries to find one."""
    level = descent.point.level._replace(energy=jnp.full_like(descent.radius, jnp.inf))
    return descent._replace(point=descent.point._replace(level=level), idle=tries)


def _start(problem: Problem, descent: Descent, sketch: Surrogate | None, begun: Array) -> Site:
    """Where to look next for a finite energy.

    Newton steps come first. Many tied constraints can make those run away, so after a few it goes
    back to the prior and takes the sites in turn, each of which moves its marginal inside it.
    """
    point, tries = descent.point, descent.idle
    at, order = point[:3], jnp.arange(problem.likelihood.size)
    gap = jnp.ones_like(descent.radius)

    def when(wanted: Array, compute: Callable[[], Site], otherwise: Site) -> Site:
        found = lax.cond(eqxi.unvmap_any(point.lost & wanted), compute, lambda: otherwise)
        return trees.select(wanted, found, otherwise)

    early, late = tries < _NEWTON_STARTS, tries > _NEWTON_STARTS
    sites = when(early, lambda: newton_target(problem, at, gap, sketch, begun), problem.neutral())
    return when(late, lambda: sequential_move(problem, at, order, 1, 1.0).sites, sites)
