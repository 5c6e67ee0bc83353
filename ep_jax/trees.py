"""Pytree operations that `jax.tree` and Equinox do not have."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

T = TypeVar("T")
M = TypeVar("M", bound=eqx.Module)


def build(cls: type[M], **fields: Any) -> M:
    """An instance with exactly these fields. Skips `__init__`, and with it all validation."""
    module = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(module, name, value)
    return module


def replace(module: M, **changes: Any) -> M:
    """A copy with some fields changed, unvalidated."""
    fields = {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}
    return build(type(module), **(fields | changes))


def put(tree: T, changes: dict[int, Any]) -> T:
    """`tree` with some leaves replaced, each named by its place in `jax.tree.leaves`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [changes.get(i, leaf) for i, leaf in enumerate(leaves)])


def leading(flags: ArrayLike, like: Array) -> Array:
    """`flags` with axes appended, so that it lines up with the leading axes of `like`."""
    flags = jnp.asarray(flags)
    return flags.reshape(flags.shape + (1,) * (jnp.ndim(like) - flags.ndim))


def select(flags: Bool[ArrayLike, "..."], chosen: T, otherwise: T) -> T:
    """`where` on every leaf, along the leading axes."""
    return jax.tree.map(lambda a, b: jnp.where(leading(flags, a), a, b), chosen, otherwise)


def zeros_for(compute: Callable[[], T]) -> T:
    """Zeros in the shapes that `compute` returns."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))


def if_any(needed: Bool[ArrayLike, ""], compute: Callable[[], T]) -> T:
    """`compute()` if it is `needed`, and else zeros. A batch computes if any member needs it."""
    # Under `vmap` a batched predicate would always run both branches.
    return jax.lax.cond(eqxi.unvmap_any(needed), compute, lambda: zeros_for(compute))


def take(tree: T, indices: Int[Array, "..."]) -> T:
    """Rows of every leaf. An index past the end gives the last row."""
    return jax.tree.map(lambda leaf: jnp.take(leaf, indices, axis=0, mode="clip"), tree)


def finite_rows(tree: Any) -> Bool[Array, " n"]:
    """For each index of the leading axis, whether every leaf is finite there."""
    flags = [jnp.isfinite(leaf) for leaf in jax.tree.leaves(tree)]
    rows = [flag.all(axis=range(1, flag.ndim)) if flag.ndim > 1 else flag for flag in flags]
    return jax.tree.reduce(jnp.logical_and, rows)


def nan_unless(flags: Bool[ArrayLike, "..."], tree: T) -> T:
    """NaN where `flags` is False. A product, since `where` would give a gradient of zero there."""

    def mark(x: Array) -> Array:
        return (
            x if jnp.result_type(x).kind == "b" else x * jnp.where(leading(flags, x), 1.0, jnp.nan)
        )

    return jax.tree.map(mark, tree)


@jax.custom_jvp
def moving_as(value: Array, formula: Array) -> Array:
    """`value`, with the derivatives of a `formula` that equals it but for rounding."""
    return value


@moving_as.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return moving_as(*primals), tangents[1]


def frozen(tree: T) -> T:
    """`stop_gradient` on the arrays of a tree that may hold other things too."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)
