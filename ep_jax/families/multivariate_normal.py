"""The normal family on a vector."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ep_jax import linalg, solvers
from ep_jax.families.base import Distribution, Site, sample_shape
from ep_jax.families.normal import normal
from ep_jax.fields import Rule, field
from ep_jax.inputs import Numbers, as_floats, dtype_of
from ep_jax.linalg import matmul, matvec
from ep_jax.trees import build


class MultivariateNormalSite(Site):
    """`exp(precision_meanᵀx − xᵀ precision x / 2)`. The defaults give the neutral site.

    A number as `precision` stands for that multiple of the identity.

    >>> site = ep.MultivariateNormal.site(precision=1.0, precision_mean=[2.0, 0.0])
    >>> print((ep.MultivariateNormal([0, 0], covariance=[[1, 0], [0, 1]]) * site).mean)
    [1. 0.]
    """

    precision: Float[Array, "*batch d d"] = field("data", rank=None)
    precision_mean: Float[Array, "*batch d"] = field("data", rank=None)

    def __init__(self, precision: Numbers = 0.0, precision_mean: Numbers = 0.0) -> None:
        self.precision = precision
        self.precision_mean = precision_mean

    def reshaped(self) -> dict[str, Any]:
        matrix, vector = np.shape(self.precision), np.shape(self.precision_mean)
        if not matrix and not vector:
            return {}
        size = (matrix or vector)[-1]
        if matrix and matrix[-2:] != (size, size):
            raise self.shape_error("precision", "a square matrix")
        if vector and vector[-1] != size:
            raise self.shape_error("precision_mean", f"a vector of {size}")
        if not matrix:
            return {"precision": self.precision * jnp.eye(size, dtype=dtype_of(self))}
        return {"precision_mean": self.precision_mean + jnp.zeros(size, dtype_of(self))}

    def relations(self) -> Iterator[Rule]:
        if np.ndim(self.precision) == 0:
            neutral = (self.precision == 0) & (self.precision_mean == 0)
            yield Rule("precision", "a matrix, or precision_mean a vector", neutral)

    def scaled(self, power: Float[Array, "*batch"]) -> "MultivariateNormalSite":
        if jnp.ndim(self.precision) == 0:
            return self
        return multivariate_site(
            power[..., None, None] * self.precision, power[..., None] * self.precision_mean
        )

    def log_value(self, x: Float[Array, "*batch d"]) -> Float[Array, "*batch"]:
        return jnp.sum((self.precision_mean - matvec(self.precision, x) / 2) * x, axis=-1)


class MultivariateNormal(Distribution):
    """A normal distribution on a vector. Its algebra and density cost D³.

    A singular `covariance` is allowed, though it has no density.

    >>> q = ep.MultivariateNormal([0.0, 1.0], covariance=[[2.0, 1.0], [1.0, 3.0]])
    >>> print(q.variance)
    [2. 3.]
    """

    site: ClassVar[type[MultivariateNormalSite]] = MultivariateNormalSite
    event_rank: ClassVar[int] = 1
    mean: Float[Array, "*batch d"] = field("data", rank=None)
    covariance: Float[Array, "*batch d d"] = field("data", rank=None)

    def __init__(self, mean: Numbers, *, covariance: Numbers) -> None:
        self.mean = mean
        self.covariance = covariance

    def reshaped(self) -> dict[str, Any]:
        if np.ndim(self.mean) == 0:
            raise self.shape_error("mean", "a vector")
        size = np.shape(self.mean)[-1]
        if np.shape(self.covariance)[-2:] != (size, size):
            raise self.shape_error("covariance", f"{size} by {size}, to match the mean")
        return {}

    def relations(self) -> Iterator[Rule]:
        return covariance_rules(self.covariance)

    @property
    def variance(self) -> Float[Array, "*batch d"]:
        return linalg.diagonal(self.covariance)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.mean.shape[:-1], self.covariance.shape[:-2])

    def broadcast(self, batch_shape: tuple[int, ...]) -> "MultivariateNormal":
        size = self.mean.shape[-1]
        return multivariate(
            jnp.broadcast_to(self.mean, (*batch_shape, size)),
            jnp.broadcast_to(self.covariance, (*batch_shape, size, size)),
        )

    def log_prob(self, x: Numbers) -> Float[Array, "*batch"]:
        L = self._cholesky()
        z = solvers.solve_lower(L, (as_floats(x, "x") - self.mean)[..., None])[..., 0]
        log_scale = jnp.log(math.sqrt(2 * math.pi) * linalg.diagonal(L))
        return -jnp.sum(z**2 / 2 + log_scale, axis=-1)

    def quantile(self, probability: Numbers) -> Float[Array, "*batch d"]:
        """Of each coordinate by itself."""
        return normal(self.mean, self.variance).quantile(probability)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Array:
        full_shape = sample_shape(shape) + self.batch_shape + self.mean.shape[-1:]
        noise = jax.random.normal(key, full_shape, dtype_of(self))
        L = jnp.vectorize(solvers.root, signature="(d,d)->(d,d)")(self.covariance)
        return self.mean + matvec(L, noise)

    def times(self, site: MultivariateNormalSite) -> "MultivariateNormal":
        if jnp.ndim(site.precision) == 0:
            return self
        # (I + ΣP)⁻¹ needs no inverse of Σ, which may be singular.
        system = jnp.eye(self.mean.shape[-1], dtype=dtype_of(self))
        system += matmul(self.covariance, site.precision)
        covariance = linalg.symmetric(solvers.solve(system, self.covariance))
        slope = site.precision_mean - matvec(site.precision, self.mean)
        return multivariate(self.mean + matvec(covariance, slope), covariance)

    def over(self, other: "MultivariateNormal") -> MultivariateNormalSite:
        own, others = solvers.inverse(self.covariance), solvers.inverse(other.covariance)
        return multivariate_site(
            linalg.symmetric(own - others), matvec(own, self.mean) - matvec(others, other.mean)
        )

    def neutral(self) -> MultivariateNormalSite:
        zeros = jax.tree.map(jnp.zeros_like, self.broadcast(self.batch_shape))
        return multivariate_site(zeros.covariance, zeros.mean)

    def is_proper(self) -> Bool[Array, "*batch"]:
        return jnp.isfinite(self.mean + linalg.diagonal(self._cholesky())).all(axis=-1)

    def least_precision(self) -> Float[Array, "*batch"]:
        return 1 / solvers.eigen(self.covariance)[0][..., -1]

    def rounding(self) -> Float[Array, "*batch"]:
        # Each coordinate is resolved against its spread given the earlier ones.
        spread = linalg.diagonal(self._cholesky())
        relative = self.variance / spread**2 + jnp.abs(self.mean) / spread
        return jnp.finfo(dtype_of(self)).eps * relative.max(axis=-1)

    def strength(self, site: MultivariateNormalSite) -> Float[Array, "*batch"]:
        own = self.standardize(site)
        return jnp.sqrt(jnp.abs(linalg.diagonal(own.precision)) + own.precision_mean**2).max(
            axis=-1
        )

    def standardize(self, site: MultivariateNormalSite) -> MultivariateNormalSite:
        L = self._cholesky()
        slope = site.precision_mean - matvec(site.precision, self.mean)
        return multivariate_site(matmul(matmul(L.mT, site.precision), L), matvec(L.mT, slope))

    def unstandardize(self, site: MultivariateNormalSite) -> MultivariateNormalSite:
        V = solvers.solve_lower(
            self._cholesky(), jnp.eye(self.mean.shape[-1], dtype=dtype_of(self))
        )
        precision = matmul(matmul(V.mT, site.precision), V)
        return multivariate_site(
            precision, matvec(V.mT, site.precision_mean) + matvec(precision, self.mean)
        )

    def coordinates(self) -> tuple[Float[Array, "k *batch"], Float[Array, "k *batch"]]:
        """The mean beside the Cholesky factor, with the logarithm of its diagonal."""
        L = self._cholesky()
        std = jnp.sqrt(self.variance)[..., None]
        values = [self.mean[..., None], linalg.with_diagonal(L, jnp.log(linalg.diagonal(L)))]
        units = [std, linalg.with_diagonal(jnp.broadcast_to(std, L.shape), 1.0)]

        def flat(columns: list[Array]) -> Array:
            table = jnp.concatenate(columns, axis=-1)
            return jnp.moveaxis(table.reshape(*self.batch_shape, -1), -1, 0)

        return flat(values), flat(units)

    def at(self, coordinates: Float[Array, "k *batch"]) -> "MultivariateNormal":
        size = self.mean.shape[-1]
        table = jnp.moveaxis(coordinates, 0, -1).reshape(*coordinates.shape[1:], size, size + 1)
        L = linalg.with_diagonal(table[..., 1:], jnp.exp(linalg.diagonal(table[..., 1:])))
        return multivariate(table[..., 0], matmul(L, L.mT))

    def _cholesky(self) -> Float[Array, "*batch d d"]:
        return solvers.cholesky(self.covariance)


def multivariate(mean: Array, covariance: Array) -> MultivariateNormal:
    """A computed `MultivariateNormal`, not validated."""
    return build(MultivariateNormal, mean=mean, covariance=covariance)


def multivariate_site(precision: Array, precision_mean: Array) -> MultivariateNormalSite:
    """A computed `MultivariateNormalSite`, not validated."""
    return build(MultivariateNormalSite, precision=precision, precision_mean=precision_mean)


def vector_length(value: Any, name: str) -> int:
    """An argument that says how many values a site sees."""
    is_number = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
    if not (is_number and value >= 2 and value % 1 == 0):
        raise ValueError(f"{name} must be a whole number and at least 2, but is {value!r}")
    return int(value)


def covariance_rules(covariance: Any) -> Iterator[Rule]:
    """Symmetric and positive semidefinite, both with an allowance for rounding."""
    xp = covariance.__array_namespace__()
    info = jnp.finfo(covariance.dtype)
    variance = xp.linalg.diagonal(covariance)
    yield Rule("covariance", "non-negative on its diagonal", variance >= 0)
    std = xp.sqrt(xp.maximum(variance, info.tiny))
    correlation = covariance / std[..., None] / std[..., None, :]
    slack = max(10 * float(info.eps) ** 0.5, 1e-6)
    yield Rule("covariance", "symmetric", abs(correlation - correlation.mT) <= slack)
    padded = correlation + slack * xp.eye(variance.shape[-1], dtype=covariance.dtype)
    try:
        factor = np.linalg.cholesky(padded) if xp is np else solvers.cholesky(padded)
        definite = xp.all(xp.isfinite(factor))
    except np.linalg.LinAlgError:
        definite = False
    yield Rule("covariance", "positive semidefinite", definite)
