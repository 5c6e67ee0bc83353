"""Parameters that maximise the evidence."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from ep_jax import arguments, trees
from ep_jax.compilation import compiled
from ep_jax.engine.likelihood import Factors
from ep_jax.engine.result import Result
from ep_jax.engine.schedule import Schedule
from ep_jax.engine.status import Code
from ep_jax.families import Distribution, Site
from ep_jax.fitting import parameters
from ep_jax.fitting.lbfgs import LBFGS
from ep_jax.fitting.objective import Objective, at_minimum
from ep_jax.fitting.optax_method import OptaxMethod
from ep_jax.fitting.search import minimize
from ep_jax.inputs import Numbers, cast, dtype_of
from ep_jax.posterior import Fit, Posterior, conclude
from ep_jax.priors.base import Prior
from ep_jax.snapshot import Snapshot


def fit(
    prior: Prior | Distribution,
    factor: Factors,
    *,
    fixed: Callable[[Any, Any], Any] | None = None,
    log_prior: Callable[[Any, Any], Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 10_000,
    schedule: Schedule | None = None,
    power: Numbers = 1.0,
    init: Site | None = None,
    tol: Numbers = None,
    max_sweeps: int = arguments.MAX_SWEEPS,
    throw: bool = True,
    progress: bool = False,
    key: PRNGKeyArray | None = None,
) -> Posterior:
    """Climb the evidence from the given parameters, and return the posterior at the top.

    It learns kernel parameters, a GP's mean module, `Linear`'s weight variances and shared factor
    parameters. It holds data, per-site parameters, a mean that is a number, and values on a
    boundary such as `flip=0.0`.
    The top is a local maximum, or a plateau where a parameter heads for zero or infinity.
    A step costs about one `infer`. The keywords from `schedule` on are those of `infer`.

    Args:
        fixed: `lambda prior, factor: (...)`, which returns more leaves or modules to hold.
        log_prior: `lambda prior, factor: ...`, which is added to the evidence as it stands, with
            no Jacobian. It sees the parameters in natural units.
        optimizer: an optax transformation. The default is L-BFGS.
        max_steps: a fit that has not converged by then has failed.

    >>> prior, factor = ep.Normal(0.0, variance=1e-6), ep.factors.Gaussian([2, -2], variance=1.0)
    >>> print(f"{ep.fit(prior, factor).factor.variance:.1f}")
    4.0
    """
    if not isinstance(optimizer, optax.GradientTransformation | None):
        raise TypeError(f"optimizer must be one such as optax.adam(0.1), but is {optimizer!r}")
    max_steps = arguments.count(max_steps, "max_steps")
    factor = arguments.captured(prior, factor)
    dtype = dtype_of(arguments.model(prior, factor)[0])
    options = arguments.options(dtype, schedule, power, init, tol, max_sweeps, progress, key)
    given, model = (prior, factor), cast((prior, arguments.with_masks(factor)), dtype)

    learned = tuple(parameters.learned(model, fixed).items())
    penalty = None if log_prior is None else Snapshot(log_prior, *model)
    objective = Objective(model, options, penalty, learned)
    values, result, record = _fit(objective, optimizer, np.int32(min(max_steps, 2**31 - 1)))
    places = tuple(parameters.learned(given, fixed))
    fitted = trees.put(given, dict(zip(places, values, strict=True)))
    return conclude(*fitted, result, options, throw, record, places)


@compiled
def _fit(
    objective: Objective,
    optimizer: optax.GradientTransformation | None,
    max_steps: Int[ArrayLike, ""],
) -> tuple[list[Array], Result, Fit]:
    still = trees.frozen(objective)
    method = LBFGS(still.bounded()) if optimizer is None else OptaxMethod(optimizer, still.as_tree)
    point, result, steps, evaluations, failures, converged = minimize(still, method, max_steps)

    status = result.status
    code = jnp.where(status.ok & ~converged, Code.FIT_NOT_CONVERGED, status.code)
    result = result._replace(status=trees.replace(status, code=code.astype(status.code.dtype)))
    x = at_minimum(objective, point.x, result)
    result = objective.result(x, result)
    value = result.log_evidence + objective.log_prior_at(x)
    slope = jnp.abs(point.gradient).max(initial=0)
    record = Fit(steps, evaluations, failures, converged, value, slope)
    return list(objective.values(x).values()), result, record
