"""EP on a surrogate, with Anderson acceleration."""

import os
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from ep_jax import trees
from ep_jax.engine.likelihood import Likelihood
from ep_jax.engine.step import divide
from ep_jax.families import Distribution, Site
from ep_jax.linalg import matmul
from ep_jax.priors.base import Surrogate

_DEPTH = int(os.environ.get("DEPTH", 8))


class _State(NamedTuple):
    x: Float[Array, " m"]
    last: Float[Array, "2 m"]
    memory: Float[Array, "2 depth m"]
    age: Int[Array, ""]
    size: Float[Array, ""]
    best: Site
    least: Float[Array, ""]
    count: Int[Array, ""]


def settle(likelihood, surrogate, cavities, goal, most):
    power = likelihood.power
    start, _ = cavities.coordinates()
    m, dtype = start.size, start.dtype

    def iterate(state: _State) -> _State:
        now = cavities.at(state.x.reshape(start.shape))
        tilted = likelihood.tilt(now)
        sites = divide(tilted, now, power)
        image, units = surrogate.cavities(sites, tilted.matched, power).coordinates()
        residual = ((image - state.x.reshape(start.shape)) / units).ravel()
        size = jnp.sqrt(jnp.sum(residual**2))
        new = jnp.stack([residual, image.ravel()])

        age = jnp.where((size > float(os.environ.get("GROW",2)) * state.size) | (state.age >= _DEPTH), 0, state.age + 1)
        memory = jnp.where(jnp.arange(_DEPTH)[:, None] < age - 1, state.memory, 0)
        step = new - state.last
        step -= matmul(matmul(memory[0], step[0]), memory)
        step = step * lax.rsqrt(jnp.sum(step[0] ** 2) + jnp.finfo(dtype).tiny)
        memory = jnp.where(jnp.arange(_DEPTH)[:, None] == age - 1, step[:, None], memory)
        x = new[1] - matmul(matmul(memory[0], residual), memory[1])
        better = size < state.least
        best, least = trees.select(better, (sites, size), (state.best, state.least))
        if os.environ.get("DBG"):
            import jax; jax.debug.print("   {} {} {}", state.count, size, age)
        return _State(x, new, memory, age, size, best, least, state.count + 1)

    inf = jnp.asarray(jnp.inf, dtype)
    first = _State(start.ravel(), jnp.zeros((2, m), dtype), jnp.zeros((2, _DEPTH, m), dtype), jnp.int32(_DEPTH), inf, cavities.neutral(), inf, jnp.int32(0))
    last = lax.while_loop(lambda s: (s.count < most) & (s.size > goal), iterate, first)
    if os.environ.get("CNT"):
        import jax; jax.debug.print("  inner {} {}", last.count, last.least)
    return last.best
