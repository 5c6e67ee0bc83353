"""EP as the minimisation of its energy."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray

from ep_jax import trees
from ep_jax.engine.problem import Iterate, Problem
from ep_jax.engine.schedule import Iterative, Move, Record
from ep_jax.priors.base import Surrogate
from ep_jax.schedules.descent import Descent, descend, descent_from
from ep_jax.schedules.newton import newton_target


class _State(NamedTuple):
    sketch: Surrogate | None
    descent: Descent
    begun: Bool[Array, ""] | bool


class DoubleLoop(Iterative):
    """The convergent iteration: no sweep raises the EP energy, whose minima are fixed points.

    The inner loop finds, at every site, the cavity whose tilted density has the marginal's moments.
    That is a concave maximisation, and gives the energy with its gradient. The outer loop moves
    the sites downhill, by a Newton step where that lowers the energy. `post.history.energy` ends at
    minus the log evidence. If the minimum has an improper cavity, the run fails as "improper".

    A sweep costs from two to about fifteen parallel ones, and tens of `tilt`s for each of those.

    >>> prior, factor = ep.Normal(0.0, variance=1.0), ep.factors.Probit([1, 1, 0])
    >>> post = ep.infer(prior, factor, schedule=ep.schedules.DoubleLoop())
    >>> print(f"{post.history.energy[-1]:.1f} {post.log_evidence:.1f}")
    2.5 -2.5
    """

    has_start: ClassVar[bool] = True

    def init(self, problem: Problem, key: PRNGKeyArray | None, fresh: bool) -> _State:
        blank = trees.zeros_for(lambda: _descent_at(problem.evaluate(problem.neutral())))
        return _State(problem.structure.sketch() if fresh else None, blank, begun=False)

    def step(
        self, problem: Problem, iterate: Iterate, last: Record, state: _State
    ) -> tuple[Move, _State]:
        def sweep(carry: tuple[Descent, Array]) -> tuple[Descent, Array]:
            descent, repeated = carry
            point, begun = descent.point, state.begun | repeated
            at = point.sites, point.conditioned, point.factorization
            gap = jnp.where(begun, point.residual, last.gap)
            target = trees.if_any(
                point.proper, lambda: newton_target(problem, at, gap, state.sketch, begun)
            )
            return descend(problem, descent, target), jnp.array(True)

        # A hard constraint makes the energy infinite until every marginal fits inside it. The
        # first sweep goes on until then.
        descent, _ = lax.while_loop(
            lambda carry: ~carry[1] | (carry[0].point.lost & ~carry[0].exhausted),
            sweep,
            (trees.select(state.begun, state.descent, _descent_at(iterate)), jnp.array(False)),
        )
        move = descent.move(iterate)._replace(energy=descent.point.level.energy)
        return move, _State(state.sketch, descent, begun=True)


def _descent_at(iterate: Iterate) -> Descent:
    return descent_from(iterate.sites, iterate.conditioned, iterate.factorization)
