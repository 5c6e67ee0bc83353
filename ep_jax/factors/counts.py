"""Counts."""

import math
from collections.abc import Iterator
from typing import ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import constraints
from ep_jax.factors import special
from ep_jax.factors.links import chance_moments, log_normal_moments
from ep_jax.factors.observation import Observation
from ep_jax.families import Normal
from ep_jax.fields import Rule, field
from ep_jax.inputs import Numbers


def _draw_counts(key: PRNGKeyArray, mean: Array) -> Array:
    # JAX's sampler loses its digits at large means, where a skewed normal is as good as exact.
    first, second = jax.random.split(key)
    z = jax.random.normal(second, mean.shape, mean.dtype)
    large = jnp.round(mean + jnp.sqrt(mean) * z + (z * z - 1) / 6)
    return jnp.where(mean > 1e4, large, jax.random.poisson(first, jnp.minimum(mean, 1e4)))


class Count(Observation):
    """Whole numbers `y` from 0."""

    y: Float[Array, "*n"] = field("data", constraint=constraints.count)

    log_concave: ClassVar[bool] = True
    discrete: ClassVar[bool] = True

    def smoothness(self) -> Array | float:
        return math.pi / 2


class Poisson(Count):
    """Counts with the mean `exposure · eᶠ`. By quadrature.

    >>> post = ep.infer(ep.Normal(0.0, variance=4.0), ep.factors.Poisson([1000]))
    >>> print(f"{post.mean:.3f} {post.factor.predictive(post.q).quantile(0.5):.0f}")
    6.906 998
    """

    exposure: Float[Array, "*n"] = field("data", constraint=constraints.positive)

    def __init__(
        self, y: Numbers, exposure: Numbers = 1.0, *, mask: Numbers = None, weight: Numbers = None
    ) -> None:
        self.y, self.exposure = y, exposure
        self.mask, self.weight = mask, weight

    def log_kernel(self, f: Array) -> Array:
        some = jnp.maximum(self.y, 1)
        distance = f - jnp.log(some / self.exposure)
        return jnp.where(self.y > 0, -some * special.exp_excess(distance), -jnp.exp(distance))

    def log_constant(self) -> Array:
        return jnp.where(self.y > 0, -special.stirling(self.y), 0)

    def landmarks(self) -> Float[Array, " k"]:
        return jnp.log(jnp.maximum(self.y, 0.5) / self.exposure)[None]

    def moments(self, latent: Normal) -> tuple[Array, Array]:
        mean, variance = log_normal_moments(latent, self.exposure, 0.0)
        return mean, mean + variance

    def draw(self, key: PRNGKeyArray, f: Array) -> Array:
        return _draw_counts(key, self.exposure * jnp.exp(f))

    def outcome(self, f: Array) -> Array:
        return jnp.floor(self.exposure * jnp.exp(f))

    def cdf(self, latent: Normal) -> Array:
        return self.cdf_by_parts(latent, lambda own, u: u + jnp.log(own.exposure))


class NegativeBinomial(Count):
    """Counts with the mean `μ = exposure · eᶠ` and the variance `μ + μ²/concentration`.

    By quadrature.

    >>> factor = ep.factors.NegativeBinomial([7], concentration=5.0)
    >>> print(f"{ep.infer(ep.Normal(1.0, variance=1.0), factor).mean:.3f}")
    1.712
    """

    concentration: Float[Array, "*n"] = field("parameter", constraint=constraints.positive)
    exposure: Float[Array, "*n"] = field("data", constraint=constraints.positive)

    def __init__(
        self,
        y: Numbers,
        concentration: Numbers = 1.0,
        exposure: Numbers = 1.0,
        *,
        mask: Numbers = None,
        weight: Numbers = None,
    ) -> None:
        self.y, self.concentration, self.exposure = y, concentration, exposure
        self.mask, self.weight = mask, weight

    def log_odds(self, f: Array) -> Array:
        return f + jnp.log(self.exposure / self.concentration)

    def log_kernel(self, f: Array) -> Array:
        return special.logistic_kernel(self.y, self.concentration, self.log_odds(f))

    def log_constant(self) -> Array:
        share = jnp.log1p(self.y / self.concentration)
        return special.logistic_constant(self.y, self.concentration) - share

    def landmarks(self) -> Float[Array, " k"]:
        return jnp.log(jnp.stack([jnp.maximum(self.y, 0.5), self.concentration]) / self.exposure)

    def moments(self, latent: Normal) -> tuple[Array, Array]:
        mean, variance = log_normal_moments(latent, self.exposure, 1 / self.concentration)
        return mean, mean + variance

    def draw(self, key: PRNGKeyArray, f: Array) -> Array:
        first, second = jax.random.split(key)
        noise = jax.random.loggamma(first, self.concentration, f.shape, f.dtype)
        return _draw_counts(second, jnp.exp(self.log_odds(f) + noise))

    def outcome(self, f: Array) -> Array:
        return jnp.floor(self.exposure * jnp.exp(f))

    def cdf(self, latent: Normal) -> Array:
        def log_rate(own: NegativeBinomial, u: Array) -> Array:
            return jnp.log(own.y + own.concentration) + special.log_sigmoid(own.log_odds(u))

        return self.cdf_by_parts(latent, log_rate)


