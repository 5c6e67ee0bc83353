"""Normal distributions on long vectors. None forms a D × D matrix until `covariance` is read."""

import abc
import functools
import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import constraints, solvers
from ep_jax.compilation import compiled
from ep_jax.families.base import sample_shape
from ep_jax.families.entries import scaled
from ep_jax.families.multivariate_normal import MultivariateNormal, multivariate
from ep_jax.families.normal import Normal, normal
from ep_jax.families.orthonormal import orthonormal, remainder, unexplained
from ep_jax.families.partition import Partition
from ep_jax.fields import Declared, field
from ep_jax.inputs import Numbers, as_floats
from ep_jax.linalg import diagonal, matmul, symmetric, with_diagonal
from ep_jax.rows import Design

Vector = Float[Array, " d"]
Product = Callable[[Vector], Vector]

# A joint covariance is found in chunks of rows that hold about this many numbers.
_CHUNK_ENTRIES = 2**22


class Structured(Declared):
    """A normal vector that is known by products with its covariance `Σ`.

    The attributes, `log_prob` and `sample` allow batch axes in front. The rest is for one member.
    """

    event_rank: ClassVar[int] = 1
    mean: Float[Array, "*batch d"] = field("data", rank=None)

    @abc.abstractmethod
    def covariance_product(self) -> Product:
        """`x ↦ Σ x`."""

    @abc.abstractmethod
    def precision_product(self) -> Product:
        """`x ↦ Σ⁻¹ x`."""

    @abc.abstractmethod
    def root_product(self) -> Product:
        """`x ↦ S x` for some `S` with `S Sᵀ = Σ`."""

    @abc.abstractmethod
    def log_determinant(self) -> Float[Array, ""]:
        """`log |Σ|`."""

    @abc.abstractmethod
    def own_variance(self) -> Vector:
        """The diagonal of `Σ`."""

    @abc.abstractmethod
    def quadratic(self, design: Design) -> Float[Array, " n"]:
        """The diagonal of `A Σ Aᵀ`, for a prepared design."""

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.mean.shape[:-1]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.mean.shape[-1:]

    @property
    def variance(self) -> Float[Array, "*batch d"]:
        return _each(self, _variance)

    @property
    def covariance(self) -> Float[Array, "*batch d d"]:
        """Written out in full, which costs D²."""
        return _each(self, _covariance)

    def quantile(self, probability: Numbers) -> Float[Array, "*batch d"]:
        """Of each coordinate by itself."""
        return normal(self.mean, self.variance).quantile(probability)

    def log_prob(self, x: Numbers) -> Float[Array, "..."]:
        """The log density at `x`."""
        return _over_points(self, _log_prob, as_floats(x, "x") - self.mean)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Array:
        """Independent draws, with `shape` in front of the batch axes."""
        noise = jax.random.normal(key, sample_shape(shape) + self.mean.shape, self.mean.dtype)
        return self.mean + _over_points(self, _coloured, noise)

    def combinations(self, design: Design, joint: bool = False) -> Normal | MultivariateNormal:
        """`design @ x`: one marginal a row, or with `joint` all rows together."""
        design = design.prepared()
        mean, variance = design.times(self.mean), self.quadratic(design)
        if not joint:
            return normal(mean, variance)
        product, one = self.covariance_product(), jnp.ones(1, mean.dtype)

        def column(row: Design) -> Array:
            return design.times(product(jax.tree.map(lambda x: x[None], row).transposed_times(one)))

        covariance = lax.map(column, design, batch_size=_CHUNK_ENTRIES // sum(design.shape) + 1)
        return multivariate(mean, with_diagonal(symmetric(covariance), variance))


@compiled
def _each(q: Structured, compute: Callable[..., Array], *arrays: Array) -> Array:
    for _ in q.batch_shape:
        compute = jax.vmap(compute)
    return compute(q, *arrays)


def _over_points(q: Structured, compute: Callable[..., Array], points: Array) -> Array:
    """`compute` on each member with its own rows of `points`, whose axes end like the mean's."""
    batch, front = q.batch_shape, points.shape[: -q.mean.ndim]
    rows = jnp.moveaxis(points.reshape(math.prod(front), *q.mean.shape), 0, len(batch))
    result = jnp.moveaxis(_each(q, compute, rows), len(batch), 0)
    return result.reshape(front + result.shape[1:])


def _variance(q: Structured) -> Vector:
    return q.own_variance()


def _covariance(q: Structured) -> Float[Array, "d d"]:
    columns = jax.vmap(q.covariance_product())(jnp.eye(len(q.mean), dtype=q.mean.dtype))
    return with_diagonal(symmetric(columns), q.own_variance())


def _log_prob(q: Structured, errors: Float[Array, "m d"]) -> Float[Array, " m"]:
    distances = jnp.sum(jax.vmap(q.precision_product())(errors) * errors, axis=1)
    return -(distances + q.log_determinant() + len(q.mean) * math.log(2 * math.pi)) / 2


def _coloured(q: Structured, noise: Float[Array, "m d"]) -> Float[Array, "m d"]:
    return jax.vmap(q.root_product())(noise)


class Independent(Structured):
    """A `Normal` with one entry a coordinate, taken as one vector."""

    variances: Float[Array, "*batch d"] = field("data", constraint=constraints.positive, rank=None)

    def covariance_product(self) -> Product:
        return lambda x: self.variances * x

    def precision_product(self) -> Product:
        return lambda x: x / self.variances

    def root_product(self) -> Product:
        return lambda x: jnp.sqrt(self.variances) * x

    def log_determinant(self) -> Float[Array, ""]:
        return jnp.log(self.variances).sum()

    def own_variance(self) -> Vector:
        return self.variances

    def quadratic(self, design: Design) -> Float[Array, " n"]:
        return design.squared().times(self.variances)


class BlockNormal(Structured):
    """Independent blocks: `post.q` under `Linear(structure="block")`. A block of B costs B³.

    Attributes:
        entries: the blocks' covariances, as `partition` lays them out.
    """

    entries: Float[Array, "*batch e"] = field("data", rank=None)
    partition: Partition = eqx.field(static=True, kw_only=True)

    def covariance_product(self) -> Product:
        return functools.partial(self.partition.times, self.entries)

    def precision_product(self) -> Product:
        return functools.partial(self.partition.times, self.partition.inverted(self.entries)[0])

    def root_product(self) -> Product:
        roots = [jax.vmap(solvers.root)(own) for own in self.partition.stacks(self.entries)]
        return functools.partial(self.partition.times, self.partition.flat(roots))

    def log_determinant(self) -> Float[Array, ""]:
        return self.partition.inverted(self.entries)[1]

    def own_variance(self) -> Vector:
        return self.partition.own(self.entries)

    def quadratic(self, design: Design) -> Float[Array, " n"]:
        return self.partition.split(design).variances(self.entries).sum(axis=1)


class LowRankNormal(Structured):
    """`post.q` under `ep.LowRank(k)`, with the precision `diag(diagonal) + factor core factorᵀ`.

    The covariance is then a diagonal plus a matrix of rank k too. Its methods cost D·k².

    Attributes:
        core: symmetric, and of any sign that leaves the precision positive definite.
    """

    diagonal: Float[Array, "*batch d"] = field("data", constraint=constraints.positive, rank=None)
    factor: Float[Array, "*batch d k"] = field("data", rank=None)
    core: Float[Array, "*batch k k"] = field("data", rank=None)

    def covariance_product(self) -> Product:
        scale, Q, V = self._whitened()

        def product(x: Vector) -> Vector:
            inside = matmul(scale * x, Q)
            # What rounding leaves inside the basis could outweigh the variance there.
            outside = scale * x - matmul(Q, inside)
            return scale * (outside + matmul(Q, matmul(matmul(V, inside), V) - matmul(outside, Q)))

        return product

    def precision_product(self) -> Product:
        W = self.factor
        return lambda x: self.diagonal * x + matmul(W, matmul(self.core, matmul(x, W)))

    def root_product(self) -> Product:
        scale, Q, V = self._whitened()
        return lambda x: scale * (x + matmul(Q, matmul(matmul(x, Q), V) - matmul(x, Q)))

    def log_determinant(self) -> Float[Array, ""]:
        return 2 * jnp.log(diagonal(self._whitened()[2])).sum() - jnp.log(self.diagonal).sum()

    def own_variance(self) -> Vector:
        _, Q, V = self._whitened()
        return (unexplained(Q) + jnp.sum(matmul(Q, V.T) ** 2, axis=1)) / self.diagonal

    def quadratic(self, design: Design) -> Float[Array, " n"]:
        scale, Q, V = self._whitened()
        rest = remainder(scaled(design, scale), Q)
        return rest.rows() + jnp.sum(matmul(rest.features, V.T) ** 2, axis=1)

    def _whitened(self) -> tuple[Vector, Float[Array, "d k"], Float[Array, "k k"]]:
        """`x / scale` has the covariance `VᵀV` in the orthonormal basis `Q`, and `I` outside it."""
        scale = lax.rsqrt(self.diagonal)
        Q = orthonormal(scale[:, None] * self.factor)
        R, identity = matmul(Q.T * scale, self.factor), jnp.eye(len(self.core), dtype=Q.dtype)
        precision = identity + symmetric(matmul(matmul(R, self.core), R.T))
        return scale, Q, solvers.solve_lower(solvers.cholesky(precision), identity)
