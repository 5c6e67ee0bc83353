"""Normal noise whose variance is a second latent function."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import trees
from ep_jax.factors.base import Factor, Power, Tilted, check_family, is_one, tilt_one
from ep_jax.factors.observation import Compound, Observation
from ep_jax.factors.quadrature import Integrand
from ep_jax.factors.special import LOG_ROOT_2PI, log_cdf
from ep_jax.families import Distribution, MultivariateNormal, Normal
from ep_jax.families.multivariate_normal import multivariate, multivariate_site
from ep_jax.families.normal import normal
from ep_jax.fields import field
from ep_jax.inputs import Numbers, cast, dtype_of
from ep_jax.linalg import matvec


class Heteroscedastic(Factor):
    """`N(y; f[0], exp(f[1]))`, for a prior with two outputs. The sites keep their correlation.

    `f[0]` is integrated in closed form and `f[1]` by quadrature. A GP's sweep costs (2N)³.

    >>> kernels = ep.kernels.RBF(5.0, 1.0), ep.kernels.RBF(3.0, 4.0)
    >>> prior = ep.GP(kernels, [0, 1, 2, 3, 4, 5], mean=[0.0, -1.0], outputs=2)
    >>> post = ep.infer(prior, ep.factors.Heteroscedastic([0.1, 0.0, -0.1, 1.0, -2.0, 3.0]))
    >>> print(post.factor.predictive(post.predict([0.0, 5.0])).variance)
    [0.272 7.326]
    """

    y: Float[Array, "*n"] = field("data")

    def __init__(self, y: Numbers, *, mask: Numbers = None, weight: Numbers = None) -> None:
        self.y = y
        self.mask, self.weight = mask, weight

    @property
    def family(self) -> type[Distribution]:
        return MultivariateNormal

    def log_density(self, f: Float[Array, " 2"]) -> Float[Array, ""]:
        _check_pair(f)
        return -((self.y - f[0]) ** 2 * jnp.exp(-f[1]) + f[1]) / 2 - LOG_ROOT_2PI

    def tilt(self, cavity: MultivariateNormal, power: Power) -> Tilted:
        return tilt_one(self, cavity, power)

    def tilt_each(self, cavities: MultivariateNormal, power: Power) -> Tilted:
        own, noise = _split(self.y, cavities)
        found, doubtful = own.integrals(_tilted, noise, None if is_one(power) else power)
        move, square, product, kept, taken = found.expectations.T
        c, v, strong = own.gain, own.variance, own.is_strong(power)

        # Regress f[0] on f[1] under the tilted density. The site is the quotient of the marginals
        # of f[1], times that of the two regressions. No formula subtracts the cavity's moments.
        trend = (product - move * found.mean) / found.variance
        scatter = square - move**2 - trend**2 * found.variance
        rest = v * kept + scatter
        shrinkage = taken - scatter / v
        gain, change = trend + jnp.where(strong, 0, c), trend - jnp.where(strong, c, 0)
        link = (trend + c * jnp.where(strong, -rest / v, shrinkage)) / rest
        precision = _matrix(shrinkage / rest, -link, found.precision + gain * link + c * change / v)

        start = own.mean + c * found.mean
        mean = jnp.stack([jnp.where(strong, own.y, start) + move, own.level + found.mean], axis=-1)
        covariance = _matrix(rest + gain**2 * found.variance, gain * found.variance, found.variance)
        pull = (move + jnp.where(strong, own.y - start, 0)) / v
        slope = jnp.stack([pull, found.slope - c * pull], axis=-1)
        ratio = multivariate_site(precision, matvec(precision, mean) + slope)
        matched = multivariate(mean, covariance)
        return Tilted(found.log_normalizer, matched, ratio, found.error, doubtful)

    def predictive(self, latent: MultivariateNormal, **per_row: Numbers) -> Compound:
        self.for_new_rows(latent, [], **per_row)
        check_family(self, latent)
        return Compound(*_split(0.0, cast(latent, dtype_of(latent)).broadcast(latent.batch_shape)))


class _GivenNoise(Observation):
    """The density of `y` given `x = f[1] − level`, where `f[0]` is `N(mean + gain x, variance)`.

    Attributes:
        unit: a typical distance in `y` for each unit of `x`, to seek quantiles by.
    """

    y: Float[Array, "*n"] = field("data")
    mean: Float[Array, "*n"] = field("data")
    gain: Float[Array, "*n"] = field("data")
    variance: Float[Array, "*n"] = field("data")
    level: Float[Array, "*n"] = field("data")
    unit: Float[Array, "*n"] = field("data")

    def is_strong(self, power: Power) -> Array:
        """Whether `y` says more about `f[0]` than the cavity does."""
        return self.level < jnp.log(power * self.variance)

    def terms(self, x: Array, power: Power) -> tuple[Array, Array, Array]:
        """The residual, the log of its variance, and the log odds of the noise's share of that."""
        own, noise = jnp.log(self.variance), self.level + x - jnp.log(power)
        return self.y - self.mean - self.gain * x, jnp.logaddexp(own, noise), noise - own

    def log_power(self, x: Array, power: Power) -> Array:
        # N(y; f, s)^α = N(y; f, s/α) · √(2πs/α) · (2πs)^(−α/2)
        residual, log_total, odds = self.terms(x, power)
        mismatch = (residual * jnp.exp(-log_total / 2)) ** 2 + jax.nn.softplus(-odds)
        return -mismatch / 2 - power * ((self.level + x) / 2 + LOG_ROOT_2PI)

    def log_kernel(self, f: Array) -> Array:
        return self.log_power(f, 1.0)

    def log_constant(self) -> Array:
        return jnp.zeros_like(self.y)

    def landmarks(self) -> Float[Array, " k"]:
        """Where the noise explains the residual, and where the residual vanishes."""
        residual = self.y - self.mean
        crossing = residual * self.gain / (self.gain**2 + (1e-3 * self.unit) ** 2)
        return jnp.stack([jnp.log(residual**2 + self.variance) - self.level, crossing])

    def moments(self, latent: Normal) -> tuple[Array, Array]:
        noise = jnp.exp(self.level + latent.variance / 2)
        return self.mean, self.variance + self.gain**2 * latent.variance + noise

    def draw(self, key: PRNGKeyArray, f: Array) -> Array:
        std = jnp.sqrt(self.variance + jnp.exp(self.level + f))
        return self.mean + self.gain * f + std * jax.random.normal(key, f.shape, f.dtype)

    def outcome(self, f: Array) -> Array:
        return self.mean + self.unit * f

    def cdf(self, latent: Normal) -> Array:
        def describe(own: _GivenNoise, noise: Normal, _: None) -> Integrand:
            def log_below(x: Array) -> Array:
                residual, log_total, _ = own.terms(x, 1.0)
                return log_cdf(residual * jnp.exp(-log_total / 2))

            return Integrand(noise, log_below, lax.stop_gradient(own.landmarks()))

        return self.expectation(describe, latent)


