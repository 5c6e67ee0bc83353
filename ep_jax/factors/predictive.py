"""Distributions of new data that are not among the families."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import constraints, trees
from ep_jax.families.base import sample_shape
from ep_jax.fields import checked
from ep_jax.inputs import Numbers


class Bernoulli(eqx.Module):
    """An outcome that is 1 with probability `mean`, and otherwise 0.

    Outcomes are floats, so that those of a failed run can be NaN.
    """

    mean: Float[Array, "*batch"]

    @property
    def variance(self) -> Float[Array, "*batch"]:
        return self.mean * (1 - self.mean)

    def quantile(self, probability: Numbers) -> Float[Array, "*batch"]:
        level = checked(probability, "probability", constraints.between(0.0, 1.0))
        return _outcome(level > 1 - self.mean, self.mean)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Array:
        full_shape = sample_shape(shape) + self.mean.shape
        return _outcome(jax.random.bernoulli(key, self.mean, full_shape), self.mean)


class Levels(eqx.Module):
    """An outcome that is `k` with probability `probs[..., k]`. Outcomes are floats."""

    probs: Float[Array, "*batch k"]

    @property
    def mean(self) -> Float[Array, "*batch"]:
        return (self.probs * jnp.arange(self.probs.shape[-1])).sum(axis=-1)

    @property
    def variance(self) -> Float[Array, "*batch"]:
        distances = jnp.arange(self.probs.shape[-1]) - self.mean[..., None]
        return (self.probs * distances**2).sum(axis=-1)

    def quantile(self, probability: Numbers) -> Float[Array, "*batch"]:
        level = checked(probability, "probability", constraints.between(0.0, 1.0))
        passed = jnp.cumsum(self.probs, axis=-1)[..., :-1] < jnp.asarray(level)[..., None]
        return _outcome(passed.sum(axis=-1), self.mean)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Array:
        full_shape = sample_shape(shape) + self.probs.shape[:-1]
        return self.quantile(jax.random.uniform(key, full_shape, self.probs.dtype))


def _outcome(values: Array, mean: Array) -> Array:
    known = jnp.broadcast_to(~jnp.isnan(mean), values.shape)
    return trees.nan_unless(known, values.astype(mean.dtype))
