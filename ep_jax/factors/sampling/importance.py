"""One pass: weigh the draws, and find the moments and the next proposal."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ep_jax import solvers
from ep_jax.factors.sampling.draws import BLOCKS, PARTS
from ep_jax.factors.sampling.proposal import Ellipse, Proposal
from ep_jax.linalg import matmul


class Target(NamedTuple):
    """The density `N(cavity) × exp(log_factor)`."""

    cavity: Ellipse
    log_factor: Callable[[Float[Array, " d"]], Float[Array, ""]]

    def at(self, points: Float[Array, "d n"]) -> Float[Array, " n"]:
        return jax.vmap(self.log_factor, 1)(points)


class Estimate(NamedTuple):
    """What a pass found. The moments are the `proposal`'s body.

    Attributes:
        error: the sampling error, as a gap.
        move: how far, as a gap, another pass may be expected to change the moments.
    """

    log_normalizer: Float[Array, ""]
    proposal: Proposal
    error: Float[Array, ""]
    move: Float[Array, ""]


class _Weighed(NamedTuple):
    """Draws with their log weights for the target and, as a `control`, for the body's normal."""

    points: Float[Array, "d n"]
    u: Float[Array, "3 d n"]
    logs: Float[Array, " n"]
    control: Float[Array, " n"]


def _weighed(target: Target, proposal: Proposal, draws: Array, guarded: bool) -> _Weighed:
    """`guarded` is for derivatives, in which the proposal may stand still as the cavity moves."""
    points, u, log_proposal = proposal.spread(draws)

    def normal(own: Ellipse, u: Array) -> Array:
        return -jnp.square(u).sum(axis=0) / 2 - own.log_volume - log_proposal

    control = normal(proposal.body, u[0])
    z = u[2]
    if guarded:
        # The mean comes off last, here and in `_moments`. Its derivative alone would be a product
        # with a broadcast vector, for which jaxlib 0.10 reads past the vector's end on the CPU.
        inverse = target.cavity.inverse()
        z = matmul(inverse, points) - matmul(inverse, target.cavity.mean)[:, None]
    base = normal(target.cavity, z)
    logs = base + target.at(points)
    # Far out in the tails, a formula that is right may still overflow to NaN.
    negligible = jnp.log(jnp.finfo(logs.dtype).eps)
    logs = jnp.where(jnp.isnan(logs) & (control < control.max() + negligible / 2), -jnp.inf, logs)
    if guarded:
        # A draw without weight may have no derivative, so another is differentiated in its place.
        alive = logs > logs.max() + 2 * negligible
        safe = jnp.where(alive, points, points[:, jnp.argmax(logs), None])
        logs = jnp.where(alive, base + target.at(safe), -jnp.inf)
    return _Weighed(points, u, logs, control)


def weigh(target: Target, proposal: Proposal, draws: Array, guarded: bool = False) -> Estimate:
    """The target's moments, corrected by the error that the same draws make on the body's.

    So a normal or flat factor is exact, and a weak one's error is small beside its own effect.
    """
    _, u, logs, control = _weighed(target, proposal, draws, guarded)
    tops = lax.stop_gradient(jnp.stack([logs.max(), control.max()]))
    first, last = jnp.exp(logs - tops[0]), jnp.exp(control - tops[1])
    weights = jnp.stack([first, first**2, last])
    totals = weights.sum(axis=1)
    weights /= totals[:, None]
    log_normalizer = tops[0] - tops[1] + jnp.log(totals[0] / totals[2])

    body, core, normal = map(Ellipse, *jax.vmap(_moments)(weights, jnp.stack([u[0], u[1], u[0]])))
    body, core = normal.unnest(body), Ellipse(core.mean, 2**0.5 * core.root)

    # The moments depend on the proposal only through their sampling error.
    error = _error(*lax.stop_gradient((weights[0], weights[2], u[0])))
    move = jnp.minimum(3 * error, 1) * lax.stop_gradient(jnp.maximum(_gap(body), _gap(core)))
    after = Proposal(proposal.body.nest(body), proposal.core.nest(core), proposal.cavity)
    return Estimate(log_normalizer, after, error, move)


def _moments(weights: Float[Array, " n"], u: Float[Array, "d n"]) -> tuple[Array, Array]:
    """The weighted mean and the root of the covariance."""
    size, mean = len(u), matmul(u, weights)
    # A few draws show where to go, but no shape. Then the old shape shrinks around them.
    kept = 0.1 * jnp.exp(-1 / (weights**2).sum() / (size + 1))
    covariance = matmul((u - mean[:, None]) * weights, u.T)
    return mean, solvers.cholesky(covariance + kept * jnp.eye(size, dtype=u.dtype))


def _gap(own: Ellipse) -> Float[Array, ""]:
    """How far an ellipse is from the standard one."""
    stretch = matmul(own.root, own.root.T) - jnp.eye(len(own.mean), dtype=own.mean.dtype)
    return jnp.maximum(jnp.abs(own.mean).max(), jnp.abs(stretch).max())


def _blocks(x: Float[Array, "... n"]) -> Float[Array, "blocks ... m"]:
    """The draws as `BLOCKS` smaller samples of the whole proposal."""
    split = jnp.moveaxis(x.reshape(*x.shape[:-1], PARTS, BLOCKS, -1), -2, 0)
    return split.reshape(*split.shape[:-2], -1)


def _error(weights: Array, control: Array, u: Float[Array, "d n"]) -> Float[Array, ""]:
    extended = _blocks(jnp.vstack([jnp.ones_like(weights), u]))
    sums = matmul(extended * _blocks(weights - control)[:, None], extended.mT)
    # A variance is measured against the mass.
    sums -= sums[:, :1, :1] * jnp.diag(jnp.arange(len(u) + 1) > 0)
    # As if the blocks were independent: evenly spread ones do better.
    spread = BLOCKS**0.5 * sums.std(axis=0, ddof=1)
    # Where one draw outweighs the rest, the blocks can agree by chance.
    return jnp.maximum(spread.max(), jnp.abs(weights - control).max())


def has_jumps(target: Target, proposal: Proposal, draws: Array) -> Bool[Array, ""]:
    """Whether stretching the target seems to change its mass, as a jump's slope is missing."""
    centre = proposal.body.mean

    def logs_at(scale: Array) -> tuple[Array, _Weighed]:
        cavity = Ellipse(centre + (target.cavity.mean - centre) / scale, target.cavity.root / scale)
        shrunk = Target(cavity, lambda x: target.log_factor(centre + scale * (x - centre)))
        own = _weighed(shrunk, proposal, draws, guarded=True)
        return own.logs, own

    one = jnp.ones((), centre.dtype)
    _, slopes, own = jax.jvp(logs_at, (one,), (one,), has_aux=True)
    # The same derivative for the body's normal takes out most of the sampling error.
    normal = len(own.points) - jnp.square(own.u[0]).sum(axis=0)
    terms = jax.nn.softmax(own.logs) * slopes - jax.nn.softmax(own.control) * normal
    floor = jnp.finfo(one.dtype).eps ** 0.5
    return jnp.abs(terms.sum()) > 5 * jnp.linalg.norm(terms) + floor
