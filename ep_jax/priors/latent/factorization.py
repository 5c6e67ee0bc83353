"""The D³ step. Nothing here carries a derivative."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax import solvers
from ep_jax.families import NormalSite
from ep_jax.linalg import diagonal, matmul, symmetric
from ep_jax.priors.latent.root import Root
from ep_jax.rows import Design


class Factorization(NamedTuple):
    """`q` for `f = mean + R z`, where `z` has the precision `B = I + Rᵀ P R = L Lᵀ`.

    `L` exists exactly when `q` is proper, whatever the signs of the sites.

    Attributes:
        whitening: `L⁻¹`.
        spread: `S = R L⁻ᵀ`, so that `Σ = S Sᵀ`.
        z: the mean of `z`.
        pull: `Aᵀ` times the sites' slopes at the mean of `q`.
        variances: the diagonal of `A Σ Aᵀ`.
        rounding: the error, as a gap, that rounding may have left in `q`.
    """

    root: Root
    P: Float[Array, "d d"]
    whitening: Float[Array, "d d"]
    spread: Float[Array, "d d"]
    z: Float[Array, " d"]
    pull: Float[Array, " d"]
    variances: Float[Array, " n"]
    rounding: Float[Array, ""]

    @property
    def log_determinant(self) -> Float[Array, ""]:
        """`log |I + K P|`."""
        return -2 * jnp.log(diagonal(self.whitening)).sum()

    def split(self, columns: Float[Array, "d m"]) -> tuple[Array, Array, Array]:
        """`v` and `e` of `Root.split`, and `u = L⁻¹(v − Rᵀ P e)`.

        For a column `k`, `(I + K P)⁻¹ k = e + S u`. As `k − Σ P k` it would cancel.
        """
        v, e = self.root.split(columns)
        return v, e, matmul(self.whitening, v) - matmul(self.spread.T, matmul(self.P, e))

    def transfer(self) -> Float[Array, "d d"]:
        """`(I + K P)⁻¹`."""
        _, e, u = self.split(jnp.eye(len(self.z), dtype=self.z.dtype))
        return e + matmul(self.spread, u)

    def weights(self) -> Float[Array, " d"]:
        """`a = K⁻¹(μ − mean)`. It equals `pull`, which cancels, and `Rᵀ a = z`, which does not."""
        inverse = self.root.coordinates(jnp.eye(len(self.z), dtype=self.z.dtype))
        return matmul(jnp.where(self.root.used, self.z, self.pull[self.root.order]), inverse)


def factorize(root: Root, design: Design, sites: NormalSite) -> Factorization:
    """For sites that are written as functions of `A (f − mean)`."""
    design, sites = lax.stop_gradient((design, sites))
    R, P = root.matrix, design.gram(sites.precision)
    identity = jnp.eye(len(R), dtype=R.dtype)
    B = identity + symmetric(matmul(R.T, matmul(P, R)))
    whitening = solvers.solve_lower(solvers.cholesky(B), identity)
    spread = matmul(R, whitening.T)

    def pull(z: Array) -> Array:
        seen = design.times(matmul(R, z))
        return design.transposed_times(sites.precision_mean - sites.precision * seen)

    def improve(_: int, z: Array) -> Array:
        return z + matmul(matmul(whitening, matmul(pull(z), R) - z), whitening)

    # The second pass takes its residual from the sites, and so undoes the rounding of P and L.
    z = lax.fori_loop(0, 2, improve, jnp.zeros_like(R[0]))
    rounding = _rounding(root, P, B, whitening, spread)
    variances = design.squared_norms(spread)
    return Factorization(root, P, whitening, spread, z, pull(z), variances, rounding)


def _rounding(root: Root, P: Array, B: Array, whitening: Array, spread: Array) -> Array:
    """Rounding a precision moves `q` by that much of the variance that it meets."""
    strength = jnp.abs(diagonal(P))
    in_sites = strength * (spread**2).sum(axis=1)
    in_factor = diagonal(B) * (whitening**2).sum(axis=0)
    # K's rounding meets the smaller of the sites' precision and the prior's own.
    own = root.unordered(jnp.where(root.used, diagonal(root.lower) ** -2, jnp.inf))
    in_prior = (root.matrix**2).sum(axis=1) * jnp.minimum(strength, own)
    return jnp.finfo(P.dtype).eps * jnp.linalg.norm(in_sites + in_factor + in_prior)
