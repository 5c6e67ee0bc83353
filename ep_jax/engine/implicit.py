"""Derivatives of the solution of an equation, from the equation alone."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Array, Float

from ep_jax import trees

T = TypeVar("T")
Vector = Float[Array, " n"]


def solve(operator: Callable[[T], T], right: T) -> T:
    """`x` with `operator(x) = right`, for a linear and well-scaled operator. NaN if none is found.

    It needs only products with the operator, and can be differentiated and transposed.
    """
    flat, unflatten = ravel_pytree(right)
    solution = lax.custom_linear_solve(
        lambda x: ravel_pytree(operator(unflatten(x)))[0], flat, _checked_gmres, _checked_gmres
    )
    return unflatten(solution)


def _checked_gmres(product: Callable[[Vector], Vector], right: Vector) -> Vector:
    eps = float(jnp.finfo(right.dtype).eps)
    size = jnp.abs(right).max()
    unit = right / jnp.where(size == 0, 1, size)
    x, _ = gmres(product, unit, tol=eps**0.75, restart=48, maxiter=12, solve_method="incremental")
    solved = jnp.linalg.norm(product(x) - unit) <= eps**0.4 * jnp.linalg.norm(unit)
    return trees.nan_unless(solved, size * x)


def tangent_of(fn: Callable[[Any], T], primal: Any, tangent: Any) -> T:
    """The derivative of `fn` along a `tangent` whose zeros may be `None`, with none in the result."""
    value, change = eqx.filter_jvp(fn, (primal,), (tangent,))
    return zeros_where_none(change, value)


def zeros_where_none(tangents: Any, primals: T) -> T:
    """Tangents with every symbolic zero written out."""
    return jax.tree.map(lambda p, t: jnp.zeros_like(p) if t is None else t, primals, tangents)
