"""Where the tilted density lies. Nothing here carries a derivative."""

from typing import NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ep_jax.factors.quadrature.integrand import Integrand, accuracy

_NEWTON_STEPS = 14
_EDGE_STEPS = 3


class Window(NamedTuple):
    """A mode, the log factor there, and the offsets from it between which the mass lies."""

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
        return Window(
            mode, level, jnp.minimum(lower, sides[0] * width), jnp.maximum(upper, sides[1] * width)
        )

    def improve(_: Array, edges: Array) -> Array:
        # Newton's method for log(fall) against log(distance), which is nearly a straight line.
        values, slopes = site.tilted_at(mode, edges)
        fall = level - values
        step = jnp.log(depth / fall) * jnp.minimum(fall / jnp.abs(edges * slopes), 1)
        return edges * jnp.where(jnp.isfinite(step), jnp.exp(jnp.minimum(step, 2)), 0.25)

    return Window(mode, level, *lax.fori_loop(0, _EDGE_STEPS, improve, sides * width))


def _climb(site: Integrand) -> tuple[Array, Array, Array]:
    """Newton's method from the better of the cavity's mean and the first landmark.

    Returns the point, the log factor there, and the width that the curvature implies.
    """
    mean, precision = site.cavity.mean, 1 / site.cavity.variance

    def with_slope(f: Array) -> tuple[Array, Array]:
        return jax.jvp(site.log_factor, (f,), (jnp.ones_like(f),))

    def moving(state: Array) -> Array:
        return state[2] ** 2 * state[3] > 0.01

    def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        count, state = carry
        point, level, step, curvature = state
        trial = jnp.where(count == 1, site.landmarks[0], point + step)
        (value, slope), (_, bend) = jax.jvp(with_slope, (trial,), (jnp.ones_like(trial),))
        gain = value - level - (trial - point) * (trial + point - 2 * mean) * precision / 2
        steep = precision + jnp.where(bend < 0, -bend, 0)
        new = jnp.stack([trial, value, (slope - (trial - mean) * precision) / steep, steep])
        old = jnp.stack([point, level, jnp.where(count == 1, step, step / 4), curvature])
        active = (count < 2) | moving(state)
        return count + 1, jnp.where(active, jnp.where(gain > 0, new, old), state)

    def unfinished(carry: tuple[Array, Array]) -> Array:
        return (carry[0] < 2) | (carry[0] < _NEWTON_STEPS) & eqxi.unvmap_any(moving(carry[1]))

    start = jnp.stack([mean, -jnp.inf, 0.0, precision])
    point, level, _, curvature = lax.while_loop(unfinished, advance, (jnp.int32(0), start))[1]
    return point, level, lax.rsqrt(curvature)
