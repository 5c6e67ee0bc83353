"""More problems than fit in memory at once."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import eval_jaxpr
from jaxtyping import Array
from tqdm.auto import tqdm

from ep_jax import arguments, programs, solvers, trees
from ep_jax.compilation import OPTIONS, is_eager
from ep_jax.engine import progress as bars
from ep_jax.programs import Program, type_of
from ep_jax.stacks import Stacks

T = TypeVar("T")

# By default a chunk's largest array holds at most this many numbers.
_ENTRIES = 2**22


def batch(
    fn: Callable[..., T], *arrays: Any, batch_size: int | None = None, progress: bool = False
) -> T:
    """`jax.vmap(fn)(*arrays)`, computed a chunk at a time and gathered in NumPy arrays.

    It compiles once for all chunks, and not again for a later call that computes the same thing.
    On a CPU the cores share each chunk. A run that fails gives NaN for its own problem alone.
    Under `jit` or `grad` the chunks are a `lax.map`, and the backward pass computes each again.

    Args:
        fn: solves one problem, and returns any pytree, such as a posterior.
        arrays: each has one entry a problem: an array, which may be memory-mapped, a list, a
            pandas object, or a tuple, dict or module of those.
        batch_size: how many problems are in memory at once. The default suits their size.
        progress: show a progress bar.

    >>> def evidence(y):
    ...     return ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Probit(y)).log_evidence
    >>> print(ep.batch(evidence, [[1, 1], [1, 0], [0, 0]], batch_size=2))
    [-1.1   -1.791 -1.1  ]
    """
    if not callable(fn):
        raise TypeError(
            f"batch: fn must be a function of one problem, but is a {type(fn).__name__}"
        )
    stacks = Stacks(arrays)
    types = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in stacks.read(0, 1)]
    program, constants, rebuild = programs.traced(stacks.flat(fn), *types)
    size = (
        _default_size(program) if batch_size is None else arguments.count(batch_size, "batch_size")
    )
    size = min(size, max(stacks.count, 1))
    outputs = _gathered if is_eager() or not stacks.count else _mapped
    return rebuild(outputs(program, constants, stacks, size, bool(progress)))


@functools.lru_cache(16)
def _default_size(program: Program) -> int:
    sizes = [type_of(v).size for e in programs.equations(program.jaxpr) for v in e.outvars]
    return max(_ENTRIES // max([*sizes, 2**10]), 1)


def _each(program: Program, constants: list[Array], entries: list[Array]) -> list[Array]:
    return jax.vmap(lambda own: eval_jaxpr(program.jaxpr, constants, *own))(entries)


@functools.lru_cache(16)
def _compiled(program: Program, size: int, device: Any) -> Callable[..., list[Array]]:
    """Compiled ahead of time, as each worker would otherwise do it for itself."""

    def types(variables: Any, *front: int) -> list[Any]:
        place = jax.sharding.SingleDeviceSharding(device)
        return [
            jax.ShapeDtypeStruct(
                (*front, *v.aval.shape), v.aval.dtype, sharding=place, weak_type=v.aval.weak_type
            )
            for v in variables
        ]

    chunk = jax.jit(functools.partial(_each, program), compiler_options=OPTIONS)
    return chunk.lower(types(program.jaxpr.constvars), types(program.jaxpr.invars, size)).compile()


def _gathered(
    program: Program, constants: list[Any], stacks: Stacks, size: int, progress: bool
) -> list[np.ndarray]:
    count, x64, device = stacks.count, jax.enable_x64.value, jax.device_put(0).device
    workers = min(_workers(program), size) if device.platform == "cpu" else 1
    results = [np.empty((count, *x.shape), x.dtype) for x in map(type_of, program.jaxpr.outvars)]
    if not count:
        return results
    size, constants = size // workers, jax.device_put(constants, device)
    chunk = _compiled(program, size, device)

    def solve(first: int) -> int:
        # The last chunk overlaps the one before it. Padding might repeat a slow problem many times.
        start = min(first, count - size)
        with jax.enable_x64(x64):  # which each thread has for itself
            found = chunk(constants, stacks.read(start, start + size))
        for whole, part in zip(results, found, strict=True):
            whole[first : start + size] = np.asarray(part)[first - start :]
        return start + size - first

    bar = tqdm(desc="ep_jax", total=count, unit=" problems", disable=not progress)
    with bar, _map_over(workers) as each:
        for solved in each(solve, range(0, count, size)):
            bar.update(solved)
    return results


@functools.lru_cache(16)
def _workers(program: Program) -> int:
    """XLA gains little from more cores on one problem, so each core gets problems of its own."""
    if program.jaxpr.effects or solvers.may_hang(program.jaxpr):
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def _map_over(workers: int) -> Iterator[Callable[..., Iterator[int]]]:
    if workers == 1:
        yield map
        return
    # BLAS must be loaded to be limited. Its own threads would fight with the workers.
    import scipy.linalg  # noqa: F401
    from threadpoolctl import threadpool_limits

    pool = ThreadPoolExecutor(workers)
    with threadpool_limits(1, "blas"):
        try:
            yield pool.map
        finally:
            pool.shutdown(cancel_futures=True)


def _mapped(
    program: Program, constants: list[Any], stacks: Stacks, size: int, progress: bool
) -> list[Array]:
    count, arrays = stacks.count, stacks.read(0, stacks.count)

    @jax.checkpoint
    def solve(indices: Array) -> list[Array]:
        return _each(program, constants, trees.take(arrays, indices % count))

    def step(first: Array) -> list[Array]:
        found = solve(first + jnp.arange(size))
        if progress:
            bars.report_problems(jnp.maximum(count - first - size, 0), count)
        return found

    chunks = lax.map(step, jnp.arange(0, count, size))
    return [lax.collapse(x, 0, 2)[:count] for x in chunks]
