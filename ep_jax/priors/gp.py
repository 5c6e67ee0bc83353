"""The dense Gaussian process."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float

from ep_jax import trees
from ep_jax.chunks import in_chunks
from ep_jax.families import Distribution, MultivariateNormal, Normal
from ep_jax.families.multivariate_normal import vector_length
from ep_jax.families.normal import normal
from ep_jax.fields import Rule, field
from ep_jax.inputs import Numbers, concrete, dtype_of
from ep_jax.kernels import Kernel
from ep_jax.kernels.gram import gram
from ep_jax.kernels.points import Points, as_points
from ep_jax.priors import observed
from ep_jax.priors.base import Predictive, Structure
from ep_jax.priors.latent_gaussian import one_a_row
from ep_jax.priors.observed import Derivatives, Observed
from ep_jax.priors.outputs import Outputs
from ep_jax.priors.outputs.prediction import OutputsPredictor
from ep_jax.rows import Design
from ep_jax.snapshot import Snapshot

# Predictions are made in chunks whose covariances with the training points have this many entries.
_CHUNK_ENTRIES = 2**20


class GP(Predictive):
    """A Gaussian process `f`, where site `i` sees `f(X[i])`. A sweep costs N³.

    Args:
        kernel: the covariance function. With `outputs`, one for all or a tuple with one for each.
        X: one row a point. A vector is one column, and datetimes count in days.
        mean: a number, or a module or function that is called on one row of `X`. With
            `outputs`, also one number for each, or a function that returns them.
        observe: what the sites see instead. With an `ep.Rows` or a matrix, site `i` sees row `i`'s
            combination of `f(X)`, and a sweep is cubic in the smaller of the numbers of sites and
            of points. With `ep.Derivatives`, it sees a partial derivative at `X[i]`.
        outputs: the number C of independent functions, whose values a site sees as one vector. A
            sweep then costs (CN)³, or C·N³ with a factor that sees only their differences.

    >>> prior = ep.GP(ep.kernels.RBF(lengthscale=2.0, variance=4.0), [-2, -1, 1, 2])
    >>> post = ep.infer(prior, ep.factors.Probit([0, 0, 1, 1]))
    >>> print(post.factor.predictive(post.predict([0.0, 1.5])).mean)
    [0.5   0.842]
    """

    kernel: Kernel | tuple[Kernel, ...]
    X: Float[Array, "n d"] = field("data", rank=2)
    remainder: Float[Array, "n d"] | None = field(
        "data", rank=2, repr=False, default=None, kw_only=True
    )
    mean: Float[Array, ""] | Callable[..., Any] = field("data", rank=None)
    observe: Observed = None
    outputs: int | None = eqx.field(static=True, default=None, kw_only=True)

    def __init__(
        self,
        kernel: Kernel | Sequence[Kernel],
        X: Numbers,
        *,
        mean: Any = 0.0,
        observe: Any = None,
        outputs: int | None = None,
    ) -> None:
        self.outputs = None if outputs is None else vector_length(outputs, "GP: outputs")
        self.kernel = _as_kernels(kernel, self.outputs)
        points = as_points(X, "GP: X")
        if callable(mean) or not all(own.is_built_in() for own in self.kernels):
            _check_resolution(points)
        self.mean = _as_pytree(mean, points)
        self.X, self.remainder = points.X, points.remainder
        if observe is not None and outputs is not None:
            raise ValueError("GP: observe is for one function, and cannot be given with outputs")
        if isinstance(observe, Derivatives):
            observe.check(self.kernels[0], points, mean)
            self.observe = observe
        else:
            self.observe = observed.as_combinations(observe, "GP", len(points.X))

    def reshaped(self) -> dict[str, Any]:
        if callable(self.mean):
            return {}
        if self.outputs is None:
            return {"mean": one_a_row(self, "mean", len(self.X))}
        if np.shape(self.mean) not in ((), (self.outputs,), (len(self.X), self.outputs)):
            wanted = f"one number, or one for each of {self.outputs} outputs, shared or in each row"
            raise self.shape_error("mean", wanted)
        return {}

    def relations(self) -> Iterator[Rule]:
        if isinstance(self.observe, Derivatives):
            yield from self.observe.rules_on(self.kernels[0], self.X.shape[-1])

    @property
    def size(self) -> int:
        return observed.site_count(self.observe, len(self.X))

    @property
    def event_shape(self) -> tuple[int, ...]:
        return () if self.outputs is None else (self.outputs,)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The one kernel, or that of each output."""
        return self.kernel if isinstance(self.kernel, tuple) else (self.kernel,)

    @property
    def points(self) -> Points:
        if self.remainder is None or self.remainder.shape != self.X.shape:
            return Points(self.X)
        # A remainder beyond X's rounding was left over when X was replaced, as by `tree_at`.
        belongs = jnp.abs(self.remainder) <= jnp.finfo(jnp.float32).eps * jnp.abs(self.X)
        return Points(self.X, jnp.where(belongs, self.remainder, 0))

    def prepare(self, size: int) -> Structure:
        if self.outputs is not None:
            return Outputs(self._mean_at(self.X), self._by_output(self._gram))
        (kernel,) = self.kernels
        if isinstance(self.observe, Derivatives):
            return self.observe.structure(kernel, self.points, self._mean_at, self._gram(kernel))
        return observed.seen_through(self.observe, self._mean_at(self.X), self._gram(kernel))

    def neighbour_covariance(self, mask: Bool[Array, " n"] | None = None) -> Float[Array, ""]:
        # Padding must not count. The sites of `observe=rows` are not points, so all points do.
        per_point = mask is not None and not isinstance(self.observe, Design)
        used = jnp.asarray(mask if per_point else np.ones(len(self.X), bool))
        ranks = jnp.arange(min(len(self.X), 64)) * -(-used.sum() // 64)
        rows = jnp.argsort(~used)[ranks]
        some = trees.take(self.points, rows)
        K = jnp.stack([kernel.matrix(some, self.points) for kernel in self.kernels])
        # Equal inputs are correlated at any lengthscale.
        others = used & (some.X[:, None] != self.X).any(axis=-1)
        return jnp.where(others, K, 0).max(axis=-1).mean(where=ranks < used.sum())

    def new_inputs(self, X_new: Numbers) -> Points:
        points = as_points(X_new, "X_new", dtype_of(self))
        width = self.X.shape[-1]
        if points.X.shape[1] != width:
            shape = np.shape(X_new)
            raise ValueError(f"X_new must have {width} columns, as X has, but has shape {shape}")
        return points

    def predict(self, inputs: Points, sites: Any, factorization: Any, joint: bool) -> Distribution:
        if not callable(self.mean) and self.mean.ndim > len(self.event_shape):
            raise ValueError("To predict, the GP's mean must be one number or a function")
        structure = self.prepare(self.size)
        if isinstance(structure, Outputs):
            predictor = OutputsPredictor(structure, sites, factorization)
            return self._predict_outputs(predictor, inputs, joint)
        (kernel,), predictor = self.kernels, observed.predictor_of(structure, sites, factorization)

        def cross(new: Points) -> Array:
            return observed.cross_covariance(self.observe, kernel, new, self.points)

        def marginals(chunk: Points) -> Normal:
            prior = normal(self._mean_at(chunk.X), kernel.diagonal(chunk))
            return predictor.at(prior, cross(chunk))

        latent = in_chunks(marginals, inputs, max(_CHUNK_ENTRIES // len(self.X), 512))
        if not joint:
            return latent
        return predictor.joined(latent, kernel.matrix(inputs), cross(inputs))

    def _predict_outputs(
        self, predictor: OutputsPredictor, inputs: Points, joint: bool
    ) -> Distribution:
        def cross(new: Points) -> Array:
            return self._by_output(lambda kernel: kernel.matrix(new, self.points))

        def marginals(chunk: Points) -> MultivariateNormal:
            variance = self._by_output(lambda kernel: kernel.diagonal(chunk)).T
            return predictor.at(normal(self._mean_at(chunk.X), variance), cross(chunk))

        latent = in_chunks(marginals, inputs, max(_CHUNK_ENTRIES // predictor.shift.size, 128))
        if not joint:
            return latent
        within = self._by_output(lambda kernel: kernel.matrix(inputs))
        return predictor.joined(latent, within, cross(inputs))

    def _gram(self, kernel: Kernel) -> Float[Array, "n n"]:
        K = gram(kernel, self.points)
        if not kernel.is_built_in():
            K = trees.nan_unless(observed.is_covariance(K), K)
        return K.astype(self.X.dtype)

    def _by_output(self, compute: Callable[[Kernel], Array]) -> Float[Array, "c ..."]:
        """`compute(kernel)` for each output. A shared kernel is evaluated once."""
        values = jnp.stack([compute(kernel) for kernel in self.kernels]).astype(self.X.dtype)
        return jnp.broadcast_to(values, self.event_shape + values.shape[1:])

    def _mean_at(self, X: Float[Array, "m d"]) -> Float[Array, "m *c"]:
        shape = (len(X), *self.event_shape)
        if not callable(self.mean):
            return jnp.broadcast_to(self.mean, shape)
        with jax.default_matmul_precision("highest"):
            values = jax.vmap(self.mean)(X)
        if values.size not in (len(X), math.prod(shape)):
            wanted = "one number" if self.outputs is None else f"1 or {self.outputs} numbers"
            raise ValueError(f"GP: mean must return {wanted}, but returns {values.shape[1:]}")
        values = values.reshape(len(X), *(-1 for _ in self.event_shape))
        return jnp.broadcast_to(values, shape).astype(X.dtype)


def _as_kernels(kernel: Any, outputs: int | None) -> Kernel | tuple[Kernel, ...]:
    if isinstance(kernel, Kernel):
        return kernel
    if not (isinstance(kernel, tuple | list) and all(isinstance(k, Kernel) for k in kernel)):
        raise TypeError(f"GP: kernel must be an ep.kernels.Kernel, but is {kernel!r}")
    if len(kernel) != outputs:
        raise ValueError(f"GP: there are {len(kernel)} kernels, but outputs is {outputs}")
    return tuple(kernel)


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
