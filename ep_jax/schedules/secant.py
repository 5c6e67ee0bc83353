"""Limited-memory BFGS for many small problems at once, one at each site."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ep_jax import trees
from ep_jax.families import Site
from ep_jax.families.quadratic import inner

_MEMORY = 4


class Secants(NamedTuple):
    """Each site's latest steps and the falls of its gradient along them, the newest first.

    Attributes:
        weights: one over their inner products, and zero where a slot is empty.
        scale: the inverse curvature that is assumed in all other directions.
    """

    steps: Site
    falls: Site
    weights: Float[Array, "memory n"]
    scale: Float[Array, " n"]

    @classmethod
    def empty(cls, neutral: Site) -> Self:
        zeros = inner(neutral, neutral)
        steps, weights = jax.tree.map(lambda x: jnp.stack([x] * _MEMORY), (neutral, zeros))
        return cls(steps, steps, weights, zeros + 1)

    def add(self, step: Site, fall: Site, wanted: Bool[Array, " n"]) -> "Secants":
        """The memory with one more pair, at the sites where it is `wanted` and shows curvature."""
        bend = inner(step, fall)
        wanted &= bend > 0

        def push(slots: Array, new: Array) -> Array:
            pushed = jnp.concatenate([new[None], slots[:-1]])
            return jnp.where(trees.leading(wanted, new), pushed, slots)

        steps, falls, weights = jax.tree.map(push, self[:3], (step, fall, 1 / bend))
        scale = jnp.where(wanted, bend / inner(fall, fall), self.scale)
        return Secants(steps, falls, weights, scale)

    def forget(self, where: Bool[Array, " n"]) -> "Secants":
        return self._replace(
            weights=jnp.where(where, 0, self.weights), scale=jnp.where(where, 1, self.scale)
        )

    def times(self, gradient: Site) -> Site:
        """The inverse Hessian's product, by the two-loop recursion (Nocedal, 1980)."""

        def back(rest: Site, slot: tuple[Site, Site, Array]) -> tuple[Site, Array]:
            step, fall, weight = slot
            share = weight * inner(step, rest)
            return rest / fall**share, share

        def forth(total: Site, slot: tuple[Site, Site, Array, Array]) -> tuple[Site, None]:
            step, fall, weight, share = slot
            return total * step ** (share - weight * inner(fall, total)), None

        rest, shares = lax.scan(back, gradient, self[:3])
        return lax.scan(forth, rest**self.scale, (*self[:3], shares), reverse=True)[0]
