"""One pass of a filter over all rows, and its derivative."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ep_jax import trees
from ep_jax.engine import implicit
from ep_jax.engine.likelihood import Likelihood
from ep_jax.factors.base import trusted
from ep_jax.families import Normal, NormalSite, Site
from ep_jax.families.normal import normal
from ep_jax.one_kernel import in_one_kernel, is_plain
from ep_jax.priors.filter import Absorbed, Combination, Filter, absorb_in_turn

# Fewer rows than this take milliseconds anyway, and are left to the compiler.
_FEW_ROWS = 2048
# Beyond this many rows, a factor that is slow on one site alone takes blocks of this size.
_MANY_ROWS, _BLOCK = 2**17, 256
# A block is done when no site was found at a cavity further than this gap from its true one.
_STALE = 0.02


class Streamed(NamedTuple):
    """What a pass leaves of each row."""

    absorbed: Absorbed
    sites: NormalSite
    log_normalizers: Float[Array, " n"]


@eqx.filter_custom_jvp
def stream(
    weights: Filter, rows: Combination, likelihood: Likelihood, *, block: int | None
) -> tuple[Filter, Streamed]:
    """Absorb each row in order. The moments of `block` rows are found together."""
    n, one = likelihood.size, rows.offset[:1]
    plain = n >= _FEW_ROWS and is_plain(lambda: _step(likelihood, jnp.arange(1), normal(one, one)))
    size = min(n, block or (1 if plain or n <= _MANY_ROWS else _BLOCK))
    if size == 1:
        return _one_by_one(weights, rows, likelihood, plain)

    def advance(weights: Filter, start: Array) -> tuple[Filter, Streamed]:
        # The last block overlaps the one before it, which spares padding and its copies.
        first = jnp.minimum(start, n - size)
        own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, size), rows)
        indices = first + jnp.arange(size, dtype=first.dtype)
        return _together(weights, own, likelihood, jnp.where(indices < start, n, indices))

    def joined(x: Array) -> Array:
        return jnp.concatenate([x[:-1].ravel(), x[-1, -n % size :]])

    weights, streamed = lax.scan(advance, weights, jnp.arange(0, n, size, dtype=jnp.int32))
    return weights, jax.tree.map(joined, streamed)


def _step(
    likelihood: Likelihood, indices: Int[Array, " k"], cavities: Normal
) -> tuple[Any, Float[Array, " k"]]:
    """Sites and log normalisers. A failure shows in the normaliser alone, and leaves `q` as it is.

    An index past the end gives a neutral site.
    """
    tilted, sites = likelihood.propose_at(indices, cavities)
    usable = trees.finite_rows(sites) & (sites.precision * cavities.variance > -1)
    usable &= cavities.is_proper() & trusted(tilted)
    shown = usable | (tilted.log_normalizer == -jnp.inf)
    sites = trees.select(usable & (indices < likelihood.size), sites, cavities.neutral())
    return sites, trees.nan_unless(shown, tilted.log_normalizer)


def _quickly(run: Callable[[Filter], Any], weights: Filter, likelihood: Likelihood) -> Any:
    return run(weights) if likelihood.size < _FEW_ROWS else in_one_kernel(run, weights)


def _one_by_one(
    weights: Filter, rows: Combination, likelihood: Likelihood, plain: bool
) -> tuple[Filter, Streamed]:
    def site_for(cavity: Normal, index: Array) -> tuple[NormalSite, Any]:
        found = _step(likelihood, index[None], jax.tree.map(lambda x: x[None], cavity))
        found = jax.tree.map(lambda x: x[0], found)
        # A closed form is cheaper to repeat for all rows at once than to finish inside the loop.
        return found[0], None if plain else found

    indices = jnp.arange(likelihood.size, dtype=jnp.int32)
    weights, (absorbed, found) = _quickly(
        lambda start: absorb_in_turn(start, rows, site_for, indices), weights, likelihood
    )
    sites, log_normalizers = _step(likelihood, indices, absorbed.before) if plain else found
    return weights, Streamed(absorbed, sites, log_normalizers)


def _together(
    weights: Filter, rows: Combination, likelihood: Likelihood, indices: Int[Array, " k"]
) -> tuple[Filter, Streamed]:
    """Find all sites at guessed cavities and absorb them in turn, which gives better guesses.

    Each round makes at least one more row exact, so rows that repeat each other are safe.
    """
    touched = weights.touched(rows.design)

    def attempt(state: tuple[Filter, Streamed, Array, Array]) -> Any:
        weights, last, _, rounds = state
        guesses = last.absorbed.before
        sites, log_normalizers = _step(likelihood, indices, guesses)
        weights, (absorbed, _) = _quickly(
            lambda start: absorb_in_turn(start, rows, lambda _, site: (site, None), sites),
            weights.restored(rows.design, touched),
            likelihood,
        )
        before = absorbed.before
        proper = before.is_proper() & (before * sites).is_proper()
        close = proper & (guesses.gap(before / guesses) <= _STALE)
        point = absorbed.after.mean
        log_normalizers += _log_mass(before, sites, point) - _log_mass(guesses, sites, point)
        absorbed = absorbed._replace(before=trees.select(before.is_proper(), before, guesses))
        return weights, Streamed(absorbed, sites, log_normalizers), close.all(), rounds + 1

    def unsettled(state: tuple[Filter, Streamed, Array, Array]) -> Bool[Array, ""]:
        # Nothing mends a filter that was not finite to begin with.
        return ~state[2] & (state[3] <= jnp.where(first.is_proper().all(), len(indices), 0))

    first = rows.under(weights)
    blank = Streamed(Absorbed(first, first), first.neutral(), jnp.zeros_like(first.mean))
    return lax.while_loop(unsettled, attempt, (weights, blank, jnp.array(False), 0))[:2]


def _log_mass(cavities: Normal, sites: NormalSite, point: Array) -> Float[Array, " k"]:
    """`log ∫ cavity × site`, for a site that is scaled to 1 at `point`."""
    return cavities.log_prob(point) - (cavities * sites).log_prob(point)


@stream.def_jvp
def _(primals: Any, tangents: Any, *, block: int | None) -> Any:
    # Each site is linear in its cavity to first order. With those slopes found for all rows at
    # once, the pass that is differentiated holds no factor, and can be transposed.
    weights, rows, likelihood = primals
    result = stream(*primals, block=block)
    cavities, sites = result[1].absorbed.before, result[1].sites

    def propose(likelihood: Likelihood, cavities: Normal) -> tuple[Site, Array]:
        tilted, sites = likelihood.propose(cavities)
        return sites, tilted.log_normalizer

    direct = jax.tree.map(jnp.zeros_like, (sites, result[1].log_normalizers))
    if jax.tree.leaves(tangents[2]):
        direct = implicit.tangent_of(lambda own: propose(own, cavities), likelihood, tangents[2])
    respond = jax.linearize(lambda own: propose(likelihood, own), cavities)[1]
    ones, zeros = jnp.ones_like(cavities.mean), jnp.zeros_like(cavities.mean)
    slopes = respond(normal(ones, zeros))[0], respond(normal(zeros, ones))[0]

    def replay(moving: tuple[Filter, Combination, NormalSite]) -> tuple[Filter, Absorbed]:
        return _replay(*moving, cavities, slopes)

    moved, absorbed = implicit.tangent_of(
        replay, (weights, rows, sites), (*tangents[:2], direct[0])
    )
    changes = jax.tree.map(jnp.add, direct, respond(absorbed.before))
    return result, (moved, Streamed(absorbed, *changes))


def _replay(
    weights: Filter,
    rows: Combination,
    sites: NormalSite,
    cavities: Normal,
    slopes: tuple[NormalSite, NormalSite],
) -> tuple[Filter, Absorbed]:
    """The pass with `sites` that move along `slopes` as their cavities leave `cavities`."""

    def site_for(now: Normal, own: Any) -> tuple[NormalSite, None]:
        site, then, (by_mean, by_variance) = own
        moves = by_mean ** (now.mean - then.mean) * by_variance ** (now.variance - then.variance)
        return site * moves, None

    def advance(weights: Filter, part: Any) -> tuple[Filter, Absorbed]:
        weights, (absorbed, _) = absorb_in_turn(weights, part[0], site_for, part[1])
        return weights, absorbed

    # Reverse mode keeps the filter at the start of each part, and what one part's rows touch.
    n, whole = len(rows.offset), sum(leaf.size for leaf in jax.tree.leaves(weights))
    parts = math.isqrt(n * weights.work(rows.design) // whole)
    if parts < 4 or n < _FEW_ROWS:
        return advance(weights, (rows, (sites, cavities, slopes)))
    indices = jnp.arange(n + -n % parts).reshape(parts, -1)
    rows, cavities = trees.take((rows, cavities), indices)
    sites, slopes = jax.tree.map(
        lambda x: jnp.where(indices < n, x, 0), trees.take((sites, slopes), indices)
    )
    data = rows, (sites, cavities, slopes)
    weights, absorbed = lax.scan(jax.checkpoint(advance, prevent_cse=False), weights, data)
    return weights, jax.tree.map(lambda x: x.ravel()[:n], absorbed)
