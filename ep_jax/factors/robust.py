"""Observations whose noise has heavy tails."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import constraints, trees
from ep_jax.factors import special, truncation
from ep_jax.factors.base import Power, Tilted
from ep_jax.factors.observation import Observation, over_the_line
from ep_jax.factors.quadrature import Integrand
from ep_jax.families import Normal
from ep_jax.families.normal import normal, normal_site
from ep_jax.fields import field
from ep_jax.inputs import Numbers


class Location(Observation):
    """`y = f + scale · noise`."""

    y: Float[Array, "*n"] = field("data")
    scale: Float[Array, "*n"] = field("parameter", constraint=constraints.positive)

    def landmarks(self) -> Float[Array, " k"]:
        return self.y[None]

    def outcome(self, f: Array) -> Array:
        return f


class StudentT(Location):
    """Student's t noise with `df` degrees of freedom. By quadrature.

    An outlier widens its marginal, and so gets a site of negative precision. `fit` learns both
    `scale` and `df`.

    >>> factor = ep.factors.StudentT([0.1, -0.1, 0.0, 9.0], df=4.0, scale=0.1)
    >>> print(f"{ep.infer(ep.Normal(0.0, variance=1.0), factor).mean:.2f}")
    0.00
    """

    df: Float[Array, "*n"] = field("parameter", constraint=constraints.positive)

    def __init__(
        self,
        y: Numbers,
        df: Numbers = 4.0,
        scale: Numbers = 1.0,
        *,
        mask: Numbers = None,
        weight: Numbers = None,
    ) -> None:
        self.y, self.df, self.scale = y, df, scale
        self.mask, self.weight = mask, weight

    def log_kernel(self, f: Array) -> Array:
        unit = jax.lax.rsqrt(self.df) / self.scale
        return -(self.df + 1) / 2 * jnp.log1p(((f - self.y) * unit) ** 2)

    def log_constant(self) -> Array:
        half = self.df / 2
        gammas = special.stirling(half + 0.5) - special.stirling(half)
        gammas += (half - 0.5) * jnp.log1p(1 / self.df) - 0.5
        return gammas - special.LOG_ROOT_2PI - jnp.log(self.scale)

    def smoothness(self) -> Array:
        return 0.75 * self.scale * jnp.sqrt(jnp.minimum(self.df, 4))

    def moments(self, latent: Normal) -> tuple[Array, Array]:
        noise = self.scale**2 * self.df / jnp.where(self.df > 2, self.df - 2, 1)
        variance = jnp.where(self.df > 2, latent.variance + noise, jnp.inf)
        return trees.nan_unless(self.df > 1, (latent.mean, variance))

    def draw(self, key: PRNGKeyArray, f: Array) -> Array:
        return f + self.scale * jax.random.t(key, self.df, f.shape, f.dtype)

    def cdf(self, latent: Normal) -> Array:
        def describe(own: StudentT, latent: Normal, _: None) -> Integrand:
            # The noise is normal with the variance scale² / eᵘ, where eᵘ has a gamma distribution.
            half, distance = own.df / 2, jnp.abs(own.y - latent.mean)

            def log_value(u: Array) -> Array:
                log_variance = jnp.logaddexp(jnp.log(latent.variance), 2 * jnp.log(own.scale) - u)
                mixing = jnp.log(half) - special.stirling(half) - half * special.exp_excess(u)
                return mixing + special.log_cdf(-distance * jnp.exp(-log_variance / 2))

            far = -jnp.log1p(distance**2 / (own.df * own.scale**2 + latent.variance))
            return over_the_line(log_value, jnp.append(far, 0), 1 / own.df, 1.0)

        tail = self.expectation(describe, latent)
        return jnp.where(self.y >= latent.mean, 1 - tail, tail)


class _Side(NamedTuple):
    """The cavity times `exp(−rate · |f − y|)` on one side of `y`, in its standard deviations."""

    log_mass: Array
    log_mills: Array
    """`log_mass` less what both sides share."""
    cut: truncation.Truncated


def _side(distance: Array, rate: Array) -> _Side:
    bound = distance + rate
    cut = truncation.above(bound)
    log_hazard = jnp.log(jnp.where(bound > 0, cut.mean, 1))
    return _Side(
        jnp.where(
            bound > 0,
            -(distance**2) / 2 - special.LOG_ROOT_2PI - log_hazard,
            cut.log_mass + rate * (distance + rate / 2),
        ),
        jnp.where(bound > 0, -log_hazard, cut.log_mass + bound**2 / 2 + special.LOG_ROOT_2PI),
        cut,
    )


class Laplace(Location):
    """Noise with the density `exp(−|y − f| / scale) / (2 scale)`. A closed form, at any power.

    >>> post = ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Laplace([1.0], scale=3.0))
    >>> print(f"{post.mean:.4f} {post.variance:.4f}")
    0.2053 0.8388
    """

    log_concave: ClassVar[bool] = True

    def __init__(
        self, y: Numbers, scale: Numbers = 1.0, *, mask: Numbers = None, weight: Numbers = None
    ) -> None:
        self.y, self.scale = y, scale
        self.mask, self.weight = mask, weight

    def log_kernel(self, f: Array) -> Array:
        return -jnp.abs(f - self.y) / self.scale

    def log_constant(self) -> Array:
        return -jnp.log(2 * self.scale)

    def has_closed_form(self, power: Power) -> bool:
        return True

    def closed_form(self, cavity: Normal, power: Power) -> Tilted:
        std = cavity.std
        distance, rate = (self.y - cavity.mean) / std, power * std / self.scale
        above, below = _side(distance, rate), _side(-distance, rate)
        odds = above.log_mills - below.log_mills
        up, down = jax.nn.sigmoid(odds), jax.nn.sigmoid(-odds)

        def mixed(name: str) -> Array:
            return up * getattr(above.cut, name) + down * getattr(below.cut, name)

        spread = up * down * (above.cut.excess + below.cut.excess) ** 2
        variance = cavity.variance * (mixed("variance") + spread)
        # For a weak factor the mixture's moments cancel, and those by parts do not.
        weak = rate * mixed("mean") - 4 * rate**2 * up * down
        precision = jnp.where(rate < 1, weak, mixed("shrinkage") - spread) / variance
        pinned = (rate > 1) & (jnp.abs(distance) < 2 * rate)
        offset = up * above.cut.excess - down * below.cut.excess
        shift = jnp.where(pinned, distance + offset, -rate * jnp.tanh(odds / 2))
        mean = jnp.where(pinned, self.y + std * offset, cavity.mean + std * shift)

        log_normalizer = jnp.logaddexp(above.log_mass, below.log_mass) + power * self.log_constant()
        ratio = normal_site(precision, precision * mean + shift / std)
        return Tilted(log_normalizer, normal(mean, variance), ratio)

    def moments(self, latent: Normal) -> tuple[Array, Array]:
        return latent.mean, latent.variance + 2 * self.scale**2

    def draw(self, key: PRNGKeyArray, f: Array) -> Array:
        return f + self.scale * jax.random.laplace(key, f.shape, f.dtype)

    def cdf(self, latent: Normal) -> Array:
        distance, rate = (self.y - latent.mean) / latent.std, latent.std / self.scale
        above, below = _side(distance, rate), _side(-distance, rate)
        return latent.cdf(self.y) + (jnp.exp(above.log_mass) - jnp.exp(below.log_mass)) / 2
