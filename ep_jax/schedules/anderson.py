"""EP on a surrogate, with Anderson acceleration or with its one-number form.

The iteration runs on the cavities' coordinates and not on the sites. So however far it
extrapolates, each cavity is proper and each site is one that its factor proposed.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ep_jax import trees
from ep_jax.engine.likelihood import Likelihood
from ep_jax.families import Distribution, Site
from ep_jax.linalg import matmul
from ep_jax.priors.base import Surrogate

_DEPTH = 8
_MOST_ITERATIONS = 40
# Extrapolation needs a nearly linear map: a residual that is below this size, and not growing.
_LINEAR = 0.1
_GROWTH = 1.5
# The history starts again when a difference has less than this share outside it.
_DEPENDENT = 1e-3
# No coordinate moves by more than this many of its natural units in one iteration.
_REACH = 1.0
# Log-concave factors on an exact surrogate take longer steps, and need no history: the last two
# residuals tell the share that would have been best (Barzilai and Borwein), up to this limit.
_BOLD_REACH, _MOST_SHARE = 3.0, 100.0
# Rounding has stopped a residual below this size that has not fallen for so many iterations.
_SMALL, _IDLE = 0.01, 8


class _History(NamedTuple):
    """A `table` has three rows: the scaled residual, `x`, the residual.

    Attributes:
        differences: of successive tables, combined so that their first rows are orthonormal.
        age: how many of the `differences` are in use.
    """

    table: Float[Array, "3 m"]
    differences: Float[Array, "3 depth m"]
    age: Int[Array, ""]


class _State(NamedTuple):
    """The iteration's memory.

    Attributes:
        scaled: the latest residual, in natural units.
        size: its root mean square.
        share: of the residual, that is added to `x`. The trust region left `taken` of it.
        best: the sites where `size` was `least`, which is `idle` iterations ago.
    """

    x: Float[Array, " m"]
    scaled: Float[Array, " m"]
    history: _History | None
    size: Float[Array, ""]
    share: Float[Array, ""]
    taken: Float[Array, ""]
    best: Site
    least: Float[Array, ""]
    idle: Int[Array, ""]
    iterations: Int[Array, ""]
    going: Array


def settle(
    likelihood: Likelihood, surrogate: Surrogate, cavities: Distribution, goal: Float[Array, ""]
) -> Site:
    """Sites near a fixed point on the surrogate, from `cavities`, to a residual of `goal`."""
    power, start, exact = likelihood.power, cavities.coordinates()[0], surrogate.exact
    bold = exact and likelihood.log_concave
    reach = _BOLD_REACH if bold else _REACH

    def iterate(last: _State) -> _State:
        now = cavities.at(last.x.reshape(start.shape))
        tilted, sites = likelihood.propose(now)
        residual = (
            surrogate.cavities(sites, tilted.matched, power).coordinates()[0].ravel() - last.x
        )
        units = now.coordinates()[1].ravel()
        scaled = residual / units
        size = jnp.sqrt(matmul(scaled, scaled) / start.size)
        felt = _sensitivity(likelihood, now, sites) if exact else 1

        # Away from the fixed point the iteration is damped, more so each time it turns round.
        far, along = felt * size > _LINEAR, matmul(scaled, last.scaled)
        plain = far | (size > _GROWTH * last.size) | bold
        turned = (along < 0) & (2 * size > last.size) if exact else along < 0
        share = jnp.minimum(last.share * jnp.where(plain, jnp.where(turned, 0.5, 1.3), 1), 1)
        if bold:
            fall = last.size**2 - along / start.size
            gain = jnp.where(fall > 0, fall / (fall + size**2 - along / start.size), 2)
            secant = jnp.minimum(last.taken * gain, _MOST_SHARE)
            share = jnp.where(far | ~(secant > 0), share, secant)
        history, move = last.history, share * residual
        if history is not None:
            history, mixed = _mixed(history, jnp.stack([scaled, last.x, residual]), plain)
            move = mixed[1] + share * mixed[2] - last.x
        # Narrow cavities excuse a long move of a mean, whose unit is a deviation, and of no other.
        length = jnp.abs(move * jnp.where(units == 1, 1, felt / units)).max()
        cut = reach / jnp.maximum(length, reach)

        better = (size < last.least) | (last.iterations == 0)
        best, least = trees.select(better, (sites, size), (last.best, last.least))
        idle, iterations = jnp.where(better, 0, last.idle + 1), last.iterations + 1
        going = (iterations < _MOST_ITERATIONS) & (size > goal / (10 if exact else 1))
        if exact:
            # The gap at these sites is the next residual, which the latest rate foretells.
            # That rate is too hopeful by up to ten times, as the fastest modes die first.
            rate = jnp.where(last.iterations == 0, 1, size / last.size) * 10
            going &= (size * rate > goal) & (size > 2 * now.rounding().mean())
            going &= (least > _SMALL) | (idle < _IDLE)
        step = last.x + cut * move, scaled, history, size, share, cut * share
        return _State(*step, best, least, idle, iterations, going)

    infinity, zero = jnp.asarray(jnp.inf, start.dtype), jnp.zeros((), jnp.int32)
    zeros = jnp.zeros((3, _DEPTH, start.size), start.dtype)
    first = _State(
        x=start.ravel(),
        scaled=jnp.zeros_like(start.ravel()),
        history=None if bold else _History(zeros[:, 0], zeros, zero + _DEPTH),
        size=infinity,
        share=jnp.ones_like(infinity),
        taken=jnp.zeros_like(infinity),
        best=cavities.neutral(),
        least=infinity,
        idle=zero,
        iterations=zero,
        going=infinity > goal,
    )
    return lax.while_loop(lambda state: state.going, iterate, first).best


def _sensitivity(likelihood: Likelihood, cavities: Distribution, sites: Any) -> Float[Array, ""]:
    """A cavity's deviation, in units of a typical site's own length scale.

    Where many sites share few weights, cavities are narrow and can move far before sites change.
    """
    shares = jnp.abs((sites**likelihood.power).precision * cavities.covariance)
    typical = (jnp.minimum(shares, 1).sum() + 0.1) / (likelihood.mask.sum() + 0.1)
    return jnp.sqrt(jnp.minimum(typical, 1))


def _mixed(last: _History, table: Float[Array, "3 m"], afresh: Array) -> tuple[_History, Array]:
    """Least squares over the differences, by one step of Gram-Schmidt an iteration."""
    depth = last.differences.shape[1]
    slots, age = (
        jnp.arange(depth)[:, None],
        jnp.where(afresh | (last.age >= depth), 0, last.age + 1),
    )
    differences = jnp.where(slots < age - 1, last.differences, 0)
    change = table - last.table
    new = change - matmul(matmul(differences[0], change[0]), differences)
    # Where few modes are left, as among equal sites, a further difference would be all rounding.
    remainder, whole = matmul(new[0], new[0]), matmul(change[0], change[0])
    spent = remainder < _DEPENDENT**2 * whole
    age, new = jnp.where(spent, 1, age), jnp.where(spent, change, new)
    differences = jnp.where(spent, 0, differences)
    new *= lax.rsqrt(jnp.where(spent, whole, remainder) + jnp.finfo(table.dtype).tiny)
    differences = jnp.where(slots == age - 1, new[:, None], differences)
    mixed = table - matmul(matmul(differences[0], table[0]), differences)
    return _History(table, differences, age), mixed
