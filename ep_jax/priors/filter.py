"""Weights whose `q` keeps its structure by being projected back onto it after every row."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ep_jax import chunks, trees
from ep_jax.families import Normal, NormalSite
from ep_jax.families.normal import normal
from ep_jax.inputs import dtype_of
from ep_jax.priors.base import Tracker
from ep_jax.rows import Design, Matrix

T = TypeVar("T")

# Rows are taken in chunks that touch about this many numbers, which stay in the cache.
_CHUNK_ENTRIES = 2**15


class Filter(eqx.Module):
    """`q` on the weights, in the form that is cheapest to update. A `row` has no leading axis."""

    @abc.abstractmethod
    def moments(self, row: Design) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The mean and variance of `row · w`."""

    @abc.abstractmethod
    def absorbed(
        self, row: Design, precision: Float[Array, ""], slope: Float[Array, ""]
    ) -> tuple[Self, Float[Array, ""]]:
        """The filter after a site on `row · w`, and the variance of that which it then has.

        `slope` is that of the site's logarithm at the present mean.
        """

    @abc.abstractmethod
    def distribution(self) -> Any:
        """`q` as users get it, from which the same filter can be made again."""

    def touched(self, rows: Design) -> Any:
        """All that absorbing `rows` can change."""
        return self

    def restored(self, rows: Design, touched: Any) -> Self:
        """The filter as it was before `rows`, given what `touched` gave then."""
        return touched

    def work(self, rows: Design) -> int:
        """How many numbers one of `rows` touches."""
        touched = jax.eval_shape(lambda: self.touched(trees.take(rows, jnp.arange(1))))
        return sum(leaf.size for leaf in jax.tree.leaves(touched))


def written_out(row: Design) -> Float[Array, " d"]:
    """Every entry of one row."""
    if isinstance(row, Matrix):
        return row.entries
    return jax.tree.map(lambda x: x[None], row).transposed_times(jnp.ones(1, dtype_of(row)))


class Combination(NamedTuple):
    """`design · w + offset`: what one site sees, or with a leading axis what each sees."""

    design: Design
    offset: Float[Array, "*n"]

    def under(self, weights: Filter) -> Normal:
        if not self.offset.ndim:
            mean, variance = weights.moments(self.design)
            return _widened(mean + self.offset, variance)
        each = jax.vmap(Combination.under, (0, None))
        most = max(_CHUNK_ENTRIES // weights.work(self.design), 16)
        if len(self.offset) <= most:
            return each(self, weights)
        rows, fixed = trees.frozen((self, weights))
        value = chunks.in_blocks(lambda some: each(some, fixed), rows, most)
        moving = chunks.in_chunks(lambda some: each(some, weights), self, 64 * most)
        return jax.tree.map(trees.moving_as, value, moving)


class Absorbed(NamedTuple):
    """What each site saw just before and just after its own turn."""

    before: Normal
    after: Normal


def _widened(mean: Array, variance: Array) -> Normal:
    # A row of zeros sees its offset for certain, and a factor needs a proper cavity.
    return normal(mean, jnp.where(variance == 0, jnp.finfo(mean.dtype).eps ** 2, variance))


def absorb_in_turn(
    weights: Filter,
    rows: Combination,
    site_for: Callable[[Normal, Any], tuple[NormalSite, T]],
    data: Any,
) -> tuple[Filter, tuple[Absorbed, T]]:
    """Absorb `site_for(what the row sees, its row of data)`, and collect what else that gives."""

    def absorb(weights: Filter, own: tuple[Combination, Any]) -> tuple[Filter, Any]:
        row, datum = own
        before = row.under(weights)
        site, extra = site_for(before, datum)
        slope = site.precision_mean - site.precision * before.mean
        weights, variance = weights.absorbed(row.design, site.precision, slope)
        return weights, (Absorbed(before, _widened((before * site).mean, variance)), extra)

    return lax.scan(absorb, weights, (rows, data))


class FilterTracker(Tracker):
    """Each cavity is its first one, times what the filter has learnt about the row since.

    Attributes:
        first: what each site saw of the filter at the start, and its true cavity then.
        scale: the share of a change that the filter takes. Where a site's true marginal is
            narrower than the filter's, the whole could be improper for the filter alone.
    """

    rows: Combination
    weights: Filter
    first: tuple[Normal, Normal]
    scale: Float[Array, " n"]

    def cavities(self, indices: Int[Array, " k"]) -> Normal:
        rows, (marginals, cavities) = trees.take((self.rows, self.first), indices)
        return cavities * (rows.under(self.weights) / marginals)

    def admits(self, indices: Int[Array, " k"], change: NormalSite) -> Bool[Array, ""]:
        # A negative site takes at most this share of the precision, in any direction.
        rows, scale = trees.take((self.rows, self.scale), indices)
        shares = jnp.maximum(-scale * change.precision, 0) * rows.under(self.weights).variance
        return shares.sum() < 1

    def absorb(self, indices: Int[Array, " k"], change: NormalSite) -> "FilterTracker":
        rows, scale = trees.take((self.rows, self.scale), indices)
        weights, _ = absorb_in_turn(self.weights, rows, lambda _, own: (own, None), change**scale)
        return trees.replace(self, weights=weights)

    def restrict(self, indices: Int[Array, " k"]) -> "FilterTracker":
        rows, first, scale = trees.take((self.rows, self.first, self.scale), indices)
        return FilterTracker(rows, self.weights, first, scale)


class Filtered(NamedTuple):
    """The end of one pass, which a posterior keeps in the place of a factorization."""

    weights: Filter
    absorbed: Absorbed
