"""A noisy value that is known only to lie between bounds."""

import abc
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ep_jax import constraints, trees
from ep_jax.factors import special
from ep_jax.factors.base import Power, Tilted, is_one
from ep_jax.factors.density import Density
from ep_jax.factors.interval import standard_ends, tilt_between
from ep_jax.factors.predictive import Levels
from ep_jax.families import Normal
from ep_jax.families.normal import normal, normal_site
from ep_jax.fields import Rule, field
from ep_jax.inputs import Numbers


class Bounded(Density):
    """`P(lower < f + noise < upper)`, or the noise's density where the ends are equal."""

    log_concave: ClassVar[bool] = True

    @abc.abstractmethod
    def bounds(self) -> tuple[Array, Array, Array]:
        """One site's two ends, and the variance of the noise."""

    def has_closed_form(self, power: Power) -> bool:
        return is_one(power)

    def closed_form(self, cavity: Normal, power: Power) -> Tilted:
        lower, upper, noise = self.bounds()
        exact, value = _exact(lower, upper)
        noisy = normal(cavity.mean, cavity.variance + noise)
        cut = tilt_between(noisy, *_open(exact, lower, upper))
        assert isinstance(cut.ratio, Normal.site)

        gain = cavity.variance / noisy.variance
        mean = noise / noisy.variance * cavity.mean + gain * jnp.where(exact, value, cut.mean)
        variance = gain * (noise + gain * jnp.where(exact, 0, cut.variance))
        ratio = trees.select(
            exact,
            normal_site(1 / noise, value / noise),
            cut.ratio ** (1 / (1 + cut.ratio.precision * noise)),
        )
        log_normalizer = jnp.where(exact, noisy.log_prob(value), cut.log_normalizer)
        return Tilted(log_normalizer, normal(mean, variance), ratio)

    def log_density(self, f: Array) -> Float[Array, ""]:
        lower, upper, noise = self.bounds()
        exact, value = _exact(lower, upper)
        _, _, start, width = standard_ends(normal(f, noise), *_open(exact, lower, upper))
        return jnp.where(exact, normal(f, noise).log_prob(value), special.log_between(start, width))

    def landmarks(self) -> Float[Array, " k"]:
        lower, upper, _ = self.bounds()
        first = jnp.where(jnp.isfinite(lower), lower, jnp.where(jnp.isfinite(upper), upper, 0))
        return jnp.stack([first, jnp.where(jnp.isfinite(upper), upper, first)])

    def smoothness(self) -> Array:
        return 1.5 * jnp.sqrt(self.bounds()[2])


def _exact(lower: Array, upper: Array) -> tuple[Array, Array]:
    """Whether the ends are equal, and their value if so."""
    return lower == upper, jnp.where(lower == upper, lower / 2 + upper / 2, 0)


def _open(exact: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """The ends, or harmless ones where they are equal."""
    return jnp.where(exact, -jnp.inf, lower), jnp.where(exact, jnp.inf, upper)


class Censored(Bounded):
    """`P(lower < f + noise < upper)`, with normal noise. A closed form at power 1.

    Either end may be infinite. Equal ends are an exact measurement, with the normal density. So
    one factor covers a whole Tobit model. `predictive` is of the value before censoring.

    >>> factor = ep.factors.Censored([0.5, 2.0], [0.5, jnp.inf], variance=1.0)
    >>> print(f"{ep.infer(ep.Normal(0.0, variance=1.0), factor).mean:.2f}")
    1.02
    """

    lower: Float[Array, "*n"] = field("data", constraint=constraints.lower_bound)
    upper: Float[Array, "*n"] = field("data", constraint=constraints.upper_bound)
    variance: Float[Array, "*n"] = field("parameter", constraint=constraints.positive)

    def __init__(
        self,
        lower: Numbers,
        upper: Numbers,
        *,
        variance: Numbers = 1.0,
        mask: Numbers = None,
        weight: Numbers = None,
    ) -> None:
        self.lower, self.upper, self.variance = lower, upper, variance
        self.mask, self.weight = mask, weight

    def relations(self) -> Iterator[Rule]:
        yield Rule("lower", "at most upper", self.lower <= self.upper)

    def bounds(self) -> tuple[Array, Array, Array]:
        return self.lower, self.upper, self.variance

    def predictive(self, latent: Normal, **per_row: Numbers) -> Normal:
        (noise,) = self.for_new_rows(latent, ["variance"], **per_row)
        return normal(latent.mean, latent.variance + noise)


class Ordinal(Bounded):
    """Ordered levels from 0: `Φ(cutpoints[y] − f) − Φ(cutpoints[y − 1] − f)`.

    The cutpoints rise, and there is one fewer than there are levels. `fit` learns them. A closed
    form at power 1.

    >>> factor = ep.factors.Ordinal([2, 1, 2], cutpoints=[-1.0, 1.0])
    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), factor)
    >>> print(post.factor.predictive(post.q).probs.round(2))
    [0.04 0.46 0.49]
    """

    y: Float[Array, "*n"] = field("data", constraint=constraints.count)
    cutpoints: Float[Array, "*n k"] = field("parameter", constraint=constraints.rising, rank=1)

    def __init__(
        self, y: Numbers, cutpoints: Numbers, *, mask: Numbers = None, weight: Numbers = None
    ) -> None:
        self.y, self.cutpoints = y, cutpoints
        self.mask, self.weight = mask, weight

    def reshaped(self) -> dict[str, Any]:
        if np.shape(self.cutpoints)[-1:] in ((), (0,)):
            raise self.shape_error("cutpoints", "a vector")
        return super().reshaped()

    def relations(self) -> Iterator[Rule]:
        top = self.cutpoints.shape[-1]
        yield Rule("y", f"at most {top}, the number of cutpoints", self.y <= top)

    def bounds(self) -> tuple[Array, Array, Array]:
        ends = jnp.pad(self.cutpoints, 1, constant_values=(-jnp.inf, jnp.inf))
        level = self.y.astype(jnp.int32)
        return ends[level], ends[level + 1], jnp.ones_like(self.y)

    def predictive(self, latent: Normal, **per_row: Numbers) -> Levels:
        (cutpoints,) = self.for_new_rows(latent, ["cutpoints"], **per_row)

        def score(level: Array) -> Array:
            return self.updated(
                y=level, cutpoints=cutpoints, mask=None, weight=None
            ).log_predictive(latent)

        levels = jnp.arange(cutpoints.shape[-1] + 1, dtype=cutpoints.dtype)
        return Levels(jnp.exp(jax.vmap(score, out_axes=-1)(levels)))
