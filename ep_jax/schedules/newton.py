"""Newton steps: EP solved on a structure's surrogates."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ep_jax import trees
from ep_jax.engine.likelihood import Likelihood
from ep_jax.engine.problem import Problem
from ep_jax.engine.resolution import default_tolerance
from ep_jax.factors.base import Power
from ep_jax.families import Distribution, Site
from ep_jax.priors.base import Conditioned, Pilot, Surrogate
from ep_jax.schedules.anderson import settle

# The residual to which the sketch is solved. It is itself only about this good.
_ROUGH = 0.02


def is_exact(problem: Problem) -> bool:
    """Whether the structure is its own surrogate, so that one step can find the answer."""
    return isinstance(problem.structure, Surrogate) and problem.structure.exact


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
    likelihood, cavities, structure = problem.likelihood, at[1].cavities, problem.structure
    if is_exact(problem):
        assert isinstance(structure, Surrogate)
        goal = jnp.minimum(1e-3 * gap, default_tolerance(gap.dtype) / 3)
        pilot = structure.pilot() if sketch is not None and likelihood.log_concave else None
        if pilot is not None:
            cavities = lax.cond(begun, lambda: at[1].cavities, lambda: _piloted(likelihood, pilot))
        return settle(likelihood, structure, cavities, goal)
    if sketch is None:
        surrogate = response()
    else:
        surrogate = _Either(begun, trees.if_any(begun, response), sketch)
        goal = jnp.where(begun, goal, _ROUGH)
    return settle(likelihood, surrogate, cavities, goal)


def _piloted(likelihood: Likelihood, pilot: Pilot) -> Distribution:
    """What every row sees, given the pilot's rows."""
    few, first = likelihood.thinned(pilot.rows), pilot.structure.marginals()
    return pilot.marginals(settle(few, pilot.structure, first, jnp.asarray(_ROUGH)))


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
