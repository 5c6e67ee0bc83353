"""EP within one site, for `∫ N(u; 0, 1) ∏ₖ Φ(dₖ + u) du` (Riihimäki, Jylänki and Vehtari 2013).

Each `Φ` has an inner site `tₖ` on its argument `hₖ = dₖ + u`. Integrating `u` out of their product
leaves the site `s(d)`, and a normal `q(u | d)`. At the power `α` the approximation is

    q(d, u) ∝ cavity(d) · s(d)^α · q(u | d)

and the inner sites take power EP's step on it, at `β = min(α, 1)`. The normaliser

    log ∫ cavity · s^α + (α/β) Σₖ log E_q[(Φ/tₖ)^β]

is then stationary in them, so the moments are its derivatives. A lone `Φ` has no `u`, and is exact.
"""

from typing import Any, NamedTuple

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ep_jax import solvers, trees
from ep_jax.factors.base import Power, Tilted, is_one, tilt_sites
from ep_jax.factors.binary import Probit
from ep_jax.families import MultivariateNormal, MultivariateNormalSite, Normal, NormalSite
from ep_jax.families.multivariate_normal import multivariate, multivariate_site
from ep_jax.families.normal import normal, normal_site
from ep_jax.inputs import cast
from ep_jax.linalg import diagonal, matmul, matvec, with_diagonal

_MOST_SWEEPS = 300


class Nested(eqx.Module):
    """A batch of `n` cavities on `k` differences. Inner sites have the axes `(n, k)`."""

    cavity: MultivariateNormal
    power: Power

    @property
    def offset_variance(self) -> float:
        return float(self.cavity.mean.shape[-1] > 1)

    @property
    def inner_power(self) -> Power:
        if is_one(self.power) or not self.offset_variance:
            return self.power
        return jnp.where(self.power > 1, 1, self.power)

    def spread(self, inner: NormalSite) -> Float[Array, "n 1"]:
        """The variance of `q(u | d)`."""
        return self.offset_variance / (1 + inner.precision.sum(axis=-1, keepdims=True))

    def outer_site(self, inner: NormalSite) -> MultivariateNormalSite:
        """`s^α`."""
        tau, nu = inner.precision, inner.precision_mean
        shares = self.spread(inner) * tau
        precision = with_diagonal(-shares[:, :, None] * tau[:, None], tau * (1 - shares))
        site = multivariate_site(precision, nu - shares * nu.sum(axis=-1, keepdims=True))
        return site**self.power

    def offset(self, inner: NormalSite, d: Float[Array, "n k"]) -> Float[Array, "n 1"]:
        """The mean of `q(u | d)`."""
        slopes = inner.precision_mean - inner.precision * d
        return self.spread(inner) * slopes.sum(axis=-1, keepdims=True)

    def arguments(self, inner: NormalSite, q: MultivariateNormal) -> MultivariateNormal:
        """The distribution of `h`, from that of `d`."""
        spread = self.spread(inner)
        shares = spread * inner.precision
        links = matvec(q.covariance, shares)
        common = (links * shares).sum(axis=-1, keepdims=True) + spread
        covariance = q.covariance - links[:, None] - links[:, :, None] + common[:, None]
        return multivariate(q.mean + self.offset(inner, q.mean), covariance)

    def step(self, marginals: Normal, inner: NormalSite) -> tuple[Normal, Tilted, NormalSite]:
        """The cavities, tilted moments and proposals of some columns of inner sites."""
        power = self.inner_power if is_one(self.power) else jnp.expand_dims(self.inner_power, -1)
        cavities = marginals / inner**power
        tilted = tilt_sites(cast(Probit(True), marginals.mean.dtype), cavities, power)
        assert isinstance(tilted.ratio, NormalSite)
        return cavities, tilted, tilted.ratio ** (1 / power)

    def proposals(self, inner: NormalSite) -> NormalSite:
        h = self.arguments(inner, self.cavity * self.outer_site(inner))
        return self.step(normal(h.mean, h.variance), inner)[2]

    def tilt(self) -> Tilted:
        inner, error, settled = _settle(self)
        site = self.outer_site(inner)
        q = self.cavity * site
        h = self.arguments(inner, q)
        marginals = normal(h.mean, h.variance)
        cavities, tilted, _ = self.step(marginals, inner)
        assert tilted.error is not None and tilted.doubtful is not None

        # Every density is taken at q's mean, as in the evidence, so that no large terms cancel.
        shares = tilted.log_normalizer + marginals.log_prob(h.mean) - cavities.log_prob(h.mean)
        log_offset = self.offset(inner, q.mean)[:, 0] ** 2
        log_offset += self.offset_variance * jnp.log1p(inner.precision.sum(axis=-1))
        slope = site.precision_mean - matvec(site.precision, q.mean)
        B = self._scaled_by_cavity(site.precision)
        log_normalizer = (
            self.power * (shares.sum(axis=-1) / self.inner_power - log_offset / 2)
            - (slope * (q.mean - self.cavity.mean)).sum(axis=-1) / 2
            - jnp.log(diagonal(solvers.cholesky(with_diagonal(B, 1 + diagonal(B))))).sum(axis=-1)
        )
        error = error * self.inner_power + tilted.error.max(axis=-1)
        return Tilted(log_normalizer, q, site, error, ~settled | tilted.doubtful.any(axis=-1))

    def _scaled_by_cavity(self, precision: Float[Array, "n k k"]) -> Float[Array, "n k k"]:
        """`Lᵀ precision L`, for a factor `L` of a covariance that may be singular to rounding."""
        V, info = self.cavity.covariance, jnp.finfo(precision.dtype)
        L = solvers.cholesky(with_diagonal(V, diagonal(V) * (1 + 8 * info.eps) + info.eps))
        return matmul(matmul(L.mT, precision), L)


