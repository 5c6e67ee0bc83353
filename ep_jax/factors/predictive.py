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
        return self._outcome(level > 1 - self.mean)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Array:
        full_shape = sample_shape(shape) + self.mean.shape
        return self._outcome(jax.random.bernoulli(key, self.mean, full_shape))

    def _outcome(self, flags: Array) -> Array:
        known = jnp.broadcast_to(~jnp.isnan(self.mean), flags.shape)
        return trees.nan_unless(known, flags.astype(self.mean.dtype))
