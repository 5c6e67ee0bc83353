"""The one quadrature, behind every factor on a number that has no closed form.

Each site takes the cheapest rule whose own estimate of its error is small enough: equally spaced
nodes around the mode, more of them, nodes that crowd round a landmark, and then adaptive panels.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ep_jax import trees
from ep_jax.chunks import in_blocks
from ep_jax.factors.quadrature.breaks import with_moving_breaks
from ep_jax.factors.quadrature.chunks import where_pending
from ep_jax.factors.quadrature.integrand import Integral, Integrand, accuracy
from ep_jax.factors.quadrature.jacobian import by_site_jacobians
from ep_jax.factors.quadrature.panels import panels
from ep_jax.factors.quadrature.trapezoid import ladder_for, may_do, trapezoid
from ep_jax.factors.quadrature.window import Window, find_window

__all__ = ["Integral", "Integrand", "integrate"]

_BLOCK = 2**18


def integrate(
    describe: Callable[[Any, Any], Integrand], shared: Any, rows: Any
) -> tuple[Integral, Bool[Array, " n"]]:
    """Every site's integral, and whether it is doubtful.

    Args:
        describe: gives one site's integrand from `shared` and its row. It closes over no array.
        shared: a pytree that all sites use.
        rows: a pytree of arrays, with the sites along their first axis.
    """

    def work(shared: Any, rows: Any) -> Integral:
        return in_blocks(lambda some: _integrate_block(describe, shared, some), rows, _BLOCK)

    found = by_site_jacobians(shared, rows, work=work)
    rounding = jnp.nan_to_num(found.rounding(), nan=0.0)
    error = found.error + rounding
    allowed = jnp.minimum(accuracy(error.dtype).limit + 4 * rounding, 0.01)
    return found._replace(error=error), ~(error <= allowed)


def _integrate_block(describe: Callable[[Any, Any], Integrand], shared: Any, rows: Any) -> Integral:
    windows = jax.vmap(lambda row: find_window(describe(trees.frozen(shared), row)))(
        trees.frozen(rows)
    )
    example = describe(shared, jax.tree.map(lambda x: x[0], rows))
    proper = jax.vmap(lambda row: describe(shared, row).cavity.is_proper())(rows)

    many = _chunk_size(len(proper))
    few = max(many // 128, 16)

    def pending(table: Float[Array, "n fields"]) -> Bool[Array, " n"]:
        return proper & ~_unpack(table).settled()

    def climb(rule: Array, table: Float[Array, "n fields"]) -> Float[Array, "n fields"]:
        def fast(own: tuple[Any, Window], _: Array) -> Array:
            return _pack(trapezoid(describe(shared, own[0]), own[1], rule))

        hopeful = jax.vmap(lambda row, own: may_do(describe(shared, row), own, rule))(rows, windows)
        return where_pending(pending(table) & hopeful, jax.vmap(fast), (rows, windows), table, many)

    def slow(own: tuple[Any, Array], needed: Array) -> Array:
        found, places = panels(describe(shared, own[0]), own[1], needed)
        if example.smoothness is None:
            found = with_moving_breaks((shared, own[0]), found, places, describe=describe)
        return _pack(found)

    width = len(Integral._fields) - 1 + example.statistics_size
    table = jnp.full((len(proper), width), jnp.nan, windows.mode.dtype)
    table = lax.fori_loop(0, len(ladder_for(example).start), climb, table)
    return _unpack(where_pending(pending(table), jax.vmap(slow), (rows, windows.mode), table, few))


def _chunk_size(count: int) -> int:
    """A small share of the sites, yet enough to keep the device's cores busy."""
    if jax.default_backend() != "cpu":
        return max(count // 16, 2**15)
    # XLA splits a pass over more than 20 sites among threads, which pays only from about 128 on.
    return max(count // 16, 256) if count > 128 else -(-count // -(-count // 20))


def _pack(integral: Integral) -> Float[Array, " fields"]:
    """One array, as each that a loop carries costs its own compiled kernels."""
    return jnp.concatenate([jnp.stack(integral[:-1]), integral.expectations])


def _unpack(table: Float[Array, "n fields"]) -> Integral:
    count = len(Integral._fields) - 1
    return Integral._make([*table[:, :count].T, table[:, count:]])
