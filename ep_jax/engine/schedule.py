"""What the engine asks of a schedule."""

import abc
import math
from typing import Any, ClassVar, NamedTuple

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ep_jax.engine.problem import Iterate, Problem
from ep_jax.factors.base import Factor, Power
from ep_jax.families import Distribution, Site
from ep_jax.fields import Declared
from ep_jax.priors.base import Prior


class Move(NamedTuple):
    """Where a schedule wants the sites next. The loop shortens a move that is not proper.

    Attributes:
        step_size: the share of the proposed change that the move takes.
        shortened: how many updates within it the schedule shortened or skipped.
        energy: for the history, or NaN if the schedule has none of its own.
        last: whether the schedule can get no further, so that the run ends with this move.
        settled: whether the moments are known to match for cavities that differ from the true
            ones only by rounding.
    """

    sites: Site
    step_size: Float[Array, ""]
    shortened: Int[Array, ""] | int = 0
    energy: Float[Array, ""] | float = math.nan
    last: Bool[Array, ""] | bool = False
    settled: Bool[Array, ""] | bool = False


class Record(NamedTuple):
    """One sweep. As `post.history`, each field has `max_sweeps` entries.

    After the last sweep `step_size` and `shortened` are zero, and the others keep their value.

    Attributes:
        gap: the largest distance between a site's tilted and marginal moments, after the sweep.
        step_size: the share of the proposed change that was taken.
        shortened: how often a step was halved or skipped because it would have been improper.
        least_cavity_precision: the smallest precision of any cavity, after the sweep.
        energy: minus the evidence formula after the sweep. For `DoubleLoop` it is the EP energy,
            which is the same at a fixed point, and never rises.
    """

    gap: Float[Array, "*sweeps"]
    step_size: Float[Array, "*sweeps"]
    shortened: Int[Array, "*sweeps"]
    least_cavity_precision: Float[Array, "*sweeps"]
    energy: Float[Array, "*sweeps"]


class Schedule(Declared):
    """Which sites move, and how far."""

    def problem(self, prior: Prior, factors: tuple[Factor, ...], power: Power) -> Problem:
        """What this schedule works on."""
        return Problem(prior, factors, power)


class Iterative(Schedule):
    """A schedule that seeks a fixed point."""

    has_start: ClassVar[bool] = False
    """Whether `step` finds its own start when the caller gives no sites.

    Its first `iterate` then holds only neutral sites and the prior's marginals as cavities, and
    the gap of its first `last` is infinite.
    """

    @abc.abstractmethod
    def init(self, problem: Problem, key: PRNGKeyArray | None, fresh: bool) -> Any:
        """The state for the first `step`. A run is `fresh` if the caller gave no sites."""

    @abc.abstractmethod
    def step(
        self, problem: Problem, iterate: Iterate, last: Record, state: Any
    ) -> tuple[Move, Any]:
        """The next move from `iterate`, which the sweep `last` led to, and the next state."""


class Passed(NamedTuple):
    """The end of one pass.

    Attributes:
        log_normalizers: each site's term in the schedule's own estimate of the log evidence.
        factorization: what the structure finds `q` from.
        turns: what each site saw before and after its own turn. If they are given, the run is
            judged on them, and the last marginals are found only when they are read.
    """

    sites: Site
    log_normalizers: Float[Array, " n"]
    factorization: Any
    turns: tuple[Distribution, Distribution] | None = None


class OnePass(Schedule):
    """A schedule that seeks no fixed point. It is differentiated through its pass."""

    @abc.abstractmethod
    def run(self, problem: Problem) -> Passed:
        """Make the pass, from the prior."""
