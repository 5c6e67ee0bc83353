"""Assumed density filtering."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ep_jax.engine.problem import Problem
from ep_jax.engine.schedule import OnePass
from ep_jax.families import Site
from ep_jax.schedules.visit import visit


class ADF(OnePass):
    """Assumed density filtering: each site once, in order, at the cost of one sequential sweep.

    The answer depends on the order. The evidence is the product of each row's predictive density
    given the rows before it. A run ends as "completed", and `converged` is False. A weight
    is a power of its factor here.

    >>> factor = ep.factors.Probit([1, 1])
    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), factor, schedule=ep.schedules.ADF())
    >>> print(post.status, f"{jnp.exp(post.log_evidence):.3f}")
    completed 0.334
    """

    def run(self, problem: Problem) -> tuple[Site, Float[Array, " n"]]:
        order = jnp.arange(problem.likelihood.size)
        tracker = problem.structure.tracker(None)
        visited = visit(problem.likelihood.untied(), tracker, problem.neutral(), order, 1, 1.0)
        return visited.sites, visited.log_normalizers
