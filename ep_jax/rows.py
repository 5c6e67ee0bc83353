"""Matrices `A` whose row `i` says what combination of a vector site `i` sees."""

import abc
from collections.abc import Callable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ep_jax import chunks, trees
from ep_jax.fields import Declared, Rule, field
from ep_jax.inputs import Numbers, as_floats, as_integers, concrete
from ep_jax.linalg import contracted, matmul

# Products with a matrix are reduced in chunks of this many entries, which stay in the cache.
_CHUNK_ENTRIES = 2**17


class Design(Declared):
    """An N × D matrix `A`, known by its products."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def times(self, x: Float[Array, "d ..."]) -> Float[Array, "n ..."]:
        """`A x`, for a vector or a matrix."""

    @abc.abstractmethod
    def transposed_times(self, y: Float[Array, " n"]) -> Float[Array, " d"]:
        """`Aᵀ y`."""

    @abc.abstractmethod
    def gram(self, weights: Float[Array, " n"]) -> Float[Array, "d d"]:
        """`Aᵀ diag(weights) A`."""

    @abc.abstractmethod
    def quadratic(self, M: Float[Array, "d d"]) -> Float[Array, " n"]:
        """The diagonal of `A M Aᵀ`."""

    @abc.abstractmethod
    def prepared(self) -> "Design":
        """The same matrix in the form that is fastest, with each entry stored once."""

    def squared(self) -> Self:
        """The square of each entry of a `prepared` matrix."""
        return jax.tree.map(lambda x: x * x if eqx.is_inexact_array(x) else x, self)

    def squared_norms(self, S: Float[Array, "d r"]) -> Float[Array, " n"]:
        """`quadratic(S Sᵀ)` as a sum of squares, which cannot cancel."""

        def norms(rows: Design, S: Array) -> Array:
            return jnp.square(rows.times(S)).sum(axis=1)

        most = max(_CHUNK_ENTRIES // S.shape[1], 256)
        if self.shape[0] <= most:
            return norms(self, S)
        rows, fixed = trees.frozen((self, S))
        value = chunks.in_blocks(lambda some: norms(some, fixed), rows, most)
        return trees.moving_as(value, self.variances(S) if is_sparse(self) else norms(self, S))

    def variances(self, S: Float[Array, "d r"]) -> Float[Array, " n"]:
        """`quadratic(S Sᵀ)` in the fastest way."""
        return self.squared_norms(S)


class Rows(Design):
    """A sparse matrix with a few entries a row: `values[i, k]` stands in column `indices[i, k]`.

    Entries that name the same column add up, and a value of zero pads a shorter row. With K
    entries a row, a product with a vector costs N·K.

    Args:
        indices: N × K column numbers, from 0. A vector means one entry a row.
        values: of that shape, or one that broadcasts to it.
        size: the number of columns.

    >>> wins = ep.Rows([[0, 1], [1, 2]], [1, -1], size=3)  # item 0 beat 1, and 1 beat 2
    >>> prior = ep.LatentGaussian(0.0, covariance=jnp.eye(3), observe=wins)
    >>> print(ep.infer(prior, ep.factors.Probit([1, 1])).mean.argsort())
    [2 1 0]
    """

    indices: Int[Array, "n k"]
    values: Float[Array, "n k"] = field("data", rank=2)
    size: int = eqx.field(static=True, kw_only=True)

    def __init__(self, indices: Numbers, values: Numbers, *, size: int) -> None:
        if np.ndim(size) or not (1 <= size < 2**31 and size % 1 == 0):
            raise ValueError(f"Rows: size must be a whole number of columns, but is {size}")
        indices = as_integers(indices, "Rows: indices")
        shape = np.shape(indices)
        if len(shape) not in (1, 2) or shape[1:] == (0,):
            raise ValueError(f"Rows: indices must have a few entries a row, but has shape {shape}")
        with jax.ensure_compile_time_eval():
            self.indices = jax.device_put(indices if len(shape) == 2 else indices[:, None])
        self.values, self.size = values, int(size)

    def reshaped(self) -> dict[str, Any]:
        shape, values = self.indices.shape, self.values
        if isinstance(values, float):
            return {"values": jnp.full(shape, values)}
        if shape[1] == 1 and values.shape == shape[:1]:
            values = values[:, None]
        try:
            return {"values": values.__array_namespace__().broadcast_to(values, shape)}
        except ValueError:
            raise ValueError(
                f"Rows: values must broadcast to the shape {shape} of indices, "
                f"but has shape {np.shape(values)}"
            ) from None

    def relations(self) -> Iterator[Rule]:
        indices = concrete(self.indices)
        inside = (indices >= 0) & (indices < self.size)
        yield Rule("indices", f"column numbers from 0 to {self.size - 1}", inside)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indices), self.size

    def times(self, x: Float[Array, "d ..."]) -> Float[Array, "n ..."]:
        def term(k: int) -> Array:
            picked = trees.take(x, self.indices[:, k])
            return trees.leading(self.values[:, k], picked) * picked

        width = self.indices.shape[1]
        if width <= 4:
            # Written out, the terms fuse into one pass.
            return jax.tree.reduce(jnp.add, [term(k) for k in range(width)])
        picked = trees.take(x, self.indices)
        return (trees.leading(self.values, picked) * picked).sum(axis=1)

    def transposed_times(self, y: Float[Array, " n"]) -> Float[Array, " d"]:
        return jnp.zeros(self.size, y.dtype).at[self.indices].add(self.values * y[:, None])

    def gram(self, weights: Float[Array, " n"]) -> Float[Array, "d d"]:
        def add(total: Array, rows: Rows, weights: Array) -> Array:
            return total.at[rows._pairs()].add(weights[:, None, None] * rows._products())

        most = max(_CHUNK_ENTRIES // self.indices.shape[1] ** 2, 16)
        return _summed(add, self, weights, most)

    def quadratic(self, M: Float[Array, "d d"]) -> Float[Array, " n"]:
        def some(rows: Rows) -> Array:
            return (rows._products() * M[rows._pairs()]).sum(axis=(1, 2))

        # A gradient fills a matrix like M for each chunk, so a chunk is no smaller than that.
        return chunks.in_chunks(
            some, self, max(_CHUNK_ENTRIES, M.size) // self.indices.shape[1] ** 2 + 16
        )

    def variances(self, S: Float[Array, "d r"]) -> Float[Array, " n"]:
        return self.quadratic(matmul(S, S.T))

    def dense(self) -> Float[Array, "n d"]:
        zeros = jnp.zeros(self.shape, self.values.dtype)
        return zeros.at[jnp.arange(len(zeros))[:, None], self.indices].add(self.values)

    def prepared(self) -> Design:
        width = self.indices.shape[1]
        if self.size <= 4 * width:
            return trees.build(Matrix, entries=self.dense())
        # An item against itself must give exact zeros, as its site may be arbitrarily strong.
        return trees.replace(self, values=_merged(self.indices, self.values))

    def _pairs(self) -> tuple[Int[Array, "n k 1"], Int[Array, "n 1 k"]]:
        return self.indices[:, :, None], self.indices[:, None]

    def _products(self) -> Float[Array, "n k k"]:
        return self.values[:, :, None] * self.values[:, None]


class Matrix(Design):
    """A matrix with every entry written out."""

    entries: Float[Array, "n d"] = field("data", rank=2)

    @property
    def shape(self) -> tuple[int, int]:
        return self.entries.shape[0], self.entries.shape[1]

    def times(self, x: Float[Array, "d ..."]) -> Float[Array, "n ..."]:
        return matmul(self.entries, x)

    def transposed_times(self, y: Float[Array, " n"]) -> Float[Array, " d"]:
        return matmul(y, self.entries)

    def gram(
        self, weights: Float[Array, " n"], basis: Float[Array, "d d"] | None = None
    ) -> Float[Array, "d d"]:
        """With a `basis`, that of `A basis`."""

        def add(total: Array, rows: Matrix, weights: Array) -> Array:
            A = rows.entries if basis is None else rows.times(basis)
            return total + contracted(A * weights[:, None], A)

        return _summed(add, self, weights, max(_CHUNK_ENTRIES // self.shape[1], 1024))

    def quadratic(self, M: Float[Array, "d d"]) -> Float[Array, " n"]:
        return (self.times(M) * self.entries).sum(axis=1)

    def prepared(self) -> Design:
        return self


def _merged(indices: Int[Array, "n k"], values: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """The values, where one of a row's entries in each column has their total and the rest zero."""
    places = jnp.arange(width := indices.shape[1])
    if width <= 32:
        # Written out, the comparisons fuse into one pass.
        same = [indices == indices[:, k, None] for k in range(width)]
        terms = [jnp.where(same[k], values[:, k, None], 0) for k in range(width)]
        later = jax.tree.reduce(jnp.logical_or, [same[k] & (places > k) for k in range(width)])
        return jnp.where(later, 0, jax.tree.reduce(jnp.add, terms))

    def one_row(columns: Array, entries: Array) -> Array:
        order = jnp.argsort(columns)
        first = order[jnp.searchsorted(columns[order], columns)]
        return jnp.zeros_like(entries).at[first].add(entries)

    return jax.vmap(one_row)(indices, values)


