"""The fast rule: equally spaced nodes across the window, or nodes that crowd round a landmark.

For a smooth density that has died away at both ends, the error falls exponentially with the
spacing. The even nodes against the odd ones estimate it.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ep_jax import trees
from ep_jax.factors.quadrature.integrand import Integral, Integrand, accuracy, from_moments
from ep_jax.factors.quadrature.window import Window
from ep_jax.linalg import matmul

_NODES_A_PASS = 32
_FLOOR = 60.0


class Ladder(NamedTuple):
    """Rules on [−1, 1] in rising order of cost. Each is a run of passes in the same tables.

    Attributes:
        basis: for each node, its weight times 1, x and x²; the same with alternating signs; and
            its weight if it is the first node, or the last.
        crowded: whether a rule's nodes are `sinh` of equally spaced ones.
        spacing: between a rule's closest nodes.
    """

    nodes: Float[Array, "passes nodes"]
    basis: Float[Array, "passes nodes 8"]
    start: Int[Array, " rules"]
    stop: Int[Array, " rules"]
    crowded: Bool[Array, " rules"]
    spacing: Float[Array, " rules"]


def ladder_for(site: Integrand) -> Ladder:
    # A rule is its number of passes, and the largest argument of sinh or 0.
    if site.smoothness is not None:
        rules = (1, 0.0), (3, 0.0), (5, 5.5), (9, 10.0)
    else:
        # A factor of which nothing is known is looked at closely from the start.
        rules = ((2, 0.0), (8, 0.0)) if site.log_concave else ((8, 0.0),)
    return Ladder(*map(jnp.asarray, _tables(rules, site.cavity.mean.dtype)))


@functools.cache
def _tables(rules: tuple[tuple[int, float], ...], dtype: np.dtype) -> list[np.ndarray]:
    nodes, bases = [], []
    for passes, reach in rules:
        x, step = np.linspace(-1, 1, passes * _NODES_A_PASS, retstep=True)
        weights = np.full_like(x, step)
        if reach:
            weights *= reach * np.cosh(reach * x) / np.sinh(reach)
            x = np.sinh(reach * x) / np.sinh(reach)
        powers, signs = np.vander(x, 3, increasing=True), (-1) ** np.arange(len(x))[:, None]
        nodes.append(x)
        bases.append(weights[:, None] * np.c_[powers, signs * powers, x == x[0], x == x[-1]])
    counts = np.array([passes for passes, _ in rules])
    return [
        np.concatenate(nodes).reshape(-1, _NODES_A_PASS).astype(dtype),
        np.concatenate(bases).reshape(-1, _NODES_A_PASS, 8).astype(dtype),
        (counts.cumsum() - counts).astype(np.int32),
        counts.cumsum().astype(np.int32),
        np.array([reach > 0 for _, reach in rules]),
        np.array([np.diff(x).min() for x in nodes], dtype),
    ]


def _span(site: Integrand, window: Window, crowded: Array) -> tuple[Array, Array]:
    """The offset of the rule's middle from the mode, and half its width."""
    mark = jnp.clip(lax.stop_gradient(site.landmarks[0]) - window.mode, window.lower, window.upper)
    middle = jnp.where(crowded, mark, (window.upper + window.lower) / 2)
    return middle, jnp.maximum(window.upper - middle, middle - window.lower)


def may_do(site: Integrand, window: Window, rule: Int[Array, ""]) -> Bool[Array, ""]:
    """Whether the rule is worth trying."""
    ladder = ladder_for(site)
    spacing = _span(site, window, ladder.crowded[rule])[1] * ladder.spacing[rule]
    if site.smoothness is None:
        return spacing > 0
    return spacing < site.smoothness * jnp.where(ladder.crowded[rule], 0.25, 1.5)


