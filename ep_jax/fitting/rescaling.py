"""A second place to start, for parameters that are far from the scale of the data.

From lengthscales that are far too short the evidence is flat. From variances that are far off, the
way up leads through ratios that float32 cannot resolve. Neither remedy needs a run of EP.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ep_jax import arguments, trees
from ep_jax.constraints import positive
from ep_jax.factors import Factor
from ep_jax.fields import leaves
from ep_jax.fitting.objective import Objective, Vector
from ep_jax.priors.base import Predictive

# A lengthscale times e to this power is as good as infinite.
_VAST = 30.0


def rescaled(objective: Objective, x: Vector) -> Vector:
    """`x` with all lengthscales, and then all variances, moved together where they need it."""
    given = leaves(objective.model)
    learned = [given[place] for place, _ in objective.learned]

    def direction(name: str) -> Vector:
        chosen = [
            n.name == name and n.declaration and n.declaration.constraint is positive
            for n in learned
        ]
        return objective.flat(
            [jnp.full_like(n.value, bool(c)) for n, c in zip(learned, chosen, strict=True)]
        )

    if isinstance(objective.model[0], Predictive) and any(n.name == "lengthscale" for n in learned):
        x = _lengthened(objective, x, direction("lengthscale"))
    if any(n.name in ("variance", "scale") and isinstance(n.owner, Factor) for n in learned):
        x = _amplified(objective, x, direction("variance") + direction("scale") / 2)
    return x


def _lengthened(objective: Objective, x: Vector, direction: Vector) -> Vector:
    """If no point is correlated with any other, lengthen until most have a close neighbour."""
    mask = objective.problem(x)[0].likelihood.mask

    def closeness(shift: Array) -> Array:
        model = trees.put(objective.model, objective.values(x + shift * direction))
        prior = arguments.model(*model)[0]
        assert isinstance(prior, Predictive)
        return prior.neighbour_covariance(mask)

    def further(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # The first pass finds the limit, so that the kernel is compiled once.
        shift, limit = state[0] + 0.5, state[2]
        now = closeness(jnp.where(shift < 0, _VAST, shift))
        return shift, jnp.where(shift < 0, 0, now / limit), jnp.where(shift < 0, now, limit)

    def too_short(state: tuple[Array, Array, Array]) -> Array:
        return (state[1] < jnp.where(state[0] > 0, 0.8, 0.1)) & (state[0] < _VAST)

    zero = jnp.zeros((), x.dtype)
    return x + lax.while_loop(too_short, further, (zero - 1, zero, zero))[0] * direction


def _amplified(objective: Objective, x: Vector, direction: Vector) -> Vector:
    """The common factor on variances and squared scales that best suits each row by itself."""

    def score(shift: Array) -> Array:
        problem = objective.problem(x + shift * direction)[0]
        tilted = problem.likelihood.propose(problem.structure.marginals())[0]
        return tilted.log_normalizer.sum() / problem.likelihood.mask.sum()

    def improve(_: Array, shift: Array) -> Array:
        # For normal data the score's slope is (ratio − 1)/2, with ratio the factor still wanted.
        # Heavy tails have a gentler slope, and need more steps.
        return shift + jnp.log(jnp.maximum(1 + 2 * jax.jacfwd(score)(shift), 1e-4))

    shift = lax.fori_loop(0, 20, improve, jnp.zeros((), x.dtype))
    return x + jnp.where(jnp.abs(shift) > 2, shift, 0) * direction
