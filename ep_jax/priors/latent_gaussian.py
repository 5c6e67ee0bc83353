"""A normal vector with a given covariance."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ep_jax.families.multivariate_normal import covariance_rules
from ep_jax.fields import Rule, field
from ep_jax.inputs import Numbers
from ep_jax.linalg import symmetric
from ep_jax.priors.base import Prior
from ep_jax.priors.dense import Dense


class LatentGaussian(Prior):
    """A vector with the prior `N(mean, covariance)`, where site `i` sees coordinate `i`.

    `mean` is a number or a vector, and `covariance` may be singular. A sweep costs N³.

    >>> prior = ep.LatentGaussian(0.0, covariance=[[1.0, 0.5], [0.5, 1.0]])
    >>> post = ep.infer(prior, ep.factors.Interval(0.0, jnp.inf))
    >>> print(f"{jnp.exp(post.log_evidence):.2f}")  # both are positive with probability 1/3
    0.33
    """

    mean: Float[Array, "*n"] = field("data", rank=None)
    covariance: Float[Array, "n n"] = field("data", rank=2)

    def __init__(self, mean: Numbers, *, covariance: Numbers) -> None:
        self.mean = mean
        self.covariance = covariance

    def reshaped(self) -> dict[str, Any]:
        shape = np.shape(self.covariance)
        if len(shape) != 2 or shape[0] != shape[1]:
            raise self.shape_error("covariance", "a square matrix")
        return {"mean": one_a_row(self, "mean")}

    def relations(self) -> Iterator[Rule]:
        return covariance_rules(self.covariance)

    @property
    def size(self) -> int:
        return len(self.covariance)

    def prepare(self, size: int) -> Dense:
        return Dense(jnp.broadcast_to(self.mean, size), symmetric(self.covariance))


def one_a_row(prior: Prior, name: str) -> Any:
    """The field `name` as a number, or as a vector with one entry a site."""
    value = getattr(prior, name)
    if np.shape(value) not in ((), (prior.size,), (prior.size, 1)):
        raise prior.shape_error(name, f"one number, or one for each of {prior.size} rows")
    return value[:, 0] if np.ndim(value) == 2 else value
