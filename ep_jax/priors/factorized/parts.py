"""Each row's value as a sum of parts, whose weights `q` takes to be independent."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ep_jax import trees
from ep_jax.families.entries import scaled, stored
from ep_jax.families.partition import Split
from ep_jax.families.structured import BlockNormal, Independent, Structured
from ep_jax.rows import Design

Table = Float[Array, "n parts"]


class Belief(NamedTuple):
    """The prior times the messages, in the layout of the `Parts` that made it.

    Attributes:
        log_determinant: of the precision, over the prior's.
        conditioning: how many roundings the covariance may be off by.
    """

    precision: Any
    covariance: Any
    log_determinant: Float[Array, ""]
    conditioning: Float[Array, ""]


class Parts(eqx.Module):
    """The model that decides the variances. The means do not depend on it, given the sites."""

    @abc.abstractmethod
    def blank(self) -> Any:
        """Arrays in the shape of a covariance."""

    @abc.abstractmethod
    def variances(self, covariance: Any) -> Table:
        """Of every part. It is linear in the covariance."""

    @abc.abstractmethod
    def updated(self, gain: Any) -> Belief:
        """The prior with `gain` added to its precision."""

    @abc.abstractmethod
    def distribution(self, mean: Float[Array, " d"], belief: Belief) -> Structured:
        """`q` on the weights."""

    def belief(self, messages: Table) -> Belief:
        """Given the precision that each row sends to each of its parts."""
        # A part x of variance xᵀΣx adds λ x xᵀ, so the one map is the other's transpose.
        return self.updated(jax.linear_transpose(self.variances, self.blank())(messages)[0])

    def prior_variances(self) -> Table:
        return self.variances(self.updated(jax.tree.map(jnp.zeros_like, self.blank())).covariance)


class Singles(Parts):
    """Each weight by itself.

    Attributes:
        squares: of the design's entries.
    """

    squares: Design
    prior: Float[Array, " d"]

    def blank(self) -> Float[Array, " d"]:
        return self.prior

    def variances(self, covariance: Float[Array, " d"]) -> Table:
        return stored(scaled(self.squares, covariance))

    def updated(self, gain: Float[Array, " d"]) -> Belief:
        return independent(self.prior, gain)

    def distribution(self, mean: Float[Array, " d"], belief: Belief) -> Independent:
        return trees.build(Independent, mean=mean, variances=belief.covariance)


def independent(
    variance: Float[Array, " d"] | float,
    gain: Float[Array, " d"],
    size: Float[Array, " d"] | float = 1.0,
) -> Belief:
    """Scalars that each count as `size` of a dimension."""
    growth = variance * gain / size
    covariance = variance / jnp.where(growth > -1, 1 + growth, jnp.nan)
    log_determinant = jnp.sum(size * jnp.log1p(growth))
    return Belief(1 / covariance, covariance, log_determinant, jnp.zeros_like(log_determinant))


class Grouped(Parts):
    """The blocks of the prior, each in full.

    Attributes:
        precision: the prior's, in the layout of its covariance.
        log_determinant: of that covariance.
    """

    split: Split
    prior: BlockNormal
    precision: Float[Array, " e"]
    log_determinant: Float[Array, ""]

    def __init__(self, design: Design, prior: BlockNormal) -> None:
        self.split, self.prior = prior.partition.split(design), prior
        self.precision, self.log_determinant = prior.partition.inverted(prior.entries)

    def blank(self) -> Float[Array, " e"]:
        return self.precision

    def variances(self, covariance: Float[Array, " e"]) -> Table:
        return self.split.variances(covariance)

    def updated(self, gain: Float[Array, " e"]) -> Belief:
        partition, precision = self.prior.partition, self.precision + gain
        covariance, log_determinant = partition.inverted(precision)
        conditioning = partition.own(precision * covariance).max()
        return Belief(precision, covariance, log_determinant + self.log_determinant, conditioning)

    def distribution(self, mean: Float[Array, " d"], belief: Belief) -> BlockNormal:
        return trees.replace(self.prior, mean=mean, entries=belief.covariance)
