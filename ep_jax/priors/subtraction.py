"""Cavities in weight space, where a site can only be taken out of its marginal again."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax.factors.base import Power, is_one
from ep_jax.families import Distribution, Normal, NormalSite
from ep_jax.families.normal import normal, normal_site
from ep_jax.priors.base import Conditioned


class WithSpread(Conditioned):
    """With a root of `q`'s covariance, against which `joint_gap` measures."""

    spread: Float[Array, "d d"] = eqx.field(kw_only=True)


class Seen(NamedTuple):
    """The parts of a `Conditioned` that belong to the rows."""

    marginals: Distribution
    cavities: Distribution
    log_share: Float[Array, ""] | float
    rounding: Float[Array, " n"]


def centred(sites: NormalSite, base: Float[Array, " n"], slack: Float[Array, " n"]) -> NormalSite:
    """The sites as functions of `f − base`, blurred by the variance `slack`."""
    slope = sites.precision_mean - sites.precision * base
    return normal_site(sites.precision, slope) ** (1 / (1 + sites.precision * slack))


def subtracted(
    base: Float[Array, " n"],
    moved: Normal,
    slack: Float[Array, " n"],
    sites: NormalSite,
    power: Power,
) -> Seen:
    """For `f = base + moved + N(0, slack)`, where `moved` is under `q`.

    `slack` gives a row that the prior fixes a negligible variance of its own.
    """
    own, variance = centred(sites, base, slack), moved.variance
    kept, slope = 1 - own.precision * variance, own.precision_mean - own.precision * moved.mean
    alone = normal(base + (moved.mean - variance / kept * slope), variance / kept + slack)
    cavities = alone if is_one(power) else alone * sites ** (1 - power)
    marginals = normal(base + moved.mean + slack * slope, (alone * sites).variance)
    log_share = -jnp.sum(slack * slope**2 + jnp.log1p(sites.precision * slack)) / 2
    # The subtraction loses digits as far as the site dominates.
    lost = jnp.abs(1 / kept - 1) * (4 + jnp.abs(moved.mean) * lax.rsqrt(jnp.abs(alone.variance)))
    return Seen(marginals, cavities, log_share, jnp.finfo(lost.dtype).eps * lax.stop_gradient(lost))
