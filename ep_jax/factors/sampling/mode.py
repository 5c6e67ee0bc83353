"""A start for the proposal, however narrow the factor is and however far from the cavity."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ep_jax import solvers
from ep_jax.factors.sampling.importance import Target
from ep_jax.factors.sampling.proposal import Ellipse
from ep_jax.linalg import matmul

_MOST_STEPS = 50
# The multiples of Newton's step that are tried. Long ones come down an exponential wall.
_LENGTHS = np.r_[2.0 ** np.arange(6, -8, -1), 4.0 ** np.arange(-4, -22, -1)]


def laplace(target: Target, draws: Float[Array, "parts d s"]) -> Ellipse:
    """A mode with its curvature. The climb starts at the draw that the factor likes best."""
    cavity, size, dtype = target.cavity, len(target.cavity.mean), target.cavity.mean.dtype

    def log_factor(z: Array) -> Array:
        return target.log_factor(cavity.place(z[:, None])[:, 0])

    def best(z: Float[Array, "d s"], values: Float[Array, " s"]) -> tuple[Array, Array]:
        values = jnp.where(jnp.isnan(values), -jnp.inf, values)
        return z[:, jnp.argmax(values)], values.max()

    def climb(state: tuple[Array, ...]) -> tuple[Array, ...]:
        z, _, _, count = state
        bend, slope = jax.jacfwd(lambda z: (jax.grad(log_factor)(z),) * 2, has_aux=True)(z)
        bend, slope = (jnp.where(jnp.isfinite(x).all(), x, 0) for x in (bend, slope))
        root = _spread(bend)
        step = matmul(root, matmul(slope - z, root))
        trials = z[:, None] + step[:, None] * np.append(0, _LENGTHS).astype(dtype)
        levels = jax.vmap(log_factor, 1)(trials) - jnp.square(trials).sum(axis=0) / 2
        z, level = best(trials, levels)
        return z, root, level - levels[0], count + 1

    def rising(state: tuple[Array, ...]) -> Bool[Array, ""]:
        return (state[2] > 1e-4) & (state[3] < _MOST_STEPS)

    candidates = jnp.column_stack([jnp.zeros(size, dtype), draws[0]])
    z = best(candidates, jax.vmap(log_factor, 1)(candidates))[0]
    first = z, jnp.eye(size, dtype=dtype), jnp.asarray(jnp.inf, dtype), jnp.int32(0)
    z, root, _, _ = lax.while_loop(rising, climb, first)
    return cavity.nest(Ellipse(z, root))


def _spread(bend: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """The lower root of `(shift · I − bend)⁻¹`, with the least of 1, 4, 16, ... that has one."""
    identity = jnp.eye(len(bend), dtype=bend.dtype)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Factored from the last row up, the inverse of the precision's root is lower triangular.
        return 4 * state[0], solvers.cholesky(jnp.flip(state[0] * identity - bend))

    def failed(state: tuple[Array, Array]) -> Bool[Array, ""]:
        return ~(state[1][-1, -1] > 0.5) & (state[0] < jnp.inf)

    _, L = lax.while_loop(failed, attempt, (jnp.ones((), bend.dtype), 0 * identity))
    return solvers.solve_lower(jnp.flip(L).T, identity)
