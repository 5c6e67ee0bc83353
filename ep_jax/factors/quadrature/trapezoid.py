"""The fast rule: equally spaced nodes across the window.

For a smooth density that has died away at both ends, its error falls exponentially with the
spacing (Trefethen and Weideman 2014). The even nodes against the odd ones estimate it.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ep_jax import trees
from ep_jax.factors.quadrature.integrand import Integral, Integrand, accuracy, from_moments
from ep_jax.factors.quadrature.window import Window
from ep_jax.linalg import matmul

NODES_A_PASS = 32

# Where a second mode is sought, in the cavity's standard deviations.
_FAR = np.outer([-1, 1], [8, 9.5, 12, 16, 24, 48, 256, 4096]).ravel()


def trapezoid(site: Integrand, window: Window, passes: Int[Array, ""]) -> Integral:
    """The rule with `passes` times `NODES_A_PASS` nodes."""
    cavity, dtype = site.cavity, window.mode.dtype
    last = (passes * NODES_A_PASS - 1).astype(dtype)

    # Nodes that follow the cavity give a weak site's derivatives without cancellation.
    still = trees.frozen(cavity)
    wide = window.upper - window.lower > 10 * still.std
    stretch = jnp.where(wide, cavity.std / still.std, 1)
    shift = cavity.mean - still.mean + (window.mode - still.mean) * (stretch - 1)
    origin = window.mode + jnp.where(wide, shift, 0)
    middle = stretch * (window.upper + window.lower) / 2
    half = stretch * (window.upper - window.lower) / 2

    def add_pass(count: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        index = count * NODES_A_PASS + jnp.arange(NODES_A_PASS, dtype=count.dtype)
        u, sign = index * (2 / last) - 1, 1 - 2 * (index % 2)
        columns = [u**0, u, u * u, sign, sign * u, sign * u * u, index == 0, index == last]
        basis = jnp.stack(columns, axis=1).astype(dtype)

        offsets = middle + half * u
        values, slopes = site.factor_at(origin + offsets)
        logs = values - window.level + site.log_cavity(origin, offsets)
        # A node without mass may have a slope or a tangent that is not finite.
        empty = logs < -80
        p = jnp.exp(jnp.where(empty, -80, logs))
        parts = [
            matmul(p, basis),
            matmul(p * jnp.where(empty, 0, slopes), basis[:, :2]),
            matmul(jnp.where(empty, 0, site.statistics_at(origin + offsets)), p),
        ]
        return tuple(total + part for total, part in zip(sums, parts, strict=True))

    sizes = 8, 2, len(site.statistics_at(origin[None]))
    zeros = tuple(jnp.zeros(size, dtype) for size in sizes)
    sums, slopes, statistics = lax.fori_loop(jnp.int32(0), passes, add_pass, zeros)

    mass, spacing = sums[0], 2 * half / last
    _, centre, square, odd, odd_first, odd_second, first, final = sums / mass
    spread = square - centre**2
    mismatch = (
        jnp.abs(odd)
        + jnp.abs(odd_first - centre * odd) * lax.rsqrt(spread)
        + jnp.abs(odd_second - centre * (2 * odd_first - centre * odd)) / spread
    )
    if site.smoothness is not None:
        # The mismatch is the error at twice the spacing, and such a factor does far better here.
        gain = 10 * jnp.exp(-math.pi * site.smoothness / spacing)
        mismatch *= jnp.minimum(gain + mismatch, 1)
    error = mismatch + passes * (first * (1 + centre) ** 2 + final * (1 - centre) ** 2) / spread
    if not site.log_concave:
        error = jnp.where(_overlooks(site, window, spacing, mass), jnp.inf, error)

    log_mass = window.level + jnp.log(mass * spacing)
    offset, variance = middle + half * centre, half**2 * spread
    direct = from_moments(cavity, origin, log_mass, offset, variance, error, statistics / mass)
    return _refined(direct, site, slopes[0] / mass, half * (slopes[1] - centre * slopes[0]) / mass)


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


def _overlooks(
    site: Integrand, window: Window, spacing: Float[Array, ""], mass: Float[Array, ""]
) -> Bool[Array, ""]:
    """Whether there are signs of mass outside the window, or of a landmark between the nodes."""
    dtype, std = spacing.dtype, site.cavity.std
    start, landmarks = site.cavity.mean - window.mode, site.landmarks - window.mode
    way = start + np.linspace(0.4, 0.95, 8, dtype=dtype) * (landmarks[0] - start)
    around = landmarks[:, None] + spacing * np.linspace(-0.25, 0.25, 5, dtype=dtype)
    offsets = jnp.concatenate([around.ravel(), way, start + std * _FAR.astype(dtype)])
    logs, slopes = site.tilted_at(window.mode, offsets)

    matters = logs - window.level > jnp.log(accuracy(dtype).goal * mass * spacing / std / 500)
    outside = (offsets < window.lower) | (offsets > window.upper)
    beyond = outside & (matters | (slopes * offsets > 0))

    near = logs[: around.size].reshape(around.shape)
    roughness = jnp.abs(matmul(near, np.array([1, -4, 6, -4, 1], dtype)))
    allowed = 1e-4 + 16 * jnp.finfo(dtype).eps * (1 + jnp.abs(near[:, 2]))
    rough = matters[2 : around.size : 5] & ~(roughness < allowed)
    return beyond.any() | rough.any()