def _summed(add: Callable[..., Array], design: Design, weights: Array, most: int) -> Array:
    """A D × D matrix, to which `add` adds the weighted terms of at most `most` rows at a time."""
    zeros = jnp.zeros((design.shape[1],) * 2, weights.dtype)
    if len(weights) <= most:
        return add(zeros, design, weights)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def add_new(total: Array, rows: tuple[Design, Array], new: Array) -> Array:
        return add(total, rows[0], rows[1] * new)

    if isinstance(design, Rows):
        return chunks.summed(add_new, zeros, (design, weights), most)
    value = chunks.summed(add_new, zeros, trees.frozen((design, weights)), most)
    return trees.moving_as(value, add(zeros, design, weights))


def is_sparse(matrix: Any) -> bool:
    return isinstance(matrix, Rows) or hasattr(matrix, "tocsr")


def as_design(matrix: Any, name: str) -> Design:
    """`Rows`, a SciPy sparse matrix or a dense one, checked."""
    if isinstance(matrix, Design):
        return matrix
    if is_sparse(matrix):
        return _from_compressed(matrix.tocsr())
    entries = as_floats(matrix, name)
    if np.ndim(entries) != 2:
        raise ValueError(f"{name} must be ep.Rows or a matrix, but has shape {np.shape(entries)}")
    try:
        return Matrix(entries)
    except ValueError as error:
        raise ValueError(f"{name}{str(error).removeprefix('Matrix: entries')}") from None


def _from_compressed(matrix: Any) -> Rows:
    lengths = np.diff(matrix.indptr)
    if lengths.size and 0 < lengths.min() == lengths.max():
        entries = (x[: matrix.nnz].reshape(len(lengths), -1) for x in (matrix.indices, matrix.data))
        return Rows(*entries, size=matrix.shape[1])
    # Parts of a stream then share a few widths, and so a few compilations.
    longest = int(lengths.max(initial=1))
    step = 1 << max(longest.bit_length() - 3, 0)
    stored = np.arange(-(-longest // step) * step) < lengths[:, None]
    indices, values = np.zeros(stored.shape, np.int32), np.zeros(stored.shape, matrix.dtype)
    indices[stored], values[stored] = matrix.indices, matrix.data
    return Rows(indices, values, size=matrix.shape[1])