def _split(y: Array | float, latent: MultivariateNormal) -> tuple[_GivenNoise, Normal]:
    """`f[0]` given `f[1]`, and `f[1]` less its mean."""
    _check_pair(latent.mean)
    (mean, level), (first, second) = (
        jnp.moveaxis(x, -1, 0) for x in (latent.mean, latent.variance)
    )
    link = latent.covariance[..., 0, 1]
    gain = link / second
    own = trees.build(
        _GivenNoise,
        y=y + jnp.zeros_like(mean),
        mean=mean,
        gain=gain,
        variance=jnp.maximum(first - gain * link, jnp.finfo(mean.dtype).eps * first),
        level=level,
        unit=lax.stop_gradient(jnp.sqrt((first + jnp.exp(level)) / second)),
        mask=None,
        weight=None,
    )
    return own, normal(jnp.zeros_like(level), second)


def _tilted(own: _GivenNoise, noise: Normal, exponent: Array | None) -> Integrand:
    power = 1.0 if exponent is None else exponent

    def statistics(x: Array) -> Array:
        # The mean of f[0] is measured from the nearer of `y` and the cavity's, lest it cancel.
        residual, _, odds = own.terms(x, power)
        kept, taken = jax.nn.sigmoid(odds), jax.nn.sigmoid(-odds)
        move = residual * jnp.where(own.is_strong(power), -kept, taken)
        return jnp.stack([move, move**2, move * x, kept, taken])

    landmarks = lax.stop_gradient(own.landmarks())
    return Integrand(noise, lambda x: own.log_power(x, power), landmarks, statistics=statistics)


def _matrix(first: Array, link: Array, second: Array) -> Float[Array, "n 2 2"]:
    return jnp.stack([first, link, link, second], axis=-1).reshape(-1, 2, 2)


def _check_pair(f: Array) -> None:
    if f.shape[-1:] != (2,):
        raise ValueError(
            "Heteroscedastic needs a mean and a log variance at each site, but its sites see "
            f"values of shape {f.shape[-1:]}. A GP needs outputs=2."
        )
