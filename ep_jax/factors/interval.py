"""Hard bounds on the latent value."""

from collections.abc import Iterator
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from ep_jax import constraints, trees
from ep_jax.factors import truncation
from ep_jax.factors.base import Factor, Power, Tilted
from ep_jax.factors.predictive import Bernoulli
from ep_jax.families import Normal
from ep_jax.families.normal import normal, normal_site
from ep_jax.fields import Rule, field
from ep_jax.inputs import Numbers

# An infinite end stands in as one this many standard deviations away, where no mass is left.
_FAR = 100.0


class Interval(Factor):
    """1 where `lower < f < upper`, and 0 elsewhere. Either end may be infinite. A closed form.

    Its `predictive` is the chance that a latent value lies within the bounds.

    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Interval(0.5, jnp.inf))
    >>> print(f"{post.mean:.4f} {post.variance:.4f}")
    1.1411 0.2685
    """

    lower: Float[Array, "*n"] = field("data", constraint=constraints.lower_bound)
    upper: Float[Array, "*n"] = field("data", constraint=constraints.upper_bound)

    log_concave: ClassVar[bool] = True
    hard: ClassVar[bool] = True

    def __init__(
        self, lower: Numbers, upper: Numbers, *, mask: Numbers = None, weight: Numbers = None
    ) -> None:
        self.lower = lower
        self.upper = upper
        self.mask, self.weight = mask, weight

    def relations(self) -> Iterator[Rule]:
        yield Rule("lower", "below upper", self.lower < self.upper)

    def tilt(self, cavity: Normal, power: Power) -> Tilted:
        return tilt_between(cavity, self.lower, self.upper)

    def log_density(self, f: Array) -> Float[Array, ""]:
        return jnp.log(((self.lower < f) & (f < self.upper)).astype(f.dtype))

    def predictive(self, latent: Normal, **per_row: Numbers) -> Bernoulli:
        lower, upper = self.for_new_rows(latent, ["lower", "upper"], **per_row)
        bounds = trees.build(Interval, lower=lower, upper=upper, mask=None, weight=None)
        return Bernoulli(jnp.exp(bounds.log_predictive(latent)))


def standard_ends(around: Normal, lower: Array, upper: Array) -> tuple[Array, Array, Array, Array]:
    """The interval, mirrored so that its lower end is the one nearer the mean, and made finite.

    Returns that end, the signed standard deviation, and the end and the width in its units.
    """
    mirror = upper - around.mean < around.mean - lower
    sign = jnp.where(mirror, -1, 1).astype(around.mean.dtype)
    near, far = trees.select(mirror, (upper, lower), (lower, upper))
    has_near, has_far = jnp.isfinite(near), jnp.isfinite(far)
    near, far = jnp.where(has_near, near, 0), jnp.where(has_far, far, 0)

    scale = sign * around.std
    bound = jnp.where(has_near, (near - around.mean) / scale, -_FAR)
    width = jnp.where(has_far, (far - near) / scale, jnp.maximum(-2 * bound, 0) + _FAR)
    return near, scale, bound, width


def tilt_between(cavity: Normal, lower: Array, upper: Array) -> Tilted:
    near, scale, bound, width = standard_ends(cavity, lower, upper)
    z = truncation.between(bound, width)
    mean = jnp.where(bound > -1, near + scale * z.excess, cavity.mean + scale * z.mean)
    variance = cavity.variance * z.variance
    precision = z.shrinkage / variance
    ratio = normal_site(precision, precision * mean + z.mean / scale)
    return Tilted(z.log_mass, normal(mean, variance), ratio)
