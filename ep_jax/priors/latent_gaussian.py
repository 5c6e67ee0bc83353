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
from ep_jax.priors.base import Prior, Structure
from ep_jax.priors.observed import as_combinations, seen_through, site_count
from ep_jax.rows import Design


class LatentGaussian(Prior):
    """A vector with the prior `N(mean, covariance)`, where site `i` sees coordinate `i`.

    `mean` is a number or a vector, and `covariance` may be singular. A sweep costs N³.

    With `observe`, an `ep.Rows` or a matrix, site `i` sees row `i`'s combination of the vector.
    A sweep is then cubic in the smaller of the numbers of sites and of coordinates.

    >>> prior = ep.LatentGaussian(0.0, covariance=[[1.0, 0.5], [0.5, 1.0]])
    >>> post = ep.infer(prior, ep.factors.Interval(0.0, jnp.inf))
    >>> print(f"{jnp.exp(post.log_evidence):.2f}")  # both are positive with probability 1/3
    0.33
    """

    mean: Float[Array, "*n"] = field("data", rank=None)
    covariance: Float[Array, "n n"] = field("data", rank=2)
    observe: Design | None = None

    def __init__(self, mean: Numbers, *, covariance: Numbers, observe: Any = None) -> None:
        self.observe = observe
        self.mean = mean
        self.covariance = covariance

    def reshaped(self) -> dict[str, Any]:
        shape = np.shape(self.covariance)
        if len(shape) != 2 or shape[0] != shape[1]:
            raise self.shape_error("covariance", "a square matrix")
        observe = as_combinations(self.observe, "LatentGaussian", shape[0])
        return {"mean": one_a_row(self, "mean", shape[0]), "observe": observe}

    def relations(self) -> Iterator[Rule]:
        return covariance_rules(self.covariance)

    @property
    def size(self) -> int:
        return site_count(self.observe, len(self.covariance))

    def prepare(self, size: int) -> Structure:
        mean = jnp.broadcast_to(self.mean, len(self.covariance))
        return seen_through(self.observe, mean, symmetric(self.covariance))


def one_a_row(prior: Prior, name: str, rows: int) -> Any:
    """The field `name` as a number, or as a vector with one entry for each of `rows`."""
    value = getattr(prior, name)
    if np.shape(value) not in ((), (rows,), (rows, 1)):
        raise prior.shape_error(name, f"one number, or one for each of {rows} rows")
    return value[:, 0] if np.ndim(value) == 2 else value
