"""A whole run under `jit`: from a prior and factors to a differentiable result."""

import equinox as eqx
from jaxtyping import Array, Bool, Float

from ep_jax import constraints, trees
from ep_jax.compilation import compiled
from ep_jax.engine import derivatives, resolution
from ep_jax.engine.groups import Group, in_groups
from ep_jax.engine.loop import iterate_to_fixed_point
from ep_jax.engine.one_pass import one_pass
from ep_jax.engine.problem import Problem
from ep_jax.engine.result import Options, Result
from ep_jax.engine.schedule import Iterative, OnePass
from ep_jax.factors.base import Factor, is_one
from ep_jax.fields import is_valid
from ep_jax.priors.base import Prior


@compiled
def solve(prior: Prior, factors: tuple[Factor, ...], options: Options) -> Result:
    problem = options.schedule.problem(prior, factors, options.power)
    return differentiable(
        problem, options, run(problem, options, all_valid(prior, factors, options))
    )


def all_valid(prior: Prior, factors: tuple[Factor, ...], options: Options) -> Bool[Array, ""]:
    valid = is_valid((prior, factors, options))
    if not is_one(options.power):
        valid &= constraints.share.contains(options.power).all()
    return valid


def run(problem: Problem, options: Options, valid: Bool[Array, ""]) -> Result:
    """Carry out the schedule. The result of an iterative one has no derivatives yet."""
    if isinstance(options.schedule, OnePass):
        return one_pass(problem, options, valid)
    problem, options = trees.frozen((problem, options))

    def loop(group: Group) -> tuple[Result, Bool[Array, ""]]:
        assert isinstance(options.schedule, Iterative)
        found = iterate_to_fixed_point(
            problem,
            options.schedule,
            None if options.init is None else problem.given_sites(options.init, "init"),
            valid=valid,
            tol=options.tol,
            max_sweeps=options.max_sweeps,
            budget=options.budget,
            show_progress=options.progress,
            key=options.key,
            group=group,
        )
        moments, known = problem.moments(found.iterate), found.iterate.factorization
        record = found.status, found.sweeps, found.history, resolution.held(found.iterate)
        return Result(moments, found.log_evidence, known, *record), found.unfinished

    return in_groups(loop, problem, options.progress)


def differentiable(problem: Problem, options: Options, result: Result) -> Result:
    """A result of `run`, with its derivatives in `problem` attached."""
    ok = result.status.ok
    if isinstance(options.schedule, Iterative):
        # The checkpoint keeps a gradient of the evidence alone from storing the moments' matrices.
        attach = eqx.filter_checkpoint(derivatives.at_fixed_point)
        moving = result._replace(moments=attach(problem, result.moments, result.factorization, ok))
        source = moving if problem.stationary else result
        kept = problem.structure.kept(moving.moments.sites, result.factorization)
        result = moving._replace(log_evidence=evidence(problem, source), factorization=kept)
    moments, log_evidence = derivatives.nan_derivatives_unless(ok, result[:2])
    return result._replace(moments=moments, log_evidence=log_evidence)


def evidence(problem: Problem, result: Result) -> Float[Array, ""]:
    """The log evidence at a fixed point, with one more derivative than `result.moments` has."""
    if not problem.stationary:
        return derivatives.moving_evidence(
            problem, result.moments, result.factorization, result.log_evidence, result.status.ok
        )
    return derivatives.stationary_evidence(
        problem, result.moments, result.factorization, result.log_evidence
    )
