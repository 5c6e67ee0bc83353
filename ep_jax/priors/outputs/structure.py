"""The structure of several functions, as the engine sees it."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax import solvers, trees
from ep_jax.factors.base import Power, is_one
from ep_jax.families import MultivariateNormal, MultivariateNormalSite
from ep_jax.families.multivariate_normal import multivariate
from ep_jax.linalg import diagonal, matvec, symmetric
from ep_jax.priors.base import Conditioned, Structure, Surrogate
from ep_jax.priors.dense.structure import prior_variance
from ep_jax.priors.outputs import blocks, derivatives, surrogates
from ep_jax.priors.outputs.blocks import ByFunction, ByPoint, Values, Whole
from ep_jax.priors.outputs.contrasts import Contrasts
from ep_jax.priors.outputs.factored import Factored
from ep_jax.priors.outputs.rotated import Rotated
from ep_jax.priors.outputs.tracker import BlockTracker

Sites = MultivariateNormalSite


class Outputs(Structure):
    """Function `c` is `N(mean[:, c], K[c])`. A factorisation costs (CN)³, or C·N³ for contrasts.

    The methods that are given a factorisation take either kind.
    """

    mean: Values
    K: ByFunction
    contrasts: bool = eqx.field(static=True, default=False)

    @property
    def variance(self) -> Values:
        return jax.vmap(prior_variance, out_axes=1)(self.K)

    def for_contrasts(self) -> "Outputs":
        return trees.replace(self, contrasts=True)

    def marginals(self) -> MultivariateNormal:
        return multivariate(self.mean, blocks.from_diagonals(self.variance))

    def factorize(self, sites: Sites) -> Factored:
        arrays = lax.stop_gradient((self.K, self.variance, symmetric(sites.precision)))
        return Contrasts(*arrays) if self.contrasts else Rotated(*arrays)

    def known(self, sites: Sites, factorization: Factored) -> tuple[ByFunction, ByPoint, Factored]:
        """What `derivatives` takes: the precision that was factored, moving with the sites."""
        given = symmetric(sites.precision)
        return self.K, factorization.precision + (given - lax.stop_gradient(given)), factorization

    def moved(self, sites: Sites, factorization: Factored) -> tuple[Values, Values]:
        """`μ − mean` and `a = K⁻¹(μ − mean)`, with `μ` the mean of `q`."""
        known = self.known(sites, factorization)
        return derivatives.moved(*known, sites.precision_mean - matvec(known[1], self.mean))

    def condition(self, sites: Sites, power: Power, factorization: Factored) -> Conditioned:
        known = self.known(sites, factorization)
        covariance, kept = derivatives.by_point(*known)
        shift, a = self.moved(sites, factorization)
        log_share = -(jnp.sum(a * shift) + derivatives.log_determinant(*known)) / 2
        marginals, slope = multivariate(self.mean + shift, symmetric(covariance)), a
        if not is_one(power):
            share = jnp.asarray(power)[..., None]
            kept = share[..., None] * kept + blocks.from_diagonals(1 - share + jnp.zeros_like(a))
            slope = share * a
        wider = symmetric(solvers.solve(kept, covariance))
        cavities = multivariate(marginals.mean - matvec(wider, slope), wider)

        # As for one function, with each value's spread given the earlier ones as its width.
        own, wider, a = lax.stop_gradient((self.variance, wider, a))
        loss = own / diagonal(solvers.cholesky(wider)) ** 2
        error = loss + jnp.sqrt(loss * jnp.sum(own * a * a, axis=0))
        rounding = jnp.finfo(own.dtype).eps * (error.max(axis=1) + factorization.loss)
        return Conditioned(marginals, marginals, cavities, log_share, rounding)

    def distribution(self, sites: Sites, factorization: Factored) -> MultivariateNormal:
        """On the N·C values, in the order of `post.mean.ravel()`."""
        mean = self.mean + self.moved(sites, factorization)[0]
        return flattened(mean, derivatives.whole(*self.known(sites, factorization))[0])

    def evidence_tangent(
        self, tangent: "Outputs", sites: Sites, factorization: Factored
    ) -> Float[Array, ""]:
        a = self.moved(sites, factorization)[1]
        change = jnp.zeros((), a.dtype)
        if tangent.mean is not None:
            change += jnp.sum(a * tangent.mean)
        if tangent.K is not None:
            W = derivatives.data_precision(*self.known(sites, factorization))
            change += jnp.sum((a.T[:, :, None] * a.T[:, None] - W) * tangent.K) / 2
        return change

    def joint_gap(self, conditioned: Conditioned, change: Sites) -> float:
        return 0.0

    def tracker(self, at: tuple[Sites, Conditioned, Factored] | None) -> BlockTracker:
        if at is None:
            covariance, marginals = blocks.from_functions(self.K), self.marginals()
            cavities = marginals
        else:
            _, now, known = at
            covariance = blocks.with_point_blocks(known.between_points(), known.covariance)
            marginals, cavities = now.marginals, now.cavities
        zeros = jnp.zeros_like(marginals.mean), jnp.zeros_like(marginals.covariance)
        return BlockTracker(blocks.by_points(covariance), marginals, cavities, *zeros)

    def response(
        self, sites: Sites, conditioned: Conditioned, factorization: Factored
    ) -> Surrogate:
        coupling = (
            surrogates.LowRankCoupling(self.sketch(), factorization)
            if self.contrasts
            else surrogates.ExactCoupling(factorization)
        )
        return surrogates.Response(sites, conditioned.cavities, factorization.covariance, coupling)

    def sketch(self) -> surrogates.Sketch:
        return surrogates.sketch(self.mean, self.variance, self.K, definite=self.contrasts)


def flattened(mean: Values, covariance: Whole) -> MultivariateNormal:
    return multivariate(
        mean.ravel(), symmetric(blocks.by_points(covariance).reshape(mean.size, -1))
    )
