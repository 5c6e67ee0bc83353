"""The dense Gaussian process."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from ep_jax import trees
from ep_jax.families import Distribution, Normal, NormalSite
from ep_jax.families.multivariate_normal import multivariate
from ep_jax.families.normal import normal
from ep_jax.fields import Rule, field
from ep_jax.inputs import Numbers, concrete, dtype_of
from ep_jax.kernels import Kernel
from ep_jax.kernels.gram import gram, in_chunks
from ep_jax.kernels.points import Points, as_points
from ep_jax.linalg import symmetric, with_diagonal
from ep_jax.priors import observed
from ep_jax.priors.base import Predictive, Structure
from ep_jax.priors.latent_gaussian import one_a_row
from ep_jax.priors.observed import Derivatives, Observed
from ep_jax.snapshot import Snapshot

# Predictions are made in chunks whose covariances with the training points have this many entries.
_CHUNK_ENTRIES = 2**20


class GP(Predictive):
    """A Gaussian process `f`, where site `i` sees `f(X[i])`. A sweep costs N³.

    Args:
        kernel: the covariance function.
        X: one row a point. A vector is one column, and datetimes count in days.
        mean: a number, or a module or function that is called on one row of `X`.
        observe: what the sites see instead. With an `ep.Rows` or a matrix, site `i` sees row `i`'s
            combination of `f(X)`, and a sweep is cubic in the smaller of the numbers of sites and
            of points. With `ep.Derivatives`, it sees a partial derivative at `X[i]`.

    >>> prior = ep.GP(ep.kernels.RBF(lengthscale=2.0, variance=4.0), [-2, -1, 1, 2])
    >>> post = ep.infer(prior, ep.factors.Probit([0, 0, 1, 1]))
    >>> print(post.factor.predictive(post.predict([0.0, 1.5])).mean)
    [0.5   0.842]
    """

    kernel: Kernel
    X: Float[Array, "n d"] = field("data", rank=2)
    remainder: Float[Array, "n d"] | None = field(
        "data", rank=2, repr=False, default=None, kw_only=True
    )
    mean: Float[Array, ""] | Callable[..., Any] = field("data", rank=None)
    observe: Observed = None

    def __init__(self, kernel: Kernel, X: Numbers, *, mean: Any = 0.0, observe: Any = None) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError(f"GP: kernel must be an ep.kernels.Kernel, but is {kernel!r}")
        points = as_points(X, "GP: X")
        if callable(mean) or not kernel.is_built_in():
            _check_resolution(points)
        self.mean = _as_pytree(mean, points)
        self.kernel = kernel
        self.X, self.remainder = points.X, points.remainder
        if isinstance(observe, Derivatives):
            observe.check(kernel, points, mean)
            self.observe = observe
        else:
            self.observe = observed.as_combinations(observe, "GP", len(points.X))

    def reshaped(self) -> dict[str, Any]:
        return {} if callable(self.mean) else {"mean": one_a_row(self, "mean", len(self.X))}

    def relations(self) -> Iterator[Rule]:
        if isinstance(self.observe, Derivatives):
            yield from self.observe.rules_on(self.kernel, self.X.shape[-1])

    @property
    def size(self) -> int:
        return observed.site_count(self.observe, len(self.X))

    @property
    def points(self) -> Points:
        if self.remainder is None or self.remainder.shape != self.X.shape:
            return Points(self.X)
        # A remainder beyond X's rounding was left over when X was replaced, as by `tree_at`.
        belongs = jnp.abs(self.remainder) <= jnp.finfo(jnp.float32).eps * jnp.abs(self.X)
        return Points(self.X, jnp.where(belongs, self.remainder, 0))

    def prepare(self, size: int) -> Structure:
        K = gram(self.kernel, self.points)
        if not self.kernel.is_built_in():
            K = trees.nan_unless(observed.is_covariance(K), K)
        K = K.astype(self.X.dtype)
        if isinstance(self.observe, Derivatives):
            return self.observe.structure(self.kernel, self.points, self._mean_at, K)
        return observed.seen_through(self.observe, self._mean_at(self.X), K)

    def neighbour_covariance(self) -> Float[Array, ""]:
        rows = np.arange(0, len(self.X), -(-len(self.X) // 64))
        K = self.kernel.matrix(trees.take(self.points, jnp.asarray(rows)), self.points)
        # Equal inputs are correlated at any lengthscale.
        equal = (self.X[rows, None] == self.X).all(axis=-1)
        return jnp.where(equal, 0, K).max(axis=1).mean()

    def new_inputs(self, X_new: Numbers) -> Points:
        points = as_points(X_new, "X_new", dtype_of(self))
        width = self.X.shape[-1]
        if points.X.shape[1] != width:
            shape = np.shape(X_new)
            raise ValueError(f"X_new must have {width} columns, as X has, but has shape {shape}")
        return points

    def predict(
        self, inputs: Points, sites: NormalSite, factorization: Any, joint: bool
    ) -> Distribution:
        if not callable(self.mean) and self.mean.ndim:
            raise ValueError("To predict, the GP's mean must be one number or a function")
        predictor = observed.predictor_of(self.prepare(self.size), sites, factorization)

        def cross(new: Points) -> Array:
            return observed.cross_covariance(self.observe, self.kernel, new, self.points)

        def marginals(chunk: Points) -> Normal:
            prior = normal(self._mean_at(chunk.X), self.kernel.diagonal(chunk))
            return predictor.at(prior, cross(chunk))

        latent = in_chunks(marginals, inputs, max(_CHUNK_ENTRIES // len(self.X), 512))
        if not joint:
            return latent
        explained = predictor.explained(cross(inputs))
        covariance = symmetric(self.kernel.matrix(inputs) - explained)
        return multivariate(latent.mean, with_diagonal(covariance, latent.variance))

    def _mean_at(self, X: Float[Array, "m d"]) -> Float[Array, " m"]:
        if not callable(self.mean):
            return jnp.broadcast_to(self.mean, len(X))
        values = jax.vmap(self.mean)(X)
        if values.size != len(X):
            raise ValueError(f"GP: mean must return one number, but returns {values.shape[1:]}")
        return values.reshape(len(X)).astype(X.dtype)


def _as_pytree(mean: Any, points: Points) -> Any:
    if isinstance(mean, eqx.Module) or not callable(mean):
        return mean
    return Snapshot(mean, np.zeros(points.X.shape[1], points.X.dtype))


def _check_resolution(points: Points) -> None:
    """A user's kernel or mean sees float32 inputs, which must not have run together."""
    if points.remainder is None or isinstance(X := concrete(points.X), Tracer):
        return
    for column, (narrow, lost) in enumerate(zip(X.T, concrete(points.remainder).T, strict=True)):
        spacings = np.diff(np.unique(narrow.astype(np.float64) + lost)).astype(float)
        if spacings.size and np.abs(lost).max() > 0.01 * np.median(spacings):
            raise ValueError(
                f"GP: float32 cannot tell the values in column {column} of X apart, and your "
                "kernel or mean sees only those. Subtract an origin from the column, or "
                'enable 64-bit with jax.config.update("jax_enable_x64", True).'
            )
