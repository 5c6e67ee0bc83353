"""The few columns that some sparse rows touch. Independent weights elsewhere keep their prior."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int

from ep_jax import trees
from ep_jax.families.structured import LowRankNormal, Structured
from ep_jax.rows import Design, Rows


class Touched(eqx.Module):
    """The whole model, and which of its columns the sweeps work on.

    Attributes:
        columns: as many as the design has entries. The number of columns pads them.
    """

    design: Rows
    prior: Structured
    columns: Int[Array, " m"]

    def expanded(self, q: Structured) -> Structured:
        """`q` of those columns, as one of all."""
        whole = _by_column(self.prior)
        own = {
            name: whole[name].at[self.columns].set(part, mode="drop")
            for name, part in _by_column(q).items()
        }
        return trees.replace(q, **own)


def narrowed(design: Design, prior: Structured) -> tuple[Design, Structured, Touched | None]:
    """The model on the touched columns if those are few. `prior` must have no correlations."""
    rank = len(prior.core) if isinstance(prior, LowRankNormal) else 0
    if not isinstance(design, Rows) or not rank < design.indices.size <= design.size // 2:
        return design, prior, None
    count = design.indices.size
    columns, places = jnp.unique(
        design.indices.ravel(), return_inverse=True, size=count, fill_value=design.size
    )
    narrow = trees.replace(design, indices=places.reshape(design.indices.shape), size=count)
    part = trees.replace(prior, **trees.take(_by_column(prior), columns))
    return narrow, part, Touched(design, prior, columns)


def _by_column(q: Structured) -> dict[str, Array]:
    return {name: x for name, x in q.arrays().items() if name != "core"}
