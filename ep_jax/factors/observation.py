"""Likelihoods of one number, and the distribution of new data under them."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import constraints, trees
from ep_jax.compilation import compiled
from ep_jax.factors.density import Density
from ep_jax.factors.quadrature import Integrand
from ep_jax.factors.special import log_cdf
from ep_jax.families import Normal
from ep_jax.families.normal import normal
from ep_jax.fields import checked
from ep_jax.inputs import Numbers, cast, dtype_of

# Quantiles are sought up to sinh(this) standard deviations of the latent value away.
_REACH = 40.0


class Observation(Density):
    """A density of the data `y` that rises with `f`. Its `predictive` is a `Compound`."""

    discrete: ClassVar[bool] = False

    @abc.abstractmethod
    def log_kernel(self, f: Array) -> Array: ...

    @abc.abstractmethod
    def log_constant(self) -> Array: ...

    @abc.abstractmethod
    def moments(self, latent: Normal) -> tuple[Array, Array]:
        """The mean and variance of new data, for a vector of rows."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, f: Array) -> Array:
        """New data at the latent values `f`."""

    @abc.abstractmethod
    def outcome(self, f: Array) -> Array:
        """A typical value of the data at `f`. It rises with `f`, and reaches all possible data."""

    @abc.abstractmethod
    def cdf(self, latent: Normal) -> Array:
        """The chance that new data are at most the factor's own, for a vector of rows."""

    def log_density(self, f: Array) -> Float[Array, ""]:
        return self.log_kernel(f) + self.log_constant()

    @staticmethod
    def data(y: Array) -> dict[str, Array]:
        """The fields that say that `y` was observed."""
        return {"y": y}

    def observing(self, y: Array) -> Self:
        return self.updated(**self.data(y))

    def predictive(self, latent: Normal, **per_row: Numbers) -> "Compound":
        data = self.data(jnp.ones((), dtype_of(latent)))
        model = self.parameters_for(latent, data, **per_row).updated(**data), latent
        leaves, structure = jax.tree.flatten(cast(model, dtype_of(latent)))
        return Compound(*jax.tree.unflatten(structure, jnp.broadcast_arrays(*leaves)))

    def expectation(
        self, describe: Callable[[Any, Normal, Any], Integrand], latent: Normal, rows: Any = None
    ) -> Array:
        """The mass of each row's integrand. A cruder one than EP needs will do for predictions."""
        found, _ = self.integrals(describe, latent, rows)
        # A chance that is negligible need not be known to many digits.
        enough = (found.error < 0.01) | (found.log_normalizer < -30)
        return trees.nan_unless(enough, jnp.exp(found.log_normalizer))

    def cdf_by_parts(self, latent: Normal, log_rate: Callable[[Self, Array], Array]) -> Array:
        """`∫ P(f < u) · −∂F(y | u)/∂u du`, which needs no incomplete gamma or beta function.

        `log_rate(factor, u)` is the log of that derivative over the density of `y`.
        """

        def describe(own: Self, latent: Normal, _: None) -> Integrand:
            def log_value(u: Array) -> Array:
                return (
                    log_cdf((u - latent.mean) / latent.std) + own.log_density(u) + log_rate(own, u)
                )

            smoothness = own.smoothness()
            assert smoothness is not None
            marks = jnp.append(own.landmarks()[0], latent.mean)
            return over_the_line(log_value, marks, latent.std, jnp.minimum(smoothness, latent.std))

        return jnp.minimum(self.expectation(describe, latent), 1)


def over_the_line(
    log_value: Callable[[Array], Array], landmarks: Array, spread: Array | float, smoothness: Any
) -> Integrand:
    """A function with one mode near the landmarks, as a factor on a wide stand-in for a cavity."""
    landmarks, spread = lax.stop_gradient((landmarks, spread))
    wide = normal(landmarks[0], (100 * (1 + spread + jnp.ptp(landmarks))) ** 2)
    return Integrand(wide, lambda u: log_value(u) - wide.log_prob(u), landmarks, True, smoothness)


