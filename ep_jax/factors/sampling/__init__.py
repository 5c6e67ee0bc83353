"""The moments of `cavity × factor` on a vector, by importance sampling from fixed draws.

Newton's method finds a mode to start from. The proposal then follows the weighted draws to a
fixed point. That forgets the start, so the result is a smooth function of the cavity.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from ep_jax import solvers, trees
from ep_jax.factors.base import Tilted
from ep_jax.factors.quadrature.jacobian import by_site_jacobians
from ep_jax.factors.sampling.draws import fixed_draws
from ep_jax.factors.sampling.importance import Estimate, Target, has_jumps, weigh
from ep_jax.factors.sampling.mode import laplace
from ep_jax.factors.sampling.proposal import Ellipse, Proposal
from ep_jax.families import MultivariateNormal
from ep_jax.families.multivariate_normal import multivariate, multivariate_site
from ep_jax.linalg import matmul

__all__ = ["sampled"]

LIMIT = 0.05
"""A site is doubtful if its estimated error, as a gap, is above this."""

_MOST_PASSES = 40
# Up to this length of the vector, a site's whole Jacobian is cheaper than products with it.
_SHORT = 7

LogFactor = Callable[[Any, Array], Float[Array, ""]]


class _Site(NamedTuple):
    """One site's problem. `rows` is what `log_factor` takes beside the latent value."""

    rows: Any
    mean: Float[Array, " d"]
    root: Float[Array, "d d"]

    def target(self, log_factor: LogFactor) -> Target:
        # Offsets from the cavity's mean keep the digits of a narrow proposal.
        origin = lax.stop_gradient(self.mean)
        cavity = Ellipse(self.mean - origin, self.root)
        return Target(cavity, lambda offset: log_factor(self.rows, origin + offset))


def sampled(
    log_factor: LogFactor, shared: Any, rows: Any, cavities: MultivariateNormal, samples: int
) -> Tilted:
    """Every site's moments, for the factor `log_factor((shared, its row of rows), f)`.

    `log_factor` closes over no array.
    """

    def work(shared: Any, rows: Any) -> Tilted:
        # A derivative holds the draws of a few sites at a time.
        @eqx.filter_checkpoint
        def one_site(own: tuple[Any, MultivariateNormal]) -> Tilted:
            row, cavity = own
            site = _Site((shared, row), cavity.mean, solvers.cholesky(cavity.covariance))
            found = _adapt(trees.frozen(site), log_factor, samples)
            return _tilted(site, _attached(site, found, log_factor=log_factor, samples=samples))

        # On the CPU the sites go in turn: each stays in the cache, and stops at its own last pass.
        together = None if jax.default_backend() == "cpu" else max(2**20 // samples, 1)
        return lax.map(one_site, rows, batch_size=together)

    if cavities.event_shape[0] <= _SHORT:
        found = by_site_jacobians(shared, (rows, cavities), work=work)
    else:
        found = work(shared, (rows, cavities))
    assert found.error is not None
    # Moments that are off by their own size are no guide to the next sweep, so the run ends now.
    ratio = trees.nan_unless(found.error < 1, found.ratio)
    return trees.replace(found, ratio=ratio, doubtful=~(found.error <= LIMIT))


def _adapt(site: _Site, log_factor: LogFactor, samples: int) -> Estimate:
    """The estimate at the proposal's fixed point. What still moves there counts as error."""
    target, dtype = site.target(log_factor), site.mean.dtype
    draws = fixed_draws(samples, len(site.mean), dtype)
    goal = 1e-8 if dtype == jnp.float64 else 1e-6

    def again(state: tuple[Estimate, Array, Array]) -> tuple[Estimate, Array, Array]:
        last, moves, count = state
        now = weigh(target, last.proposal, draws)
        return now, jnp.append(moves[1:], now.move), count + 1

    def unsettled(state: tuple[Estimate, Array, Array]) -> Bool[Array, ""]:
        last, moves, count = state
        # Rounding, or a jump in the factor, keeps up small moves for ever.
        stalled = (moves[2] >= moves[0]) & (moves[2] < last.error) & (last.error < LIMIT)
        most = jnp.where(last.error < 10 * LIMIT, _MOST_PASSES, _MOST_PASSES // 4)
        return (moves[2] > goal) & ~stalled & (count < most)

    mode = laplace(target, draws)
    start = Proposal(mode, mode, target.cavity)
    blank = trees.zeros_for(lambda: weigh(target, start, draws))
    first = blank._replace(proposal=start), jnp.full(3, jnp.inf, dtype), jnp.int32(0)
    found = lax.while_loop(unsettled, again, first)[0]
    return found._replace(error=found.error + found.move)


@eqx.filter_custom_jvp
def _attached(site: _Site, found: Estimate, *, log_factor: LogFactor, samples: int) -> Estimate:
    """`found`, moving with the site so that the proposal stays at its fixed point."""
    return found


@_attached.def_jvp
def _(primals: Any, tangents: Any, *, log_factor: LogFactor, samples: int) -> Any:
    site, found = primals[0], _attached(*primals, log_factor=log_factor, samples=samples)
    fixed = trees.frozen(found.proposal)
    draws = fixed_draws(samples, len(site.mean), site.mean.dtype)
    # Draws that move with the cavity would not notice a jump. There they stand still, and the
    # derivative is that of their weights.
    still = has_jumps(trees.frozen(site).target(log_factor), fixed, draws)

    def one_pass(site: _Site, last: Estimate) -> Estimate:
        target = site.target(log_factor)
        proposal = trees.select(still, fixed, last.proposal._replace(cavity=target.cavity))
        return weigh(target, proposal, draws, guarded=True)

    push = eqx.filter_jvp(lambda own: one_pass(own, found), (site,), (tangents[0],))[1]
    push = jax.tree.map(lambda x, own: jnp.zeros_like(x) if own is None else own, found, push)
    flat, unflatten = ravel_pytree(push)
    respond = jax.linearize(lambda last: one_pass(site, last), found)[1]
    change = lax.custom_linear_solve(
        lambda x: x - ravel_pytree(respond(unflatten(x)))[0], flat, _by_passes, _by_passes
    )
    return found, unflatten(change)


def _by_passes(product: Callable[[Array], Array], right: Array) -> Array:
    """Solve `product(x) = right` by adding residuals, which shrink as the proposal's moves did."""
    goal = jnp.finfo(right.dtype).eps ** 0.6 * jnp.abs(right).max()

    def again(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, residual, count = state
        return x + residual, residual - product(residual), count + 1

    def unsettled(state: tuple[Array, Array, Array]) -> Bool[Array, ""]:
        return (jnp.abs(state[1]).max() > goal) & (state[2] < _MOST_PASSES)

    x, residual, _ = lax.while_loop(unsettled, again, (0 * right, right, jnp.int32(0)))
    return x + residual


def _tilted(site: _Site, found: Estimate) -> Tilted:
    (offset, root), origin = found.proposal.body, lax.stop_gradient(site.mean)
    mean, own = origin + offset, found.proposal.body.inverse()
    other = Ellipse(site.mean, site.root).inverse()
    precision = matmul(own.T, own) - matmul(other.T, other)
    slope = matmul(matmul(other, offset - (site.mean - origin)), other)
    ratio = multivariate_site(precision, matmul(precision, mean) + slope)
    matched, error = multivariate(mean, matmul(root, root.T)), lax.stop_gradient(found.error)
    return Tilted(found.log_normalizer, matched, ratio, error)
