"""Arguments that hold one entry a problem along their first axis, read a few entries at a time."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from ep_jax.inputs import as_floats


class Stacks:
    """The arrays in some pytrees. A memory-mapped one stays on its disk until it is read.

    Attributes:
        count: how many problems there are.
    """

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        arguments = jax.tree.map_with_path(_unlisted, arguments, is_leaf=_stops)
        self._leaves, self._structure = jax.tree.flatten(arguments)
        names = [_name(path) for path, _ in jax.tree.leaves_with_path(arguments)]
        # Functions, as in a network's layers, are the same for all problems.
        self._names = {i: name for i, name in enumerate(names) if not callable(self._leaves[i])}
        self._arrays = {self._names[i]: _sliceable(self._leaves[i]) for i in self._names}
        self.count = _common_length(self._arrays)

    def read(self, start: int, stop: int) -> list[Any]:
        """Each array's entries for those problems."""
        return [_numeric(x[start:stop], name) for name, x in self._arrays.items()]

    def flat(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` as a function of one entry from each array."""

        def call(*entries: Any) -> Any:
            own = dict(zip(self._names, entries, strict=True))
            leaves = [own.get(i, leaf) for i, leaf in enumerate(self._leaves)]
            return fn(*jax.tree.unflatten(self._structure, leaves))

        return call


def _name(path: Any) -> str:
    return f"arrays{jax.tree_util.keystr(path)}"


def _stops(node: Any) -> bool:
    """A list holds one entry a problem, unless it is a module's own."""
    return isinstance(node, list | eqx.Module)


def _unlisted(path: Any, node: Any) -> Any:
    def stack(*entries: Any) -> Any:
        if callable(entries[0]):
            if any(entry is not entries[0] for entry in entries):
                raise ValueError("they hold different functions")
            return entries[0]
        if any(map(_stays, entries)):
            return jnp.asarray(entries)
        return (
            np.ma.stack(entries) if any(map(np.ma.isMaskedArray, entries)) else np.asarray(entries)
        )

    if not isinstance(node, list):
        return node
    if not node:
        return np.zeros(0)
    try:
        trees = isinstance(node[0], tuple | dict | eqx.Module)
        return jax.tree.map(stack, *node) if trees else stack(*node)
    except ValueError as error:
        raise ValueError(
            f"batch: the entries of {_name(path)} must be alike ({error}). Pad problems of unequal "
            "size to one length, and give the factor a mask="
        ) from None


def _stays(x: Any) -> bool:
    """Whether NumPy cannot hold `x`."""
    is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return is_key or isinstance(x, Tracer)


def _sliceable(x: Any) -> Any:
    if hasattr(x, "iloc"):
        return x.to_numpy()
    # JAX would compile each slice.
    on_device = isinstance(x, jax.Array) and not _stays(x)
    return np.asarray(x) if on_device or not hasattr(x, "shape") else x


def _common_length(arrays: dict[str, Any]) -> int:
    if not arrays:
        raise ValueError("batch needs at least one array, with one entry a problem")
    first = next(iter(arrays))
    for name, x in arrays.items():
        if not x.shape:
            raise ValueError(
                f"batch: {name} must have one entry a problem, but is a single value. "
                "Let fn close over what all problems share"
            )
        if x.shape[0] != arrays[first].shape[0]:
            raise ValueError(
                f"batch: {name} has {x.shape[0]} problems along its first axis, but {first} has "
                f"{arrays[first].shape[0]}"
            )
    return arrays[first].shape[0]


def _numeric(x: Any, name: str) -> Any:
    if _stays(x):
        return x
    if np.ma.isMaskedArray(x) or np.asarray(x).dtype.kind not in "biufc":
        x = as_floats(x, f"batch: {name}")
    x = np.asarray(x)
    narrow = x.astype(jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("=")), copy=False)
    remedy = 'Subtract an origin, or enable 64-bit with jax.config.update("jax_enable_x64", True)'
    if x.dtype.kind in "iu" and narrow.itemsize < x.itemsize and (narrow != x).any():
        raise ValueError(f"batch: {name} holds integers beyond {narrow.dtype}. {remedy}")
    if not jax.enable_x64.value and _runs_together(x):
        raise ValueError(
            f"batch: float32 cannot tell one problem's values in {name} apart. {remedy}"
        )
    return narrow


def _runs_together(x: np.ndarray) -> bool:
    """Whether float32 would move rows by much of their spacing, as it does Unix times."""
    if x.ndim < 2 or not x.size or x.dtype.kind not in "iuf" or x.dtype == np.float32:
        return False
    with np.errstate(all="ignore"):
        high, low = (np.float64(f.reduce(x, axis=1)) for f in (np.fmax, np.fmin))
        size, spread = np.maximum(high, -low), high - low
        allowed = spread * max(0.01 / x.shape[1], 1e-5)
        # A smaller spread is that of a constant, rounded.
        suspect = (spread > 1e-12 * size) & (np.finfo(np.float32).eps * size > allowed)
        lost = suspect.any() and np.fmax.reduce(
            np.abs(np.float64(x) - x.astype(np.float32)), axis=1
        )
        return bool((suspect & (lost > allowed)).any())
