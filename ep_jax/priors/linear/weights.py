"""The prior on the weights, and the groups of columns that share a variance."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Int

from ep_jax import trees
from ep_jax.families import Distribution, Normal
from ep_jax.families.normal import normal
from ep_jax.inputs import as_integers, is_traced


def as_groups(groups: Any, columns: int) -> Int[np.ndarray | Array, " d"]:
    """Labels of any kind as their places in sorted order. Traced ones must be such places."""
    if is_traced(groups):
        places = as_integers(groups, "Linear: groups")
    else:
        labels = np.asarray(groups)
        try:
            if (labels != labels).any():
                raise TypeError("one is NaN")
            places = np.unique(labels, return_inverse=True)[1].astype(np.int32)
        except TypeError as error:
            raise ValueError(f"Linear: groups must be labels of one kind: {error}") from None
    if places.shape not in ((columns,), (columns, 1)):
        raise ValueError(
            f"Linear: groups must have a label for each of the {columns} columns of X, "
            f"but has shape {places.shape}"
        )
    return places.ravel()


def checked_weights(weights: Any, columns: int, outputs: int | None, groups: Any) -> Distribution:
    """`weights`, where a `Normal`'s variance has one entry a group if the groups share theirs."""
    if not (isinstance(weights, Normal) or getattr(weights, "event_rank", 0) == 1):
        raise TypeError(
            "Linear: weights must be an ep.Normal, an ep.MultivariateNormal or an earlier post.q, "
            f"but is {weights!r}"
        )
    if not isinstance(weights, Normal):
        size = columns * (outputs or 1)
        if weights.batch_shape or weights.event_shape != (size,):
            shape = weights.batch_shape + weights.event_shape
            raise ValueError(f"Linear: weights must be on {size} weights, but has shape {shape}")
        return weights
    mean, variance = weights.mean, weights.variance
    if groups is None:
        _check_shape(weights, f"the {columns} columns of X", columns)
        return weights
    if isinstance(groups, Tracer):
        if np.ndim(variance) != 1:
            raise ValueError("Linear: with traced groups, weights needs a variance for each group")
        count = min(len(variance), columns)
    else:
        count = int(groups.max()) + 1
    _check_shape(weights, f"the {count} groups or the {columns} columns of X", count, columns)
    if count < columns and np.shape(mean) == (count,):
        mean = _picked(mean, groups)
    if np.ndim(variance) == 0:
        variance = jnp.broadcast_to(variance, count)
    elif count < len(variance) and not isinstance(variance, Tracer):
        first = np.unique(groups, return_index=True)[1]
        if np.array_equal(np.asarray(variance)[first][groups], variance):
            variance = _picked(variance, first)
    return normal(mean, variance)


def _picked(values: Array, places: Any) -> Array:
    # On the host where that is possible, as each new shape would compile a gather.
    if is_traced((values, places)):
        return jnp.asarray(values)[places]
    return jax.device_put(np.asarray(values)[places])


def _check_shape(weights: Normal, description: str, *lengths: int) -> None:
    for name in ("mean", "variance"):
        shape = np.shape(getattr(weights, name))
        if shape not in ((), *((length,) for length in lengths)):
            raise ValueError(
                f"Linear: the {name} of weights must be one number, or one for each of "
                f"{description}, but has shape {shape}"
            )


def written_out(weights: Normal, groups: Array | None, shape: tuple[int, ...]) -> Normal:
    """With a mean and a variance for each weight. `groups` says where each finds its variance."""
    variance = weights.variance if groups is None else weights.variance[groups]
    blank = jnp.empty(shape)
    parts = (jnp.broadcast_to(trees.leading(x, blank), shape) for x in (weights.mean, variance))
    return normal(*parts)
