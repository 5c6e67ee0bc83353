"""The one loop. It knows no factor, prior or schedule, and carries no derivative."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ep_jax import trees
from ep_jax.engine import progress, resolution
from ep_jax.engine.groups import Group
from ep_jax.engine.problem import Iterate, Problem
from ep_jax.engine.schedule import Iterative, Move, Record
from ep_jax.engine.status import Code, Status
from ep_jax.engine.step import damp
from ep_jax.families import Site

# An improper move is halved this often, and then not made at all.
_HALVINGS = 10
# A run gives up after this many sweeps in a row that could not move, or that rounding spoils.
_PATIENCE = 15
# Each step of the scan makes up to this many sweeps, so a finished run skips few steps.
_SWEEPS_A_STEP = 128


class Run(NamedTuple):
    """The last valid iterate and how it was reached."""

    iterate: Iterate
    log_evidence: Float[Array, ""]
    status: Status
    sweeps: Int[Array, ""]
    history: Record
    unfinished: Bool[Array, ""]
    """Whether its group gave up, so that it has to be run again."""


class _Attempt(NamedTuple):
    iterate: Iterate
    tries: Int[Array, ""]
    faults: Int[Array, " n"]
    """Each site's `Code` in the latest attempt that failed, or 0."""
    usable: Bool[Array, ""]


class _State(NamedTuple):
    attempt: _Attempt
    schedule_state: Any
    record: Record
    log_evidence: Float[Array, ""]
    sweeps: Int[Array, ""]
    strikes: Int[Array, ""]
    converged: Bool[Array, ""]
    running: Bool[Array, ""]


def iterate_to_fixed_point(
    problem: Problem,
    schedule: Iterative,
    sites: Site | None,
    *,
    valid: Bool[Array, ""],
    tol: Float[Array, ""] | None,
    max_sweeps: int,
    budget: Int[Array, ""] | None,
    show_progress: bool,
    key: PRNGKeyArray | None,
    group: Group,
) -> Run:
    """Sweep from `sites` until the moments match. Nothing is done unless `valid`.

    The start is the first move, from the neutral sites. So it is shortened like any other, and
    the program holds one copy of `condition`.
    """
    fresh = sites is None
    uncounted = int(not (fresh and schedule.has_start))
    sites = problem.neutral() if sites is None else sites
    dtype = jax.tree.leaves(sites)[0].dtype

    def propose(state: _State) -> tuple[Move, Any]:
        def step() -> tuple[Move, Any]:
            arguments = problem, state.attempt.iterate, state.record, state.schedule_state
            return _typed(schedule.step(*arguments), dtype)

        if not uncounted:
            return step()
        start = _typed(Move(sites, jnp.ones((), dtype)), dtype), state.schedule_state
        return lax.cond(eqxi.unvmap_any(state.running & (state.sweeps < 0)), lambda: start, step)

    def sweep(state: _State) -> _State:
        move, schedule_state = propose(state)
        attempt = _advance(problem, state.attempt, move.sites, state.running)
        iterate, share, sweeps = attempt.iterate, _share(attempt.tries - 1, dtype), state.sweeps + 1

        gaps = problem.gaps(iterate)
        wanted = resolution.default_tolerance(dtype) if tol is None else tol
        # Fixed draws that cross a jump in a factor keep up a gap as large as their error.
        jitter = 0 if problem.likelihood.stationary else jnp.linalg.norm(iterate.error)
        noise = resolution.noise(iterate, move.settled) + jnp.minimum(jitter, 4 * resolution.LIMIT)
        gap, beyond_noise, error, widest = jnp.stack(
            [
                gaps,
                gaps - noise,
                resolution.error(iterate) + iterate.doubtful,
                -iterate.conditioned.cavities.least_precision(),
            ]
        ).max(axis=1)
        converged = gap <= wanted
        if tol is None:
            converged |= (beyond_noise <= wanted) & (gap >= state.record.gap) & (share == 1)
        converged &= attempt.usable

        strikes = jnp.where((share == 0) | (error > resolution.LIMIT), state.strikes + 1, 0)
        running = state.running & attempt.usable & ~converged
        running &= (strikes < _PATIENCE) & (sweeps < max_sweeps) & ~move.last
        running &= budget is None or sweeps < budget
        shortened = move.shortened + attempt.tries - 1
        log_evidence = problem.log_evidence(iterate)
        energy = jnp.where(jnp.isnan(move.energy), -log_evidence, move.energy)
        record = Record(gap, move.step_size * share, shortened, -widest, energy)
        if show_progress:
            progress.report("sweeps", sweeps, "gap", gap, running, group.whole)
        outcome = sweeps, strikes, converged, running
        return _State(attempt, schedule_state, record, log_evidence, *outcome)

    blank = trees.zeros_for(lambda: problem.evaluate(sites))
    at_prior = trees.replace(blank.conditioned, cavities=problem.structure.marginals())
    zero = jnp.zeros((), jnp.int32)
    no_faults = jnp.zeros(problem.likelihood.size, jnp.int32)
    first = _State(
        _Attempt(blank._replace(conditioned=at_prior), zero, no_faults, jnp.array(False)),
        _typed(schedule.init(problem, key, fresh), dtype),
        record=Record(*_typed((jnp.inf, 0.0, 0, 0.0, jnp.inf), dtype)),
        log_evidence=jnp.zeros((), dtype),
        sweeps=zero - uncounted,
        strikes=zero,
        converged=jnp.array(False),
        running=valid,
    )
    last, history = _scan(sweep, first, max_sweeps + uncounted, group)

    iterate, sweeps = last.attempt.iterate, jnp.maximum(last.sweeps, 0)
    idle = last.record._replace(step_size=0, shortened=0)
    history = jax.tree.map(lambda x: x[uncounted : uncounted + max_sweeps], history)
    history = trees.select(jnp.arange(max_sweeps) < sweeps, history, idle)
    status = _status(problem, last, valid)
    return Run(iterate, last.log_evidence, status, sweeps, history, last.running)


