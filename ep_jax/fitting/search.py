"""The loop of a minimisation. It evaluates in one place, so EP is compiled into it once."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ep_jax import trees
from ep_jax.engine import progress
from ep_jax.engine.groups import Group, in_groups
from ep_jax.engine.result import Result
from ep_jax.families import Site
from ep_jax.fitting.objective import Objective, Vector
from ep_jax.fitting.rescaling import rescaled
from ep_jax.schedules import Auto

# Bytes in a float: the gradient at which the search ends.
_FLAT = {4: 2e-3, 8: 5e-5}
# A search that can get no further has converged if no more than this is left to gain, in nats,
# from a unit change of any parameter.
NEGLIGIBLE = 0.02
_SPARE_SWEEPS = 6


class Point(NamedTuple):
    x: Vector
    value: Float[Array, ""]
    gradient: Vector

    @property
    def usable(self) -> Bool[Array, ""]:
        return jnp.isfinite(self.value) & jnp.isfinite(self.gradient).all()

    @property
    def noise(self) -> Float[Array, ""]:
        """A change of the value that is too small to tell from rounding and EP's tolerance."""
        return jnp.finfo(self.value.dtype).eps ** 0.5 / 4 * jnp.maximum(jnp.abs(self.value), 1)


class Decision(NamedTuple):
    """What a method makes of a trial.

    Attributes:
        accept: whether the trial becomes the current point.
        x: the next trial.
        stuck: whether the method can get no further.
        cornered: whether it has seen the value rise again within a negligible gain.
    """

    accept: Bool[Array, ""]
    x: Vector
    stuck: Bool[Array, ""]
    cornered: Bool[Array, ""]


class Method(eqx.Module):
    """Picks the points to try."""

    patience: ClassVar[int]
    """The search ends after this many steps that gain nothing."""
    least_gain: ClassVar[float]
    """What they must gain together where the slope is negligible."""

    @abc.abstractmethod
    def init(self, x: Vector) -> Any: ...

    @abc.abstractmethod
    def decide(
        self, now: Point, trial: Point, state: Any, value_fn: Callable[[Vector], Array]
    ) -> tuple[Decision, Any]:
        """Judge `trial`. At the first, `now` has the same `x` and an infinite value."""


class Found(NamedTuple):
    """The last accepted point, with its run of EP."""

    point: Point
    result: Result
    steps: Int[Array, ""]
    evaluations: Int[Array, ""]
    failures: Int[Array, ""]
    converged: Bool[Array, ""]


class _State(NamedTuple):
    found: Found
    sites: Site
    trial: Vector
    method_state: Any
    mark: Float[Array, ""]
    """The value after the latest step that gained something."""
    idle: Int[Array, ""]
    barred: Bool[Array, ""]
    """Whether any trial was beyond what the float type resolves."""
    budget: Int[Array, ""]
    """The sweeps that the next trial may take."""
    running: Bool[Array, ""]


def minimize(objective: Objective, method: Method, max_steps: Int[ArrayLike, ""]) -> Found:
    """Search from the objective's start, or from a rescaled one if that is better.

    Each run of EP begins at the current point's sites.
    """
    search = functools.partial(_search, objective, method, max_steps)
    return in_groups(search, objective.problem(objective.start())[0], objective.options.progress)


def _search(
    objective: Objective, method: Method, max_steps: Int[ArrayLike, ""], group: Group
) -> tuple[Found, Bool[Array, ""]]:
    start, sites, bounded = objective.start(), objective.first_sites(), objective.bounded()
    second_start = rescaled(objective, start)
    two_starts = (jnp.abs(second_start - start) > 0).any()
    zero, infinity = jnp.zeros((), jnp.int32), jnp.asarray(jnp.inf, start.dtype)
    most, schedule = objective.options.max_sweeps, objective.options.schedule
    patient = not isinstance(schedule, Auto) or objective.problem(start)[0].likelihood.log_concave

    def nowhere(x: Vector) -> Point:
        return Point(x, infinity, jnp.zeros_like(x))

    def advance(state: _State) -> _State:
        last = state.found
        evaluate = jax.value_and_grad(objective, has_aux=True)
        # A finished member of a group still takes the others' steps, and must not slow them.
        (value, result), gradient = evaluate(state.trial, state.sites, state.running * state.budget)
        trial, failed = Point(state.trial, value, gradient), ~result.status.ok
        unresolved = result.status == "unresolved"

        # The method hears nothing until both starts are known, and then gets the better one.
        first, waiting = last.evaluations <= two_starts, last.evaluations < two_starts
        worse = first & last.point.usable & ~(trial.value < last.point.value)
        trial, result = trees.select(worse, last[:2], (trial, result))
        decision, method_state = method.decide(
            trees.select(first, nowhere(trial.x), last.point),
            trial,
            state.method_state,
            lambda x: objective(x, result.moments.sites)[0],
        )
        point, result = trees.select(decision.accept | first, (trial, result), last[:2])
        stepped = decision.accept & ~first
        steps, barred = last.steps + stepped, state.barred | unresolved

        # An unbounded parameter has no natural unit, so its own size stands in for one.
        units = jnp.where(bounded, 1, jnp.maximum(jnp.abs(point.x), 1))
        slope = jnp.abs(units * point.gradient).max(initial=0)
        gentle = slope <= NEGLIGIBLE
        gained = point.value < state.mark - jnp.maximum(point.noise, gentle * method.least_gain)
        idle = jnp.where(gained, 0, state.idle + stepped)
        ended = decision.stuck | (idle >= method.patience)
        # Separable data lead on to a plateau that float32 cannot resolve. Its edge has to do.
        at_edge = start.dtype == jnp.float32 and barred & objective.separates(point.x, result)
        converged = (slope <= _FLAT[start.dtype.itemsize]) | (gentle & (steps >= max_steps))
        converged |= ended & (gentle | decision.cornered | at_edge)
        counts = steps, last.evaluations + 1, last.failures + failed
        found = Found(point, result, *counts, converged & point.usable)
        going = point.usable & ~converged & ~ended & (steps < max_steps)
        running = state.running & (going | waiting)
        if objective.options.progress:
            progress.report("steps", found.steps, "objective", -point.value, running, group.whole)
        following = trees.select(
            waiting,
            (state.sites, second_start, state.method_state),
            (result.moments.sites, decision.x, method_state),
        )
        mark = jnp.where(gained, point.value, state.mark)
        # A wild trial can take EP hundreds of sweeps, where a shorter step would take three.
        budget = jnp.where(failed & ~first, 2 * state.budget, _SPARE_SWEEPS + 2 * result.sweeps)
        budget = jnp.where(waiting | patient, most, jnp.minimum(budget, most))
        return _State(found, *following, mark, idle, barred, budget, running)

    no = jnp.array(False)
    blank = trees.zeros_for(lambda: objective(start, sites)[1])
    found = Found(nowhere(start), blank, zero, zero, zero, no)
    first = _State(found, sites, start, method.init(start), infinity, zero, no, zero + most, ~no)
    last = lax.while_loop(lambda s: group.goes_on(s.running, s.found.evaluations), advance, first)
    return last.found, last.running
