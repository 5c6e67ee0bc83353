"""What either factorisation yields. Nothing here carries a derivative."""

import abc

import equinox as eqx
from jaxtyping import Array, Float

from ep_jax.priors.dense.factorization import Factorization
from ep_jax.priors.outputs.blocks import ByFunction, ByPoint, Values, Whole


class Factored(eqx.Module):
    """`K` factored with the site precisions.

    Attributes:
        precision: the `T` that was factored.
        covariance: each point's block of `Σ`.
        kept: each point's block of `I − Σ T`, which takes its cavity's covariance to that.
        log_determinant: `log |I + K T|`.
        loss: the error, in units of rounding, that the method adds to each point's covariance.
    """

    precision: ByPoint
    covariance: ByPoint
    kept: ByPoint
    log_determinant: Float[Array, ""]
    loss: Float[Array, " n"]

    @abc.abstractmethod
    def moved(self, slope: Values) -> tuple[Values, Values]:
        """The move `Σ slope` of the mean, and the weights `a` with which that is `K a`."""

    @abc.abstractmethod
    def refined(self, K: ByFunction, slope: Values) -> tuple[Values, Values]:
        """`moved`, as accurately as `K` itself allows."""

    @abc.abstractmethod
    def between_points(self) -> Whole:
        """`Σ`, except in each point's own block."""

    @abc.abstractmethod
    def data_precision(self) -> ByFunction:
        """Each function's block of `W = T − T Σ T`."""

    @abc.abstractmethod
    def explained(
        self, left: Float[Array, "m c n"], right: Float[Array, "m c n"]
    ) -> Float[Array, "m c c"]:
        """`left[c]ᵀ W[c, d] right[d]` for each of the `m` pairs."""


def site_precision(known: Factorization) -> Float[Array, "... n"]:
    return known.sign * known.scale**2


def moved(known: Factorization, slope: Float[Array, " n"]) -> tuple[Array, Array]:
    """`Factored.moved` for sites on numbers."""
    offset = known.influence(slope)
    weights = known.kept * (slope - site_precision(known) * offset)
    return offset + weights * known.cavity_variance, weights
