"""One pass over the sites in turn, which `Sequential`, `ADF` and the default schedule share."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ep_jax import trees
from ep_jax.engine.likelihood import Likelihood
from ep_jax.engine.step import damp
from ep_jax.factors.base import is_one, trusted
from ep_jax.families import Site
from ep_jax.priors.base import Tracker
from ep_jax.priors.filter import FilterTracker

# Updates are made on a tracker of about this many sites. The whole then absorbs them together,
# which turns many passes over memory into one matrix product.
_GROUP = 48
_LEAST_SHARE = 1e-3


class Visited(NamedTuple):
    """For each site: its new value, its tilted normaliser, and whether its step was cut short."""

    sites: Site
    log_normalizers: Float[Array, " n"]
    shortened: Bool[Array, " n"]


def visit(
    likelihood: Likelihood,
    tracker: Tracker,
    sites: Site,
    order: Int[Array, " n"],
    block: int,
    step_size: ArrayLike,
) -> Visited:
    """Update the sites in `order`, `block` at a time. A site with an improper cavity is skipped."""
    n = likelihood.size
    block = min(block, n)
    # A filter is no cheaper on a few sites, so all of them are one group.
    direct = isinstance(tracker, FilterTracker)
    blocks = -(-n // block) if direct else max(min(_GROUP, n) // block, 1)
    # The order is padded with the index n, which changes nothing.
    groups = jnp.pad(order, (0, -n % (blocks * block)), constant_values=n).reshape(
        -1, blocks, block
    )
    places = jnp.arange(blocks * block).reshape(blocks, block)

    def update_block(local: Tracker, at: tuple[Array, Array]) -> tuple[Tracker, Visited]:
        indices, place = at
        old, cavities = trees.take(sites, indices), local.cavities(place)
        tilted, proposals = likelihood.propose_at(indices, cavities)
        moves = (indices < n) & cavities.is_proper()
        new = trees.select(moves, damp(old, proposals, step_size), old)
        # One site at power 1 takes its marginal to the tilted moments, which are proper.
        if block > 1 or not is_one(likelihood.power):
            share = _proper_share(*trees.frozen((local, place, new / old)))
            new, moves = damp(old, new, share), moves & (share == 1)
        log_normalizers = trees.nan_unless(
            cavities.is_proper() & trusted(tilted), tilted.log_normalizer
        )
        return local.absorb(place, new / old), Visited(new, log_normalizers, ~moves)

    @eqx.filter_checkpoint
    def update_group(whole: Tracker, group: Array) -> tuple[Tracker, Visited]:
        indices = group.ravel()
        _, visited = lax.scan(update_block, whole.restrict(indices), (group, places))
        visited = _merge_leading_axes(visited)
        return whole.absorb(indices, visited.sites / trees.take(sites, indices)), visited

    update, parts = (update_block, (groups[0],) * 2) if direct else (update_group, groups)
    visited = _merge_leading_axes(lax.scan(update, tracker, parts)[1])  # pyright: ignore
    return trees.take(
        visited, jnp.zeros_like(order).at[order].set(jnp.arange(n, dtype=order.dtype))
    )


def _merge_leading_axes(visited: Visited) -> Visited:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), visited)


def _proper_share(tracker: Tracker, indices: Int[Array, " k"], change: Site) -> Float[Array, ""]:
    """The largest of 1, 1/2, 1/4, ... of `change` that keeps `q` proper, or else 0."""
    share = lax.while_loop(
        lambda share: (share > _LEAST_SHARE) & ~tracker.admits(indices, change**share),
        lambda share: share / 2,
        jnp.ones((), jax.tree.leaves(change)[0].dtype),
    )
    return jnp.where(share > _LEAST_SHARE, share, 0)
