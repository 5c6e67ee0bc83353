"""Positive measurements, survival times and proportions."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import betainc, gammaln, logit
from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import constraints
from ep_jax.factors import special
from ep_jax.factors.links import chance_moments, log_normal_moments
from ep_jax.factors.observation import Observation
from ep_jax.factors.quadrature import Integrand
from ep_jax.families import Normal
from ep_jax.fields import field
from ep_jax.inputs import Numbers


class Gamma(Observation):
    """Positive data with the mean `eᶠ` and the variance `mean² / concentration`. By quadrature.

    >>> factor = ep.factors.Gamma([19.0, 20.0, 21.0], concentration=100.0)
    >>> print(f"{jnp.exp(ep.infer(ep.Normal(0.0, variance=100.0), factor).mean):.1f}")
    20.0
    """

    y: Float[Array, "*n"] = field("data", constraint=constraints.positive)
    concentration: Float[Array, "*n"] = field("parameter", constraint=constraints.positive)

    log_concave: ClassVar[bool] = True

    def __init__(
        self,
        y: Numbers,
        concentration: Numbers = 1.0,
        *,
        mask: Numbers = None,
        weight: Numbers = None,
    ) -> None:
        self.y, self.concentration = y, concentration
        self.mask, self.weight = mask, weight

    def log_kernel(self, f: Array) -> Array:
        return -self.concentration * special.exp_excess(jnp.log(self.y) - f)

    def log_constant(self) -> Array:
        return jnp.log(self.concentration) - special.stirling(self.concentration) - jnp.log(self.y)

    def landmarks(self) -> Float[Array, " k"]:
        return jnp.log(self.y)[None]

    def smoothness(self) -> float:
        return math.pi / 2

    def moments(self, latent: Normal) -> tuple[Array, Array]:
        return log_normal_moments(latent, 1.0, 1 / self.concentration)

    def draw(self, key: PRNGKeyArray, f: Array) -> Array:
        noise = jax.random.loggamma(key, self.concentration, f.shape, f.dtype)
        return jnp.exp(f + noise) / self.concentration

    def outcome(self, f: Array) -> Array:
        return jnp.exp(f)

    def cdf(self, latent: Normal) -> Array:
        return self.cdf_by_parts(latent, lambda own, _: jnp.log(own.y))


class Weibull(Observation):
    """Survival times with `P(T > t) = exp(−(t / eᶠ)^concentration)`. By quadrature.

    A larger `f` is a longer life. Where `event` is False the time is censored on the right: the
    event had not yet happened at `t`. `predictive` is of the time of the event.

    >>> factor = ep.factors.Weibull([2.0, 3.0, 5.0], event=[True, True, False], concentration=1.0)
    >>> print(f"{ep.infer(ep.Normal(0.0, variance=100.0), factor).mean:.1f}")
    1.9
    """

    t: Float[Array, "*n"] = field("data", constraint=constraints.positive)
    event: Float[Array, "*n"] = field("data", constraint=constraints.flag)
    concentration: Float[Array, "*n"] = field("parameter", constraint=constraints.positive)

    log_concave: ClassVar[bool] = True

    def __init__(
        self,
        t: Numbers,
        event: Numbers = True,
        concentration: Numbers = 1.0,
        *,
        mask: Numbers = None,
        weight: Numbers = None,
    ) -> None:
        self.t, self.event, self.concentration = t, event, concentration
        self.mask, self.weight = mask, weight

    @staticmethod
    def data(y: Array) -> dict[str, Array]:
        return {"t": y, "event": jnp.ones_like(y)}

    def log_kernel(self, f: Array) -> Array:
        log_hazard = self.concentration * (jnp.log(self.t) - f)
        return self.event * log_hazard - jnp.exp(log_hazard)

    def log_constant(self) -> Array:
        return self.event * (jnp.log(self.concentration) - jnp.log(self.t))

    def landmarks(self) -> Float[Array, " k"]:
        return jnp.log(self.t)[None]

    def smoothness(self) -> Array:
        return math.pi / 2 / self.concentration

    def moments(self, latent: Normal) -> tuple[Array, Array]:
        first, second = gammaln(1 + 1 / self.concentration), gammaln(1 + 2 / self.concentration)
        return log_normal_moments(latent, jnp.exp(first), jnp.expm1(second - 2 * first))

    def draw(self, key: PRNGKeyArray, f: Array) -> Array:
        return jnp.exp(f - jax.random.gumbel(key, f.shape, f.dtype) / self.concentration)

    def outcome(self, f: Array) -> Array:
        return jnp.exp(f)

    def cdf(self, latent: Normal) -> Array:
        return self.cdf_by_parts(latent, lambda own, _: jnp.log(own.t))


class Beta(Observation):
    """Proportions with the mean `μ = σ(f)` and the variance `μ (1 − μ) / (1 + concentration)`.

    They lie strictly between 0 and 1. By quadrature.

    >>> factor = ep.factors.Beta([0.79, 0.8, 0.81], concentration=500.0)
    >>> print(f"{jax.nn.sigmoid(ep.infer(ep.Normal(0.0, variance=4.0), factor).mean):.2f}")
    0.80
    """

    y: Float[Array, "*n"] = field("data", constraint=constraints.proportion)
    concentration: Float[Array, "*n"] = field("parameter", constraint=constraints.positive)

    def __init__(
        self,
        y: Numbers,
        concentration: Numbers = 2.0,
        *,
        mask: Numbers = None,
        weight: Numbers = None,
    ) -> None:
        self.y, self.concentration = y, concentration
        self.mask, self.weight = mask, weight

    def log_chance(self, f: Array) -> Array:
        return special.log_sigmoid(f)

    def log_kernel(self, f: Array) -> Array:
        def side(log_mean: Array, log_y: Array) -> Array:
            # This side's term in the divergence of y from the mean is mean · (eˣ − 1 − x).
            mean, x = jnp.exp(log_mean), log_y - log_mean
            near = mean * special.exp_excess(jnp.minimum(x, 1))
            divergence = jnp.where(x < 0.9, near, jnp.exp(log_y) - mean * (1 + x))
            count = self.concentration * mean
            return log_mean - special.stirling(count) - self.concentration * divergence

        logs = jnp.stack([jnp.log(self.y), jnp.log1p(-self.y)])
        return side(self.log_chance(jnp.stack([f, -f])), logs).sum()

    def log_constant(self) -> Array:
        scale = special.stirling(self.concentration) + jnp.log(self.concentration)
        return scale - jnp.log(self.y) - jnp.log1p(-self.y)

    def landmarks(self) -> Float[Array, " k"]:
        return logit(self.y)[None]

    def smoothness(self) -> float:
        return math.pi / 2

    def moments(self, latent: Normal) -> tuple[Array, Array]:
        mean, within, between = chance_moments(self, latent)
        return mean, within / (1 + self.concentration) + between

    def shapes(self, f: Array) -> tuple[Array, Array]:
        return self.concentration * jax.nn.sigmoid(f), self.concentration * jax.nn.sigmoid(-f)

    def draw(self, key: PRNGKeyArray, f: Array) -> Array:
        return jax.random.beta(key, *self.shapes(f), f.shape, f.dtype)

    def outcome(self, f: Array) -> Array:
        return jax.nn.sigmoid(f)

    def cdf(self, latent: Normal) -> Array:
        def describe(own: Beta, latent: Normal, _: None) -> Integrand:
            def log_factor(f: Array) -> Array:
                return jnp.log(_beta_cdf(*own.shapes(jnp.clip(f, -60, 60)), own.y))

            return Integrand(latent, log_factor, own.landmarks(), False, own.smoothness())

        return self.expectation(describe, latent)


@jax.custom_jvp
def _beta_cdf(a: Array, b: Array, y: Array) -> Array:
    return betainc(a, b, y)


@_beta_cdf.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    # JAX has no derivative in the shapes, so those are central differences.
    a, b, y = primals
    step = jnp.finfo(a.dtype).eps ** (1 / 3) * lax.rsqrt(1 + jnp.minimum(a, b))
    moves = jnp.array([[0, 1, -1, 0, 0], [0, 0, 0, 1, -1]], a.dtype)
    values = jax.vmap(lambda x: _beta_cdf(a * (1 + x[0] * step), b * (1 + x[1] * step), y))(moves.T)
    change = (values[1] - values[2]) / a * tangents[0] + (values[3] - values[4]) / b * tangents[1]
    return values[0], change / (2 * step) + jax.scipy.stats.beta.pdf(y, a, b) * tangents[2]