class Compound(eqx.Module):
    """New data under a factor, with the latent value integrated out. One entry a row.

    Outcomes are floats, so that those of a failed run can be NaN. A moment that does not exist is
    NaN, and one that diverges is infinite. `quantile` costs about 40 integrals a row.
    """

    factor: Observation
    latent: Normal

    @property
    def mean(self) -> Float[Array, "*batch"]:
        return _on_rows(_moments, self)[0]

    @property
    def variance(self) -> Float[Array, "*batch"]:
        return _on_rows(_moments, self)[1]

    def quantile(self, probability: Numbers) -> Float[Array, "*batch"]:
        """The least outcome whose distribution function reaches `probability`."""
        level = checked(probability, "probability", constraints.between(0.0, 1.0))
        return _on_rows(_quantile, self, cast(level, dtype_of(self)))

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Array:
        first, second = jax.random.split(key)
        f = self.latent.sample(first, shape)
        known = ~jnp.isnan(f)
        return trees.nan_unless(known, self.factor.draw(second, jnp.where(known, f, 0)))


@compiled
def _on_rows(query: Callable[..., Any], *arguments: Any) -> Any:
    """`query` with every leaf of its arguments broadcast and flattened."""
    shape = np.broadcast_shapes(*map(np.shape, jax.tree.leaves(arguments)))
    flat = jax.tree.map(lambda x: jnp.broadcast_to(x, shape).ravel(), arguments)
    proper = flat[0].latent.is_proper()
    return jax.tree.map(lambda x: x.reshape(shape), trees.nan_unless(proper, query(*flat)))


def _moments(new: Compound) -> tuple[Array, Array]:
    return new.factor.moments(new.latent)


def _quantile(new: Compound, level: Array) -> Array:
    centre, std = lax.stop_gradient((new.latent.mean, new.latent.std))
    eps = jnp.finfo(level.dtype).eps

    def outcome(position: Array) -> Array:
        return new.factor.outcome(centre + std * jnp.sinh(position))

    least, most = (outcome(jnp.full_like(level, end)) for end in (-jnp.inf, jnp.inf))

    def excess(y: Array) -> Array:
        inside = (y < most) & ((y > least) | new.factor.discrete)
        return jnp.where(inside, new.factor.observing(y).cdf(new.latent), y >= most) - level

    def search(excess: Callable[[Array], Array], _: Array) -> Array:
        def halve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            lower, width, _ = state
            # The bracket grows outwards from the middle, as far positions are seldom needed.
            nearest = jnp.clip(0, lower, lower + width)
            trial = jnp.clip(lower + width / 2, nearest - 2, nearest + 2)
            miss = excess(outcome(trial))
            lower, width = trees.select(
                miss < 0, (trial, lower + width - trial), (lower, trial - lower)
            )
            width = trees.nan_unless(~jnp.isnan(miss), width)
            step = (
                outcome(lower + width) - outcome(lower) + (lower == -_REACH) * new.factor.discrete
            )
            return lower, width, (width > eps**0.65) & (step > new.factor.discrete)

        start = (
            jnp.full_like(level, -_REACH),
            jnp.full_like(level, 2 * _REACH),
            (level > 0) & (level < 1),
        )
        lower, width, _ = lax.while_loop(
            lambda state: eqxi.unvmap_any(state[2].any()),
            lambda state: trees.select(state[2], halve(state), state),
            start,
        )
        # Where the search ran out of room, the end of it is no answer.
        inside = (lower > -_REACH) & (lower + width < _REACH - 1)
        return trees.nan_unless(
            inside | (outcome(lower) == outcome(lower + width)) | new.factor.discrete,
            outcome(lower + width),
        )

    if new.factor.discrete:
        found = search(lambda y: lax.stop_gradient(excess(y)), level)
    else:
        found = lax.custom_root(excess, level, search, lambda g, y: y / g(jnp.ones_like(y)))
    found = jnp.where(level == 0, least, jnp.where(level == 1, most, found))
    return trees.nan_unless((level >= 0) & (level <= 1), found)
