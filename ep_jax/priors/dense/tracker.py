"""Low-rank updates of a dense `q`, for sequential sweeps."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ep_jax import solvers, trees
from ep_jax.families import Normal, NormalSite
from ep_jax.families.normal import normal_site
from ep_jax.linalg import diagonal, matmul
from ep_jax.priors.base import Tracker


class DenseTracker(Tracker):
    """`Σ` as it is now, and each marginal's move since the start. Absorbing k sites costs k·N².

    Cavities follow from the moves. `1/σ² − τ` would lose every digit where one site dominates.
    """

    covariance: Float[Array, "n n"]
    first_marginals: Normal
    first_cavities: Normal
    shift: Float[Array, " n"]
    reduction: Float[Array, " n"]

    def cavities(self, indices: Int[Array, " k"]) -> Normal:
        own = self.restrict(indices)
        first = own.first_marginals
        precision = own.reduction / first.variance / (first.variance - own.reduction)
        precision_mean = precision * (first.mean + own.shift) + own.shift / first.variance
        return own.first_cavities * normal_site(precision, precision_mean)

    def admits(self, indices: Int[Array, " k"], change: NormalSite) -> Bool[Array, ""]:
        # Σ_kk⁻¹ + ΔT is positive definite exactly when I + Rᵀ ΔT R is, with R Rᵀ = Σ_kk.
        values, vectors = solvers.eigen(self.restrict(indices).covariance)
        R = vectors * jnp.sqrt(jnp.maximum(values, 0))
        inner = jnp.eye(len(indices), dtype=R.dtype) + matmul(R.T * change.precision, R)
        return (change.precision >= 0).all() | jnp.isfinite(solvers.cholesky(inner)).all()

    def absorb(self, indices: Int[Array, " k"], change: NormalSite) -> "DenseTracker":
        # Woodbury: Σ loses Σ_kᵀ (I + ΔT Σ_kk)⁻¹ ΔT Σ_k, where Σ_k holds the rows of the sites.
        rows = trees.take(self.covariance, indices)
        corner = trees.take(rows.T, indices)
        mean = trees.take(self.first_marginals.mean + self.shift, indices)
        slope = change.precision_mean - change.precision * mean
        system = jnp.eye(len(indices), dtype=rows.dtype) + change.precision[:, None] * corner
        sides = jnp.column_stack([jnp.diag(change.precision), slope])
        if len(indices) == 1:
            solution = sides / system
        else:
            balance = 1 + jnp.abs(change.precision * diagonal(corner))[:, None]
            solution = solvers.solve(system / balance, sides / balance)
        gain = matmul(solution[:, :-1], rows)
        return trees.replace(
            self,
            covariance=self.covariance - matmul(rows.T, gain),
            shift=self.shift + matmul(solution[:, -1], rows),
            reduction=self.reduction + (rows * gain).sum(axis=0),
        )

    def restrict(self, indices: Int[Array, " k"]) -> "DenseTracker":
        own = trees.take(self, indices)
        return trees.replace(own, covariance=trees.take(own.covariance.T, indices))