def _typed(tree: Any, dtype: jnp.dtype) -> Any:
    """Python numbers as arrays of the loop's types."""
    types = {float: dtype, int: jnp.int32, bool: jnp.bool_}
    return jax.tree.map(lambda x: jnp.asarray(x, types[type(x)]) if type(x) in types else x, tree)


def _share(halvings: Int[Array, ""], dtype: jnp.dtype) -> Float[Array, ""]:
    return jnp.where(halvings > _HALVINGS, 0, 1 / (1 << halvings).astype(dtype))


def _advance(problem: Problem, last: _Attempt, target: Site, running: Bool[Array, ""]) -> _Attempt:
    """Go as far towards `target` as keeps `q` and every cavity proper, and every step finite."""
    origin = last.iterate.sites
    dtype = last.iterate.log_normalizers.dtype

    def attempt(previous: _Attempt) -> _Attempt:
        share = _share(previous.tries, dtype)
        iterate = problem.evaluate(trees.select(share == 0, origin, damp(origin, target, share)))
        now = iterate.conditioned
        proper = now.cavities.is_proper() & now.marginals.is_proper()
        faults = jnp.where(proper, iterate.tilt_faults(), Code.IMPROPER)
        usable = faults.max() == 0
        faults = jnp.where(usable, previous.faults, faults.astype(jnp.int32))
        return _Attempt(iterate, previous.tries + 1, faults, usable)

    return lax.while_loop(
        lambda latest: running & ~latest.usable & (latest.tries <= _HALVINGS + 1),
        attempt,
        last._replace(tries=jnp.zeros_like(last.tries), usable=jnp.array(False)),
    )


def _scan(
    sweep: Callable[[_State], _State], first: _State, most: int, group: Group
) -> tuple[_State, Record]:
    """Sweep while the run goes on, and stack the records."""
    width = min(most, _SWEEPS_A_STEP)
    # The records share one table, as each array that a loop carries costs its own kernels.
    blank = jnp.zeros((len(first.record), width), first.log_evidence.dtype)

    def recorded_sweep(carry: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
        state, table, count = carry
        state = sweep(state)
        column = jnp.array(state.record, table.dtype)[:, None]
        return state, jnp.where(jnp.arange(width) == count, column, table), count + 1

    def step(state: _State, _: Any) -> tuple[_State, Array]:
        return lax.while_loop(
            lambda carry: group.goes_on(carry[0].running, carry[0].sweeps + 1) & (carry[2] < width),
            recorded_sweep,
            (state, blank, jnp.zeros((), jnp.int32)),
        )[:2]

    last, tables = lax.scan(step, first, length=-(-most // width))
    fields = [tables[:, i].ravel().astype(x.dtype) for i, x in enumerate(last.record)]
    return last, Record(*fields)


def _status(problem: Problem, last: _State, valid: Bool[Array, ""]) -> Status:
    attempt = last.attempt
    errors = resolution.error(attempt.iterate)
    blocked = ~attempt.usable | (~last.converged & (attempt.tries > 1))
    unresolved = attempt.usable & (errors.max() > resolution.LIMIT)
    inaccurate = attempt.usable & attempt.iterate.doubtful.any()

    code = jnp.where(jnp.isfinite(last.log_evidence), Code.CONVERGED, Code.NOT_FINITE)
    code = jnp.where(last.converged, code, Code.NOT_CONVERGED)
    code = jnp.where(blocked, attempt.faults.max(), code)
    code = jnp.where(inaccurate, Code.INACCURATE, code)
    code = jnp.where(unresolved, Code.UNRESOLVED, code)
    code = jnp.where(valid, code, Code.INVALID_INPUT)

    # Among the sites at fault, blame the one that wants to move most.
    gaps = jnp.where(attempt.usable, problem.gaps(attempt.iterate), 0)
    blame = jnp.where(blocked & (attempt.faults != attempt.faults.max()), -1, gaps)
    blame = jnp.where(unresolved, errors, jnp.where(inaccurate, attempt.iterate.doubtful, blame))
    return Status(code.astype(jnp.int32), jnp.argmax(blame).astype(jnp.int32))
