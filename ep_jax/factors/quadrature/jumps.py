"""First derivatives in a parameter that moves a jump of the factor, as a bound of its support does.

Automatic differentiation sees no such move. So the jump is located again at parameters on either
side, and the mass that it sweeps over is added to the derivative.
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


def with_moving_jumps(
    describe: Callable[..., Integrand], model: Any, found: Integral, places: Float[Array, "2 k"]
) -> Integral:
    """`found`, with that derivative for jumps between the `places`. Forward mode only."""
    still = trees.frozen(found)
    swept = _swept(model, still, places, describe=describe)
    away = places.mean(axis=0) - still.mean
    shift, widening = jnp.sum(swept * away), jnp.sum(swept * (away**2 - still.variance))
    return found._replace(
        log_normalizer=found.log_normalizer + swept.sum(),
        mean=found.mean + shift,
        variance=found.variance + widening,
        precision=found.precision - widening / still.variance / still.variance,
        slope=found.slope + shift / describe(*model).cavity.variance,
    )


@eqx.filter_custom_jvp
def _swept(model: Any, found: Integral, places: Array, *, describe: Any) -> Float[Array, " k"]:
    """The share of the mass that each jump has added by moving: zero, here."""
    # A constant would not be batched as its tangent is, which `vmap` cannot handle.
    return 0 * places[0]


@_swept.def_jvp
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
    step = jnp.clip(1000 * eps * jnp.abs(found.mean), eps**0.45 * size, size / 16)
    margin = jnp.sqrt(found.variance) * eps**0.12

    def locate(sign: Array) -> tuple[Array, Array]:
        site = describe(*eqx.apply_updates(model, unflatten(sign * step * direction)))

        def density(f: Array) -> Array:
            logs = jax.vmap(site.log_factor)(f) + site.cavity.log_prob(f)
            return jnp.exp(logs - found.log_normalizer)

        def steeper_half(_: Array, ends: Array) -> Array:
            points = jnp.stack([ends[0], ends.mean(axis=0), ends[1]])
            changes = jnp.abs(jnp.diff(jax.vmap(density)(points), axis=0))
            return jnp.where(changes[0] > changes[1], points[:2], points[1:])

        start = jnp.stack([places[0] - margin, places[1] + margin])
        ends = lax.fori_loop(0, jnp.finfo(places.dtype).nmant, steeper_half, start)
        return ends[0], density(ends[0]) - density(ends[1])

    (before, now, after), drops = jax.vmap(locate)(jnp.array([-1, 0, 1], places.dtype))
    # The margin may hold a neighbour's jump, which must not count twice.
    slack = 4 * eps * (jnp.abs(now) + margin)
    own = (now >= places[0] - slack) & (now <= places[1] + slack)
    repeated = jnp.tril(jnp.abs(now[:, None] - now) <= slack, -1) & own
    real = own & ~repeated.any(axis=1) & (jnp.abs(drops[1]) * margin > 100 * eps)
    followed = jnp.abs(drops - drops[1]).max(axis=0) < jnp.abs(drops[1]) / 2
    rate = trees.nan_unless(followed, drops[1] * (after - before) / (2 * step))
    return _swept(*primals, describe=describe), jnp.where(real, rate, 0)
