"""EP on a surrogate, with Anderson acceleration.

The iteration runs on the cavities' coordinates and not on the sites. So however far it
extrapolates, each cavity is proper and each site is one that its factor proposed.
"""

from typing import NamedTuple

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
# No coordinate moves by more than this many of its natural units in one iteration.
_REACH = 1.0


class _State(NamedTuple):
    """The iteration's memory. A `table` has three rows: the scaled residual, `x`, the residual.

    Attributes:
        differences: of successive tables, combined so that their first rows are orthonormal.
        age: how many of the `differences` are in use.
        size: the root mean square of the latest scaled residual.
        share: of the residual, that is added to `x`.
        best: the sites where `size` was `least`.
    """

    x: Float[Array, " m"]
    table: Float[Array, "3 m"]
    differences: Float[Array, "3 depth m"]
    age: Int[Array, ""]
    size: Float[Array, ""]
    share: Float[Array, ""]
    best: Site
    least: Float[Array, ""]
    iterations: Int[Array, ""]


def settle(
    likelihood: Likelihood, surrogate: Surrogate, cavities: Distribution, goal: Float[Array, ""]
) -> Site:
    """Sites near a fixed point on the surrogate, from `cavities`, to a residual of `goal`."""
    power, start = likelihood.power, cavities.coordinates()[0]
    slots = jnp.arange(_DEPTH)[:, None]

    def iterate(last: _State) -> _State:
        now = cavities.at(last.x.reshape(start.shape))
        tilted, sites = likelihood.propose(now)
        residual = (
            surrogate.cavities(sites, tilted.matched, power).coordinates()[0].ravel() - last.x
        )
        units = now.coordinates()[1].ravel()
        table = jnp.stack([residual / units, last.x, residual])
        size = jnp.sqrt(matmul(table[0], table[0]) / start.size)

        # Away from the fixed point the iteration is damped, more so each time it turns round.
        plain = (size > _LINEAR) | (size > _GROWTH * last.size)
        turned = matmul(table[0], last.table[0]) < 0
        share = jnp.minimum(last.share * jnp.where(plain, jnp.where(turned, 0.5, 1.3), 1), 1)
        age = jnp.where(plain | (last.age >= _DEPTH), 0, last.age + 1)

        # Least squares over the differences, by one step of Gram-Schmidt an iteration.
        differences = jnp.where(slots < age - 1, last.differences, 0)
        new = table - last.table
        new -= matmul(matmul(differences[0], new[0]), differences)
        new *= lax.rsqrt(matmul(new[0], new[0]) + jnp.finfo(size.dtype).tiny)
        differences = jnp.where(slots == age - 1, new[:, None], differences)
        mixed = table - matmul(matmul(differences[0], table[0]), differences)

        move = mixed[1] + share * mixed[2] - last.x
        x = last.x + move * (_REACH / jnp.maximum(jnp.abs(move / units).max(), _REACH))
        better = (size < last.least) | (last.iterations == 0)
        best, least = trees.select(better, (sites, size), (last.best, last.least))
        return _State(x, table, differences, age, size, share, best, least, last.iterations + 1)

    infinity = jnp.asarray(jnp.inf, start.dtype)
    first = _State(
        x=start.ravel(),
        table=jnp.zeros((3, start.size), start.dtype),
        differences=jnp.zeros((3, _DEPTH, start.size), start.dtype),
        age=jnp.asarray(_DEPTH, jnp.int32),
        size=infinity,
        share=jnp.ones_like(infinity),
        best=cavities.neutral(),
        least=infinity,
        iterations=jnp.zeros((), jnp.int32),
    )
    return lax.while_loop(
        lambda s: (s.iterations < _MOST_ITERATIONS) & (s.size > goal), iterate, first
    ).best
