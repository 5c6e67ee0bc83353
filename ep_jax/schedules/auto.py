"""The default schedule."""

from typing import Any, ClassVar, NamedTuple

import equinox.internal as eqxi
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ep_jax import trees
from ep_jax.engine.problem import Iterate, Problem
from ep_jax.engine.schedule import Iterative, Move, Record
from ep_jax.engine.step import damp
from ep_jax.factors.base import Power
from ep_jax.families import Distribution, Site
from ep_jax.priors.base import Surrogate
from ep_jax.schedules.anderson import settle
from ep_jax.schedules.sequential import sequential_move

# The residual to which the sketch is solved. It is itself only about this good.
_ROUGH = 0.02
# Newton steps need not lower the gap every time. They are shortened once it has not fallen for
# `_GRACE` sweeps, and given up after `_PATIENCE`.
_GRACE = 3
_PATIENCE = 10
_LEAST_STEP = 1 / 8
_CAUTIOUS_STEP = 0.5
# A run that is stuck starts again from the prior if its gap is larger than this.
_ASTRAY = 0.05


class _State(NamedTuple):
    """What the default schedule remembers.

    Attributes:
        sketching: whether the next step is taken on the sketch.
        warm: whether the run still builds on the caller's sites, or `None` if it had none.
    """

    sketch: Surrogate | None
    sketching: Bool[Array, ""] | bool
    warm: Bool[Array, ""] | bool | None
    least_gap: Float[Array, ""] | float = jnp.inf
    stalls: Int[Array, ""] | int = 0
    step_size: Float[Array, ""] | float = 1.0
    cautious: Bool[Array, ""] | bool = False


class Auto(Iterative):
    """The default: Newton steps from a cheap start, and damped sweeps if those make no progress.

    The first sweep solves EP on a sketch of the prior. Each later one solves it on cavities that
    are linearised around the latest exact ones, which squares the gap. Three to five sweeps are
    usual. Steps are halved while the gap does not fall. If that does not help, it drops the
    caller's `init`, and then turns to `Sequential(step_size=0.5)`, unless the prior is dense and
    every factor log-concave.

    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Probit([1, 1, 0]))
    >>> print(post.status)
    converged
    """

    has_start: ClassVar[bool] = True

    def init(self, problem: Problem, key: PRNGKeyArray | None, fresh: bool) -> _State:
        sketch = problem.structure.sketch() if fresh or _may_jam(problem) else None
        return _State(sketch, sketching=fresh, warm=None if fresh else True)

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

        def newton() -> Move:
            target = _solve_surrogate(problem, iterate, gap, state)
            return Move(damp(iterate.sites, target, step_size), step_size, jnp.int32(0))

        def sequential() -> Move:
            order, share = (
                jnp.arange(problem.likelihood.size),
                jnp.asarray(_CAUTIOUS_STEP, gap.dtype),
            )
            return sequential_move(problem, iterate, order, 1, share)

        if _may_jam(problem):
            moves = trees.if_any(cautious, sequential), trees.if_any(~cautious, newton)
            move, restart = trees.select(cautious, *moves), astray
        else:
            move, restart = newton(), afresh
        after = _State(
            state.sketch,
            sketching=afresh & (state.sketch is not None),
            warm=None if state.warm is None else state.warm & ~afresh,
            least_gap=jnp.where(afresh, jnp.inf, jnp.minimum(gap, state.least_gap)),
            stalls=stalls,
            step_size=jnp.where(afresh, 1, step_size),
            cautious=cautious,
        )
        return move._replace(sites=trees.select(restart, problem.neutral(), move.sites)), after


def _may_jam(problem: Problem) -> bool:
    """Whether the sequential fallback is worth its time to compile."""
    return not (problem.likelihood.log_concave and problem.structure.costly)


def _solve_surrogate(problem: Problem, iterate: Iterate, gap: Array, state: _State) -> Site:
    """The sites at the fixed point of a surrogate: the sketch at first, and then the response."""

    def response() -> Surrogate:
        return problem.structure.response(iterate.sites, iterate.conditioned, iterate.factorization)

    # The error of the linearisation is about the squared gap, so solving further would be wasted.
    eps = float(jnp.finfo(gap.dtype).eps)
    goal = jnp.maximum(1e-3 * jnp.minimum(gap, 1) ** 2, max(1e-8, 8 * eps))
    if state.sketch is None:
        surrogate = response()
    else:
        # Fresh runs in a batch all leave the sketch together, so only one branch need run.
        begun = ~jnp.asarray(state.sketching)
        begun = eqxi.unvmap_any(begun) if state.warm is None else begun
        surrogate = _Either(begun, trees.if_any(begun, response), state.sketch)
        goal = jnp.where(begun, goal, _ROUGH)
    return settle(problem.likelihood, surrogate, iterate.conditioned.cavities, goal)


class _Either(Surrogate):
    """One of two surrogates, so that the iteration on them is compiled once."""

    takes_first: Bool[Array, ""]
    first: Surrogate
    second: Surrogate

    def cavities(self, sites: Any, marginals: Any, power: Power) -> Distribution:
        return lax.cond(
            self.takes_first,
            lambda: self.first.cavities(sites, marginals, power),
            lambda: self.second.cavities(sites, marginals, power),
        )
