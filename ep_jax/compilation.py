"""`jit` for the package's entry points."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
from jax.core import eval_context
from jax.extend.core import get_opaque_trace_state, take_current_trace

F = TypeVar("F", bound=Callable[..., Any])

# jaxlib 0.10 has two code generators for the CPU. The older one compiles a sweep's many small
# kernels in half the time, and they run as fast. Later versions have only the newer one.
OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__[:2] == (0, 10) else None

with eval_context():
    _EAGER = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether no transformation is under way."""
    return get_opaque_trace_state() == _EAGER


def _is_outermost() -> bool:
    """Whether a `jit` that is called now will be compiled on its own. `vmap` stages nothing."""
    if is_eager():
        return True
    with take_current_trace() as trace:
        while type(trace).__name__ == "BatchTrace":
            trace = trace.parent_trace
        return type(trace).__name__ == "EvalTrace"


def _opaque(x: jax.Array) -> jax.Array:
    """XLA would spend long folding masks and data that are constant in a caller's `jit`."""
    return jax.lax.optimization_barrier(x) if x.ndim else x


def compiled(fn: F) -> F:
    """`fn` under `jit`, with every argument leaf that is not an array held static."""

    def flat_fn(arrays: list[Any], structure: Any, others: tuple[Any, ...]) -> Any:
        leaves = [other if x is None else x for x, other in zip(arrays, others, strict=True)]
        return fn(*jax.tree.unflatten(structure, leaves))

    def nested_fn(arrays: list[Any], structure: Any, others: tuple[Any, ...]) -> Any:
        return flat_fn(jax.tree.map(_opaque, arrays), structure, others)

    flat_fn.__name__ = nested_fn.__name__ = fn.__name__
    nested = jax.jit(nested_fn, static_argnums=(1, 2))
    # Only the outermost `jit` may set compiler options.
    outermost = jax.jit(flat_fn, static_argnums=(1, 2), compiler_options=OPTIONS)

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        others = tuple(leaf if x is None else None for x, leaf in zip(arrays, leaves, strict=True))
        jitted = outermost if _is_outermost() else nested
        return jitted(arrays, structure, others)

    return cast(F, call)
