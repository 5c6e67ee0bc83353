"""Where the tilted density lies. Nothing here carries a derivative."""

from typing import Any, NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ep_jax import trees
from ep_jax.factors.quadrature.integrand import Integrand, accuracy

_NEWTON_STEPS = 14
_EDGE_STEPS = 3
# Where a second mode is sought, in the cavity's standard deviations.
_FAR = np.outer([-1, 1], [8, 9.5, 12, 16, 24, 48, 256, 4096]).ravel()


class Window(NamedTuple):
    """A mode, the log factor there, and the offsets from it between which the mass lies.

    The offsets are NaN where equally spaced nodes could overlook some of the mass.
    """

    mode: Float[Array, ""]
    level: Float[Array, ""]
    lower: Float[Array, ""]
    upper: Float[Array, ""]


def find_window(site: Integrand) -> Window:
    """A guess, which the rules check. Unless the factor is log-concave, it holds the cavity."""
    mode, level, width = _climb(site)
    depth = accuracy(mode.dtype).depth
    sides = np.array([-1, 1], mode.dtype) * (2 * depth) ** 0.5
    if not site.log_concave:
        lower, upper = site.cavity.mean - mode + sides * site.cavity.std
        ends = jnp.minimum(lower, sides[0] * width), jnp.maximum(upper, sides[1] * width)
        complete = ~_overlooks(site, Window(mode, level, *ends), width)
        return Window(mode, level, *trees.nan_unless(complete, ends))

    def improve(_: Array, edges: tuple[Array, Array]) -> tuple[Array, Array]:
        # Newton's method for log(fall) against log(distance), which is nearly a straight line.
        edge, other = edges
        value, slope = (x[0] for x in site.tilted_at(mode, edge[None]))
        fall, rate = (level - value).astype(jnp.float32), (edge * slope).astype(jnp.float32)
        step = jnp.log(depth / fall) * jnp.minimum(fall / jnp.abs(rate), 1)
        return other, edge * jnp.where(jnp.isfinite(step), jnp.exp(jnp.minimum(step, 2)), 0.25)

    # The sides take turns: side by side they would make arrays too short to vectorise.
    return Window(mode, level, *lax.fori_loop(0, 2 * _EDGE_STEPS, improve, tuple(sides * width)))


def _overlooks(site: Integrand, window: Window, width: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether there are signs of mass outside the window, or of a sharp feature at a landmark."""
    dtype, std = width.dtype, site.cavity.std
    start, landmarks = site.cavity.mean - window.mode, site.landmarks - window.mode
    way = start + np.linspace(0.4, 0.95, 8, dtype=dtype) * (landmarks[0] - start)
    steps = np.arange(-2, 3, dtype=dtype) if site.smoothness is None else np.zeros(1, dtype)
    around = landmarks[:, None] + (window.upper - window.lower) / 2048 * steps
    offsets = jnp.concatenate([around.ravel(), way, start + std * _FAR.astype(dtype)])
    logs, slopes = site.tilted_at(window.mode, offsets)

    matters = logs - window.level > jnp.log(accuracy(dtype).goal * width / std / 200)
    outside = (offsets < window.lower) | (offsets > window.upper)
    beyond = (outside & (matters | (slopes * offsets > 0))).any()
    if site.smoothness is not None:
        return beyond
    near = logs[: around.size].reshape(around.shape).T
    roughness = jnp.abs(near[0] + near[4] - 4 * (near[1] + near[3]) + 6 * near[2])
    allowed = 1e-4 + 16 * jnp.finfo(dtype).eps * (1 + jnp.abs(near[2]))
    return beyond | (matters[2 : around.size : 5] & ~(roughness < allowed)).any()


def _climb(site: Integrand) -> tuple[Array, Array, Array]:
    """Newton's method from the better of the cavity's mean and the first landmark.

    Returns the point, the log factor there, and the width that the curvature implies.
    """
    mean, precision = site.cavity.mean, 1 / site.cavity.variance

    def with_slope(f: Array) -> tuple[Array, Array]:
        return jax.jvp(site.log_factor, (f,), (jnp.ones_like(f),))

    def moving(state: Any) -> Array:
        return state[2] ** 2 * state[3] > 0.01

    def advance(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        count, state = carry
        point, level, step, curvature = state
        trial = jnp.where(count == 1, site.landmarks[0], point + step)
        (value, slope), (_, bend) = jax.jvp(with_slope, (trial,), (jnp.ones_like(trial),))
        gain = value - level - (trial - point) * (trial + point - 2 * mean) * precision / 2
        steep = precision + jnp.where(bend < 0, -bend, 0)
        new = trial, value, (slope - (trial - mean) * precision) / steep, steep
        old = point, level, jnp.where(count == 1, step, step / 4), curvature
        return count + 1, trees.select((gain > 0) & ((count < 2) | moving(state)), new, old)

    def unfinished(carry: tuple[Array, Any]) -> Array:
        return (carry[0] < 2) | (carry[0] < _NEWTON_STEPS) & eqxi.unvmap_any(moving(carry[1]))

    start = mean, jnp.full_like(mean, -jnp.inf), jnp.zeros_like(mean), precision
    point, level, _, curvature = lax.while_loop(unfinished, advance, (jnp.int32(0), start))[1]
    return point, level, lax.rsqrt(curvature)
