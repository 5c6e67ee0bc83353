"""`q` on the vector, carried to new points."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax.families import Normal
from ep_jax.families.normal import normal
from ep_jax.linalg import matmul
from ep_jax.priors.dense.prediction import Carrier
from ep_jax.priors.dense.structure import floored
from ep_jax.priors.latent import derivatives
from ep_jax.priors.latent.derivatives import System
from ep_jax.priors.latent.root import ROUNDINGS
from ep_jax.trees import moving_as

Pairing = Callable[[Array, Array], Array]


class LatentPredictor(Carrier):
    """What predictions need of `q`. A point costs D²."""

    system: System

    def at(self, prior: Normal, cross: Float[Array, "m d"]) -> Normal:
        """`q` at points with these prior marginals and covariances with the vector.

        The variance is what the vector leaves open, plus a sum of squares for the doubt about the
        vector. So it stays positive, and keeps its digits where the data leave little doubt.
        """
        known, own = lax.stop_gradient((self.system.known, prior.variance))
        v, e, u = known.split(lax.stop_gradient(cross.T))
        left = own - _each(v, v) - _each(e, matmul(known.P, e))
        left = jnp.where(left < 2 * ROUNDINGS * jnp.finfo(own.dtype).eps * own, 0, left)
        shift, explained = _carry(self.system, cross.T, pair=_each)
        variance = moving_as(floored(left + _each(u, u)), prior.variance - explained)
        return normal(prior.mean + shift, variance)

    def explained(self, cross: Float[Array, "m d"]) -> Float[Array, "m m"]:
        """`cross W crossᵀ`: what the sites take from the prior covariance of new points."""
        return _carry(self.system, cross.T, pair=_all)[1]


def _each(a: Float[Array, "d m"], b: Float[Array, "d m"]) -> Float[Array, " m"]:
    return (a * b).sum(axis=0)


def _all(a: Float[Array, "d m"], b: Float[Array, "d m"]) -> Float[Array, "m m"]:
    return matmul(a.T, b)


@eqx.filter_custom_jvp
def _carry(system: System, columns: Array, *, pair: Pairing) -> tuple[Array, Array]:
    """For the columns `k`: `kᵀ a`, and `kᵀ W k` for the pairs that `pair` forms."""
    known = system.known
    v, e, u = known.split(columns)
    explained = pair(v, v) + pair(e, matmul(known.P, e)) - pair(u, u)
    return matmul(known.z, v) + matmul(known.pull, e), explained


@_carry.def_jvp
def _(primals: Any, tangents: Any, *, pair: Pairing) -> Any:
    (system, columns), (tangent, d_columns) = primals, tangents
    kept = matmul(derivatives.transfer(system), columns)
    a, w = derivatives.weights(system), matmul(system.P, kept)
    shift, explained = _carry(*primals, pair=pair)
    d_shift = matmul(derivatives.extra_pull(system, tangent), kept)
    d_explained = jnp.zeros_like(explained)
    if d_columns is not None:
        d_shift += matmul(a, d_columns)
        d_explained += pair(w, d_columns) + pair(d_columns, w)
    if tangent.K is not None:
        d_shift -= matmul(matmul(tangent.K, a), w)
        d_explained -= pair(w, matmul(tangent.K, w))
    if tangent.P is not None:
        d_explained += pair(kept, matmul(tangent.P, kept))
    return (shift, explained), (d_shift, d_explained)
