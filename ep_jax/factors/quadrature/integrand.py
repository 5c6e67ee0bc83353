"""One site's integral: what is asked, and what a rule answers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax.families import Normal


class Accuracy(NamedTuple):
    """For one float type.

    Attributes:
        goal: the estimated error at which a rule stops.
        limit: the estimated error beyond which its answer is doubtful.
        depth: how far below its peak, in nats, a density is negligible.
    """

    goal: float
    limit: float
    depth: float


def accuracy(dtype: Any) -> Accuracy:
    return Accuracy(2e-8, 1e-6, 27.0) if dtype == jnp.float64 else Accuracy(2e-5, 2e-3, 19.0)


class Integrand(NamedTuple):
    """`cavity × exp(log_factor)` at one site.

    Attributes:
        landmarks: where the factor may have a peak, kink or jump. The likeliest place is first.
        log_concave: a promise about the factor, which rules out a second mode.
        smoothness: a promise that the factor has no feature shorter than this length `ℓ`: its
            Fourier transform falls as `exp(−ℓω)`. `None` for a factor of which nothing is known.
        statistics: a vector of smooth functions, whose tilted expectations are wanted too.
    """

    cavity: Normal
    log_factor: Callable[[Float[Array, ""]], Float[Array, ""]]
    landmarks: Float[Array, " k"]
    log_concave: bool = False
    smoothness: Float[Array, ""] | float | None = None
    statistics: Callable[[Float[Array, ""]], Float[Array, " s"]] | None = None

    def log_cavity(self, origin: Array, offsets: Array) -> Array:
        """At `origin + offsets`, less its value at `origin`. That sum would lose the offsets."""
        distance = origin - self.cavity.mean
        return offsets * (offsets + 2 * distance) * (-0.5 / self.cavity.variance)

    def factor_at(self, f: Float[Array, " m"]) -> tuple[Float[Array, " m"], Float[Array, " m"]]:
        """The log factor and its slope."""
        return jax.jvp(jax.vmap(self.log_factor), (f,), (jnp.ones_like(f),))

    def tilted_at(self, origin: Array, offsets: Float[Array, " m"]) -> tuple[Array, Array]:
        """The log factor plus `log_cavity`, and its slope."""
        values, slopes = self.factor_at(origin + offsets)
        pull = (origin - self.cavity.mean + offsets) / self.cavity.variance
        return values + self.log_cavity(origin, offsets), slopes - pull

    @property
    def statistics_size(self) -> int:
        return jax.eval_shape(self.statistics_at, self.landmarks).shape[0]

    def statistics_at(self, f: Float[Array, " m"]) -> Float[Array, "s m"]:
        if self.statistics is None:
            return jnp.zeros((0, len(f)), f.dtype)
        return jax.vmap(self.statistics, out_axes=1)(f)


class Integral(NamedTuple):
    """The tilted moments.

    Attributes:
        precision: of the site that takes the cavity to these moments.
        slope: of that site's logarithm, at the tilted mean.
        error: an estimate of what the rule leaves in the moments, as a gap.
        expectations: of the integrand's `statistics`.
    """

    log_normalizer: Float[Array, "*n"]
    mean: Float[Array, "*n"]
    variance: Float[Array, "*n"]
    precision: Float[Array, "*n"]
    slope: Float[Array, "*n"]
    error: Float[Array, "*n"]
    expectations: Float[Array, "*n s"]

    def rounding(self) -> Float[Array, "*n"]:
        """The error that rounding the nodes and the log density leaves, which no rule can beat."""
        steepness = jnp.abs(self.slope) + jnp.sqrt(jnp.abs(self.precision))
        size = jnp.abs(self.log_normalizer) + jnp.abs(self.mean) * steepness
        return jnp.finfo(size.dtype).eps * lax.stop_gradient(size)

    def settled(self) -> Array:
        return self.error < jnp.minimum(accuracy(self.error.dtype).goal + self.rounding(), 0.01)


def from_moments(
    cavity: Normal,
    origin: Array,
    log_mass: Array,
    offset: Array,
    variance: Array,
    error: Array,
    expectations: Array,
) -> Integral:
    """From the mass of what `tilted_at` gives, and a mean that is an offset from `origin`."""
    return Integral(
        log_mass + cavity.log_prob(origin),
        origin + offset,
        variance,
        (cavity.variance - variance) / cavity.variance / variance,
        (origin - cavity.mean + offset) / cavity.variance,
        lax.stop_gradient(error),
        expectations,
    )
