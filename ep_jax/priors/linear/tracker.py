"""Updates of a square root of `q`'s covariance, for sequential sweeps."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ep_jax import trees
from ep_jax.families import Distribution, Site
from ep_jax.linalg import matmul
from ep_jax.priors.base import Tracker
from ep_jax.priors.linear.views import View
from ep_jax.rows import Design


class RootTracker(Tracker):
    """Absorbing a site costs D². Unlike a covariance, its root can shrink far without cancelling.

    Attributes:
        first_means: what the sites saw at the start.
        removed: the part of each site that its cavity lacks.
        shift: the move of the weights' mean since the start.
    """

    view: View
    design: Design
    first_means: Float[Array, "n *c"]
    removed: Site
    shift: Float[Array, " w"]
    spread: Float[Array, "w w"]

    def cavities(self, indices: Int[Array, " k"]) -> Distribution:
        own = self.restrict(indices)
        mean, root = own._seen()
        # A row of zeros has no site in `q` that could be taken out.
        seen = (root != 0).reshape(len(root), -1).any(axis=1)
        return self.view.of_root(mean, root) * own.removed ** -seen.astype(root.dtype)

    def admits(self, indices: Int[Array, " k"], change: Site) -> Bool[Array, ""]:
        return jnp.isfinite(self.absorb(indices, change).spread).all()

    def absorb(self, indices: Int[Array, " k"], change: Any) -> "RootTracker":
        def one(q: tuple[Array, Array], row: tuple[Array, Any]) -> tuple[tuple[Array, Array], None]:
            (shift, S), (index, site) = q, row
            mean, root = trees.replace(self, shift=shift, spread=S).restrict(index[None])._seen()
            move, A = self.view.absorbed(root[0], site.precision, self.view.slopes(site, mean[0]))
            gain = matmul(S, jnp.atleast_2d(root[0]).T)
            return (shift + matmul(S, move), S - matmul(gain, jnp.atleast_2d(A))), None

        q, rows = (self.shift, self.spread), (indices, change)
        if len(indices) == 1:
            shift, spread = one(q, trees.take(rows, jnp.asarray(0)))[0]
        else:
            # With the gains in precision first, every `q` on the way to a proper one is proper.
            losing = change.precision.reshape(len(indices), -1)[:, 0] < 0
            shift, spread = lax.scan(one, q, trees.take(rows, jnp.argsort(losing)))[0]
        return trees.replace(self, shift=shift, spread=spread)

    def restrict(self, indices: Int[Array, " k"]) -> "RootTracker":
        design, means, removed = trees.take((self.design, self.first_means, self.removed), indices)
        return trees.replace(self, design=design, first_means=means, removed=removed)

    def _seen(self) -> tuple[Float[Array, "n *c"], Float[Array, "n *c w"]]:
        mean = self.first_means + self.view.times(self.design, self.shift)
        return mean, self.view.times(self.design, self.spread)
