"""The run of a schedule that seeks no fixed point."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ep_jax import trees
from ep_jax.engine import resolution
from ep_jax.engine.problem import Problem
from ep_jax.engine.result import Options, Result
from ep_jax.engine.schedule import OnePass, Record
from ep_jax.engine.status import Code, Status
from ep_jax.factors.base import is_one


def one_pass(problem: Problem, options: Options, valid: Bool[Array, ""]) -> Result:
    assert isinstance(options.schedule, OnePass)
    name = type(options.schedule).__name__
    if options.init is not None or not is_one(options.power):
        raise ValueError(f"{name} makes one pass from the prior, and takes no init or power")
    sites, log_normalizers, known, turns = options.schedule.run(problem)
    log_evidence = log_normalizers.sum()
    iterate = problem.evaluate_with(sites, known)
    moments = problem.moments(iterate)
    if turns is None:
        gaps = problem.gaps(iterate)
    else:
        # A row's gap is then what the projection took from its tilted moments.
        before, after = turns
        gaps = after.gap(before * sites / after)
        now = trees.replace(iterate.conditioned, marginals=after, cavities=before)
        iterate = iterate._replace(conditioned=now)
        moments = moments._replace(marginals=None, cavities=before)

    seen = trees.frozen(iterate)
    proper, errors = seen.conditioned.marginals.is_proper(), resolution.error(seen)
    finite = trees.finite_rows((seen.sites, log_normalizers))
    impossible = log_normalizers[jnp.argmin(finite)] == -jnp.inf
    code = jnp.where(errors.max() > resolution.LIMIT, Code.UNRESOLVED, Code.COMPLETED)
    code = jnp.where(proper.all(), code, Code.IMPROPER)
    code = jnp.where(finite.all(), code, jnp.where(impossible, Code.IMPOSSIBLE, Code.NOT_FINITE))
    site = jnp.where(finite.all(), jnp.argmax(errors), jnp.argmin(finite))
    status = Status(
        jnp.where(valid, code, Code.INVALID_INPUT).astype(jnp.int32), site.astype(jnp.int32)
    )

    one = jnp.ones((), jnp.int32)
    least = seen.conditioned.cavities.least_precision().min()
    record = Record(gaps.max(), jnp.ones_like(least), one - 1, least, -log_evidence)
    history = jax.tree.map(jnp.atleast_1d, trees.frozen(record))
    return Result(moments, log_evidence, known, status, one, history, one - 1)
