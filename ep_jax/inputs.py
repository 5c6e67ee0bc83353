"""From what users hold (lists, pandas, integers, datetimes) to arrays of one dtype."""

import datetime
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

T = TypeVar("T")

Numbers: TypeAlias = Any
"""A number, an array, a list or a pandas object."""

_INT32 = np.iinfo(np.int32)
_DAY = np.timedelta64(1, "D")


def concrete(value: Any) -> Any:
    """`value` on the host, or the tracer itself under `jit` and `vmap`. Sees through `grad`."""
    if isinstance(value, Tracer):
        known = value.to_concrete_value()
        return value if known is None else np.asarray(known)
    return np.asarray(value)


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))


def as_floats(value: Numbers, name: str) -> Any:
    """Floats with no digit lost: NumPy or JAX arrays, or a Python float, which has no dtype yet.

    Dates become days since 1970 and durations become days. Missing entries become NaN.
    """
    if type(value) in (float, int, bool):
        return float(value)
    value = _stacked(value)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating):
        return value if value.dtype.itemsize >= 4 else value.astype(jnp.float32)
    if isinstance(value, Tracer) and not jnp.iscomplexobj(value):
        return 1.0 * jnp.asarray(value)
    try:
        return _host_floats(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from None


def as_integers(value: Numbers, name: str, missing: int | None = None) -> Any:
    """Whole numbers as int32, which float32 could not hold. `missing` stands for None and NaN."""
    value = _stacked(value)
    if isinstance(value, Tracer):
        # What cannot be refused now becomes a number that every rule refuses later.
        value = value if missing is None else jnp.where(jnp.isnan(value), missing, value)
        whole = jnp.asarray(value).astype(jnp.int32)
        return jnp.where(whole == value, whole, _INT32.min)
    given: Any = np.asarray(value) if isinstance(value, jax.Array) else value
    integers = type(given) is np.ndarray and given.dtype.kind in "iu"
    if integers and given.min(initial=0) > _INT32.min and given.max(initial=0) <= _INT32.max:
        return _aligned_copy(given, np.dtype(np.int32))
    floats = np.asarray(as_floats(given, name))
    floats = floats if missing is None else np.where(np.isnan(floats), missing, floats)
    whole = np.atleast_1d((floats == np.floor(floats)) & (np.abs(floats) < 2.0**31))
    if not whole.all():
        index = tuple(np.argwhere(~whole)[0])
        entry = np.atleast_1d(floats)[index]
        raise ValueError(f"{name} must be whole numbers, but row {index[0]} has {entry:g}")
    return floats.astype(np.int32)


def _stacked(value: Numbers) -> Numbers:
    """A list that holds a tracer, as one traced array."""
    listed = isinstance(value, list | tuple) and is_traced(value)
    return jnp.asarray(value) if listed else value


def _host_floats(value: Numbers) -> np.ndarray:
    # A table of numbers and booleans would become objects, which are converted one by one.
    kinds = {getattr(own, "kind", "O") for own in np.ravel(getattr(value, "dtypes", ()))}
    mixed = len(kinds) > 1 and kinds <= set("biuf")
    array = value.to_numpy(np.float64, na_value=np.nan) if mixed else np.asarray(value)
    match array.dtype.kind:
        case "f":
            floats = _aligned_copy(
                array, np.dtype(np.float64 if array.itemsize > 4 else np.float32)
            )
        case "b" | "i" | "u":
            floats = _aligned_copy(array, np.dtype(np.float64))
        case "M":
            floats = (array - np.datetime64(0, "s")) / _DAY
        case "m":
            floats = array / _DAY
        case "O":
            floats = np.array([_number(entry) for entry in array.flat]).reshape(array.shape)
        case _:
            raise TypeError(f"got entries of type {array.dtype}")
    return np.where(value.mask, np.nan, floats) if np.ma.isMaskedArray(value) else floats


def _aligned_copy(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy on a boundary of 64 bytes, which JAX on the CPU takes over with no second copy."""
    if array.size < 4096:
        return array.astype(dtype)
    space = np.empty(array.size + 64 // dtype.itemsize, dtype)
    start = -space.ctypes.data % 64 // dtype.itemsize
    copy = space[start : start + array.size].reshape(array.shape)
    copy[...] = array
    return copy


def _number(entry: Any) -> float:
    if isinstance(entry, str | bytes):
        raise TypeError(f"got the text {entry!r}")
    if entry is None or type(entry).__name__ in ("NAType", "NaTType"):
        return np.nan
    if isinstance(entry, datetime.datetime):
        return entry.replace(tzinfo=entry.tzinfo or datetime.UTC).timestamp() / 86400
    if isinstance(entry, datetime.date | np.datetime64):
        return float(_host_floats(np.datetime64(entry)))
    if isinstance(entry, datetime.timedelta):
        return entry.total_seconds() / 86400
    return float(entry)


def dtype_of(tree: Any) -> np.dtype:
    """The float dtype that the arrays of `tree` promote to. Python floats follow the others."""
    arrays = filter(eqx.is_inexact_array, jax.tree.leaves(tree))
    strong = {x.dtype for x in arrays if not getattr(x, "weak_type", False)}
    return jax.dtypes.canonicalize_dtype(np.result_type(*strong) if strong else float)


# Under an eager `grad`, a jitted function's derivative is cached and a bare operation's is not.
_convert = jax.jit(jax.lax.convert_element_type, static_argnums=1, inline=True)


def cast(tree: T, dtype: np.dtype) -> T:
    """Give every float leaf one strong dtype, so that `jit` sees one signature for all values."""

    def cast_leaf(leaf: Any) -> Any:
        if not (isinstance(leaf, float) or eqx.is_inexact_array(leaf)):
            return leaf
        if isinstance(leaf, jax.Array) and leaf.dtype == dtype and not leaf.weak_type:
            return leaf
        if isinstance(leaf, Tracer):
            return _convert(leaf, dtype)
        return np.asarray(leaf, dtype)

    return jax.tree.map(cast_leaf, tree)
