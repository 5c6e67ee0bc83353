"""Draws of the weights in data space, from draws of the prior. No matrix has a side of D."""

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import solvers
from ep_jax.families import NormalSite
from ep_jax.linalg import matmul
from ep_jax.priors.dense import Dense, derivatives
from ep_jax.priors.dense.factorization import Factorization


def corrections(
    seen: Dense,
    sites: NormalSite,
    known: Factorization,
    values: Float[Array, "s n"],
    key: PRNGKeyArray,
) -> Float[Array, "s n"]:
    """`a` that makes `z − V Xᵀ a` a centred draw of `q`, for prior draws with `X z = values`."""
    K, precision = seen.K, sites.precision

    def with_noise() -> Array:
        # Matheron's rule: the sites are observations, and each draw gets its own noise in them.
        positive = jnp.maximum(precision, known.scale**2 / 2)
        noise = jax.random.normal(key, values.shape, K.dtype) * lax.rsqrt(positive)
        return derivatives.solve(K, precision, known, values + noise)

    def by_shrinking() -> Array:
        # A negative site has no noise. Instead the whitened values get the covariance of `q`.
        L, identity = solvers.root(K), jnp.eye(len(K), dtype=K.dtype)
        white = solvers.solve_lower(L, values.T).T
        V = solvers.whitening(identity + matmul(L.T * precision, L))
        return matmul(white - matmul(white, V), solvers.solve_lower(L, identity))

    def either() -> Array:
        return jnp.where(known.has_negative, by_shrinking(), with_noise())

    return lax.cond(eqxi.unvmap_any(known.has_negative), either, with_noise)