class Binomial(Count):
    """`y` successes in `trials`, each with the chance `σ(f)`, or `Φ(f)` if `link="probit"`.

    By quadrature.

    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Binomial([3], trials=10))
    >>> print(f"{post.mean:.3f} {post.factor.predictive(post.q, trials=100).mean:.1f}")
    -0.612 36.1
    """

    trials: Float[Array, "*n"] = field("data", constraint=constraints.count)
    link: str = eqx.field(static=True, kw_only=True)

    def __init__(
        self,
        y: Numbers,
        trials: Numbers,
        link: Literal["logit", "probit"] = "logit",
        *,
        mask: Numbers = None,
        weight: Numbers = None,
    ) -> None:
        if link not in ("logit", "probit"):
            raise ValueError(f'Binomial: link must be "logit" or "probit", but is {link!r}')
        self.y, self.trials, self.link = y, trials, link
        self.mask, self.weight = mask, weight

    def relations(self) -> Iterator[Rule]:
        yield Rule("y", "at most trials", self.y <= self.trials)

    def log_chance(self, f: Array) -> Array:
        return special.log_sigmoid(f) if self.link == "logit" else special.log_cdf(f)

    def log_kernel(self, f: Array) -> Array:
        failures = self.trials - self.y
        if self.link == "probit":
            # The same kernel in the log odds keeps large counts from cancelling.
            f = self.log_chance(f) - self.log_chance(-f)
        return special.logistic_kernel(self.y, failures, f)

    def log_constant(self) -> Array:
        return special.logistic_constant(self.y, self.trials - self.y)

    def landmarks(self) -> Float[Array, " k"]:
        successes, failures = self.y + 0.5, self.trials - self.y + 0.5
        if self.link == "logit":
            return jnp.log(successes / failures)[None]
        tail = ndtri(jnp.minimum(successes, failures) / (self.trials + 1))
        return jnp.where(successes < failures, tail, -tail)[None]

    def smoothness(self) -> Array | float:
        return math.pi / 2 if self.link == "logit" else jax.lax.rsqrt(jnp.log(3 + self.trials))

    def moments(self, latent: Normal) -> tuple[Array, Array]:
        mean, within, between = chance_moments(self, latent)
        return self.trials * mean, self.trials * (within + self.trials * between)

    def draw(self, key: PRNGKeyArray, f: Array) -> Array:
        return jax.random.binomial(key, self.trials, jnp.exp(self.log_chance(f)), f.shape, f.dtype)

    def outcome(self, f: Array) -> Array:
        return jnp.minimum(jnp.floor((self.trials + 1) * jnp.exp(self.log_chance(f))), self.trials)

    def cdf(self, latent: Normal) -> Array:
        def log_rate(own: Binomial, u: Array) -> Array:
            hazard = -u * u / 2 - special.LOG_ROOT_2PI - own.log_chance(-u)
            return jnp.log(own.trials - own.y) + (
                own.log_chance(u) if own.link == "logit" else hazard
            )

        full = self.y >= self.trials
        short = self.updated(trials=jnp.where(full, self.y + 1, self.trials))
        return jnp.where(full, 1, short.cdf_by_parts(latent, log_rate))
