"""All sites at once."""

from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import constraints
from ep_jax.engine.problem import Iterate, Problem
from ep_jax.engine.schedule import Iterative, Move, Record
from ep_jax.engine.step import damp
from ep_jax.fields import field
from ep_jax.inputs import Numbers


class Parallel(Iterative):
    """Every site takes the share `step_size` of its update, all from the same `q`.

    A sweep costs one `condition`. Strongly coupled sites overshoot together, and then need a
    smaller step.

    >>> schedule = ep.schedules.Parallel(step_size=0.5)
    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Probit([1, 1]), schedule=schedule)
    >>> print(post.status, post.history.step_size[0])
    converged 0.5
    """

    step_size: Float[Array, ""] = field("data", constraint=constraints.share)

    def __init__(self, step_size: Numbers = 1.0) -> None:
        self.step_size = step_size

    def init(self, problem: Problem, key: PRNGKeyArray | None, fresh: bool) -> None:
        return None

    def step(
        self, problem: Problem, iterate: Iterate, last: Record, state: None
    ) -> tuple[Move, None]:
        return Move(damp(iterate.sites, iterate.proposals, self.step_size), self.step_size), None
