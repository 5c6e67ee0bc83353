"""Where the double loop steps next: a truncated Newton step on the energy.

In the marginals' moments the Hessian is `C⁻¹ + (T⁻¹ − I) / α`, all standardised. `C` is the
covariance of the sites' statistics under `q`, and `T` that of each site's own under its tilted
density. A change `x` of the sites moves the moments by `C x`, so `C` is a free preconditioner.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ep_jax import trees
from ep_jax.engine.problem import Problem
from ep_jax.families import Distribution, Site
from ep_jax.families.quadratic import displacement, inner
from ep_jax.schedules.secant import Secants

_MOST_ITERATIONS = 60
_REDUCTION = 0.01


class _State(NamedTuple):
    """Conjugate gradients. Each pair is a change of the sites, with `C` times it."""

    total: tuple[Site, Site]
    search: tuple[Site, Site]
    residual: Site
    size: Float[Array, ""]
    goal: Float[Array, ""]
    iterations: Int[Array, ""]
    done: Bool[Array, ""]


def direction(
    problem: Problem,
    at: tuple[Site, Distribution, Any],
    descent: Site,
    secants: Secants,
    radius: Float[Array, ""],
) -> Site:
    """A change of the sites that leads downhill, and moves `q` by at most `radius`.

    `at` is `(sites, marginals, factorization)`, and `secants` stand for `T⁻¹`. The radius is in
    Fisher's metric. Conjugate gradients stop there, and go there along any direction of negative
    curvature (Steihaug, 1983). An iteration costs one linear response of the prior.
    """
    (sites, frame, factorization), power = at, problem.likelihood.power
    neutral, mask = frame.neutral(), problem.likelihood.mask

    def moments(change: Site) -> Site:
        moved = sites * frame.unstandardize(change)
        return displacement(
            frame, problem.structure.condition(moved, power, factorization).marginals
        )

    covariance = jax.linearize(moments, neutral)[1]

    def dot(first: Site, second: Site) -> Array:
        return inner(first, second).sum()

    def plus(first: Any, share: Array | float, second: Any) -> Any:
        return jax.tree.map(lambda a, b: a + share * b, first, second)

    def iterate(last: _State) -> _State:
        residual = last.residual, covariance(last.residual)
        size = dot(*residual)
        goal = jnp.where(last.iterations == 0, _REDUCTION**2 * size, last.goal)
        search = plus(residual, size / last.size, last.search)
        own = (secants.times(search[1]) / search[1]) ** (1 / power)
        product = search[0] * trees.select(mask, own, neutral)
        bend = dot(product, search[1])

        a, b, c = dot(*search), dot(last.total[0], search[1]), dot(*last.total) - radius**2
        edge = (jnp.sqrt(b * b - a * c) - b) / a
        inside = size < edge * bend
        share = jnp.where(inside, size / bend, edge)
        # What is left hardly moves `q`, so it is taken whole. It is all that tells apart the sites
        # of one variable.
        solved = ~(size > goal)
        total = trees.select(solved, plus(last.total, 1, residual), plus(last.total, share, search))
        rest = plus(last.residual, -share, product)
        return _State(total, search, rest, size, goal, last.iterations + 1, solved | ~inside)

    infinity, nothing = jnp.full_like(radius, jnp.inf), (neutral, neutral)
    start = _State(nothing, nothing, descent, infinity, infinity, jnp.int32(0), radius < 0)
    end = lax.while_loop(lambda s: ~s.done & (s.iterations < _MOST_ITERATIONS), iterate, start)
    return frame.unstandardize(end.total[0])
