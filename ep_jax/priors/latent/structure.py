"""The weight-space structure, as the engine sees it."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax.factors.base import Power
from ep_jax.families import MultivariateNormal, Normal, NormalSite
from ep_jax.families.multivariate_normal import multivariate
from ep_jax.families.normal import normal
from ep_jax.linalg import diagonal, matmul, symmetric, with_diagonal
from ep_jax.priors.base import Conditioned, Structure, Surrogate
from ep_jax.priors.dense.structure import floored
from ep_jax.priors.latent import derivatives
from ep_jax.priors.latent.derivatives import System
from ep_jax.priors.latent.factorization import Factorization, factorize
from ep_jax.priors.latent.root import Root, pivoted_root
from ep_jax.priors.latent.tracker import LatentTracker
from ep_jax.priors.subtraction import WithSpread, centred, subtracted
from ep_jax.rows import Design
from ep_jax.trees import moving_as


class Latent(Structure, Surrogate):
    """`N(mean, K)`, seen through `design`. It is its own surrogate.

    A factorisation costs D³, plus N·D for each entry of a row.

    Attributes:
        variances: the diagonal of `A K Aᵀ`, with no derivative.
    """

    mean: Float[Array, " d"]
    K: Float[Array, "d d"]
    design: Design
    root: Root
    variances: Float[Array, " n"]

    exact: ClassVar[bool] = True

    def __init__(self, mean: Float[Array, " d"], K: Float[Array, "d d"], design: Design) -> None:
        self.mean, self.K, self.design, self.root = mean, K, design, pivoted_root(K)
        self.variances = lax.stop_gradient(design).squared_norms(self.root.matrix)

    @property
    def slack(self) -> Float[Array, " n"]:
        """A negligible variance of its own for each row that the prior fixes, and else zero."""
        return floored(self.variances) - self.variances

    def marginals(self) -> Normal:
        variance = moving_as(floored(self.variances), self.design.quadratic(self.K))
        return normal(self.design.times(self.mean), variance)

    def centred(self, sites: NormalSite) -> NormalSite:
        """The sites as functions of `A (f − mean)`, blurred by their `slack`."""
        return centred(sites, self.design.times(self.mean), self.slack)

    def system(self, sites: NormalSite, factorization: Factorization) -> System:
        own = self.centred(sites)
        P = moving_as(factorization.P, self.design.gram(own.precision))
        return System(self.K, P, self.design.transposed_times(own.precision_mean), factorization)

    def factorize(self, sites: NormalSite) -> Factorization:
        return factorize(self.root, self.design, self.centred(sites))

    def condition(
        self, sites: NormalSite, power: Power, factorization: Factorization
    ) -> Conditioned:
        system, known = self.system(sites, factorization), factorization
        shift, covariance = derivatives.shift(system), derivatives.covariance(system)
        variance = moving_as(known.variances, self.design.quadratic(covariance))
        moved = normal(self.design.times(shift), variance)
        seen = subtracted(self.design.times(self.mean), moved, self.slack, sites, power)
        distance = moving_as(jnp.sum(known.z**2), jnp.sum(shift * derivatives.weights(system)))
        log_share = seen.log_share - (distance + derivatives.log_determinant(system)) / 2
        spread = moving_as(floored((known.spread**2).sum(axis=1)), diagonal(covariance))
        variable, rounding = normal(self.mean + shift, spread), known.rounding + seen.rounding
        return WithSpread(variable, *seen[:2], log_share, rounding, spread=known.spread)

    def distribution(self, sites: NormalSite, factorization: Factorization) -> MultivariateNormal:
        variable = self.condition(sites, 1.0, factorization).variable
        covariance = symmetric(derivatives.covariance(self.system(sites, factorization)))
        return multivariate(variable.mean, with_diagonal(covariance, variable.variance))

    def evidence_tangent(
        self, tangent: "Latent", sites: NormalSite, factorization: Factorization
    ) -> Float[Array, ""]:
        system = self.system(sites, factorization)
        a = derivatives.weights(system)
        change = jnp.zeros((), a.dtype)
        if tangent.mean is not None:
            change += jnp.sum(a * tangent.mean)
        if tangent.K is not None:
            change += jnp.sum((a[:, None] * a - derivatives.data_precision(system)) * tangent.K) / 2
        if jax.tree.leaves(tangent.design):
            own, shift = self.centred(sites), derivatives.shift(system)
            slope = own.precision_mean - own.precision * self.design.times(shift)

            def expected_log_sites(design: Design) -> Array:
                variance = design.quadratic(derivatives.covariance(system))
                return jnp.sum(
                    slope * design.times(self.mean + shift) - own.precision * variance / 2
                )

            change += eqx.filter_jvp(expected_log_sites, (self.design,), (tangent.design,))[1]
        return change

    def joint_gap(self, conditioned: Conditioned, change: NormalSite) -> Float[Array, ""]:
        assert isinstance(conditioned, WithSpread)
        S, slope = conditioned.spread, change.precision_mean
        slope -= change.precision * conditioned.marginals.mean
        means = matmul(self.design.transposed_times(slope), S)
        variances = (matmul(self.design.gram(change.precision), S) * S).sum(axis=0)
        return jnp.maximum(jnp.abs(means), jnp.abs(variances)).max()

    def tracker(self, at: tuple[NormalSite, Conditioned, Factorization] | None) -> LatentTracker:
        unmoved = jnp.zeros_like(self.mean), jnp.zeros_like(self.K)
        if at is not None:
            _, now, known = at
            identity = jnp.eye(len(self.K), dtype=self.K.dtype)
            start = known.spread, identity, now.marginals, now.cavities
            return LatentTracker(self.design, *start, *unmoved)
        # A pass from the prior is differentiated, so K's derivative goes into the root's basis.
        in_basis = self.root.coordinates(self.root.coordinates(self.K).T)
        covariance = moving_as(jnp.diag(self.root.used.astype(self.K.dtype)), in_basis)
        start = self.root.basis, covariance, self.marginals(), self.marginals()
        return LatentTracker(self.design, *start, *unmoved)

    def cavities(self, sites: NormalSite, marginals: Normal, power: Power) -> Normal:
        return self.condition(sites, power, self.factorize(sites)).cavities

    def response(
        self, sites: NormalSite, conditioned: Conditioned, factorization: Factorization
    ) -> Surrogate:
        return self

    def sketch(self) -> Surrogate:
        return self
