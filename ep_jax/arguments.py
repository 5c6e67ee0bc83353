"""From the arguments of a public call to what the compiled engine takes."""

from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from ep_jax import constraints, trees
from ep_jax.engine.likelihood import Factors, as_tuple
from ep_jax.engine.result import Options
from ep_jax.engine.schedule import Schedule
from ep_jax.engine.step import as_power
from ep_jax.factors import Factor
from ep_jax.factors.grouped import Grouped
from ep_jax.factors.monte_carlo import MonteCarlo
from ep_jax.families import Distribution, MultivariateNormal, Normal, Site
from ep_jax.families.multivariate_normal import multivariate
from ep_jax.families.structured import Structured
from ep_jax.fields import checked
from ep_jax.inputs import Numbers, cast, dtype_of
from ep_jax.priors.base import Prior
from ep_jax.priors.latent_gaussian import LatentGaussian
from ep_jax.priors.shared import Shared
from ep_jax.schedules import Auto

MAX_SWEEPS = 1000


def model(prior: Prior | Distribution, factor: Factors) -> tuple[Prior, tuple[Factor, ...]]:
    """The prior and the factors in the prior's dtype. Every factor gets a mask, as an array."""
    prior, factors = _stated(prior, as_tuple(with_masks(factor)))
    return cast((prior, _traced(factors, prior)), dtype_of(prior))


def captured(prior: Prior | Distribution, factor: Factors) -> Factors:
    """`factor` with users' functions as they stand now, which is how a posterior keeps it."""
    if all(type(part).traced is Factor.traced for part in as_tuple(factor)):
        return factor
    factors = _traced(as_tuple(factor), _stated(prior, as_tuple(factor))[0])
    return factors[0] if isinstance(factor, Factor) else factors


def _stated(
    prior: Prior | Distribution, factors: tuple[Factor, ...]
) -> tuple[Prior, tuple[Factor, ...]]:
    if isinstance(prior, Structured):
        prior = multivariate(prior.mean, prior.covariance)
    on_numbers = isinstance(prior, MultivariateNormal) and factors[0].family is Normal
    if isinstance(prior, MultivariateNormal) and on_numbers and prior.mean.shape == (1,):
        # The data of a vector with one entry were taken for a column.
        factors = tuple(map(_as_vectors, factors))
        on_numbers = factors[0].family is Normal
    if isinstance(prior, MultivariateNormal) and on_numbers and not prior.batch_shape:
        # A factor on one number can only mean one site a coordinate.
        prior = trees.build(
            LatentGaussian, mean=prior.mean, covariance=prior.covariance, observe=None
        )
    elif isinstance(prior, Distribution):
        prior = trees.build(Shared, variable=prior)
    elif not isinstance(prior, Prior):
        raise TypeError(f"prior must be a distribution or a prior such as ep.GP, but is {prior!r}")
    return prior, factors


def _traced(factors: tuple[Factor, ...], prior: Prior) -> tuple[Factor, ...]:
    example = np.zeros(prior.event_shape, dtype_of(prior))
    return tuple(factor.traced(example) for factor in factors)


def _as_vectors(factor: Factor) -> Factor:
    if isinstance(factor, Grouped | MonteCarlo):
        return trees.replace(factor, factor=_as_vectors(factor.factor))
    free = [name for name in factor.per_site() if factor.declared()[name].rank is None]
    return factor.updated(**{name: factor.arrays()[name][:, None] for name in free})


def with_masks(factor: Factors) -> Factors:
    """So that calls with and without a mask share one compilation."""
    parts = tuple(
        part
        if part.mask is not None or part.size is None
        else part.updated(mask=np.ones(part.size))
        for part in as_tuple(factor)
    )
    return parts[0] if isinstance(factor, Factor) else parts


def count(value: Any, name: str) -> int:
    if not (value >= 1 and value % 1 == 0):
        raise ValueError(f"{name} must be a whole number and at least 1, but is {value}")
    return int(value)


def options(
    dtype: np.dtype,
    schedule: Schedule | None,
    power: Numbers,
    init: Any,
    tol: Numbers,
    max_sweeps: int,
    progress: bool,
    key: PRNGKeyArray | None,
) -> Options:
    if not isinstance(schedule, Schedule | None):
        raise TypeError(f"schedule must be an instance from ep.schedules, but is {schedule!r}")
    if tol is not None:
        tol = checked(tol, "tol", constraints.between(0.0, np.inf))
        if np.ndim(tol):
            raise ValueError(f"tol must be one number, but has shape {np.shape(tol)}")
    schedule, init, tol = cast((schedule or _DEFAULT, sites(init, "init"), tol), dtype)
    power = as_power(power, dtype)
    return Options(schedule, power, init, tol, count(max_sweeps, "max_sweeps"), bool(progress), key)


def sites(given: Any, name: str) -> Site | None:
    if not isinstance(given, Site | None):
        raise TypeError(
            f"{name} must be sites, such as post.sites, but is a {type(given).__name__}"
        )
    return given


_DEFAULT = Auto()
