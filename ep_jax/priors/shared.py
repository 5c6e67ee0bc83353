"""One variable that every site sees whole. A sweep costs N."""

from collections.abc import Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ep_jax import trees
from ep_jax.factors.base import Power, is_one
from ep_jax.families import Distribution, Site
from ep_jax.fields import Rule
from ep_jax.priors.base import Conditioned, Prior, Structure, Surrogate, Tracker


class Shared(Prior):
    """What a distribution becomes when it is used as a prior."""

    variable: Distribution

    def relations(self) -> Iterator[Rule]:
        yield Rule(
            "variable", "proper, with a covariance that is not singular", self.variable.is_proper()
        )

    @property
    def size(self) -> None:
        return None

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.variable.event_shape

    def prepare(self, size: int) -> "SharedStructure":
        if self.variable.batch_shape:
            raise ValueError(
                f"The prior is a batch of distributions, of shape {self.variable.batch_shape}. "
                "Use jax.vmap for separate problems, or ep.LatentGaussian for a site a coordinate."
            )
        return SharedStructure(self.variable, size)


def _product(sites: Site) -> Site:
    return jax.tree.map(lambda x: x.sum(axis=0), sites)


def _others(x: Float[Array, "n ..."]) -> Float[Array, "n ..."]:
    """The sum of all rows but each. The largest is kept apart, as it might swallow the rest."""
    rows = jax.lax.broadcasted_iota(jnp.int32, x.shape, 0)
    largest = rows == jnp.argmax(jnp.abs(x), axis=0)
    rest = jnp.where(largest, 0, x).sum(axis=0)
    return jnp.where(largest, rest, rest - x + jnp.where(largest, x, 0).sum(axis=0))


class SharedStructure(Structure, Surrogate):
    """Conditioning is so cheap that the structure is its own surrogate."""

    prior: Distribution
    size: int = eqx.field(static=True)

    costly: ClassVar[bool] = False

    def marginals(self) -> Distribution:
        return self.prior.broadcast((self.size,))

    def factorize(self, sites: Site) -> None:
        return None

    def cavities(self, sites: Site, marginals: Any, power: Power) -> Distribution:
        others = jax.tree.map(_others, sites)
        return self.marginals() * (others if is_one(power) else others * sites ** (1 - power))

    def condition(self, sites: Site, power: Power, factorization: None) -> Conditioned:
        q = self.distribution(sites, factorization)
        marginals = q.broadcast((self.size,))
        log_share = self.prior.log_prob(q.mean) - q.log_prob(q.mean)
        rounding = jnp.zeros(self.size, log_share.dtype)
        return Conditioned(q, marginals, self.cavities(sites, None, power), log_share, rounding)

    def distribution(self, sites: Site, factorization: None) -> Distribution:
        return self.prior * _product(sites)

    def evidence_tangent(
        self, tangent: "SharedStructure", sites: Site, factorization: None
    ) -> Float[Array, ""]:
        # ∫ prior × sites = prior(μ) sites(μ) / q(μ) at any μ, which may therefore stand still.
        point = self.distribution(sites, None).mean

        def log_share(own: SharedStructure) -> Array:
            return own.prior.log_prob(point) - own.distribution(sites, None).log_prob(point)

        return eqx.filter_jvp(log_share, (self,), (tangent,))[1]

    def joint_gap(self, conditioned: Conditioned, change: Site) -> Float[Array, ""]:
        return conditioned.variable.gap(_product(change))

    def tracker(self, at: tuple[Site, Conditioned, None] | None) -> "SharedTracker":
        if at is None:
            return SharedTracker(self.prior, self.marginals(), self.prior.neutral())
        return SharedTracker(at[1].variable, at[1].cavities, self.prior.neutral())

    def response(self, sites: Site, conditioned: Conditioned, factorization: None) -> Surrogate:
        return self

    def sketch(self) -> Surrogate:
        return self


class SharedTracker(Tracker):
    """`q` and the cavities as they were at the start, and the product of the changes since."""

    first_q: Distribution
    first_cavities: Distribution
    changes: Site

    def cavities(self, indices: Int[Array, " k"]) -> Distribution:
        return trees.take(self.first_cavities, indices) * self.changes

    def admits(self, indices: Int[Array, " k"], change: Site) -> Bool[Array, ""]:
        return (self.first_q * self.absorb(indices, change).changes).is_proper()

    def absorb(self, indices: Int[Array, " k"], change: Site) -> "SharedTracker":
        return trees.replace(self, changes=self.changes * _product(change))

    def restrict(self, indices: Int[Array, " k"]) -> "SharedTracker":
        return trees.replace(self, first_cavities=trees.take(self.first_cavities, indices))
