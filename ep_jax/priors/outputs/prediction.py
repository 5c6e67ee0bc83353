"""`q` over several functions, carried to new points."""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax.families import MultivariateNormal, MultivariateNormalSite, Normal
from ep_jax.families.multivariate_normal import multivariate
from ep_jax.linalg import diagonal, symmetric, with_diagonal
from ep_jax.priors.outputs import blocks, derivatives
from ep_jax.priors.outputs.blocks import ByFunction, ByPoint, Values, einsum
from ep_jax.priors.outputs.factored import Factored
from ep_jax.priors.outputs.structure import Outputs, flattened


class OutputsPredictor(eqx.Module):
    """What predictions need of `q`. A point costs C³N², or C·N² for contrasts."""

    known: tuple[ByFunction, ByPoint, Factored]
    prior_variance: Values
    covariance: ByPoint
    shift: Values
    weights: Values

    def __init__(self, prior: Outputs, sites: MultivariateNormalSite, known: Factored) -> None:
        self.known, self.prior_variance = prior.known(sites, known), prior.variance
        self.covariance = derivatives.by_point(*self.known)[0]
        self.shift, self.weights = prior.moved(sites, known)

    def at(self, prior: Normal, cross: Float[Array, "c m n"]) -> MultivariateNormal:
        """`q` at points with these prior marginals `(m, c)` and covariances with the data.

        As for one function, a new value is the nearest training value plus a difference.
        """
        K, own, cross = self.known[0], self.prior_variance.T, cross.swapaxes(0, 1)
        distances = lax.stop_gradient((own - 2 * cross) / own.mean(axis=1, keepdims=True))
        nearest = jnp.argmin(distances.sum(axis=1), axis=1)
        use = jnp.take_along_axis(distances, nearest[:, None, None], axis=2)[..., 0] < 0
        anchor = use[..., None] * K[:, nearest].swapaxes(0, 1)
        difference = cross - anchor

        anchored = self.covariance[nearest]
        change = blocks.from_diagonals(prior.variance - use * self.prior_variance[nearest])
        change -= derivatives.explained(*self.known, cross + anchor, difference)
        covariance = symmetric(use[:, None] * use[..., None] * anchored + change)
        # What is left below the rounding of the prior's variance could come out negative.
        least = jnp.minimum(diagonal(anchored), jnp.finfo(K.dtype).eps * prior.variance)
        variance = diagonal(covariance)
        variance = jnp.where(variance < least / 2, lax.stop_gradient(least), variance)
        mean = prior.mean + use * self.shift[nearest]
        mean += einsum("mcn,nc->mc", difference, self.weights)
        return multivariate(mean, with_diagonal(covariance, variance))

    def joined(
        self, latent: MultivariateNormal, within: Float[Array, "c m m"], cross: Array
    ) -> MultivariateNormal:
        """All of `latent` as one vector, given the prior covariances `within` the new points."""
        solved = derivatives.solve(*self.known, cross.swapaxes(0, 1))
        covariance = blocks.from_functions(within) - einsum("cin,jdnc->cidj", cross, solved)
        return flattened(latent.mean, blocks.with_point_blocks(covariance, latent.covariance))
