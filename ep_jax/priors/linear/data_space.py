"""Data space: EP on the N values that the sites see, from which the weights are predicted."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import chunks, trees
from ep_jax.families import Distribution, MultivariateNormal, Normal
from ep_jax.families.multivariate_normal import multivariate
from ep_jax.families.normal import normal
from ep_jax.linalg import diagonal, matmul, symmetric
from ep_jax.priors.base import OnWeights
from ep_jax.priors.dense import Dense, derivatives
from ep_jax.priors.dense.prediction import Predictor
from ep_jax.priors.dense.structure import floored
from ep_jax.priors.linear import products
from ep_jax.priors.linear.data_draws import corrections
from ep_jax.priors.outputs import Outputs
from ep_jax.priors.outputs.prediction import OutputsPredictor
from ep_jax.priors.projected import OnSeen, blur_of, blurred
from ep_jax.rows import Design, Rows

_CHUNK_ENTRIES = 2**20


class DataSpace(OnSeen, OnWeights):
    """A sweep costs N³. Several outputs share `V`, the prior's covariance or its diagonal."""

    design: Design
    mean: Float[Array, "d *c"]
    V: Float[Array, "d *d"]

    def __init__(self, design: Design, offset: Array, weights: Distribution) -> None:
        self.design, self.mean = design, weights.mean
        self.V = weights.covariance if self.mean.ndim == 1 else weights.variance[:, 0]
        K = products.outer(design, self.V, design)
        self.blur = blur_of(design, self.own_variance, K)
        mean = design.times(self.mean) + offset
        seen = blurred(mean, K, self.blur)
        self.seen = seen if mean.ndim == 1 else Outputs(mean, self._for_each(seen.K))

    @property
    def own_variance(self) -> Float[Array, " d"]:
        return self.V if self.V.ndim == 1 else diagonal(self.V)

    def for_contrasts(self) -> "DataSpace":
        return trees.replace(self, seen=self.seen.for_contrasts())

    def variable(self, sites: Any, conditioned: Any, factorization: Any) -> Normal:
        n, d = self.design.shape
        predictor, variance = self._predictor(sites, factorization), self.own_variance

        def at(chosen: Array) -> Normal:
            prior = self.mean[chosen], variance[chosen]
            q = self._at(predictor, *prior, self._cross(chosen))
            return normal(q.mean, q.variance)

        most = max(_CHUNK_ENTRIES // n, 128)
        sparse = isinstance(self.design, Rows) and self.V.ndim == 1 and d > 2 * n
        if not (sparse and isinstance(self.seen, Dense) and isinstance(predictor, Predictor)):
            return chunks.in_chunks(at, jnp.arange(d), most)
        assert isinstance(self.design, Rows)
        W = derivatives.data_precision(self.seen.K, sites.precision, factorization)
        share = variance * products.sandwich(self.design, W)
        mean = self.mean + variance * self.design.transposed_times(predictor.weights)
        # 1 − share cancels near 1. The shares sum to less than N, so no more than 2N are above 1/2.
        chosen = lax.top_k(lax.stop_gradient(share), 2 * n)[1]
        careful = chunks.in_chunks(at, chosen, most).variance
        return normal(mean, (variance * (1 - share)).at[chosen].set(careful))

    def distribution(self, sites: Any, factorization: Any) -> MultivariateNormal:
        predictor = self._predictor(sites, factorization)
        cross = self._cross(jnp.arange(len(self.V)))
        each = self._at(predictor, self.mean, self.own_variance, cross)
        return self._joined(
            predictor, each, self.V if self.V.ndim == 2 else jnp.diag(self.V), cross
        )

    def combinations(
        self, design: Design, sites: Any, factorization: Any, joint: bool
    ) -> Distribution:
        predictor = self._predictor(sites, factorization)

        def marginals(rows: Design) -> Distribution:
            prior = rows.times(self.mean), floored(products.own_variances(rows, self.V))
            cross = products.outer(rows, self.V, self.design)
            q = self._at(predictor, *prior, cross)
            if not isinstance(q, Normal):
                return q
            variance = floored(self._left_open(rows, cross, sites, factorization, False))
            return normal(q.mean, trees.moving_as(variance, q.variance))

        size = max(self.design.shape[0], products.width(design, self.V, self.design))
        each = chunks.in_chunks(marginals, design, max(_CHUNK_ENTRIES // size, 16))
        if not joint:
            return each
        within, cross = (products.outer(design, self.V, other) for other in (design, self.design))
        q = self._joined(predictor, each, within, cross)
        if not isinstance(each, Normal):
            return q
        covariance = symmetric(self._left_open(design, cross, sites, factorization, True))
        return multivariate(q.mean, trees.moving_as(covariance, q.covariance))

    def draws(
        self, design: Design | None, sites: Any, factorization: Any, key: PRNGKeyArray, count: int
    ) -> Float[Array, "count k"]:
        if design is not None or not isinstance(self.seen, Dense):
            return OnWeights.draws(self, design, sites, factorization, key, count)
        keys = jax.random.split(key)
        prior = normal if self.V.ndim == 1 else multivariate
        z = prior(jnp.zeros_like(self.mean), self.V).sample(keys[0], count)
        a = corrections(self.seen, sites, factorization, self.design.times(z.T).T, keys[1])
        pull = jax.vmap(self.design.transposed_times)(self.seen.weights(sites, factorization) - a)
        return self.mean + z + (pull * self.V if self.V.ndim == 1 else matmul(pull, self.V))

    def _left_open(self, rows: Design, cross: Array, sites: Any, known: Any, joint: bool) -> Array:
        """The covariance of new rows, or its diagonal, as sums of squares. It has no derivative.

        A row is the training rows times `A = cross W`, plus a rest. The sites' noise meets the one
        and the prior the other. The prior less what is explained would cancel where data are exact.
        """
        own, rows, cross, sites = trees.frozen((self, rows, cross, sites))
        assert isinstance(own.seen, Dense)
        A = derivatives.solve(own.seen.K, sites.precision, known, cross)
        scaled = A / known.scale
        noise = products.paired(scaled * known.sign, scaled, joint)
        return noise + products.rest(rows, own.V, own.design, A, joint)

    def _cross(self, chosen: Array) -> Float[Array, "m n"]:
        """The covariances of some weights with what the sites see."""
        if self.V.ndim == 2:
            return self.design.times(self.V[chosen].T).T
        return self.V[chosen, None] * products.columns(self.design, chosen)

    def _for_each(self, x: Array) -> Array:
        return jnp.broadcast_to(x, self.mean.shape[1:] + x.shape)

    def _predictor(self, sites: Any, factorization: Any) -> Predictor | OutputsPredictor:
        if isinstance(self.seen, Outputs):
            return OutputsPredictor(self.seen, sites, factorization)
        assert isinstance(self.seen, Dense)
        return Predictor(self.seen, sites, factorization, rescale=True)

    def _at(self, predictor: Any, mean: Array, variance: Array, cross: Array) -> Distribution:
        return predictor.at(normal(mean, self._for_each(variance).T), self._for_each(cross))

    def _joined(self, predictor: Any, each: Any, within: Array, cross: Array) -> MultivariateNormal:
        return predictor.joined(each, self._for_each(within), self._for_each(cross))
