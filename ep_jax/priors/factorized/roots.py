"""Derivatives of what an inner iteration has solved for."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ep_jax import trees

Linear = Callable[[Array], Array]


@eqx.filter_custom_jvp
def as_root(
    inputs: Any,
    found: Array,
    aid: Any,
    *,
    equation: Callable[[Any, Array], Array],
    solve: Callable[[Any, Linear, Array], Array],
) -> Array:
    """`found`, moving with `inputs` so that `equation(inputs, found)` stays zero.

    `solve(aid, product, right)` inverts the equation's Jacobian, which it knows as `product`.
    """
    return found


@as_root.def_jvp
def _(primals: Any, tangents: Any, *, equation: Any, solve: Any) -> tuple[Array, Array]:
    (inputs, _, aid), root = primals, as_root(*primals, equation=equation, solve=solve)
    push = None
    if jax.tree.leaves(tangents[0]):
        push = eqx.filter_jvp(lambda own: equation(own, root), (inputs,), (tangents[0],))[1]
    if push is None:
        return root, jnp.zeros_like(root)
    product = jax.linearize(lambda x: equation(inputs, x), root)[1]
    return root, -solve(trees.frozen(aid), product, push)
