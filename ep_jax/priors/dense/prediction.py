"""A dense `q` carried to new points."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax.families import MultivariateNormal, Normal, NormalSite
from ep_jax.families.multivariate_normal import multivariate
from ep_jax.families.normal import normal
from ep_jax.linalg import matmul, symmetric, with_diagonal
from ep_jax.priors.dense import derivatives
from ep_jax.priors.dense.factorization import Factorization
from ep_jax.priors.dense.structure import Dense


class Carrier(eqx.Module):
    """Carries `q` to new points, given their covariances `cross` with what its sites are on."""

    @abc.abstractmethod
    def at(self, prior: Normal, cross: Float[Array, "m n"]) -> Normal: ...

    @abc.abstractmethod
    def explained(self, cross: Float[Array, "m n"]) -> Float[Array, "m m"]: ...

    def joined(
        self, each: Normal, within: Float[Array, "m m"], cross: Float[Array, "m n"]
    ) -> MultivariateNormal:
        """The points of `each` as one vector, given the prior covariances `within` them."""
        covariance = symmetric(within - self.explained(cross))
        return multivariate(each.mean, with_diagonal(covariance, each.variance))


class Predictor(Carrier):
    """What predictions need of `q`. A point costs N².

    Attributes:
        rescale: whether a site may see any multiple of a new value, and not just the value.
    """

    dense: Dense
    sites: NormalSite
    factorization: Factorization
    marginals: Normal
    weights: Float[Array, " n"]
    rescale: bool = eqx.field(static=True)

    def __init__(
        self, dense: Dense, sites: NormalSite, factorization: Factorization, rescale: bool = False
    ) -> None:
        self.rescale = rescale
        self.dense, self.sites, self.factorization = dense, sites, factorization
        marginals = dense.condition(sites, 1.0, factorization).marginals
        assert isinstance(marginals, Normal)
        self.marginals = marginals
        self.weights = dense.weights(sites, factorization)

    def at(self, prior: Normal, cross: Float[Array, "m n"]) -> Normal:
        """`q` at points with these prior marginals and covariances with the training points.

        `k(x, x) − kᵀ W k` cancels where the data leave little doubt. So a new value is taken as
        the nearest training value plus a difference, which is small there and zero on the point.
        """
        K, own = self.dense.K, self.dense.marginals()
        nearest, use = self._anchors(*lax.stop_gradient((own.variance, cross)))
        anchor = use[:, None] * K[nearest]
        difference = cross - anchor
        link = use * jnp.take_along_axis(difference, nearest[:, None], axis=1)[:, 0]
        spread = prior.variance - use**2 * own.variance[nearest] - 2 * link

        known = K, self.sites.precision, self.factorization
        explained, shared = _explain(*known, difference, nearest, use)
        anchor_variance = self.marginals.variance[nearest]
        variance = use**2 * anchor_variance + 2 * shared + spread - explained
        # What is left below the rounding of the prior's variance could come out negative.
        anchored = jnp.where(use == 0, 1, use**2) * anchor_variance
        least = jnp.minimum(anchored, jnp.finfo(K.dtype).eps * prior.variance)
        mean = prior.mean + use * (self.marginals.mean - own.mean)[nearest]
        mean += matmul(difference, self.weights)
        return normal(mean, jnp.where(variance < least / 2, lax.stop_gradient(least), variance))

    def explained(self, cross: Float[Array, "m n"]) -> Float[Array, "m m"]:
        """`cross W crossᵀ`: what the sites take from the prior covariance of new points."""
        known = self.dense.K, self.sites.precision, self.factorization
        return matmul(derivatives.solve(*known, cross), cross.T)

    def _anchors(self, variance: Array, cross: Array) -> tuple[Array, Float[Array, " m"]]:
        """For each new value: the training value, and the multiple of it, that leave least open."""
        if self.rescale:
            nearest = jnp.argmax(jnp.abs(cross) * lax.rsqrt(variance), axis=1)
            return nearest, cross[jnp.arange(len(cross)), nearest] / variance[nearest]
        distances = variance - 2 * cross
        # An anchor helps if the difference from it has less prior variance than the value has.
        return jnp.argmin(distances, axis=1), (distances.min(axis=1) < 0).astype(cross.dtype)


@eqx.filter_custom_jvp
def _explain(
    K: Array, precision: Array, known: Factorization, rows: Array, nearest: Array, use: Array
) -> tuple[Float[Array, " m"], Float[Array, " m"]]:
    """For each row `k`: `kᵀ W k`, and the entry `nearest` of `k − K W k`. One matrix product."""
    z = known.whiten(rows * known.scale)
    signed = known.sign * z
    own = jnp.take_along_axis(signed, nearest[:, None], axis=1)[:, 0] / known.pivots[nearest]
    entry = own + (known.inverse[nearest] * signed).sum(axis=1)
    return (signed * z).sum(axis=1), use * entry * (known.sign / known.scale)[nearest]


@_explain.def_jvp
def _(primals: Any, tangents: Any) -> Any:
    def by_solving(
        K: Array, precision: Array, known: Factorization, rows: Array, nearest: Array, use: Array
    ) -> tuple[Array, Array]:
        solved = derivatives.solve(K, precision, known, rows)
        entry = jnp.take_along_axis(rows, nearest[:, None], axis=1)[:, 0]
        return (rows * solved).sum(axis=1), use * (entry - (K[nearest] * solved).sum(axis=1))

    return _explain(*primals), eqx.filter_jvp(by_solving, primals, tangents)[1]
