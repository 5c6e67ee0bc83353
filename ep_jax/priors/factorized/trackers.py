"""Filters for independent weights and for independent blocks, and the tracker of any structure."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ep_jax import solvers, trees
from ep_jax.families import Normal
from ep_jax.families.normal import normal
from ep_jax.families.partition import Partition, Stack
from ep_jax.families.structured import BlockNormal, LowRankNormal
from ep_jax.linalg import matmul
from ep_jax.priors.base import Conditioned
from ep_jax.priors.factorized.trackers_low_rank import LowRankFilter
from ep_jax.priors.filter import Combination, Filter, FilterTracker, written_out
from ep_jax.rows import Design, Matrix, Rows


def tracker_of(
    design: Design,
    offset: Float[Array, " n"],
    q: Normal | BlockNormal | LowRankNormal,
    at: tuple[Any, Conditioned, Any] | None,
) -> FilterTracker:
    """Follows the weights from `q`, which is the prior if `at` is `None`."""
    if isinstance(q, Normal):
        weights = DiagonalFilter(jnp.stack([q.mean, 1 / q.variance], axis=1))
    else:
        weights = BlockFilter.of(q) if isinstance(q, BlockNormal) else LowRankFilter.of(q)
    rows = Combination(design, offset)
    seen = rows.under(weights)
    marginals, cavities = (seen, seen) if at is None else (at[1].marginals, at[1].cavities)
    scale = jnp.minimum(marginals.variance / seen.variance, 1)
    return FilterTracker(rows, weights, (seen, cavities), scale)


def _noise(precision: Array, variance: Array, part: Array) -> Array:
    """To one part of a sum the others are noise, which divides a site's precision by this."""
    return 1 + precision * jnp.maximum(variance - part, 0)


class DiagonalFilter(Filter):
    """Each weight keeps its own mean and variance. A row costs its stored entries.

    Attributes:
        table: a weight's mean and precision side by side, so that they take one trip to memory.
    """

    table: Float[Array, "d 2"]

    def moments(self, row: Design) -> tuple[Array, Array]:
        x, own = _values(row), self.touched(row)
        return jnp.sum(x * own[:, 0]), jnp.sum(x / own[:, 1] * x)

    def absorbed(
        self, row: Design, precision: Array, slope: Array
    ) -> tuple["DiagonalFilter", Array]:
        x = _values(row)
        gain = x / self.touched(row)[:, 1]
        parts, variance = gain * x, self.moments(row)[1]
        noise, share = _noise(precision, variance, parts), 1 / (1 + precision * variance)
        changes = jnp.stack([share * slope * gain, precision * x * x / noise], axis=1)
        sparse = isinstance(row, Rows)
        table = _added(self.table, row.indices, changes) if sparse else self.table + changes
        return DiagonalFilter(table), share * jnp.sum(parts * noise)

    def distribution(self) -> Normal:
        return normal(self.table[:, 0], 1 / self.table[:, 1])

    def touched(self, rows: Design) -> Float[Array, "... 2"]:
        return trees.take(self.table, rows.indices) if isinstance(rows, Rows) else self.table

    def restored(self, rows: Design, touched: Float[Array, "... 2"]) -> "DiagonalFilter":
        sparse = isinstance(rows, Rows)
        return DiagonalFilter(self.table.at[rows.indices].set(touched) if sparse else touched)


def _values(row: Design) -> Float[Array, " k"]:
    assert isinstance(row, Rows | Matrix)
    return row.values if isinstance(row, Rows) else row.entries


@jax.custom_jvp
def _added(
    table: Float[Array, "d 2"], indices: Int[Array, " k"], changes: Float[Array, "k 2"]
) -> Float[Array, "d 2"]:
    """`table.at[indices].add(changes)`, on the CPU as a loop that can be part of one kernel."""
    if jax.default_backend() != "cpu":
        return table.at[indices].add(changes)

    def add(table: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        index, change = entry
        old = lax.dynamic_slice_in_dim(table, index, 1, **promise)
        return lax.dynamic_update_slice_in_dim(table, old + change, index, 0, **promise), None

    promise: dict[str, Any] = {"allow_negative_indices": False}
    return lax.scan(add, table, (indices, changes), unroll=len(indices) <= 32)[0]


@_added.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    table, indices, changes = primals
    return table.at[indices].add(changes), tangents[0].at[indices].add(tangents[2])


class BlockFilter(Filter):
    """Each block keeps its own mean and covariance. A row costs the blocks' entries.

    Attributes:
        roots: `S` with `S Sᵀ` the covariance, which rounding then cannot make indefinite.
    """

    mean: Float[Array, " d"]
    roots: list[Stack]
    partition: Partition = eqx.field(static=True)

    @staticmethod
    def of(q: BlockNormal) -> "BlockFilter":
        roots = [jax.vmap(solvers.root)(stack) for stack in q.partition.stacks(q.entries)]
        return BlockFilter(q.mean, roots, q.partition)

    def moments(self, row: Design) -> tuple[Array, Array]:
        x = written_out(row)
        return jnp.sum(x * self.mean), jnp.stack([jnp.sum(z * z) for z in self._whitened(x)]).sum()

    def absorbed(self, row: Design, precision: Array, slope: Array) -> tuple["BlockFilter", Array]:
        variance = self.moments(row)[1]
        share = 1 / (1 + precision * variance)
        roots, gains, after = [], [], jnp.zeros_like(variance)
        for S, z in zip(self.roots, self._whitened(written_out(row)), strict=True):
            # Potter's update: S shrinks along z alone, until the block's part has the share `kept`.
            gain, parts = jnp.sum(S * z[:, None], axis=2), jnp.sum(z * z, axis=1)
            kept = share * _noise(precision, variance, parts)
            step = share * precision / (1 + jnp.sqrt(kept))
            roots.append(S - (step[:, None] * gain)[:, :, None] * z[:, None])
            gains.append(gain)
            after += jnp.sum(kept * parts)
        mean = self.mean + share * slope * self.partition.scattered(gains)
        return BlockFilter(mean, roots, self.partition), after

    def distribution(self) -> BlockNormal:
        entries = self.partition.flat([matmul(S, S.mT) for S in self.roots])
        return trees.build(BlockNormal, mean=self.mean, entries=entries, partition=self.partition)

    def _whitened(self, x: Float[Array, " d"]) -> list[Float[Array, "blocks width"]]:
        pairs = zip(self.roots, self.partition.gathered(x), strict=True)
        return [jnp.sum(S * own[:, :, None], axis=1) for S, own in pairs]
