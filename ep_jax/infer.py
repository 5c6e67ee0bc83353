"""Inference at fixed parameters."""

from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import arguments, constraints, trees
from ep_jax.compilation import compiled
from ep_jax.engine.likelihood import Factors
from ep_jax.engine.problem import Iterate, Problem
from ep_jax.engine.schedule import Schedule
from ep_jax.engine.solve import solve
from ep_jax.engine.step import as_power, damp
from ep_jax.factors.base import Factor, Power
from ep_jax.families import Distribution, Site
from ep_jax.fields import checked, is_valid
from ep_jax.inputs import Numbers, cast, dtype_of
from ep_jax.posterior import Posterior, conclude
from ep_jax.priors.base import Prior


def infer(
    prior: Prior | Distribution,
    factor: Factors,
    *,
    schedule: Schedule | None = None,
    power: Numbers = 1.0,
    init: Site | None = None,
    tol: Numbers = None,
    max_sweeps: int = arguments.MAX_SWEEPS,
    throw: bool = True,
    progress: bool = False,
    key: PRNGKeyArray | None = None,
) -> Posterior:
    """Approximate `prior × factor` by expectation propagation.

    It works under `jit`, `vmap` and every derivative. The prior's docstring gives a sweep's cost.

    Args:
        prior: a distribution, which every site sees whole, or a prior such as `ep.GP`.
        factor: a factor, or a tuple of factors that cover the prior's sites in order.
        schedule: one of `ep.schedules`. The default needs no tuning.
        power: the share of a site that its cavity removes, in (0, 1]: one number or one a site.
        init: an earlier `post.sites` to start from.
        tol: the largest gap between tilted and marginal moments that counts as converged. The
            default is 1e-6 in float64 and 1e-5 in float32, or each site's rounding if that keeps
            the gap from falling further. A `tol` that you give is held to exactly.
        max_sweeps: a run that has not converged by then has failed.
        throw: if True, a failed run raises `ep.InferenceError`, or gives NaN under `jit` and
            `vmap`. If False, it gives the last valid iterate.
        progress: show a progress bar.
        key: for a schedule that draws random numbers.

    >>> post = ep.infer(ep.Normal(0.0, variance=9.0), ep.factors.Gaussian([3, -1], variance=[3, 1]))
    >>> print(post.status, f"{post.variance:.4f}")
    converged 0.6923
    """
    factor = arguments.captured(prior, factor)
    model = arguments.model(prior, factor)
    options = arguments.options(
        dtype_of(model[0]), schedule, power, init, tol, max_sweeps, progress, key
    )
    return conclude(prior, factor, solve(*model, options), options, throw)


def sweep(
    prior: Prior | Distribution,
    factor: Factors,
    sites: Site | None = None,
    *,
    power: Numbers = 1.0,
    step_size: Numbers = 1.0,
) -> Site:
    """The sites after one parallel sweep, for your own loop. `None` starts from the prior.

    Nothing is shortened here: if `q` or a cavity is improper at `sites`, the result is NaN.

    >>> print(ep.sweep(ep.Normal(0.0, variance=1.0), ep.factors.Step([1])).precision)
    [1.752]
    """
    model = arguments.model(prior, factor)
    dtype = dtype_of(model[0])
    step_size = checked(step_size, "step_size", constraints.between(0.0, 1.0))
    sites, step_size = cast((arguments.sites(sites, "sites"), step_size), dtype)
    return _sweep(*model, sites, as_power(power, dtype), step_size)


def log_evidence(
    prior: Prior | Distribution, factor: Factors, sites: Site | None, *, power: Numbers = 1.0
) -> Float[Array, ""]:
    """EP's formula for the log evidence at these sites, which need not be a fixed point.

    Its derivatives hold the sites fixed. At a fixed point the gradient is therefore that of
    `infer`'s evidence, and the second derivatives are not. It costs one sweep.

    >>> prior, factor = ep.Normal(0.0, variance=1.0), ep.factors.Step([1])
    >>> print(f"{jnp.exp(ep.log_evidence(prior, factor, ep.sweep(prior, factor))):.2f}")
    0.50
    """
    model = arguments.model(prior, factor)
    dtype = dtype_of(model[0])
    sites = cast(arguments.sites(sites, "sites"), dtype)
    return _log_evidence(*model, sites, as_power(power, dtype))


@compiled
def _sweep(
    prior: Prior, factors: tuple[Factor, ...], sites: Site | None, power: Power, step_size: Array
) -> Site:
    _, iterate, meaningful = _evaluate(prior, factors, sites, power)
    return trees.nan_unless(meaningful, damp(iterate.sites, iterate.proposals, step_size))


@compiled
def _log_evidence(
    prior: Prior, factors: tuple[Factor, ...], sites: Site | None, power: Power
) -> Float[Array, ""]:
    problem, iterate, meaningful = _evaluate(prior, factors, sites, power)
    return trees.nan_unless(meaningful, problem.log_evidence(iterate))


def _evaluate(
    prior: Prior, factors: tuple[Factor, ...], sites: Site | None, power: Power
) -> tuple[Problem, Iterate, Array]:
    problem = Problem(prior, factors, power)
    iterate = problem.evaluate(problem.given_sites(sites, "sites"))
    proper = iterate.conditioned.cavities.is_proper() & iterate.conditioned.marginals.is_proper()
    return problem, iterate, (proper & ~iterate.doubtful).all() & is_valid((prior, factors))
