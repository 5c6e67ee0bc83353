"""Labels with two classes."""

import math
from collections.abc import Iterator
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ep_jax import constraints
from ep_jax.factors import truncation
from ep_jax.factors.base import Factor, Power, Tilted, is_one
from ep_jax.factors.predictive import Bernoulli
from ep_jax.families import Normal
from ep_jax.families.normal import normal, normal_site
from ep_jax.fields import Rule, field
from ep_jax.inputs import Numbers
from ep_jax.trees import build


class Binary(Factor):
    """Labels `y` that are boolean, 0/1 or −1/+1."""

    y: Float[Array, "*n"] = field("data", constraint=constraints.binary)

    @property
    def sign(self) -> Float[Array, "*n"]:
        return jnp.where(self.y > 0, 1, -1).astype(self.y.dtype)

    def relations(self) -> Iterator[Rule]:
        # Both −1 and 0 would be a third class, or a code for "missing", read as a label.
        on = True if self.mask is None else self.mask != 0
        minus, zero = (self.y == -1) & on, (self.y == 0) & on
        rarer = (minus & (minus.sum() <= zero.sum())) | (zero & (zero.sum() < minus.sum()))
        yield Rule("y", "0/1 or -1/+1 and not a mix of -1 and 0", ~rarer)


class Probit(Binary):
    """`Φ(f)` for a positive label and `Φ(−f)` for a negative one. A closed form, at power 1.

    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Probit([True]))
    >>> print(f"{post.mean:.4f} {post.factor.predictive(post.q).mean:.4f}")
    0.5642 0.6682
    """

    log_concave: ClassVar[bool] = True

    def __init__(self, y: Numbers, *, mask: Numbers = None, weight: Numbers = None) -> None:
        self.y = y
        self.mask, self.weight = mask, weight

    def tilt(self, cavity: Normal, power: Power) -> Tilted:
        if not is_one(power):
            raise NotImplementedError("Probit supports power=1 only")
        return _tilt_by_sign(cavity, self.sign, noise=1.0)

    def log_density(self, f: Array) -> Float[Array, ""]:
        return truncation.above(-self.sign * f).log_mass

    def predictive(self, latent: Normal, **per_row: Numbers) -> Bernoulli:
        self.for_new_rows(latent, [], **per_row)
        return Bernoulli(
            jnp.exp(build(Probit, y=np.ones(()), mask=None, weight=None).log_predictive(latent))
        )


class Step(Binary):
    """`1 − flip` where the sign of `f` is the label's, and `flip` elsewhere. A closed form.

    `flip`, the chance of a wrong label, lies between 0 and 1/2. `fit` learns it unless it is 0.

    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Step([1]))
    >>> print(f"{post.mean:.4f} {post.variance:.4f}")
    0.7979 0.3634
    """

    flip: Float[Array, "*n"] = field("parameter", constraint=constraints.between(0.0, 0.5))

    def __init__(
        self, y: Numbers, flip: Numbers = 0.0, *, mask: Numbers = None, weight: Numbers = None
    ) -> None:
        self.y = y
        self.flip = flip
        self.mask, self.weight = mask, weight

    def tilt(self, cavity: Normal, power: Power) -> Tilted:
        # The factor is floor + rise · [the sign is right]: a mixture of the cavity and its cut.
        floor = self.flip
        if not is_one(power):
            floor = jnp.where(floor == 0, 0, jnp.where(floor == 0, 1, floor) ** power)
        rise = (1 - self.flip) ** power - floor
        cut = _tilt_by_sign(cavity, self.sign, noise=0.0)

        # Both weights are divided by the larger, with no logarithm of a floor that may be zero.
        log_floor = jnp.log(lax.stop_gradient(floor))
        log_top = jnp.where(log_floor > cut.log_normalizer, log_floor, cut.log_normalizer)
        ceiling = jnp.where(floor == 0, math.log(jnp.finfo(floor.dtype).max) / 3, jnp.inf)
        flat = floor * jnp.exp(jnp.minimum(-log_top, ceiling))
        steep = rise * jnp.exp(cut.log_normalizer - log_top)
        total = flat + steep
        flat, steep = flat / total, steep / total

        assert isinstance(cut.ratio, Normal.site)
        shift = cut.mean - cavity.mean
        spread = (flat * shift) * (steep * shift)
        mean = flat * cavity.mean + steep * cut.mean
        variance = flat * cavity.variance + steep * cut.variance + spread
        shrinkage = steep * cut.ratio.precision * cut.variance - spread / cavity.variance
        precision = shrinkage / variance
        slope = steep * (cut.ratio.precision_mean - cut.ratio.precision * cut.mean)
        ratio = normal_site(precision, precision * mean + slope)
        return Tilted(log_top + jnp.log(total), normal(mean, variance), ratio)

    def log_density(self, f: Array) -> Float[Array, ""]:
        return jnp.log(jnp.where(self.sign * f > 0, 1 - self.flip, self.flip))

    def predictive(self, latent: Normal, **per_row: Numbers) -> Bernoulli:
        (flip,) = self.for_new_rows(latent, ["flip"], **per_row)
        return Bernoulli(
            jnp.exp(
                build(Step, y=np.ones(()), flip=flip, mask=None, weight=None).log_predictive(latent)
            )
        )


def _tilt_by_sign(cavity: Normal, sign: Float[Array, ""], noise: float) -> Tilted:
    """The cavity given that `f + N(0, noise)` has the sign `sign`."""
    total = cavity.variance + noise
    scale = sign * lax.rsqrt(total)
    bound = -cavity.mean * scale
    z = truncation.above(bound)
    # In the tail the mean is measured from the boundary, where it ends up.
    mean = jnp.where(
        bound > 0,
        cavity.mean * (noise / total) + cavity.variance * scale * z.excess,
        cavity.mean + cavity.variance * scale * z.mean,
    )
    remaining = noise + cavity.variance * z.variance
    precision = z.shrinkage / remaining
    matched = normal(mean, cavity.variance / total * remaining)
    return Tilted(z.log_mass, matched, normal_site(precision, precision * mean + scale * z.mean))
