"""A standard normal cut to a half line or an interval, right in the far tails.

Each region has a formula that does not cancel, so automatic derivatives are right there too.
Every branch gets an argument from its own region, or the unused one would send NaN to them.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ep_jax import trees
from ep_jax.factors.special import LOG_ROOT_2PI

# Bytes in a float: where the continued fraction takes over, and its depth for full precision.
_FRACTION = {4: (2.5, 12), 8: (6.0, 17)}

# Beyond this many standard deviations the density is zero in float64.
_NOTHING = 40.0

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)


class Truncated(NamedTuple):
    """Moments of the part that is kept. Each is accurate relative to its own size."""

    log_mass: Array
    mean: Array
    excess: Array
    """The mean less the lower end."""
    variance: Array
    shrinkage: Array
    """One less the variance."""


def above(a: Float[Array, ""]) -> Truncated:
    """N(0, 1) on `(a, ∞)`, for finite `a`."""
    start, depth = _FRACTION[a.dtype.itemsize]
    far = a > start

    x = jnp.where(far, start, jnp.maximum(a, -_NOTHING))
    tail = lax.erfc(jnp.where(x < 0, -x, x) * math.sqrt(0.5)) / 2
    mass = jnp.where(x < 0, 1 - tail, tail)
    mean = jnp.exp(-x * x / 2 - LOG_ROOT_2PI) / mass
    shrinkage = mean * (mean - x)
    log_mass = jnp.where(x < 0, jnp.log1p(-tail), jnp.log(mass))
    near = Truncated(log_mass, mean, mean - a, 1 - shrinkage, shrinkage)

    # Laplace's fraction for Mills' ratio: mean = x + t₁ with tₖ = k / (x + tₖ₊₁).
    x = jnp.where(far, a, start)
    # x·tₖ is kept as a quotient of positive terms, since a chain of divisions is slow.
    top, bottom, u = depth, 1, (1 / x) ** 2
    for k in (depth, *range(depth, 1, -1)):
        top, bottom = k * bottom, bottom + u * top
    second = top / bottom / x
    excess = 1 / (x + second)
    variance = excess * (second - excess)
    log_mass = -x * x / 2 - LOG_ROOT_2PI - jnp.log(x + excess)
    return trees.select(far, Truncated(log_mass, x + excess, excess, variance, 1 - variance), near)


def between(a: Float[Array, ""], width: Float[Array, ""]) -> Truncated:
    """N(0, 1) on `(a, a + width)`, where `a` is the end nearer zero. Both are finite."""
    # Over a narrow interval the log density falls by at most 2, and quadrature is exact.
    narrow = width * (jnp.abs(a) + width) < 2
    return trees.select(
        narrow,
        _by_quadrature(jnp.where(narrow, a, 0), jnp.where(narrow, width, 1)),
        _by_difference(jnp.where(narrow, 0, a), jnp.where(narrow, 2, width)),
    )


def _by_quadrature(a: Array, width: Array) -> Truncated:
    half = width / 2
    middle = a + half
    nodes = _NODES.astype(a.dtype)
    weights = _WEIGHTS.astype(a.dtype) * jnp.exp(-half * nodes * (middle + half * nodes / 2))
    total = weights.sum()
    centre = (weights * nodes).sum() / total
    variance = half**2 * (weights * (nodes - centre) ** 2).sum() / total
    log_mass = jnp.log(half * total) - middle**2 / 2 - LOG_ROOT_2PI
    return Truncated(log_mass, middle + half * centre, half * (1 + centre), variance, 1 - variance)


def _by_difference(a: Array, width: Array) -> Truncated:
    """The tail above `a` less the tail above `a + width`: a mixture with a negative weight."""
    # Ends that are further apart than this leave nothing in the second tail.
    kept, cut = above(a), above(jnp.minimum(a + width, jnp.maximum(a, 0) + _NOTHING))
    width = jnp.minimum(width, jnp.maximum(-a, 0) + _NOTHING)
    # In the tail both log masses are large, so their difference is taken on paper.
    hazards = jnp.where(a > 0, kept.mean, 1) / jnp.where(a > 0, cut.mean, 1)
    log_share = jnp.where(
        a > 0, jnp.log(hazards) - width * (a + width / 2), cut.log_mass - kept.log_mass
    )
    share = jnp.exp(log_share)
    odds = share / (1 - share)
    distance = width + cut.excess - kept.excess
    loss = odds * (cut.variance - kept.variance + (1 + odds) * distance**2)
    return Truncated(
        kept.log_mass + jnp.log1p(-share),
        kept.mean - odds * distance,
        kept.excess - odds * distance,
        kept.variance - loss,
        kept.shrinkage + loss,
    )
