"""Derivatives of the solution of an equation, from the equation alone."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from ep_jax import trees
from ep_jax.linalg import matmul

T = TypeVar("T")
Vector = Float[Array, " n"]

_DEPTH = 64
_MOST_PRODUCTS = 1000


def solve(operator: Callable[[T], T], right: T) -> T:
    """`x` with `operator(x) = right`, for a linear and well-scaled operator. NaN if none is found.

    It needs only products with the operator, and can be differentiated and transposed.
    """
    flat, unflatten = ravel_pytree(right)
    solution = lax.custom_linear_solve(
        lambda x: ravel_pytree(operator(unflatten(x)))[0], flat, _least_residual, _least_residual
    )
    return unflatten(solution)


def _least_residual(product: Callable[[Vector], Vector], right: Vector) -> Vector:
    """Generalised conjugate residuals, which take the steps of restarted GMRES.

    JAX's GMRES calls LAPACK, which can hang in a batch: see `solvers`.
    """
    eps = float(jnp.finfo(right.dtype).eps)
    size = jnp.abs(right).max(initial=0)
    unit = right / jnp.where(size == 0, 1, size)
    norm, depth = jnp.linalg.norm(unit), min(_DEPTH, right.size + 1)

    def step(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        # `now` is −x over the residual. `basis` holds directions over their orthonormal products.
        now, basis, count = state
        basis = jnp.where(count % depth == 0, 0, basis)
        new = jnp.stack([now[1], product(now[1])])
        for _ in range(2):
            new -= matmul(matmul(basis[1], new[1]), basis)
        new /= jnp.linalg.norm(new[1])
        return now - matmul(new[1], now[1]) * new, basis.at[:, count % depth].set(new), count + 1

    now, _, _ = lax.while_loop(
        lambda s: (jnp.linalg.norm(s[0][1]) > eps**0.75 * norm) & (s[2] < _MOST_PRODUCTS),
        step,
        (jnp.stack([jnp.zeros_like(unit), unit]), jnp.zeros((2, depth, unit.size), unit.dtype), 0),
    )
    solved = jnp.linalg.norm(product(now[0]) + unit) <= eps**0.4 * norm
    return trees.nan_unless(solved, -size * now[0])


def tangent_of(fn: Callable[[Any], T], primal: Any, tangent: Any) -> T:
    """The derivative of `fn` along `tangent`, whose zeros may be `None`. The result's are not."""
    value, change = eqx.filter_jvp(fn, (primal,), (tangent,))
    return zeros_where_none(change, value)


def zeros_where_none(tangents: Any, primals: T) -> T:
    """Tangents with every symbolic zero written out."""
    return jax.tree.map(lambda p, t: jnp.zeros_like(p) if t is None else t, primals, tangents)
