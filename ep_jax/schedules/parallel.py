"""All sites at once."""

from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import constraints
from ep_jax.engine.problem import Iterate, Problem
from ep_jax.engine.schedule import Iterative, Move, Record
from ep_jax.engine.step import damp
from ep_jax.factors.base import Factor, Power
from ep_jax.fields import field
from ep_jax.inputs import Numbers
from ep_jax.priors.base import Prior


class Parallel(Iterative):
    """Every site takes the share `step_size` of its update, all from the same `q`.

    A sweep costs one `condition`. Strongly coupled sites overshoot together, and then need a
    smaller step.

    Args:
        step_size: the share of each proposed change that is taken.
        min_precision: makes this constrained EP. A site whose precision, or an eigenvalue of it,
            would be lower is held there, and matches only its tilted mean. At 0 or more no cavity
            can be improper. The answer is not EP's if `post.held`, which counts such sites, is
            above 0.

    >>> schedule = ep.schedules.Parallel(step_size=0.5)
    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Probit([1, 1]), schedule=schedule)
    >>> print(post.status, post.history.step_size[0])
    converged 0.5
    >>> schedule = ep.schedules.Parallel(min_precision=0.0)
    >>> factor = ep.factors.Step([1], flip=0.05)
    >>> post = ep.infer(ep.Normal(-1.5, variance=1.0), factor, schedule=schedule)
    >>> print(post.held, f"{post.variance:.1f}")
    1 1.0
    """

    step_size: Float[Array, ""] = field("data", constraint=constraints.share)
    min_precision: Float[Array, ""] | None = field("data", default=None)

    def __init__(self, step_size: Numbers = 1.0, min_precision: Numbers = None) -> None:
        self.step_size = step_size
        self.min_precision = min_precision

    def problem(self, prior: Prior, factors: tuple[Factor, ...], power: Power) -> Problem:
        floor = self.min_precision
        return Problem(prior, factors, power, floor, any_sites=floor is not None)

    def init(self, problem: Problem, key: PRNGKeyArray | None, fresh: bool) -> None:
        return None

    def step(
        self, problem: Problem, iterate: Iterate, last: Record, state: None
    ) -> tuple[Move, None]:
        if iterate.free is None:
            return Move(
                damp(iterate.sites, iterate.proposals, self.step_size), self.step_size
            ), None
        # Projecting after damping has the same fixed points, and puts held sites on the floor.
        proposals, means = iterate.free
        sites = problem.constrained(damp(iterate.sites, proposals, self.step_size), means)
        return Move(sites, self.step_size), None
