"""What `vmap` makes of a loop whose length differs from problem to problem.

A plain batched loop runs every problem for as long as the slowest. Here a batch is a queue, which
is served a group at a time. Once most of a group has finished, the rest give up and rejoin the
queue, where they meet other slow problems. They start again, so no loop's state is kept for the
whole batch, and the members of a group are always in step.

It is a primitive because a group's size depends on the device, which is not known before lowering.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr, Primitive, unmapped_aval
from jax.interpreters import batching, mlir
from jaxtyping import Array, Bool, Int

from ep_jax.engine import progress
from ep_jax.programs import type_of

T = TypeVar("T")
Axes = tuple[tuple[int, ...], ...]

# A group holds up to this many numbers, which a kernel gets through in about the time that it takes
# to start. So the slowest problem's steps cost little more in a group than they would alone.
_CPU_ENTRIES = 2**11
_ACCELERATOR_ENTRIES = 2**19


class Group(NamedTuple):
    """What a problem knows of those that run beside it.

    Attributes:
        whole: whether they are the whole batch, as a problem on its own is.
        last: whether no other problem is waiting.
    """

    whole: Bool[Array, ""]
    last: Bool[Array, ""]

    def goes_on(self, running: Bool[Array, ""], steps: Int[Array, ""]) -> Bool[Array, ""]:
        """The condition of the problem's loop, which is false too once the group gives up."""
        return running & (self.last | _worth_waiting(running, steps))


@jax.custom_batching.custom_vmap
def _worth_waiting(running: Array, steps: Array) -> Bool[Array, ""]:
    return jnp.array(True)


@_worth_waiting.def_vmap
def _(size: int, batched: list[bool], running: Array, steps: Array) -> tuple[Array, bool]:
    # The steps that finished members have sat through, against those that the others would repeat.
    idle = steps.max() - steps.mean(dtype=jnp.float32)
    return idle <= steps.max() * jnp.maximum(running.mean(dtype=jnp.float32), 1 / 4), False