class _State(NamedTuple):
    inner: NormalSite
    move: Float[Array, "n k"]
    gap: Float[Array, " n"]
    step_size: Float[Array, " n"]
    moving: Bool[Array, " n"]
    sweeps: Int[Array, ""]


@eqx.filter_custom_jvp
def _settle(nested: Nested) -> tuple[NormalSite, Float[Array, " n"], Bool[Array, " n"]]:
    """The inner fixed point, its last gap, and whether it was found.

    The sites go in turn. They share `u` and the label's function, and would overshoot together.
    """
    zeros = jnp.zeros_like(nested.cavity.mean)
    count, eps = zeros.shape[1], float(jnp.finfo(zeros.dtype).eps)
    inner_power = jnp.asarray(nested.inner_power, zeros.dtype)[..., None]
    # Above power 1 a site's copies move together, so steps are halved when they turn round.
    ones = jnp.ones_like(zeros[:, 0])
    shortest = ones * nested.inner_power / nested.power

    def sweep(last: _State) -> _State:
        def update(k: Array, state: tuple[NormalSite, MultivariateNormal, Array]) -> Any:
            inner, h, gaps = state
            old, mean, links = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, k, 1, axis=1), (inner, h.mean, h.covariance)
            )
            marginal = normal(mean, lax.dynamic_slice_in_dim(links[:, 0], k, 1, axis=1))
            _, tilted, proposal = nested.step(marginal, old)
            assert tilted.error is not None
            gap = marginal.gap(proposal / old)
            noise = (
                1000 * marginal.rounding() * (1 + proposal.precision * h.variance.max(1)[:, None])
            )
            noise += 4 * tilted.error / inner_power

            change = (proposal / old) ** last.step_size[:, None]
            inner = jax.tree.map(lambda x, y: x + y * (jnp.arange(count) == k), inner, change)
            change = change**inner_power
            gain = links[:, 0] / (1 + change.precision * marginal.variance)
            h = multivariate(
                h.mean + gain * (change.precision_mean - change.precision * mean),
                h.covariance - (change.precision * gain)[:, :, None] * links,
            )
            return inner, h, jnp.maximum(gaps, jnp.concatenate([gap, noise], axis=1))

        h = nested.arguments(last.inner, nested.cavity * nested.outer_site(last.inner))
        start = last.inner, h, jnp.zeros((len(zeros), 2), zeros.dtype)
        inner, _, gaps = lax.fori_loop(0, count, update, start)
        gap, stalled = gaps[:, 0], gaps[:, 0] > 0.9 * last.gap
        moving = (gap > max(1e-9, 16 * eps)) & ~(stalled & (gap < gaps[:, 1]))
        move = inner.precision_mean - last.inner.precision_mean
        turned = (move * last.move).sum(axis=1) < 0
        step_size = jnp.clip(jnp.where(turned, 0.5, 1.3) * last.step_size, shortest, 1)
        now = trees.select(last.moving, (inner, move, gap, step_size, moving), last[:-1])
        return _State(*now, last.sweeps + 1)

    last = lax.while_loop(
        lambda state: eqxi.unvmap_any(state.moving.any()) & (state.sweeps < _MOST_SWEEPS),
        sweep,
        _State(normal_site(zeros, zeros), zeros, jnp.inf * ones, shortest, ones > 0, jnp.int32(0)),
    )
    return last.inner, last.gap, ~last.moving


@_settle.def_jvp
def _(primals: Any, tangents: Any) -> Any:
    # inner = proposals(nested, inner), so (1 − ∂proposals/∂inner) d inner = ∂proposals/∂nested.
    (nested,), found = primals, _settle(*primals)

    def flat(sites: NormalSite) -> Float[Array, "n 2k"]:
        return jnp.concatenate([sites.precision, sites.precision_mean], axis=-1)

    def unflat(x: Float[Array, "... 2k"]) -> NormalSite:
        return normal_site(*jnp.split(x, 2, axis=-1))

    x = flat(found[0])
    push = eqx.filter_jvp(lambda own: flat(own.proposals(found[0])), primals, tangents)[1]
    # The problems are independent, so one change to all of them gives a column of each Jacobian.
    system = jax.jacfwd(lambda e: e - flat(nested.proposals(unflat(x + e))))(jnp.zeros_like(x[0]))
    change = matvec(solvers.inverse(system), push)
    return found, (unflat(change), None, None)
