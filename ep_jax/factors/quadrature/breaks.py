"""Derivatives in a parameter that moves a jump or kink of the factor, such as a bound.

Automatic differentiation sees no such move. If the break goes from `x` to `x + δ`, the density on
its left replaces that on its right in between. With `D` their difference, the mass gains
`δ D + δ² D′/2`. That is zero in value, and has the missing first and second derivatives.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from ep_jax import trees
from ep_jax.factors.quadrature.integrand import Integral, Integrand


@eqx.filter_custom_jvp
def with_moving_breaks(
    model: Any, found: Integral, places: Float[Array, "2 k"], *, describe: Callable[..., Integrand]
) -> Integral:
    """`found`, with those derivatives for breaks between the `places`. Forward mode only."""
    return found


@with_moving_breaks.def_jvp
def _(primals: Any, tangents: Any, *, describe: Callable[..., Integrand]) -> Any:
    places = primals[2]

    def corrected(model: Any, found: Integral) -> Integral:
        site, still = describe(*model), trees.frozen(found)
        std, eps = jnp.sqrt(still.variance), jnp.finfo(places.dtype).eps
        moving = _locate(model, still, places, describe=describe)
        x = lax.stop_gradient(moving)
        gap = 4 * eps * (jnp.abs(x) + std)
        drop, bend = jnp.subtract(*(_density(site, found, x + side * gap) for side in (-1, 1)))

        # The search around one panel may find a neighbour's break, which must not count twice.
        own = (x >= places[0] - gap) & (x <= places[1] + gap)
        own &= ~(jnp.tril(jnp.abs(x[:, None] - x) <= gap, -1) & own).any(axis=1)
        # A break that is no larger than this could be the factor's own rounding.
        least = 3 * eps**0.5 + 10 * gap / std
        jumps = jnp.abs(drop) * std > least
        own &= jumps | (jnp.abs(bend) * still.variance > least)
        # At a kink the two sides meet, but no longer do so once a parameter has moved.
        drop -= jnp.where(jumps, 0, lax.stop_gradient(drop))
        move, drop, bend, away = jnp.where(
            own, jnp.stack([moving - x, drop, bend, x - found.mean]), 0
        )
        gained, pushed = move * (drop + move * bend / 2), move**2 * drop / 2

        total = 1 + gained.sum()
        shift = jnp.sum(gained * away + pushed) / total
        squares = jnp.sum(gained * (away**2 - found.variance) + 2 * pushed * away)
        widening = squares / total - shift**2
        variance = found.variance + widening
        return found._replace(
            log_normalizer=found.log_normalizer + jnp.log(total),
            mean=found.mean + shift,
            variance=variance,
            precision=found.precision - widening / variance / found.variance,
            slope=found.slope + shift / site.cavity.variance,
        )

    found, change = eqx.filter_jvp(corrected, primals[:2], tangents[:2])
    return found, jax.tree.map(lambda x, t: jnp.zeros_like(x) if t is None else t, found, change)


def _density(site: Integrand, found: Integral, f: Float[Array, " k"]) -> Float[Array, "2 k"]:
    """The tilted density over its slope."""
    logs, slopes = site.tilted_at(f, jnp.zeros_like(f))
    logs += site.cavity.log_prob(f) - found.log_normalizer
    full = logs > -80
    return jnp.where(full, jnp.exp(logs) * jnp.stack([jnp.ones_like(f), slopes]), 0)


@eqx.filter_custom_jvp
def _locate(model: Any, found: Integral, places: Array, *, describe: Any) -> Float[Array, " k"]:
    """The break in or near each panel, by bisection. NaN where there is none."""
    site, std = describe(*trees.frozen(model)), jnp.sqrt(found.variance)
    info = jnp.finfo(places.dtype)

    def roughness(points: Array) -> Array:
        """What a smooth density would not do between each point and the next."""
        values, slopes = jax.vmap(lambda f: _density(site, found, f), out_axes=1)(points)
        width = jnp.diff(points, axis=0)
        step = jnp.abs(jnp.diff(values, axis=0) - width * (slopes[1:] + slopes[:-1]) / 2)
        step = jnp.where(step > 1000 * info.eps * values.max(axis=0), step, 0)
        return step + std * jnp.abs(jnp.diff(slopes, axis=0))

    def rougher_half(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        points = jnp.stack([state[0][0], state[0].mean(axis=0), state[0][1]])
        left, right = roughness(points)
        return jnp.where(left > right, points[:2], points[1:]), jnp.maximum(left, right)

    start = jnp.stack([places[0] - _margin(found), places[1] + _margin(found)])
    ends, size = lax.fori_loop(0, info.nmant + 2, rougher_half, (start, jnp.zeros_like(start[0])))
    return trees.nan_unless(size * std > 1000 * info.eps * (1 + jnp.abs(ends[0]) / std), ends[0])


@_locate.def_jvp
def _(primals: Any, tangents: Any, *, describe: Any) -> tuple[Array, Array]:
    model, found, places = primals
    eps = jnp.finfo(places.dtype).eps
    direction, unflatten = ravel_pytree(tangents[0])
    moving = jax.tree.map(
        lambda t, x: None if t is None else x, tangents[0], model, is_leaf=lambda t: t is None
    )
    # The direction is one input of the site. The step is small beside it, yet moves f visibly.
    size = jnp.abs(ravel_pytree(moving)[0] * direction).sum()
    size = lax.stop_gradient(jnp.where(size == 0, jnp.sqrt(found.variance), size))
    step = jnp.clip(1000 * eps * jnp.abs(found.mean), eps ** (1 / 3) * size, size / 16)
    step = jnp.maximum(jnp.minimum(step, _margin(found) / 8), 100 * eps * size)

    def moved(sign: Array) -> Array:
        own = eqx.apply_updates(model, unflatten(sign * step * direction))
        return _locate(own, found, places, describe=describe)

    before, after = jax.vmap(moved)(jnp.array([-1, 1], places.dtype))
    return _locate(*primals, describe=describe), (after - before) / (2 * step)


def _margin(found: Integral) -> Float[Array, ""]:
    """How far beyond its panel a break is followed."""
    return jnp.sqrt(found.variance) * jnp.finfo(found.variance.dtype).eps ** 0.12
