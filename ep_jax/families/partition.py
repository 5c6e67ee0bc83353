"""Where the blocks of a block-diagonal matrix are kept, and what they make of a design's rows."""

import abc
import functools
from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ep_jax import solvers, trees
from ep_jax.families.entries import stored
from ep_jax.linalg import diagonal, matmul
from ep_jax.rows import Design, Rows

# Each stack is compiled by itself. So it takes in smaller blocks while padding them leaves it
# within this factor of their entries, or below this many entries.
_WASTE = 2
_SMALL_STACK = 128

Stack = Float[Array, "blocks width width"]


class Partition:
    """Columns in blocks, which are kept in a few stacks of similar width, all in one flat vector.

    Entry `(i, j)` of a block is at `start[i] + place[j]`. Padding is the identity.

    Attributes:
        label: each column's block.
        place: its position there.
        members: for each stack, the columns of its blocks. The number of columns pads them.
    """

    def __init__(self, labels: tuple[int, ...]) -> None:
        self.labels, self._hash = labels, hash(labels)
        self.label = np.asarray(labels, np.int32)
        size, counts = len(labels), np.bincount(self.label)
        self.place, self.start, self._slot = np.zeros((3, size), np.int32)
        order = np.argsort(self.label, kind="stable")
        self.place[order] = np.arange(size) - np.repeat(np.cumsum(counts) - counts, counts)

        self.members: tuple[np.ndarray, ...] = ()
        slots = entries = 0
        for least, width in _ranges(counts):
            inside = (counts >= least) & (counts <= width)
            columns = np.flatnonzero(inside[self.label])
            slot = (np.cumsum(inside) - 1)[self.label[columns]] * width + self.place[columns]
            members = np.full((inside.sum(), width), size, np.int32)
            members.flat[slot] = columns
            if entries + members.size * width >= 2**31:
                raise ValueError(f"A block of {width} columns is too large to keep in full")
            self._slot[columns], self.start[columns] = slots + slot, entries + slot * width
            self.members += (members,)
            slots, entries = slots + members.size, entries + members.size * width

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Partition) and self.labels == other.labels)

    def __repr__(self) -> str:
        return f"Partition({len(self.label)} columns in {self.label.max() + 1} blocks)"

    def stacks(self, entries: Float[Array, " e"]) -> list[Stack]:
        shapes = [(*members.shape, members.shape[1]) for members in self.members]
        parts = jnp.split(entries, np.cumsum(np.prod(shapes, axis=1))[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def flat(self, stacks: Sequence[Array]) -> Float[Array, " e"]:
        return jnp.concatenate([stack.ravel() for stack in stacks])

    def gathered(self, x: Float[Array, "... d"], padding: float = 0.0) -> list[Array]:
        """For each stack, the entries of `x` in the shape of its `members`."""
        return [jnp.take(x, own, axis=-1, fill_value=padding) for own in self.members]

    def scattered(self, parts: Sequence[Float[Array, "blocks width"]]) -> Float[Array, " d"]:
        """The inverse of `gathered`."""
        return self.flat(parts)[self._slot]

    def diagonal(self, x: Float[Array, " d"]) -> Float[Array, " e"]:
        """The matrix that has `x` on its diagonal."""
        parts = self.gathered(x, 1.0)
        return self.flat([own[..., None] * jnp.eye(own.shape[1], dtype=x.dtype) for own in parts])

    def own(self, entries: Float[Array, " e"]) -> Float[Array, " d"]:
        """The matrix's diagonal."""
        return entries[self.start + self.place]

    def times(self, entries: Float[Array, " e"], x: Float[Array, " d"]) -> Float[Array, " d"]:
        # A batch of tiny products is faster written out, and large ones are no slower.
        pairs = zip(self.stacks(entries), self.gathered(x), strict=True)
        return self.scattered([jnp.sum(stack * own[:, None], axis=2) for stack, own in pairs])

    def inverted(self, entries: Float[Array, " e"]) -> tuple[Float[Array, " e"], Float[Array, ""]]:
        """The matrix's inverse and its log determinant."""
        inverses, logs = zip(*map(inverted, self.stacks(entries)), strict=True)
        return self.flat(inverses), jnp.stack(logs).sum()

    def split(self, design: Design) -> "Split":
        """A prepared design, cut along the blocks."""
        if not isinstance(design, Rows):
            return _DenseSplit(self.gathered(stored(design)), self)
        tables = [jnp.asarray(table) for table in (self.label, self.start, self.place)]
        return _SparseSplit(design.values, *trees.take(tables, design.indices))


@functools.lru_cache(maxsize=16)
def partition_of(labels: tuple[int, ...]) -> Partition:
    """With the blocks numbered in the order of their first columns, so that equal ones compare."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return Partition(tuple(np.argsort(np.argsort(first))[inverse].tolist()))


def inverted(matrices: Float[Array, "... b b"]) -> tuple[Float[Array, "... b b"], Float[Array, ""]]:
    """The inverses, and the sum of the log determinants. NaN unless they are positive definite."""
    if matrices.shape[-1] == 1:
        return 1 / jnp.where(matrices > 0, matrices, jnp.nan), jnp.log(matrices).sum()
    L = solvers.cholesky(matrices)
    V = solvers.solve_lower(L, jnp.eye(L.shape[-1], dtype=L.dtype))
    return matmul(V.mT, V), 2 * jnp.log(diagonal(L)).sum()


def _ranges(counts: np.ndarray) -> list[tuple[int, int]]:
    """The least and the largest size of the blocks in each stack."""
    ranges, blocks, entries = [], 0, 0
    sizes, numbers = np.unique(counts, return_counts=True)
    for size, number in zip(sizes[::-1].tolist(), numbers[::-1].tolist(), strict=True):
        blocks, entries = blocks + number, entries + number * size**2
        if ranges and blocks * ranges[-1][1] ** 2 <= max(_WASTE * entries, _SMALL_STACK):
            ranges[-1] = size, ranges[-1][1]
        else:
            ranges.append((size, size))
            blocks, entries = number, number * size**2
    return ranges


class Split(eqx.Module):
    """Each row of a design as a sum of parts, one for each block that it meets."""

    @abc.abstractmethod
    def variances(self, entries: Float[Array, " e"]) -> Float[Array, "n parts"]:
        """`xᵀ Σ x` for every part `x`, with `Σ` its block of `entries`."""


class _DenseSplit(Split):
    columns: list[Float[Array, "n blocks width"]]
    partition: Partition = eqx.field(static=True)

    def variances(self, entries: Float[Array, " e"]) -> Float[Array, "n parts"]:
        parts = []
        for X, stack in zip(self.columns, self.partition.stacks(entries), strict=True):
            # A product of tiny matrices is faster written out.
            if X.shape[2] <= 4:
                pushed = sum(X[..., j, None] * stack[:, j] for j in range(X.shape[2]))
            else:
                pushed = matmul(X.swapaxes(0, 1), stack).swapaxes(0, 1)
            parts.append(jnp.sum(pushed * X, axis=2))
        return jnp.concatenate(parts, axis=1)


class _SparseSplit(Split):
    """The first of a row's entries in a block stands for the part. Costs K² a row."""

    values: Float[Array, "n k"]
    label: Int[Array, "n k"]
    start: Int[Array, "n k"]
    place: Int[Array, "n k"]

    def variances(self, entries: Float[Array, " e"]) -> Float[Array, "n k"]:
        same: Bool[Array, "n k k"] = self.label[:, :, None] == self.label[:, None]
        pairs = trees.take(entries, self.start[:, :, None] + self.place[:, None])
        own = self.values * jnp.where(same, pairs * self.values[:, None], 0).sum(axis=2)
        first = jnp.argmax(same, axis=2) == jnp.arange(same.shape[1])
        return jnp.where(same & first[:, :, None], own[:, None], 0).sum(axis=2)
