"""Observations with normal noise."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ep_jax import constraints
from ep_jax.factors.base import Factor, Power, Tilted
from ep_jax.families import Distribution, MultivariateNormal, Normal
from ep_jax.families.multivariate_normal import multivariate, multivariate_site
from ep_jax.families.normal import normal, normal_site
from ep_jax.fields import field
from ep_jax.inputs import Numbers


class Gaussian(Factor):
    """`N(y; f, variance)`. EP is exact with it, at any power.

    A `y` of shape (N, D) is N noisy copies of a vector, for a `MultivariateNormal` prior.

    >>> post = ep.infer(ep.Normal(1.0, variance=4.0), ep.factors.Gaussian([2.0], variance=1.0))
    >>> print(f"{post.mean:.1f} {post.variance:.1f}")
    1.8 0.8
    """

    y: Float[Array, "*n"] | Float[Array, "n d"] = field("data", rank=None)
    variance: Float[Array, "*n"] = field("parameter", constraint=constraints.positive)

    log_concave: ClassVar[bool] = True

    def __init__(
        self, y: Numbers, *, variance: Numbers = 1.0, mask: Numbers = None, weight: Numbers = None
    ) -> None:
        self.y = y
        self.variance = variance
        self.mask, self.weight = mask, weight

    @property
    def family(self) -> type[Distribution]:
        return MultivariateNormal if np.ndim(self.y) == 2 else Normal

    def tilt(self, cavity: Normal | MultivariateNormal, power: Power) -> Tilted:
        if np.shape(self.y) != np.shape(cavity.mean):
            raise self.shape_error("y", f"of shape {np.shape(cavity.mean)} at each site")
        # N(y; f, s)^α = N(y; f, s/α) · (2πs)^((1 − α)/2) / √α
        noise = self.variance / power
        log_scale = ((1 - power) * jnp.log(2 * math.pi * self.variance) - jnp.log(power)) / 2
        log_normalizer = _with_noise(cavity, noise).log_prob(self.y) + self.y.size * log_scale
        if isinstance(cavity, Normal):
            site = normal_site(1 / noise, self.y / noise)
        else:
            site = multivariate_site(
                jnp.eye(self.y.size, dtype=noise.dtype) / noise, self.y / noise
            )
        return Tilted(log_normalizer, cavity * site, site)

    def log_density(self, f: Array) -> Float[Array, ""]:
        return normal(f, self.variance).log_prob(self.y).sum()

    def predictive(self, latent: Normal | MultivariateNormal, **per_row: Numbers) -> Distribution:
        return _with_noise(latent, *self.for_new_rows(latent, ["variance"], **per_row))


def _with_noise(latent: Normal | MultivariateNormal, variance: Any) -> Distribution:
    if isinstance(latent, Normal):
        return normal(latent.mean, latent.variance + variance)
    identity = jnp.eye(latent.mean.shape[-1], dtype=latent.mean.dtype)
    return multivariate(latent.mean, latent.covariance + variance[..., None, None] * identity)
