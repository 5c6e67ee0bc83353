"""The EP step: cavity, tilt, project, divide."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike

from ep_jax import constraints, trees
from ep_jax.compilation import compiled
from ep_jax.factors.base import Factor, Power, Tilted, prepared, tilt_sites, trusted
from ep_jax.families import Distribution, Site
from ep_jax.fields import checked, is_valid
from ep_jax.inputs import Numbers, cast, dtype_of

T = TypeVar("T")


def cavity(marginal: Distribution, site: Site, power: Numbers = 1.0) -> Distribution:
    """The marginal without `site^power`.

    >>> print(f"{ep.cavity(ep.Normal(1.8, variance=0.8), ep.Normal.site(1.0, 2.0)).variance:.1f}")
    4.0
    """
    return marginal / site ** as_power(power, dtype_of(marginal))


def tilt(factor: Factor, cavity: Distribution, power: Numbers = 1.0) -> Tilted:
    """The log normaliser and moments of `cavity × factor^power`, at each of the factor's sites.

    They are NaN where the cavity is improper, or the integral could not be done. A weight below
    1 multiplies the power.

    >>> tilted = ep.tilt(ep.factors.Step(True), ep.Normal(0.0, variance=1.0))
    >>> print(f"{jnp.exp(tilted.log_normalizer):.1f} {tilted.mean:.4f}")
    0.5 0.7979
    """
    return _tilt(*prepared(_single(factor), cavity), as_power(power, dtype_of(cavity)))


def project(tilted: Tilted) -> Distribution:
    """The member of the cavity's family that has the tilted moments."""
    return tilted.matched


def divide(matched: Distribution | Tilted, cavity: Distribution, power: Numbers = 1.0) -> Site:
    """The site whose `power` takes the cavity to `matched`.

    Given the `Tilted` itself, it uses the factor's own formula for the quotient, which keeps the
    digits of a site that is far weaker than its cavity.
    """
    return _divide(matched, cavity, as_power(power, dtype_of(cavity)))


def _divide(matched: Distribution | Tilted, cavity: Distribution, power: Power) -> Site:
    if not isinstance(matched, Tilted):
        return (matched / cavity) ** (1 / power)
    ratio = project(matched) / cavity if matched.ratio is None else matched.ratio
    return ratio ** (1 / power)


def damp(site: Site, proposal: Site, step_size: ArrayLike) -> Site:
    """Take the share `step_size` of the way to `proposal`, in natural parameters."""
    return site ** (1 - step_size) * proposal**step_size


def propose(
    factor: Factor, cavity: Distribution, exponent: Power, share: Power
) -> tuple[Tilted, Site]:
    """Put the true factor in the site's place, match moments, and divide the cavity out again."""
    tilted = tilt_sites(factor, cavity, exponent)
    return tilted, _divide(tilted, cavity, share)


def refine(
    factor: Factor, cavity: Distribution, site: Site, *, power: Power, step_size: ArrayLike
) -> Site:
    """The step from a cavity. Sweeps call its two halves, to judge the gap in between."""
    tilted, proposal = propose(factor, cavity, *factor.powers(power))
    return damp(site, trees.nan_unless(trusted(tilted), proposal), step_size)


def update(
    factor: Factor,
    marginal: Distribution,
    site: Site,
    power: Numbers = 1.0,
    step_size: Numbers = 1.0,
) -> Site:
    """One EP update of a site, or of a batch of sites, each on its own marginal.

    `step_size` is the share of the proposed change that is taken; 1 is undamped. The new site is
    NaN where the cavity is improper. With a weight, the site holds all the tied copies.

    >>> site = ep.update(ep.factors.Step(True), ep.Normal(0.0, variance=1.0), ep.Normal.site())
    >>> print(f"{site.precision:.4f} {site.precision_mean:.4f}")
    1.7519 2.1957
    """
    dtype = dtype_of(marginal)
    step_size = checked(step_size, "step_size", constraints.between(0.0, 1.0))
    model = prepared(_single(factor), marginal)
    return _update(*model, *cast((site, step_size), dtype), as_power(power, dtype))


def _single(factor: Factor) -> Factor:
    if not isinstance(factor, Factor):
        raise TypeError(f"factor must be one factor, but is a {type(factor).__name__}")
    return factor


def as_power(power: Numbers, dtype: np.dtype) -> Power:
    """The Python float 1.0, which `jit` takes as static, or else an array."""
    power = checked(power, "power", constraints.share)
    return 1.0 if not isinstance(power, Tracer) and np.all(power == 1) else cast(power, dtype)


@compiled
def _tilt(factor: Factor, cavity: Distribution, power: Power) -> Tilted:
    clean = factor.cleaned()
    tilted = tilt_sites(clean, cavity, clean.powers(power)[0])
    shown = _if_meaningful(
        trees.nan_unless(trusted(tilted), tilted), tilted.matched, factor, cavity
    )
    return trees.replace(shown, error=tilted.error)


@compiled
def _update(
    factor: Factor, marginal: Distribution, site: Site, step_size: Array, power: Power
) -> Site:
    clean = factor.cleaned()
    rest = marginal / site ** clean.powers(power)[1]
    new = refine(clean, rest, site, power=power, step_size=step_size)
    return _if_meaningful(new, rest * new, factor, rest)


def _if_meaningful(result: T, like: Distribution, factor: Factor, cavity: Distribution) -> T:
    proper = jnp.broadcast_to(cavity.is_proper(), like.batch_shape)
    return trees.nan_unless(proper & is_valid(factor), result)
