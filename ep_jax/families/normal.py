"""The normal family on one number."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ep_jax import constraints
from ep_jax.families.base import Distribution, Site, sample_shape
from ep_jax.fields import Declared, field
from ep_jax.inputs import Numbers, as_floats, dtype_of
from ep_jax.trees import build


class NormalSite(Site):
    """`exp(precision_mean · x − precision · x² / 2)`. The defaults give the neutral site.

    >>> site = ep.Normal.site(precision=1.0, precision_mean=2.0)
    >>> print(f"{(ep.Normal(1.0, variance=4.0) * site).mean:.1f}")
    1.8
    """

    precision: Float[Array, "*batch"] = field("data", rank=None)
    precision_mean: Float[Array, "*batch"] = field("data", rank=None)

    def __init__(self, precision: Numbers = 0.0, precision_mean: Numbers = 0.0) -> None:
        self.precision = precision
        self.precision_mean = precision_mean

    def reshaped(self) -> dict[str, Any]:
        return _check_broadcast(self, "precision", "precision_mean")

    def scaled(self, power: Float[Array, "*batch"]) -> Self:
        return jax.tree.map(lambda x: power * x, self)

    def log_value(self, x: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        return (self.precision_mean - self.precision * x / 2) * x


class Normal(Distribution):
    """A normal distribution for each entry of `mean` and `variance`, which broadcast.

    `variance` is a keyword because other libraries put a standard deviation in its place.

    >>> print(f"{ep.Normal(1.0, variance=4.0).quantile(0.975):.2f}")
    4.92
    """

    site: ClassVar[type[NormalSite]] = NormalSite
    mean: Float[Array, "*batch"] = field("data", rank=None)
    variance: Float[Array, "*batch"] = field("data", constraint=constraints.positive, rank=None)

    def __init__(self, mean: Numbers, *, variance: Numbers) -> None:
        self.mean = mean
        self.variance = variance

    def reshaped(self) -> dict[str, Any]:
        return _check_broadcast(self, "mean", "variance")

    @property
    def std(self) -> Float[Array, "*batch"]:
        return jnp.sqrt(self.variance)

    @property
    def covariance(self) -> Float[Array, "*batch"]:
        """The variance, as the variable is one number."""
        return self.variance

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(np.shape(self.mean), np.shape(self.variance))

    def broadcast(self, batch_shape: tuple[int, ...]) -> Self:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, batch_shape), self)

    def log_prob(self, x: Numbers) -> Float[Array, "*batch"]:
        error = as_floats(x, "x") - self.mean
        return -(error * (error / self.variance) + jnp.log(2 * math.pi * self.variance)) / 2

    def cdf(self, x: Numbers) -> Float[Array, "*batch"]:
        return ndtr((as_floats(x, "x") - self.mean) / self.std)

    def quantile(self, probability: Numbers) -> Float[Array, "*batch"]:
        return self.mean + self.std * ndtri(as_floats(probability, "probability"))

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Array:
        noise = jax.random.normal(key, sample_shape(shape) + self.batch_shape, dtype_of(self))
        return self.mean + self.std * noise

    def times(self, site: NormalSite) -> "Normal":
        share = 1 / (1 + self.variance * site.precision)
        variance = share * self.variance
        return normal(share * self.mean + variance * site.precision_mean, variance)

    def over(self, other: "Normal") -> NormalSite:
        precision = (other.variance - self.variance) / other.variance / self.variance
        slope = (self.mean - other.mean) / other.variance
        return normal_site(precision, precision * self.mean + slope)

    def neutral(self) -> NormalSite:
        zeros = jnp.zeros(self.batch_shape, dtype_of(self))
        return normal_site(zeros, zeros)

    def is_proper(self) -> Bool[Array, "*batch"]:
        return constraints.positive.contains(self.variance) & jnp.isfinite(self.mean)

    def least_precision(self) -> Float[Array, "*batch"]:
        return 1 / self.variance

    def rounding(self) -> Float[Array, "*batch"]:
        return jnp.finfo(dtype_of(self)).eps * (1 + jnp.abs(self.mean) / self.std)

    def strength(self, site: NormalSite) -> Float[Array, "*batch"]:
        own = self.standardize(site)
        return jnp.sqrt(jnp.abs(own.precision) + own.precision_mean**2)

    def standardize(self, site: NormalSite) -> NormalSite:
        slope = site.precision_mean - site.precision * self.mean
        return normal_site(site.precision * self.variance, slope * self.std)

    def unstandardize(self, site: NormalSite) -> NormalSite:
        precision = site.precision / self.variance
        return normal_site(precision, site.precision_mean / self.std + precision * self.mean)

    def coordinates(self) -> tuple[Float[Array, "2 *batch"], Float[Array, "2 *batch"]]:
        units = jnp.stack([self.std, jnp.ones_like(self.variance)])
        return jnp.stack([self.mean, jnp.log(self.variance)]), units

    def at(self, coordinates: Float[Array, "2 *batch"]) -> "Normal":
        return normal(coordinates[0], jnp.exp(coordinates[1]))


def normal(mean: Array, variance: Array) -> Normal:
    """A computed `Normal`. It is not validated, as it may be improper or mark a failed run."""
    return build(Normal, mean=mean, variance=variance)


def normal_site(precision: Array, precision_mean: Array) -> NormalSite:
    """A computed `NormalSite`, not validated."""
    return build(NormalSite, precision=precision, precision_mean=precision_mean)


def _check_broadcast(module: Declared, first: str, second: str) -> dict[str, Any]:
    shape = np.shape(getattr(module, first))
    try:
        np.broadcast_shapes(shape, np.shape(getattr(module, second)))
    except ValueError:
        raise module.shape_error(second, f"broadcastable with {first}'s shape {shape}") from None
    return {}
