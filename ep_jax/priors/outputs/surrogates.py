"""Cheap stand-ins for the factorisations, which tell the default schedule where to go."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ep_jax import solvers, trees
from ep_jax.factors.base import Power, is_one
from ep_jax.families import MultivariateNormal, MultivariateNormalSite
from ep_jax.families.multivariate_normal import multivariate, multivariate_site
from ep_jax.families.normal import normal
from ep_jax.linalg import matmul, matvec, symmetric
from ep_jax.priors.base import Surrogate
from ep_jax.priors.dense import surrogates as dense
from ep_jax.priors.outputs import blocks
from ep_jax.priors.outputs.blocks import ByFunction, ByPoint, Values, einsum
from ep_jax.priors.outputs.factored import Factored
from ep_jax.priors.outputs.rotated import eigenbasis

Sites = MultivariateNormalSite
Features = Float[Array, "c m n"]
Weights = Float[Array, "cm cm"]


class Sketch(Surrogate):
    """`K[c] ≈ features[c]ᵀ features[c] + diag(rest[:, c])`. An evaluation costs N·(CM)².

    Attributes:
        definite: whether it is known that no site has a negative direction.
    """

    mean: Values
    features: Features
    rest: Values
    definite: bool = eqx.field(static=True)

    def cavities(
        self, sites: Sites, marginals: MultivariateNormal, power: Power
    ) -> MultivariateNormal:
        # A start need not be exact, and without the negative directions it is always proper.
        precision = sites.precision
        if not self.definite:
            values, _, dual = eigenbasis(precision, self.rest + (self.features**2).sum(axis=1).T)
            precision = matmul(dual.mT * jnp.maximum(values, 0)[:, None], dual)
        slope = sites.precision_mean - matvec(sites.precision, marginals.mean)
        slope += matvec(precision, marginals.mean - self.mean)

        blur, weights = self.given(precision)
        blurred = multivariate_site(symmetric(matmul(blur, precision)), matvec(blur, slope))
        F = self.features
        mean = matmul(weights, einsum("cmn,nc->cm", F, blurred.precision_mean).ravel())
        mean = einsum("cm,cmn->nc", mean.reshape(F.shape[:2]), F)
        low_rank = multivariate(mean, _at_points(F, weights)) / blurred
        cavities = multivariate(
            self.mean + low_rank.mean, low_rank.covariance + blocks.from_diagonals(self.rest)
        )
        return cavities if is_one(power) else cavities * sites ** (1 - power)

    def given(self, precision: ByPoint) -> tuple[ByPoint, Weights]:
        """`(I + T rest)⁻¹`, by which the rest blurs a site, and the features' covariance."""
        identity = jnp.eye(len(self.features), dtype=precision.dtype)
        blur = solvers.inverse(identity + precision * self.rest[:, None])
        return blur, _inverse_plus_identity(_on_features(self.features, matmul(blur, precision)))


