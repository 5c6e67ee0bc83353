"""Low-rank updates of `q` over several functions, for sequential sweeps."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ep_jax import solvers, trees
from ep_jax.families import MultivariateNormal, MultivariateNormalSite
from ep_jax.families.multivariate_normal import multivariate_site
from ep_jax.linalg import diagonal, matmul, matvec, on_diagonal, symmetric
from ep_jax.priors.base import Tracker
from ep_jax.priors.outputs.blocks import ByPoint, Values, einsum


class BlockTracker(Tracker):
    """`Σ` as it is now, and each marginal's move since the start. Absorbing k sites costs k·C³N².

    Cavities follow from the moves. `Σᵢᵢ⁻¹ − Tᵢ` would lose every digit where one site dominates.
    """

    covariance: Float[Array, "n c n c"]
    first_marginals: MultivariateNormal
    first_cavities: MultivariateNormal
    shift: Values
    reduction: ByPoint

    def cavities(self, indices: Int[Array, " k"]) -> MultivariateNormal:
        own = self.restrict(indices)
        first = own.first_marginals
        before, after = solvers.inverse(
            jnp.stack([first.covariance, first.covariance - own.reduction])
        )
        precision = symmetric(matmul(matmul(before, own.reduction), after))
        precision_mean = matvec(precision, first.mean + own.shift) + matvec(before, own.shift)
        return own.first_cavities * multivariate_site(precision, precision_mean)

    def admits(self, indices: Int[Array, " k"], change: MultivariateNormalSite) -> Bool[Array, ""]:
        # Σ_kk⁻¹ + ΔT is positive definite exactly when I + Rᵀ ΔT R is, with R Rᵀ = Σ_kk.
        R = solvers.root(_square(self.restrict(indices).covariance))
        inner = jnp.eye(len(R), dtype=R.dtype) + matmul(matmul(R.T, _joined(change.precision)), R)
        return jnp.isfinite(solvers.cholesky(inner)).all()

    def absorb(self, indices: Int[Array, " k"], change: MultivariateNormalSite) -> "BlockTracker":
        # Woodbury: Σ loses Σ_kᵀ (I + ΔT Σ_kk)⁻¹ ΔT Σ_k, where Σ_k holds the rows of the sites.
        T, corner = _joined(change.precision), _square(self.restrict(indices).covariance)
        rows = trees.take(self.covariance, indices).reshape(len(T), -1)
        mean = trees.take(self.first_marginals.mean + self.shift, indices)
        slope = change.precision_mean - matvec(change.precision, mean)
        # In units of each value's spread, with balanced rows, pivots are chosen well.
        std = jnp.sqrt(jnp.maximum(diagonal(corner), jnp.finfo(T.dtype).tiny))[:, None]
        system = std * (jnp.eye(len(T), dtype=T.dtype) + matmul(T, corner)) / std.T
        sides = std * jnp.column_stack([T, slope.ravel()])
        balance = 1 + jnp.abs(diagonal(system))[:, None]
        solution = solvers.solve(system / balance, sides / balance) / std
        gain = matmul(solution[:, :-1], rows)
        by_point = (x.reshape(-1, *self.shift.shape) for x in (rows, gain))
        return trees.replace(
            self,
            covariance=self.covariance - matmul(rows.T, gain).reshape(self.covariance.shape),
            shift=self.shift + matmul(solution[:, -1], rows).reshape(self.shift.shape),
            reduction=self.reduction + einsum("kic,kid->icd", *by_point),
        )

    def restrict(self, indices: Int[Array, " k"]) -> "BlockTracker":
        own = trees.take(self, indices)
        return trees.replace(own, covariance=jnp.take(own.covariance, indices, 2, mode="clip"))


def _square(M: Float[Array, "k c k c"]) -> Float[Array, "kc kc"]:
    return M.reshape(M.shape[0] * M.shape[1], -1)


def _joined(blocks: Float[Array, "k c c"]) -> Float[Array, "kc kc"]:
    return _square(jnp.where(on_diagonal(len(blocks))[:, None, :, None], blocks[:, :, None], 0))
