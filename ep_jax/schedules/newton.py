"""Newton steps: EP solved on a structure's surrogates."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ep_jax import trees
from ep_jax.engine.problem import Problem
from ep_jax.engine.resolution import default_tolerance
from ep_jax.factors.base import Power
from ep_jax.families import Distribution, Site
from ep_jax.priors.base import Conditioned, Surrogate
from ep_jax.schedules.anderson import settle

# The residual to which the sketch is solved. It is itself only about this good.
_ROUGH = 0.02


def newton_target(
    problem: Problem,
    at: tuple[Site, Conditioned, Any],
    gap: Float[Array, ""],
    sketch: Surrogate | None,
    begun: Bool[Array, ""],
) -> Site:
    """The sites at the fixed point of the sketch, or once `begun` of the response.

    `at` is `(sites, conditioned, factorization)`, where the moments differ by `gap`.
    """

    def response() -> Surrogate:
        return problem.structure.response(*at)

    # The error of the linearisation is about the squared gap, so solving further would be wasted.
    eps = float(jnp.finfo(gap.dtype).eps)
    goal = jnp.maximum(1e-3 * jnp.minimum(gap, 1) ** 2, max(1e-8, 8 * eps))
    cavities = at[1].cavities
    if isinstance(problem.structure, Surrogate) and problem.structure.exact:
        surrogate, goal = response(), jnp.minimum(1e-3 * gap, default_tolerance(gap.dtype) / 3)
        if sketch is not None and problem.likelihood.log_concave:
            cavities = _piloted(problem, cavities, begun)
    elif sketch is None:
        surrogate = response()
    else:
        surrogate = _Either(begun, trees.if_any(begun, response), sketch)
        goal = jnp.where(begun, goal, _ROUGH)
    return settle(problem.likelihood, surrogate, cavities, goal)


def _piloted(problem: Problem, cavities: Distribution, begun: Bool[Array, ""]) -> Distribution:
    """`cavities` once `begun`. Before that, the marginals given a few rows if those will do."""
    if (pilot := problem.structure.pilot()) is None:
        return cavities

    def solved() -> Distribution:
        few, first = problem.likelihood.thinned(pilot.rows), pilot.structure.marginals()
        found = pilot.marginals(settle(few, pilot.structure, first, jnp.asarray(_ROUGH)))
        return trees.select(found.is_proper().all(), found, cavities)

    return lax.cond(begun, lambda: cavities, solved)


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
