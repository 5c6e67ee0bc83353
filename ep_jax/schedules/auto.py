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
# Cautious sweeps start again from the prior if Newton steps left a larger gap than this.
_ASTRAY = 0.1


class _State(NamedTuple):
    sketch: Surrogate | None
    least_gap: Float[Array, ""] | float
    stalls: Int[Array, ""] | int
    step_size: Float[Array, ""] | float
    cautious: Bool[Array, ""] | bool


class Auto(Iterative):
    """The default: Newton steps from a cheap start, and damped sweeps if those make no progress.

    The first sweep solves EP on a sketch of the prior. Each later one solves it on cavities that
    are linearised around the latest exact ones, which squares the gap. Three to five sweeps are
    usual. Steps are halved while the gap does not fall. If that does not help, it turns to
    `Sequential(step_size=0.5)`, unless the prior is dense and every factor log-concave.

    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Probit([1, 1, 0]))
    >>> print(post.status)
    converged
    """

    has_start: ClassVar[bool] = True

    def init(self, problem: Problem, key: PRNGKeyArray | None, fresh: bool) -> _State:
        return _State(problem.structure.sketch() if fresh else None, jnp.inf, 0, 1.0, False)

    def step(
        self, problem: Problem, iterate: Iterate, last: Record, state: _State
    ) -> tuple[Move, _State]:
        progressed = last.gap <= 0.9 * state.least_gap
        stalls = jnp.where(progressed, 0, state.stalls + 1)
        step_size = state.step_size * jnp.where(progressed, 2, jnp.where(stalls < _GRACE, 1, 0.5))
        step_size = jnp.clip(step_size, _LEAST_STEP, 1)
        jammed = (last.step_size == 0) & (last.shortened > 0)
        cautious = state.cautious | jammed | (stalls >= _PATIENCE)
        least_gap = jnp.minimum(last.gap, state.least_gap)
        after = _State(state.sketch, least_gap, stalls, step_size, cautious)

        def newton() -> Move:
            target = _solve_surrogate(problem, iterate, last, state.sketch)
            return Move(damp(iterate.sites, target, step_size), step_size, jnp.int32(0))

        # Sequential sweeps converge where parallel steps jam, but are slow to compile.
        if problem.likelihood.log_concave and problem.structure.costly:
            return newton(), after

        def sequential() -> Move:
            order = jnp.arange(problem.likelihood.size)
            move = sequential_move(
                problem, iterate, order, 1, jnp.full_like(step_size, _CAUTIOUS_STEP)
            )
            restart = ~state.cautious & (last.gap > _ASTRAY)
            return move._replace(sites=trees.select(restart, problem.neutral(), move.sites))

        moves = trees.if_any(cautious, sequential), trees.if_any(~cautious, newton)
        return trees.select(cautious, *moves), after


def _solve_surrogate(
    problem: Problem, iterate: Iterate, last: Record, sketch: Surrogate | None
) -> Site:
    """The sites at the fixed point of a surrogate: the sketch at first, and then the response."""

    def response() -> Surrogate:
        return problem.structure.response(iterate.sites, iterate.conditioned, iterate.factorization)

    # The error of the linearisation is about the squared gap, so solving further would be wasted.
    eps = jnp.finfo(last.gap.dtype).eps
    goal = jnp.maximum(1e-3 * jnp.minimum(last.gap, 1) ** 2, max(1e-8, 8 * float(eps)))
    if sketch is None:
        surrogate = response()
    else:
        begun = eqxi.unvmap_any(last.gap < jnp.inf)
        surrogate = _Either(begun, trees.if_any(begun, response), sketch)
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
