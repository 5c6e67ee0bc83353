"""Labels with two classes."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ep_jax import constraints
from ep_jax.factors import special, truncation
from ep_jax.factors.base import Factor, Power, Tilted, is_one
from ep_jax.factors.density import Density
from ep_jax.factors.predictive import Bernoulli
from ep_jax.families import Normal
from ep_jax.families.normal import normal, normal_site
from ep_jax.fields import Rule, field
from ep_jax.inputs import Numbers

_CHANCE = constraints.between(0.0, 1.0)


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

    def predictive(self, latent: Normal, **per_row: Numbers) -> Bernoulli:
        positive = self.parameters_for(latent, ["y"], **per_row).updated(y=np.ones(()))
        return Bernoulli(jnp.exp(positive.log_predictive(latent)))


class Probit(Binary, Density):
    """A positive label has the chance `guess + (1 − guess − lapse) Φ(f)`, by default `Φ(f)`.

    `guess` and `lapse` are the chances of a positive and a negative label whatever `f` is. `fit`
    learns those that are given and not 0. A closed form at power 1.

    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Probit([True]))
    >>> print(f"{post.mean:.4f} {post.factor.predictive(post.q).mean:.4f}")
    0.5642 0.6682
    """

    guess: Float[Array, "*n"] | None = field("parameter", constraint=_CHANCE, default=None)
    lapse: Float[Array, "*n"] | None = field("parameter", constraint=_CHANCE, default=None)

    def __init__(
        self,
        y: Numbers,
        *,
        guess: Numbers = None,
        lapse: Numbers = None,
        mask: Numbers = None,
        weight: Numbers = None,
    ) -> None:
        self.y, self.guess, self.lapse = y, guess, lapse
        self.mask, self.weight = mask, weight

    @property
    def log_concave(self) -> bool:
        return self.guess is None and self.lapse is None

    def _rates(self) -> tuple[Any, Any]:
        return 0 if self.guess is None else self.guess, 0 if self.lapse is None else self.lapse

    def _floor_and_rise(self) -> tuple[Array, Array]:
        guess, lapse = self._rates()
        return jnp.where(self.y > 0, guess, lapse), 1 - guess - lapse

    def relations(self) -> Iterator[Rule]:
        yield from super().relations()
        if not self.log_concave:
            name, other = ("lapse", "guess") if self.guess is None else ("guess", "lapse")
            yield Rule(name, f"below 1 - {other}", sum(self._rates()) < 1)

    def has_closed_form(self, power: Power) -> bool:
        return is_one(power)

    def closed_form(self, cavity: Normal, power: Power) -> Tilted:
        cut = _tilt_by_sign(cavity, self.sign, noise=1.0)
        return cut if self.log_concave else _with_floor(cavity, cut, *self._floor_and_rise())

    def log_density(self, f: Array) -> Float[Array, ""]:
        steep = special.log_cdf(self.sign * f)
        if self.log_concave:
            return steep
        floor, rise = self._floor_and_rise()
        top, flat, steep = _scaled_sum(floor, rise, steep)
        return top + jnp.log(flat + steep)

    def landmarks(self) -> Float[Array, " k"]:
        return jnp.zeros(1)

    def smoothness(self) -> float:
        return 1.5 if self.log_concave else 0.5


class Logit(Binary, Density):
    """`σ(f)` for a positive label and `σ(−f)` for a negative one. By quadrature.

    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Logit([True]))
    >>> print(f"{post.mean:.4f} {post.variance:.4f}")
    0.4132 0.8292
    """

    log_concave: ClassVar[bool] = True

    def __init__(self, y: Numbers, *, mask: Numbers = None, weight: Numbers = None) -> None:
        self.y = y
        self.mask, self.weight = mask, weight

    def log_density(self, f: Array) -> Float[Array, ""]:
        return special.log_sigmoid(self.sign * f)

    def landmarks(self) -> Float[Array, " k"]:
        return jnp.zeros(1)

    def smoothness(self) -> float:
        return math.pi


class Step(Binary):
    """`1 − flip` where the sign of `f` is the label's, and `flip` elsewhere. A closed form.

    `flip`, the chance of a wrong label, lies between 0 and 1/2. `fit` learns it unless it is 0.

    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Step([1]))
    >>> print(f"{post.mean:.4f} {post.variance:.4f}")
    0.7979 0.3634
    """

    flip: Float[Array, "*n"] = field("parameter", constraint=constraints.between(0.0, 0.5))

    hard: ClassVar[bool] = True

    def __init__(
        self, y: Numbers, flip: Numbers = 0.0, *, mask: Numbers = None, weight: Numbers = None
    ) -> None:
        self.y = y
        self.flip = flip
        self.mask, self.weight = mask, weight

    def tilt(self, cavity: Normal, power: Power) -> Tilted:
        floor = self.flip
        if not is_one(power):
            floor = jnp.where(floor == 0, 0, jnp.where(floor == 0, 1, floor) ** power)
        cut = _tilt_by_sign(cavity, self.sign, noise=0.0)
        return _with_floor(cavity, cut, floor, (1 - self.flip) ** power - floor)

    def log_density(self, f: Array) -> Float[Array, ""]:
        return jnp.log(jnp.where(self.sign * f > 0, 1 - self.flip, self.flip))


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


def _with_floor(cavity: Normal, cut: Tilted, floor: Array, rise: Array) -> Tilted:
    """For `floor + rise · factor`, given the factor's own `cut`: a mixture of it and the cavity."""
    log_top, flat, steep = _scaled_sum(floor, rise, cut.log_normalizer)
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


def _scaled_sum(floor: Array, rise: Array, log_mass: Array) -> tuple[Array, Array, Array]:
    """`floor` and `rise · mass`, after the log of a unit in which neither overflows."""
    # No derivative passes through the logarithm of a floor that may be zero.
    log_floor = jnp.log(lax.stop_gradient(floor))
    log_top = jnp.where(log_floor > log_mass, log_floor, log_mass)
    ceiling = jnp.where(floor == 0, math.log(jnp.finfo(floor.dtype).max) / 3, jnp.inf)
    flat = floor * jnp.exp(jnp.minimum(-log_top, ceiling))
    return log_top, flat, rise * jnp.exp(log_mass - log_top)