def in_groups(solve: Callable[[Group], tuple[T, Bool[Array, ""]]], problem: Any, shown: bool) -> T:
    """The result of `solve`, which closes over its problem and carries no derivative.

    Args:
        solve: loops while `Group.goes_on`, and returns its result and whether it is unfinished.
        problem: a pytree whose size stands for the work in one step of the loop.
        shown: whether a batch of several groups has a progress bar.
    """
    yes: Any = jax.ShapeDtypeStruct((), bool)
    traced, (like, _) = jax.make_jaxpr(solve, return_shape=True)(Group(yes, yes))
    leaves = _solve_p.bind(
        *traced.consts,
        jaxpr=traced.jaxpr,
        shape=(),
        axes=((),) * len(traced.consts),
        entries=sum(x.size for x in jax.tree.leaves(problem) if eqx.is_array(x)),
        shown=shown,
    )
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def widths(platform: str, size: int, entries: int) -> tuple[int, int]:
    """How many problems run together at first, and how many from then on."""
    if platform == "cpu":
        # Groups take longer to compile than problems in turn, which only a long queue repays.
        width = min(_CPU_ENTRIES // entries, size // 64, 8)
        return (width, width) if width >= 4 else (1, 1)
    # An accelerator is fastest on all at once. The few that are left get a second copy of the loop.
    narrow = max(_ACCELERATOR_ENTRIES // entries, 1)
    return size, narrow if size >= 4 * narrow else size


class _Batch(NamedTuple):
    """An array of problems. Each operand has in front those `axes` of `shape` that it needs."""

    jaxpr: Jaxpr
    operands: tuple[Array, ...]
    shape: tuple[int, ...]
    axes: Axes

    def member(self, index: Array, group: Group) -> list[Array]:
        """One problem's results, and last whether it is unfinished."""
        place = jnp.unravel_index(index, self.shape) if len(self.shape) > 1 else (index,)
        pairs = zip(self.operands, self.axes, strict=True)
        return eval_jaxpr(self.jaxpr, [x[tuple(place[a] for a in own)] for x, own in pairs], *group)

    def members(self, indices: Int[Array, " k"], group: Group) -> list[Array]:
        if len(indices) == 1:
            return [jnp.asarray(x)[None] for x in self.member(indices[0], group)]
        return jax.vmap(self.member, (0, None))(indices, group)

    def everyone(self, group: Group) -> list[Array]:
        """In the batch's shape. Nothing is gathered, so a batch over several devices stays so."""

        def solve(*operands: Array) -> list[Array]:
            return eval_jaxpr(self.jaxpr, operands, *group)

        for axis in reversed(range(len(self.shape))):
            solve = jax.vmap(solve, tuple(0 if axis in own else None for own in self.axes))
        return solve(*self.operands)


def _solve(
    platform: str,
    *operands: Array,
    jaxpr: Jaxpr,
    shape: tuple[int, ...],
    axes: Axes,
    entries: int,
    shown: bool,
) -> list[Array]:
    batch, size = _Batch(jaxpr, operands, shape, axes), math.prod(shape)
    yes, no = jnp.array(True), jnp.array(False)
    # An exported program may leave its sizes open.
    known = isinstance(size, int) and isinstance(entries, int)
    first, later = widths(platform, size, entries) if known and size > 1 else (size, size)

    def in_turn(index: Array) -> list[Array]:
        if shown:
            progress.report_problems(size - index - 1, size)
        return batch.member(index, Group(no, yes))

    if size == 0:
        results = [jnp.zeros((0, *x.shape), x.dtype) for x in map(type_of, jaxpr.outvars)]
    elif later == size:
        return batch.everyone(Group(yes, yes))[:-1]
    elif first == 1:
        results = lax.map(in_turn, jnp.arange(size, dtype=jnp.uint32))
    elif first == size:
        results = [lax.collapse(x, 0, len(shape)) for x in batch.everyone(Group(no, no))]
        results = _through_queue(batch, results, later, shown)
    else:
        blank = [jnp.zeros((size, *x.shape), x.dtype) for x in map(type_of, jaxpr.outvars[:-1])]
        results = _through_queue(batch, [*blank, jnp.ones(size, bool)], later, shown)
    return [x.reshape(*shape, *x.shape[1:]) for x in results[:-1]]


class _Queue(NamedTuple):
    """`waiting` problems, whose indices follow `head` in the circular `ring`."""

    ring: Int[Array, " size"]
    head: Int[Array, ""]
    waiting: Int[Array, ""]
    results: list[Array]

    def joined_by(self, indices: Int[Array, " k"], wanted: Bool[Array, " k"]) -> "_Queue":
        size, ranks = len(self.ring), jnp.cumsum(wanted, dtype=jnp.int32)
        places = jnp.where(wanted, (self.head + self.waiting + ranks - 1) % size, size)
        ring = self.ring.at[places].set(indices, mode="drop")
        return self._replace(ring=ring, waiting=self.waiting + ranks[-1])


def _through_queue(batch: _Batch, results: list[Array], width: int, shown: bool) -> list[Array]:
    """`results`, whose last says which are unfinished, once none is."""
    size, seats = len(results[-1]), jnp.arange(width, dtype=jnp.int32)

    def reported(queue: _Queue) -> _Queue:
        if shown:
            progress.report_problems(queue.waiting, size)
        return queue

    def advance(queue: _Queue) -> _Queue:
        taken = seats < queue.waiting
        # An empty seat repeats the first, and so adds no steps.
        indices = queue.ring[(queue.head + jnp.where(taken, seats, 0)) % size]
        found = batch.members(indices, Group(jnp.array(False), queue.waiting <= width))
        results = [whole.at[indices].set(x) for whole, x in zip(queue.results, found, strict=True)]
        rest = (queue.head + width) % size, jnp.maximum(queue.waiting - width, 0)
        return reported(_Queue(queue.ring, *rest, results).joined_by(indices, found[-1] & taken))

    everyone, zero = jnp.arange(size, dtype=jnp.int32), jnp.int32(0)
    first = reported(_Queue(everyone, zero, zero, results).joined_by(everyone, results[-1]))
    return lax.while_loop(lambda queue: queue.waiting > 0, advance, first).results


def _types(*operands: Any, jaxpr: Jaxpr, shape: tuple[int, ...], **_: Any) -> tuple[list[Any], Any]:
    types = [variable.aval for variable in jaxpr.outvars[:-1]]
    for size in reversed(shape):
        types = [unmapped_aval(size, 0, aval) for aval in types]
    return types, jaxpr.effects


def _add_axis(
    operands: list[Array], dims: list[int | None], *, shape: Any, axes: Axes, **others: Any
) -> tuple[list[Array], list[int]]:
    pairs = list(zip(operands, dims, strict=True))
    size = next(x.shape[dim] for x, dim in pairs if dim is not None)
    results = _solve_p.bind(
        *(x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs),
        shape=(size, *shape),
        axes=tuple(
            (0,) * (dim is not None) + tuple(a + 1 for a in its)
            for dim, its in zip(dims, axes, strict=True)
        ),
        **others,
    )
    return results, [0] * len(results)


_solve_p = Primitive("in_groups")
_solve_p.multiple_results = True
_solve_p.def_effectful_abstract_eval(_types)
_solve_p.def_impl(lambda *operands, **params: _solve(jax.default_backend(), *operands, **params))
batching.primitive_batchers[_solve_p] = _add_axis
mlir.register_lowering(_solve_p, mlir.lower_fun(functools.partial(_solve, "cpu")), platform="cpu")
mlir.register_lowering(_solve_p, mlir.lower_fun(functools.partial(_solve, "accelerator")))
