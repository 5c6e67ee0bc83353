"""Weight space: `q` from its precision on the weights. No matrix has a side of N."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import solvers, trees
from ep_jax.factors.base import Power
from ep_jax.families import Distribution, MultivariateNormal, Site
from ep_jax.families.multivariate_normal import multivariate
from ep_jax.families.normal import normal
from ep_jax.linalg import diagonal, matmul, symmetric
from ep_jax.priors.base import Conditioned, OnWeights, Pilot, Surrogate, Tracker
from ep_jax.priors.linear.basis import Basis, basis_for
from ep_jax.priors.linear.tracker import RootTracker
from ep_jax.priors.linear.views import View
from ep_jax.priors.subtraction import WithSpread
from ep_jax.rows import Design

# From this many rows on, EP is first solved on a pilot with at least so many rows a weight.
_MANY_ROWS, _PILOT_ROWS = 2**15, 100


class Solved(NamedTuple):
    """`q`, in no particular basis. With several outputs, `w` is the table of weights, flattened.

    Attributes:
        shift: the move of the weights' mean.
        spread: `S`, where the covariance is `S Sᵀ`.
        log_share: see `Conditioned`.
        rounding: the error, as a gap, that rounding may have left in `q`.
    """

    shift: Float[Array, " w"]
    spread: Float[Array, "w w"]
    log_share: Float[Array, ""]
    rounding: Float[Array, ""]


class WeightSpace(OnWeights, Surrogate):
    """It is its own surrogate. A factorisation costs D³, plus N·D for each entry of a row.

    Attributes:
        root: of the prior's covariance: lower triangular, or just the deviations.
        base: what the sites see at the prior's mean.
        precision: the prior's, in the basis.
    """

    view: View
    design: Design
    mean: Float[Array, "d *c"]
    root: Float[Array, "w *w"]
    offset: Float[Array, "n *c"]
    base: Float[Array, "n *c"]
    basis: Basis
    precision: Float[Array, "w w"]

    exact: ClassVar[bool] = True

    def __init__(self, view: View, design: Design, offset: Array, weights: Distribution) -> None:
        self.view, self.design, self.offset = view, design, offset
        self.mean = weights.mean.reshape(-1, *view.event)
        self.base = design.times(self.mean) + offset
        std = jnp.sqrt(weights.variance).ravel()
        full = isinstance(weights, MultivariateNormal)
        self.root = solvers.root(weights.covariance) if full else std
        by_column = std.reshape(len(self.mean), -1).max(axis=1) if view.event else self.root
        self.basis = basis_for(design, by_column)
        whitened = self.whiten(self.basis.to_weights(jnp.eye(len(std), dtype=std.dtype)))
        self.precision = matmul(whitened.T, whitened)

    def whiten(self, x: Float[Array, "w k"]) -> Float[Array, "w k"]:
        return x / self.root[:, None] if self.root.ndim == 1 else solvers.solve_lower(self.root, x)

    @property
    def pivots(self) -> Float[Array, " w"]:
        return self.root if self.root.ndim == 1 else diagonal(self.root)

    @property
    def first_spread(self) -> Float[Array, "w w"]:
        return jnp.diag(self.root) if self.root.ndim == 1 else self.root

    def solve(self, sites: Any) -> Solved:
        """What `factorize` gives, with derivatives."""
        view, design, basis = self.view, self.design, self.basis
        P = view.gram(lambda weights: basis.gram(design, weights), sites.precision)
        B = self.precision + P
        whitening = solvers.whitening(B)

        def newton(at: Array, pull: Array | float) -> Array:
            slope = view.total(lambda slopes: basis.slope(design, slopes), view.slopes(sites, at))
            return matmul(matmul(whitening, slope - pull), whitening)

        u = newton(self.base, 0.0)
        if B.dtype == jnp.float32:
            # A residual that is taken from the sites undoes the rounding of the sums over them.
            at = self.base + view.times(design, basis.to_weights(u))
            u += newton(at, matmul(self.precision, u))
        shift, spread = basis.to_weights(u), basis.to_weights(whitening.T)
        log_ratio = jnp.log(diagonal(whitening) / self.pivots).sum()
        if basis.log_scale is not None:
            log_ratio += len(u) // len(self.mean) * basis.log_scale
        log_share = log_ratio - matmul(u, matmul(self.precision, u)) / 2

        # Rounding meets the factor, the entries of X, and the prior's covariance.
        strength = jnp.abs(basis.on_weights(P))
        in_factor = 3 * jnp.linalg.norm(diagonal(B) * (whitening**2).sum(axis=0))
        in_data = jnp.sqrt(jnp.sum(strength * (shift**2 + (spread**2).sum(axis=1))))
        in_prior = (self.first_spread**2).sum(axis=1) * jnp.minimum(strength, self.pivots**-2)
        error = lax.stop_gradient(in_factor + in_data + jnp.linalg.norm(in_prior))
        return Solved(shift, spread, log_share, jnp.finfo(B.dtype).eps * error)

    def marginals(self) -> Distribution:
        return self.view.marginals(self.design, self.base, self.first_spread)

    def factorize(self, sites: Site) -> Solved:
        return trees.frozen(self).solve(trees.frozen(sites))

    def condition(self, sites: Site, power: Power, factorization: Solved) -> Conditioned:
        shift, spread, log_share, rounding = _moving(self, sites, factorization)
        seen = self.view.seen(self.design, self.base, shift, spread, sites, power)
        shape = self.mean.shape
        variable = normal(self.mean + shift.reshape(shape), (spread**2).sum(axis=1).reshape(shape))
        totals = log_share + seen.log_share, rounding + seen.rounding
        return WithSpread(variable, seen.marginals, seen.cavities, *totals, spread=spread)

    def distribution(self, sites: Site, factorization: Solved) -> MultivariateNormal:
        shift, spread, *_ = _moving(self, sites, factorization)
        return multivariate(self.mean.ravel() + shift, symmetric(matmul(spread, spread.T)))

    def combinations(
        self, design: Design, sites: Site, factorization: Solved, joint: bool
    ) -> Distribution:
        shift, spread, *_ = _moving(self, sites, factorization)
        mean = self.view.times(design, self.mean.ravel() + shift)
        if not joint:
            return self.view.marginals(design, mean, spread)
        rows = self.view.times(design, spread).reshape(mean.size, -1)
        return multivariate(mean.ravel(), symmetric(matmul(rows, rows.T)))

    def draws(
        self,
        design: Design | None,
        sites: Site,
        factorization: Solved,
        key: PRNGKeyArray,
        count: int,
    ) -> Float[Array, "count k"]:
        # From the root: the covariance cannot hold the narrow directions of collinear columns.
        shift, spread, *_ = _moving(self, sites, factorization)
        noise = jax.random.normal(key, (len(shift), count), shift.dtype)
        weights = (self.mean.ravel() + shift)[:, None] + matmul(spread, noise)
        return (
            (weights if design is None else self.view.times(design, weights)).reshape(-1, count).T
        )

    def evidence_tangent(
        self, tangent: "WeightSpace", sites: Site, factorization: Solved
    ) -> Float[Array, ""]:
        shift, spread, *_ = _moving(self, sites, factorization)
        view, mean = self.view, self.mean + shift.reshape(self.mean.shape)
        slopes = view.slopes(sites, self.base + view.times(self.design, shift))

        def expected_log(own: WeightSpace) -> Array:
            # Of prior × sites, under a `q` that stands still.
            whitened = own.whiten(jnp.column_stack([(mean - own.mean).ravel(), spread]))
            seen = view.marginals(own.design, own.design.times(mean) + own.offset, spread)
            of_sites = jnp.sum(slopes * seen.mean) - jnp.sum(sites.precision * seen.covariance) / 2
            return of_sites - jnp.sum(whitened**2) / 2 - jnp.log(own.pivots).sum()

        change = eqx.filter_jvp(expected_log, (self,), (tangent,))[1]
        return jnp.zeros((), shift.dtype) if change is None else change

    def joint_gap(self, conditioned: Conditioned, change: Any) -> Float[Array, ""]:
        assert isinstance(conditioned, WithSpread)
        S, marginals = conditioned.spread, conditioned.marginals
        slope = self.view.total(
            self.design.transposed_times, self.view.slopes(change, marginals.mean)
        )
        # The sum bounds the changes of all D variances together, and needs no pass over X.
        variances = jnp.abs(change.precision * marginals.covariance).sum() / len(S) ** 0.5
        return jnp.maximum(jnp.abs(matmul(slope, S)).max(), variances)

    def tracker(self, at: tuple[Site, Conditioned, Solved] | None) -> Tracker:
        unmoved = jnp.zeros_like(self.pivots)
        if at is None:
            start = self.base, self.marginals().neutral(), unmoved, self.first_spread
        else:
            _, now, known = at
            start = now.marginals.mean, now.marginals / now.cavities, unmoved, known.spread
        return RootTracker(self.view, self.design, *start)

    def pilot(self) -> Pilot | None:
        count = max(_PILOT_ROWS * len(self.pivots), len(self.base) // 64, 1000)
        if len(self.base) < max(4 * count, _MANY_ROWS):
            return None
        # At random, as rows are often sorted or periodic.
        rows = np.sort(np.random.default_rng(0).choice(len(self.base), count, replace=False))
        parts = self.design, self.offset, self.base
        design, offset, base = trees.take(parts, jnp.asarray(rows, jnp.int32))
        basis = trees.replace(self.basis, features=None)
        few = trees.replace(self, design=design, offset=offset, base=base, basis=basis)

        def marginals(sites: Site) -> Distribution:
            shift, spread, *_ = few.solve(sites)
            mean = self.base + self.view.times(self.design, shift)
            return self.view.marginals(self.design, mean, spread)

        return Pilot(rows, few, marginals)

    def cavities(self, sites: Site, marginals: Any, power: Power) -> Distribution:
        shift, spread, *_ = self.solve(sites)
        return self.view.seen(self.design, self.base, shift, spread, sites, power).cavities

    def response(self, sites: Site, conditioned: Conditioned, factorization: Solved) -> Surrogate:
        return self

    def sketch(self) -> Surrogate:
        return self


@eqx.filter_custom_jvp
def _moving(space: WeightSpace, sites: Site, known: Solved) -> Solved:
    """`known`, with its derivatives. Only they cost a pass over the rows."""
    return known


@_moving.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Solved, Solved]:
    known = primals[2]

    def again(space: WeightSpace, sites: Site) -> Solved:
        # Rounding may have chosen another basis this time, which rotates the root.
        now = space.solve(sites)
        own, other = lax.stop_gradient((now.spread, known.spread))
        units = jnp.linalg.norm(own, axis=1, keepdims=True)
        return now._replace(spread=matmul(now.spread, solvers.solve(own / units, other / units)))

    change = eqx.filter_jvp(again, primals[:2], tangents[:2])[1]
    filled = jax.tree.map(lambda x, d: jnp.zeros_like(x) if d is None else d, known, change)
    return _moving(*primals), filled
