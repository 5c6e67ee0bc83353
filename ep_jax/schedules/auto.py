"""The default schedule."""

from typing import ClassVar, NamedTuple

import equinox.internal as eqxi
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ep_jax import trees
from ep_jax.engine.problem import Iterate, Problem
from ep_jax.engine.schedule import Iterative, Move, Record
from ep_jax.engine.step import damp
from ep_jax.families import Site
from ep_jax.priors.base import Surrogate
from ep_jax.schedules.descent import Descent, descend, descent_from, no_descent
from ep_jax.schedules.newton import is_exact, newton_target
from ep_jax.schedules.sequential import sequential_move

# Newton steps need not lower the gap every time. They are shortened once it has not fallen for
# `_GRACE` sweeps, and given up after `_PATIENCE`.
_GRACE = 3
_PATIENCE = 5
_LEAST_STEP = 1 / 8
_CAUTIOUS_STEP = 0.5
# A run that is stuck starts again from the prior if its gap is larger than this.
_ASTRAY = 0.05


class _State(NamedTuple):
    """What the default schedule remembers.

    Attributes:
        sketching: whether the next step is taken on the sketch.
        warm: whether the run still builds on the caller's sites, or `None` if it had none.
        descent: the double loop's state, or `None` where that is not compiled.
        cautious: whether the fallback takes the next step.
        descending: whether it took the last one.
        in_turn: whether it has given up, and sequential sweeps have taken over.
    """

    sketch: Surrogate | None
    sketching: Bool[Array, ""] | bool
    warm: Bool[Array, ""] | bool | None
    descent: Descent | None
    least_gap: Float[Array, ""] | float = jnp.inf
    stalls: Int[Array, ""] | int = 0
    step_size: Float[Array, ""] | float = 1.0
    cautious: Bool[Array, ""] | bool = False
    descending: Bool[Array, ""] | bool = False
    in_turn: Bool[Array, ""] | bool = False


class Auto(Iterative):
    """The default: Newton steps from a cheap start, and the double loop if those make no progress.

    The first sweep solves EP on a sketch of the prior. Each later one solves it on cavities that
    are linearised around the latest exact ones, which squares the gap. Three to five sweeps are
    usual. Steps are halved while the gap does not fall. If that does not help, it drops the
    caller's `init`, and then turns to the steps of `DoubleLoop`. Log-concave factors turn to
    `Sequential(step_size=0.5)` on a shared variable, and elsewhere need no fallback. Hard
    constraints in weight space turn to it too, if need be after the double loop.

    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Probit([1, 1, 0]))
    >>> print(post.status)
    converged
    """

    has_start: ClassVar[bool] = True

    def init(self, problem: Problem, key: PRNGKeyArray | None, fresh: bool) -> _State:
        sketch = problem.structure.sketch() if fresh or _may_jam(problem) else None
        descent = None if problem.likelihood.log_concave else no_descent(problem, factorized=False)
        return _State(sketch, fresh, None if fresh else True, descent)

    def step(
        self, problem: Problem, iterate: Iterate, last: Record, state: _State
    ) -> tuple[Move, _State]:
        gap = jnp.where(state.sketching, jnp.inf, last.gap)
        progressed = gap <= 0.9 * state.least_gap
        stalls = jnp.where(progressed, 0, state.stalls + 1)
        step_size = state.step_size * jnp.where(progressed, 2, jnp.where(stalls < _GRACE, 1, 0.5))
        step_size = jnp.clip(step_size, _LEAST_STEP, 1)
        stuck = (stalls >= _PATIENCE) | ((last.step_size == 0) & (last.shortened > 0))
        astray = stuck & ~jnp.asarray(state.cautious) & (gap > _ASTRAY)
        afresh = astray & (False if state.warm is None else state.warm)
        cautious = state.cautious | (stuck & ~afresh)

        begun = ~jnp.asarray(state.sketching)
        if state.warm is None and state.descent is None:
            # Such runs in a batch all leave the sketch together, so only one branch need run.
            begun = eqxi.unvmap_any(begun)

        def solve() -> Site:
            return newton_target(problem, iterate.at, gap, state.sketch, begun)

        def sequential() -> Move:
            order, step = jnp.arange(problem.likelihood.size), jnp.full_like(gap, _CAUTIOUS_STEP)
            move = sequential_move(problem, iterate.at, order, 1, step)
            return move._replace(energy=jnp.full_like(gap, jnp.nan))

        descent, restart, in_turn = state.descent, astray, state.in_turn
        if descent is not None:
            new = descent_from(iterate.sites, iterate.conditioned, None)
            start, wanted = trees.select(state.descending, descent, new), state.cautious
            wanted &= ~jnp.asarray(in_turn)
            target = lax.cond(eqxi.unvmap_any(start.point.lost), solve, lambda: iterate.sites)
            target = damp(iterate.sites, target, jnp.where(state.sketching, 1, step_size))
            descent = lax.cond(
                eqxi.unvmap_any(jnp.asarray(wanted)),
                lambda: descend(problem, start, target, wanted),
                lambda: start,
            )
            move = trees.select(wanted, descent.move(iterate), Move(target, step_size))
            if _is_hard(problem):
                # Many equal hard constraints stall the double loop, and yield to sites in turn.
                move = trees.select(state.in_turn, trees.if_any(state.in_turn, sequential), move)
                in_turn = state.in_turn | (move.last & (gap > _ASTRAY))
                move = move._replace(last=move.last & ~in_turn)
        elif _may_jam(problem):
            newton = Move(damp(iterate.sites, trees.if_any(~cautious, solve), step_size), step_size)
            move = trees.select(cautious, trees.if_any(cautious, sequential), newton)
        else:
            move, restart = Move(damp(iterate.sites, solve(), step_size), step_size), afresh
        after = _State(
            state.sketch,
            sketching=(afresh if descent is None else restart) & (state.sketch is not None),
            warm=None if state.warm is None else state.warm & ~afresh,
            descent=descent,
            least_gap=jnp.where(afresh, jnp.inf, jnp.minimum(gap, state.least_gap)),
            stalls=stalls,
            step_size=jnp.where(afresh, 1, step_size),
            cautious=cautious,
            descending=state.cautious,
            in_turn=in_turn,
        )
        return move._replace(sites=trees.select(restart, problem.neutral(), move.sites)), after


def _may_jam(problem: Problem) -> bool:
    """Whether a fallback is worth its time to compile."""
    return _is_hard(problem) or not (problem.likelihood.log_concave and problem.structure.costly)


def _is_hard(problem: Problem) -> bool:
    return is_exact(problem) and problem.likelihood.hard
