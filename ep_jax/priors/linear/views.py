"""What a row makes of the weights: one number, or one for each of several outputs."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax import chunks, solvers
from ep_jax.factors.base import Power
from ep_jax.families import Distribution
from ep_jax.families.multivariate_normal import multivariate
from ep_jax.families.normal import normal
from ep_jax.linalg import diagonal, matmul, matvec, symmetric, with_diagonal
from ep_jax.priors.dense.structure import floored
from ep_jax.priors.subtraction import Seen, subtracted
from ep_jax.rows import Design

OverRows = Callable[[Float[Array, " n"]], Array]
Spread = Float[Array, "w w"]

_CHUNK_ENTRIES = 2**18


class View(eqx.Module):
    """An axis `w` runs over the D × C table of weights, flattened."""

    event: eqx.AbstractVar[tuple[int, ...]]

    def times(self, design: Design, x: Float[Array, "w ..."]) -> Float[Array, "n ..."]:
        if not self.event:
            return design.times(x)
        return design.times(x.reshape(design.shape[1], -1)).reshape(-1, *self.event, *x.shape[1:])

    @abc.abstractmethod
    def slopes(self, sites: Any, at: Array) -> Float[Array, "n *c"]:
        """The gradients of the log sites."""

    @abc.abstractmethod
    def total(self, total: OverRows, slopes: Float[Array, "n *c"]) -> Float[Array, " w"]:
        """The gradient in the weights, given that for one output."""

    @abc.abstractmethod
    def gram(self, gram: OverRows, precision: Array) -> Float[Array, "w w"]:
        """The sites' precision on the weights, given that for one output."""

    @abc.abstractmethod
    def marginals(self, design: Design, mean: Array, spread: Spread) -> Distribution:
        """The rows' values, with these means, for weights whose covariance has this root."""

    @abc.abstractmethod
    def seen(
        self, design: Design, base: Array, shift: Array, spread: Spread, sites: Any, power: Power
    ) -> Seen:
        """The marginals and cavities under `q`, whose weights have moved by `shift`."""

    @abc.abstractmethod
    def of_root(self, mean: Array, root: Float[Array, "k *c w"]) -> Distribution:
        """Values whose covariances are `root rootᵀ`."""

    @abc.abstractmethod
    def absorbed(self, root: Float[Array, "*c w"], precision: Array, slope: Array) -> Any:
        """For `N(0, I)` times a site on `root z`: the mean, and `A` of the root `I − rootᵀ A`."""


class Scalars(View):
    event: tuple[int, ...] = eqx.field(static=True, default=())

    def slopes(self, sites: Any, at: Array) -> Float[Array, " n"]:
        return sites.precision_mean - sites.precision * at

    def total(self, total: OverRows, slopes: Float[Array, " n"]) -> Float[Array, " w"]:
        return total(slopes)

    def gram(self, gram: OverRows, precision: Array) -> Float[Array, "w w"]:
        return gram(precision)

    def marginals(self, design: Design, mean: Array, spread: Spread) -> Distribution:
        return normal(mean, floored(design.squared_norms(spread)))

    def seen(
        self, design: Design, base: Array, shift: Array, spread: Spread, sites: Any, power: Power
    ) -> Seen:
        variance = design.variances(spread)
        slack = lax.stop_gradient(floored(variance) - variance)
        return subtracted(base, normal(design.times(shift), variance), slack, sites, power)

    def of_root(self, mean: Array, root: Float[Array, "k w"]) -> Distribution:
        return normal(mean, floored((root**2).sum(axis=1)))

    def absorbed(self, root: Float[Array, " w"], precision: Array, slope: Array) -> Any:
        # Potter's update of a square root.
        gain = 1 + precision * (root**2).sum()
        return slope / gain * root, precision / (gain + jnp.sqrt(gain)) * root


class Vectors(View):
    event: tuple[int, ...] = eqx.field(static=True)

    def slopes(self, sites: Any, at: Array) -> Float[Array, "n c"]:
        return sites.precision_mean - matvec(sites.precision, at)

    def total(self, total: OverRows, slopes: Float[Array, "n c"]) -> Float[Array, " w"]:
        return jax.vmap(total, in_axes=1, out_axes=1)(slopes).ravel()

    def gram(self, gram: OverRows, precision: Array) -> Float[Array, "w w"]:
        (c,) = self.event
        rows, columns = jnp.triu_indices(c)
        pairs = lax.map(gram, symmetric(precision)[:, rows, columns].T)
        number = jnp.zeros((c, c), int).at[rows, columns].set(jnp.arange(len(rows)))
        blocks = pairs[jnp.maximum(number, number.T)]
        return blocks.transpose(2, 0, 3, 1).reshape(c * pairs.shape[1], -1)

    def marginals(self, design: Design, mean: Array, spread: Spread) -> Distribution:
        def some(rows: tuple[Design, Array]) -> Distribution:
            return self.of_root(rows[1], self.times(rows[0], spread))

        most = max(_CHUNK_ENTRIES // (self.event[0] * len(spread)), 64)
        return chunks.in_chunks(some, (design, mean), most)

    def seen(
        self, design: Design, base: Array, shift: Array, spread: Spread, sites: Any, power: Power
    ) -> Seen:
        marginals = self.marginals(design, base + self.times(design, shift), spread)
        cavities = marginals * sites**-power
        # The subtraction loses digits as far as the site dominates.
        lost = jnp.abs(cavities.variance / marginals.variance - 1).max(axis=1)
        return Seen(marginals, cavities, 0.0, lax.stop_gradient(lost * marginals.rounding()))

    def of_root(self, mean: Array, root: Float[Array, "k c w"]) -> Distribution:
        covariance = symmetric(matmul(root, root.mT))
        return multivariate(mean, with_diagonal(covariance, floored(diagonal(covariance))))

    def absorbed(self, root: Float[Array, "c w"], precision: Array, slope: Array) -> Any:
        # With root = R Q for orthonormal rows Q, the site acts on Q z alone.
        R = solvers.cholesky(self.of_root(slope, root).covariance)
        identity = jnp.eye(len(R), dtype=R.dtype)
        L = solvers.cholesky(identity + matmul(R.T, matmul(precision, R)))
        V, W = solvers.solve_lower(jnp.stack([R, L]), identity)
        Q = matmul(V, root)
        mean = matmul(matmul(matmul(W, matmul(slope, R)), W), Q)
        return mean, matmul(matmul(V.T, identity - W.T), Q)