def sketch(mean: Values, variance: Values, K: ByFunction, definite: bool) -> Sketch:
    each = jax.vmap(dense.sketch)(normal(mean.T, variance.T), K)
    # With at most N/2 features in all, the cost does not grow with the number of functions.
    rank = max(len(mean) // (2 * len(K)), 16)
    rest = each.rest + (each.features[:, rank:] ** 2).sum(axis=1)
    return Sketch(mean, each.features[:, :rank], rest.T, definite)


def _on_features(F: Features, precision: ByPoint) -> Weights:
    """`F T Fᵀ`."""
    weighted = precision.transpose(2, 1, 0)[:, :, None] * F
    return einsum("dkn,dcmn->dkcm", F, weighted).reshape(F[..., 0].size, -1)


def _at_points(F: Features, covariance: Weights) -> ByPoint:
    """Each point's block of `Fᵀ covariance F`."""
    count, rank, _ = F.shape
    right = einsum("dkcm,dkn->dcmn", covariance.reshape(count, rank, count, rank), F)
    return (F * right).sum(axis=2).T


@solvers.in_turn
def _inverse_plus_identity(A: Weights) -> Weights:
    L, identity = solvers.cholesky_plus_identity(A), jnp.eye(len(A), dtype=A.dtype)
    V = jax.lax.linalg.triangular_solve(L, identity, left_side=True, lower=True)
    return matmul(V.T, V)


class Coupling(eqx.Module):
    """The covariances `Σᵢⱼ` between points, with each point scaled to a unit covariance."""

    @abc.abstractmethod
    def __call__(self, change: Sites) -> Sites:
        """`Σⱼ Σᵢⱼ Tⱼ Σⱼᵢ` and `Σⱼ Σᵢⱼ slopeⱼ` over `j ≠ i`."""


class ExactCoupling(Coupling):
    """All of them, in float32. An evaluation costs C³N²."""

    correlation: Float[Array, "c n c n"]

    def __init__(self, known: Factored) -> None:
        between = blocks.rotated(known.between_points(), _whitening(known.covariance))
        between = blocks.with_point_blocks(between, jnp.zeros_like(known.covariance))
        self.correlation = between.astype(jnp.float32)

    def __call__(self, change: Sites) -> Sites:
        R, own = self.correlation, _as_type(change, jnp.float32)
        precision = blocks.product_by_point(blocks.times_points(R, own.precision), R)
        return multivariate_site(precision, blocks.times_values(R, own.precision_mean))


class LowRankCoupling(Coupling):
    """Exact for the means, and the sketch's for the precisions. An evaluation costs C·N² + N(CM)².

    Attributes:
        root: of each point's covariance, and `whitening` its inverse.
        view: takes the low-rank part at a point to the scaled variable there.
        own: the covariance of that variable's low-rank part.
    """

    known: Factored
    whitening: ByPoint
    features: Features
    weights: Weights
    view: ByPoint
    own: ByPoint

    def __init__(self, sketch: Sketch, known: Factored) -> None:
        self.known, self.features = known, sketch.features
        blur, self.weights = sketch.given(known.precision)
        self.whitening = _whitening(known.covariance)
        self.view = matmul(self.whitening, blur.mT)
        self.own = _sandwich(self.view, _at_points(self.features, self.weights))

    def __call__(self, change: Sites) -> Sites:
        F, V = self.features, self.whitening
        total = _sandwich(self.weights, _on_features(F, _sandwich(self.view.mT, change.precision)))
        precision = _sandwich(self.view, _at_points(F, total))
        precision -= _sandwich(self.own, change.precision)
        shift = self.known.moved(matvec(V.mT, change.precision_mean))[0]
        return multivariate_site(precision, matvec(V, shift) - change.precision_mean)


class Response(Surrogate):
    """Cavities linearised in the other sites, as for one function."""

    sites: Sites
    first_cavities: MultivariateNormal
    covariance: ByPoint
    coupling: Coupling

    def cavities(
        self, sites: Sites, marginals: MultivariateNormal, power: Power
    ) -> MultivariateNormal:
        change, frame = sites / self.sites, multivariate(marginals.mean, self.covariance)
        moved = self.coupling(frame.standardize(change))
        moved = frame.unstandardize(_as_type(moved, self.covariance.dtype))
        moved = moved if is_one(power) else moved * change ** (1 - power)
        # The linear model may ask for an improper cavity. None moves that would widen fivefold.
        proper = (self.first_cavities * moved**1.25).is_proper()
        return trees.select(proper, self.first_cavities * moved, self.first_cavities)


def _whitening(covariance: ByPoint) -> ByPoint:
    identity = jnp.eye(covariance.shape[-1], dtype=covariance.dtype)
    return solvers.solve_lower(solvers.cholesky(covariance), identity)


def _sandwich(outer: Array, inner: Array) -> Array:
    return matmul(matmul(outer, inner), outer.mT)


def _as_type(sites: Sites, dtype: jnp.dtype) -> Sites:
    return jax.tree.map(lambda x: x.astype(dtype), sites)
