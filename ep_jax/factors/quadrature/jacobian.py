"""Derivatives of every order, in both modes, for work on independent sites that has loops in it."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

T = TypeVar("T")


@eqx.filter_custom_jvp
def by_site_jacobians(shared: Any, rows: Any, *, work: Callable[[Any, Any], T]) -> T:
    """`work(shared, rows)`, where each row of the result depends on that of `rows` alone.

    So one forward pass for each input of a site gives every site's Jacobian. Reverse mode then
    stores no nodes, and a branch of a `where` that is not taken cannot send it NaN.
    """
    return work(shared, rows)


@by_site_jacobians.def_jvp
def _(primals: Any, tangents: Any, *, work: Callable[[Any, Any], Any]) -> Any:
    def flat(row: Any) -> Any:
        return ravel_pytree((tangents[0], row))

    count = len(jax.tree.leaves(primals[1])[0])
    example, unflatten = flat(jax.tree.map(lambda x: x[0], tangents[1]))
    size, dtype = len(example), example.dtype

    def with_jacobian(*inputs: Any) -> Any:
        def moved(change: Any) -> Any:
            result = work(*eqx.apply_updates(inputs, unflatten(change)))
            return result, result

        return jax.jacfwd(moved, has_aux=True)(jnp.zeros(size, dtype))

    jacobians, result = by_site_jacobians(*primals, work=with_jacobian)
    changes = jax.vmap(lambda row: flat(row)[0], axis_size=count)(tangents[1])
    along = jax.vmap(lambda J, change: (J * change).sum(axis=-1))
    return result, jax.tree.map(lambda J: along(J, changes), jacobians)