def trapezoid(site: Integrand, window: Window, rule: Int[Array, ""]) -> Integral:
    """The integral by that rule of the site's ladder."""
    cavity, ladder = site.cavity, ladder_for(site)
    middle, half = _span(site, window, ladder.crowded[rule])

    # Nodes that follow the cavity give a weak site's derivatives without cancellation.
    still = trees.frozen(cavity)
    follows = (half > 5 * still.std) & (rule == 0)
    stretch = jnp.where(follows, _unit_ratio(cavity.std), 1)
    shift = cavity.mean - still.mean + (window.mode - still.mean) * (stretch - 1)
    origin = window.mode + jnp.where(follows, shift, 0)
    middle, half = stretch * middle, stretch * half

    def add_pass(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        offsets, basis = middle + half * ladder.nodes[index], ladder.basis[index]
        values, slopes = site.factor_at(origin + offsets)
        logs = values - window.level + site.log_cavity(origin, offsets)
        # A node without mass may have a slope or a tangent that is not finite.
        p = jnp.exp(jnp.where(logs < -_FLOOR, -_FLOOR, logs))
        empty = p < math.exp(1 - _FLOOR)
        parts = [
            matmul(p, basis),
            matmul(jnp.where(empty, 0, p * slopes), basis[:, :2]),
            matmul(jnp.where(empty, 0, p * site.statistics_at(origin + offsets)), basis[:, 0]),
        ]
        return tuple(total + part for total, part in zip(sums, parts, strict=True))

    sizes = 8, 2, site.statistics_size
    zeros = tuple(jnp.zeros(size, half.dtype) for size in sizes)
    sums, slopes, statistics = lax.fori_loop(ladder.start[rule], ladder.stop[rule], add_pass, zeros)

    mass = sums[0]
    _, centre, square, odd, odd_first, odd_second, first, final = sums / mass
    spread = square - centre**2
    mismatch = (
        jnp.abs(odd)
        + jnp.abs(odd_first - centre * odd) * lax.rsqrt(spread)
        + jnp.abs(odd_second - centre * (2 * odd_first - centre * odd)) / spread
    )
    if site.smoothness is not None:
        # The mismatch is the error at twice the spacing, and such a factor does far better here.
        gain = 10 * jnp.exp(-math.pi * site.smoothness / (half * ladder.spacing[rule]))
        mismatch *= jnp.minimum(gain + mismatch + ladder.crowded[rule], 1)
    tails = (first * (1 + centre) ** 2 + final * (1 - centre) ** 2) / spread
    error = mismatch + tails * (ladder.stop - ladder.start)[rule]

    log_mass = window.level + jnp.log(mass * half)
    offset, variance = middle + half * centre, half**2 * spread
    direct = from_moments(cavity, origin, log_mass, offset, variance, error, statistics / mass)
    return _refined(direct, site, slopes[0] / mass, half * (slopes[1] - centre * slopes[0]) / mass)


def _unit_ratio(x: Array) -> Array:
    """Exactly 1, with the derivatives of `x` over its present value."""
    return 1 + (x - lax.stop_gradient(x)) / lax.stop_gradient(x)


def _refined(direct: Integral, site: Integrand, slope: Array, widening: Array) -> Integral:
    """The moments of a weak site by parts, where differences from the cavity's would cancel.

    With `g` the log factor, the mean moves by `v E[g′]` and the variance by `v Cov(f, g′)`. That
    is false for a factor with a jump, so it is used only where it confirms the direct moments.
    """
    cavity = site.cavity
    variance = cavity.variance * (1 + widening)
    by_parts = direct._replace(
        mean=cavity.mean + cavity.variance * slope,
        variance=variance,
        precision=-widening / variance,
        slope=slope,
    )
    distance = jnp.abs(variance / direct.variance - 1) + jnp.abs(slope - direct.slope) * cavity.std
    weak = jnp.abs(widening) + jnp.abs(slope) * cavity.std < 0.1
    return trees.select(weak & (distance < 5 * accuracy(slope.dtype).goal), by_parts, direct)
