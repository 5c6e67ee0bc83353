"""Sites in turn."""

import operator
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ep_jax import constraints
from ep_jax.engine.problem import Iterate, Problem
from ep_jax.engine.schedule import Iterative, Move, Record
from ep_jax.families import Site
from ep_jax.fields import Rule, field
from ep_jax.inputs import Numbers
from ep_jax.priors.base import Conditioned
from ep_jax.schedules.visit import visit

_NAMED_ORDERS = ("forward", "reverse", "random")


class Sequential(Iterative):
    """Each site sees the updates of those before it. A sweep costs a few times a parallel one.

    Args:
        order: `"forward"`, `"reverse"`, a permutation of the sites, or `"random"` for a new
            order in each sweep, drawn from `infer`'s `key`.
        block: how many sites are updated together.
        step_size: the share of each proposed change that is taken.

    >>> schedule = ep.schedules.Sequential(order=[1, 0])
    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Probit([1, 1]), schedule=schedule)
    >>> print(post.status)
    converged
    """

    permutation: Float[Array, " n"] | None = field("data", rank=1, default=None, kw_only=True)
    step_size: Float[Array, ""] = field("data", constraint=constraints.share)
    order: str | None = eqx.field(static=True, kw_only=True)
    block: int = eqx.field(static=True, kw_only=True)

    def __init__(self, order: Any = "forward", block: int = 1, step_size: Numbers = 1.0) -> None:
        order = "forward" if order is None else order
        if isinstance(order, str) and order not in _NAMED_ORDERS:
            raise ValueError(f"Sequential: order must be a permutation or one of {_NAMED_ORDERS}")
        if operator.index(block) < 1:
            raise ValueError(f"Sequential: block must be at least 1, but is {block}")
        self.order, self.permutation = (order, None) if isinstance(order, str) else (None, order)
        self.block = operator.index(block)
        self.step_size = step_size

    def relations(self) -> Iterator[Rule]:
        if self.permutation is not None:
            xp = self.permutation.__array_namespace__()
            complete = xp.all(xp.sort(self.permutation) == xp.arange(len(self.permutation)))
            yield Rule("permutation", "an order that lists each site once", complete)

    def init(self, problem: Problem, key: PRNGKeyArray | None, fresh: bool) -> PRNGKeyArray | None:
        size = problem.likelihood.size
        if self.permutation is not None and len(self.permutation) != size:
            raise ValueError(f"Sequential: order has {len(self.permutation)} of the {size} sites")
        if self.order == "random" and key is None:
            raise ValueError('Sequential(order="random") needs key=, such as jax.random.key(0)')
        return key

    def step(
        self, problem: Problem, iterate: Iterate, last: Record, state: PRNGKeyArray | None
    ) -> tuple[Move, PRNGKeyArray | None]:
        order = jnp.arange(problem.likelihood.size)
        if self.permutation is not None:
            order = self.permutation.astype(order.dtype)
        elif self.order == "reverse":
            order = order[::-1]
        elif self.order == "random" and state is not None:
            state, key = jax.random.split(state)
            order = jax.random.permutation(key, order)
        return sequential_move(problem, iterate.at, order, self.block, self.step_size), state


def sequential_move(
    problem: Problem,
    at: tuple[Site, Conditioned, Any],
    order: Int[Array, " n"],
    block: int,
    step_size: ArrayLike,
) -> Move:
    """A sweep from `at`, which is `(sites, conditioned, factorization)`."""
    visited = visit(
        problem.likelihood, problem.structure.tracker(at), at[0], order, block, step_size
    )
    return Move(visited.sites, jnp.asarray(step_size), visited.shortened.sum(dtype=jnp.int32))
