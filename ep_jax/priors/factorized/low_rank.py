"""A diagonal plus rank k: one block for the directions that the design informs most, and singles.

Where the prior of the weights `w` is white, take an orthonormal `U` near the design's first k right
singular vectors. Then `f = Φ z + R w` with `z = Uᵀw`. The two terms are independent under the
prior, and their columns are orthogonal. `z` is one block, and the entries of `w` in `R w` are
singles. `R` is not sparse, so the singles see the design's own pattern, scaled to `R`'s norms.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax import trees
from ep_jax.families.entries import scaled, stored, storing
from ep_jax.families.orthonormal import orthonormal, remainder, used
from ep_jax.families.partition import inverted
from ep_jax.families.structured import LowRankNormal
from ep_jax.linalg import diagonal, matmul, symmetric
from ep_jax.priors.factorized.parts import Belief, Parts, Table, independent
from ep_jax.rows import Design

Pair = tuple[Float[Array, "k k"], Float[Array, " d"]]

# A fixed number of subspace iterations makes the basis, and so the evidence, a smooth function.
_ITERATIONS = 4
# The design does not see a direction if its entries cancel there to this many roundings.
_UNSEEN = 64
# A weight that lies in the basis still counts as this much of a dimension outside it.
_LEAST_SIZE = 1e-3


class Subspace(Parts):
    """Finding the basis costs k for each stored entry, plus (N + D)·k².

    Attributes:
        squares: what stands for the squared entries of `R`.
        sizes: the share of each weight that lies outside the basis. `R` has rank D − k.
        precision: of `z` under the prior.
    """

    prior: LowRankNormal
    basis: Float[Array, "d k"]
    features: Float[Array, "n k"]
    squares: Design
    sizes: Float[Array, " d"]
    precision: Float[Array, "k k"]

    def __init__(
        self,
        design: Design,
        prior: LowRankNormal,
        copies: Float[Array, " n"],
        start: Float[Array, "d k"],
    ) -> None:
        scale = lax.rsqrt(prior.diagonal)
        design, factor = scaled(design, scale), scale[:, None] * prior.factor
        totals = design.squared().transposed_times(copies)
        self.prior, self.basis = prior, _basis(design, copies, totals, factor, start)
        rest = remainder(design, self.basis)
        self.features = rest.features
        self.sizes = 1 - (1 - _LEAST_SIZE) * jnp.sum(self.basis**2, axis=1)

        shares = _ratio(rest.columns(copies), totals, 1) + jnp.finfo(scale.dtype).eps
        squares = stored(scaled(design.squared(), shares))
        rows = _ratio(rest.rows(), squares.sum(axis=1), 0)
        self.squares = storing(design, squares * rows[:, None])

        known, identity = matmul(self.basis.T, factor), jnp.eye(len(prior.core), dtype=scale.dtype)
        self.precision = identity + symmetric(matmul(matmul(known, prior.core), known.T))

    def blank(self) -> Pair:
        return self.precision, self.sizes

    def variances(self, covariance: Pair) -> Table:
        block = jnp.sum(matmul(self.features, covariance[0]) * self.features, 1, keepdims=True)
        return jnp.concatenate([block, stored(scaled(self.squares, covariance[1]))], axis=1)

    def updated(self, gain: Pair) -> Belief:
        singles, precision = independent(1.0, gain[1], self.sizes), self.precision + gain[0]
        covariance, log_determinant = inverted(precision)
        return Belief(
            (precision, singles.precision),
            (covariance, singles.covariance),
            log_determinant - inverted(self.precision)[1] + singles.log_determinant,
            diagonal(precision * covariance).max(),
        )

    def distribution(self, mean: Float[Array, " d"], belief: Belief) -> LowRankNormal:
        """The singles' distribution given `z`, times the block's distribution of `z`."""
        block, singles = belief.precision
        turned = lax.rsqrt(singles)[:, None] * self.basis
        Q, own = orthonormal(turned), self.prior.diagonal * singles
        R = matmul(Q.T, turned)
        core = symmetric(matmul(matmul(R, block), R.T)) - jnp.diag(used(Q).astype(Q.dtype))
        factor = jnp.sqrt(own)[:, None] * Q
        return trees.build(LowRankNormal, mean=mean, diagonal=own, factor=factor, core=core)


def random_start(size: int, rank: int) -> Float[Array, "d k"]:
    """For the subspace iteration: the same in both dtypes, and in the first columns at any rank."""
    return jax.random.normal(jax.random.key(0, impl="threefry2x32"), (rank, size), jnp.float32).T


def _ratio(part: Array, whole: Array, otherwise: float) -> Array:
    return jnp.where(whole > 0, part / jnp.where(whole > 0, whole, 1), otherwise)


def _basis(
    design: Design,
    copies: Float[Array, " n"],
    totals: Float[Array, " d"],
    factor: Float[Array, "d k"],
    start: Float[Array, "d k"],
) -> Float[Array, "d k"]:
    """The directions of the prior's `factor`, and in the room that is left those of the design."""
    size, rank = factor.shape
    if rank == size:
        return jnp.eye(size, dtype=factor.dtype)
    held = orthonormal(factor)
    taken, least = used(held), (_UNSEEN * jnp.finfo(factor.dtype).eps) ** 2

    def improve(_: int, basis: Array) -> Array:
        # Both sides are made orthonormal, or the singular values would be squared.
        features = design.times(basis)
        seen = matmul(copies, features**2) > least * matmul(totals, basis**2)
        left = copies[:, None] * orthonormal(features * (seen & ~taken), copies)
        right = jax.vmap(design.transposed_times, 1, 1)(left)
        return orthonormal(jnp.where(taken, held, jnp.roll(right, taken.sum(), axis=1)))

    start = start.astype(factor.dtype)
    start -= matmul(held, matmul(held.T, start))
    return lax.fori_loop(0, _ITERATIONS, improve, start)
