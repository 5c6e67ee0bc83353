"""Low-rank updates of `q` on the vector, for sequential sweeps."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ep_jax import trees
from ep_jax.families import Normal, NormalSite
from ep_jax.families.normal import normal
from ep_jax.linalg import matmul, with_diagonal
from ep_jax.priors.base import Tracker
from ep_jax.priors.dense.tracker import DenseTracker
from ep_jax.rows import Design


class LatentTracker(Tracker):
    """The move of `z` since the start, where `f = basis z`. Absorbing k sites costs k·D².

    In a basis that whitens the first `q`, the variance of a difference does not cancel.
    """

    design: Design
    basis: Float[Array, "d d"]
    first_covariance: Float[Array, "d d"]
    first_marginals: Normal
    first_cavities: Normal
    shift: Float[Array, " d"]
    reduction: Float[Array, "d d"]

    def cavities(self, indices: Int[Array, " k"]) -> Normal:
        return self.restrict(indices).cavities(jnp.arange(len(indices)))

    def admits(self, indices: Int[Array, " k"], change: NormalSite) -> Bool[Array, ""]:
        return self.restrict(indices).admits(jnp.arange(len(indices)), change)

    def absorb(self, indices: Int[Array, " k"], change: NormalSite) -> "LatentTracker":
        # The sites and z together are one dense vector, of which the first k coordinates change.
        k, own, now = len(indices), self.restrict(indices), self.first_covariance - self.reduction
        cross = matmul(self._features(indices), now)
        mean = jnp.concatenate([own.first_marginals.mean + own.shift, self.shift])
        zeros, both = jnp.zeros_like(mean), normal(mean, jnp.ones_like(mean))
        covariance = jnp.block([[own.covariance, cross], [cross.T, now]])
        after = DenseTracker(covariance, both, both, zeros, zeros).absorb(jnp.arange(k), change)
        reduction = self.reduction + (now - after.covariance[k:, k:])
        return trees.replace(self, shift=self.shift + after.shift[k:], reduction=reduction)

    def restrict(self, indices: Int[Array, " k"]) -> DenseTracker:
        F = self._features(indices)
        marginals, cavities = trees.take((self.first_marginals, self.first_cavities), indices)
        reduction = (matmul(F, self.reduction) * F).sum(axis=1)
        covariance = matmul(matmul(F, self.first_covariance - self.reduction), F.T)
        covariance = with_diagonal(covariance, marginals.variance - reduction)
        return DenseTracker(covariance, marginals, cavities, matmul(F, self.shift), reduction)

    def _features(self, indices: Int[Array, " k"]) -> Float[Array, "k d"]:
        return trees.take(self.design, indices).times(self.basis)
