"""Any sites, also indefinite ones, at (CN)³. In its eigenbasis a site is C sites on numbers."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ep_jax import solvers
from ep_jax.linalg import matmul, matvec, symmetric, with_diagonal
from ep_jax.priors.dense.factorization import Factorization, factorize
from ep_jax.priors.outputs import blocks
from ep_jax.priors.outputs.blocks import ByFunction, ByPoint, Values, Whole, einsum
from ep_jax.priors.outputs.factored import Factored, moved, site_precision


class Rotated(Factored):
    """The dense factorisation of `g`, where `f = basis g` and `g = dual f` at each point."""

    basis: ByPoint
    dual: ByPoint
    dense: Factorization

    def __init__(self, K: ByFunction, prior_variance: Values, precision: ByPoint) -> None:
        n, count = prior_variance.shape
        values, self.basis, self.dual = eigenbasis(precision, prior_variance)
        whole = blocks.from_functions(with_diagonal(K, prior_variance.T))
        whole = blocks.rotated(whole, self.dual).reshape(count * n, -1)
        dense = factorize(whole, jnp.ones(count * n, K.dtype), values.T.ravel())

        def by_point(x: Float[Array, " cn"]) -> Values:
            return x.reshape(count, n).T

        rows = dense.rows(1.0).reshape(count, n, -1)
        within = -einsum("aik,bik->iab", rows * dense.sign, rows)
        kept = with_diagonal(
            -within * by_point(site_precision(dense))[:, None], by_point(dense.kept)
        )
        within = with_diagonal(within, by_point(dense.kept * dense.cavity_variance))
        self.covariance = symmetric(matmul(matmul(self.basis, within), self.basis.mT))
        self.kept = matmul(matmul(self.basis, kept), self.dual)
        self.precision, self.log_determinant, self.dense = precision, dense.log_determinant, dense
        self.loss = jnp.zeros(n, K.dtype)

    def moved(self, slope: Values) -> tuple[Values, Values]:
        parts = moved(self.dense, matvec(self.basis.mT, slope).T.ravel())
        shift, weights = (x.reshape(slope.T.shape).T for x in parts)
        return matvec(self.basis, shift), matvec(self.dual.mT, weights)

    def refined(self, K: ByFunction, slope: Values) -> tuple[Values, Values]:
        return self.moved(slope)

    def between_points(self) -> Whole:
        n, count, _ = self.basis.shape
        return blocks.rotated(self.dense.off_diagonal().reshape(count, n, count, n), self.basis)

    def data_precision(self) -> ByFunction:
        T = self.precision
        W = blocks.with_point_blocks(
            -blocks.rotated(self.between_points(), T), matmul(T, self.kept)
        )
        return jnp.moveaxis(jnp.diagonal(W, axis1=0, axis2=2), -1, 0)

    def explained(
        self, left: Float[Array, "m c n"], right: Float[Array, "m c n"]
    ) -> Float[Array, "m c c"]:
        def whitened(cross: Array) -> Array:
            rows = cross[:, :, None] * self.dual.T
            return self.dense.whiten(rows.reshape(*cross.shape[:2], -1) * self.dense.scale)

        return matmul(whitened(left) * self.dense.sign, whitened(right).mT)


def eigenbasis(precision: ByPoint, prior_variance: Values) -> tuple[Values, ByPoint, ByPoint]:
    """Eigenvalues in the prior's units, a basis that makes each site diagonal, and its inverse."""
    std = jnp.sqrt(prior_variance)
    values, vectors = solvers.eigen(std[:, :, None] * precision * std[:, None])
    return values, std[:, :, None] * vectors, vectors.mT / std[:, None]
