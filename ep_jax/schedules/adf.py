"""Assumed density filtering."""

import operator

import equinox as eqx
import jax.numpy as jnp

from ep_jax.engine.problem import Problem
from ep_jax.engine.schedule import OnePass, Passed
from ep_jax.priors.filter import Filtered, FilterTracker
from ep_jax.schedules.stream import stream
from ep_jax.schedules.visit import visit


class ADF(OnePass):
    """Assumed density filtering: each site once, in order, at the cost of one sequential sweep.

    The answer depends on the order. The evidence is the product of each row's predictive density
    given the rows before it. A run ends as "completed", and `converged` is False. A weight
    is a power of its factor here.

    Under a structured `ep.Linear`, `q` is projected back onto the structure after every row. With
    `structure="diagonal"` a sparse row then costs its non-zeros.

    Args:
        block: for such a prior, how many rows' moments are found together. They are found again
            until each was at nearly its own cavity. The default is 1, which is exact, except that
            a factor with no closed form takes 256 beyond 131,072 rows.

    >>> factor = ep.factors.Probit([1, 1])
    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), factor, schedule=ep.schedules.ADF())
    >>> print(post.status, f"{jnp.exp(post.log_evidence):.3f}")
    completed 0.334
    """

    block: int | None = eqx.field(static=True)

    def __init__(self, block: int | None = None) -> None:
        if block is not None and operator.index(block) < 1:
            raise ValueError(f"ADF: block must be at least 1, but is {block}")
        self.block = None if block is None else operator.index(block)

    def run(self, problem: Problem) -> Passed:
        likelihood, tracker = problem.likelihood.untied(), problem.structure.tracker(None)
        if not isinstance(tracker, FilterTracker):
            order = jnp.arange(likelihood.size)
            sites, log_normalizers, _ = visit(likelihood, tracker, problem.neutral(), order, 1, 1.0)
            return Passed(sites, log_normalizers, problem.structure.factorize(sites))
        weights, found = stream(tracker.weights, tracker.rows, likelihood, block=self.block)
        absorbed, sites, log_normalizers = found
        return Passed(sites, log_normalizers, Filtered(weights, absorbed), absorbed)
