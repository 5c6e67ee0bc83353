"""One factor, or a tuple of them, laid over a prior's sites."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ep_jax import trees
from ep_jax.engine.step import propose
from ep_jax.factors.base import Factor, Power, Tilted, is_one
from ep_jax.families import Distribution, Site

Factors = Factor | tuple[Factor, ...]


def as_tuple(factors: Factors) -> tuple[Factor, ...]:
    parts = tuple(factors) if isinstance(factors, tuple | list) else (factors,)
    if not parts or not all(isinstance(part, Factor) for part in parts):
        raise TypeError(f"factor must be a factor or a tuple of factors, but is {factors!r}")
    return parts


def site_counts(factors: tuple[Factor, ...], total: int | None) -> list[int]:
    """How many sites each factor covers. One with no per-site field covers all if it is alone."""
    unsized = total if total is not None and len(factors) == 1 else 1
    counts = [unsized if factor.size is None else factor.size for factor in factors]
    if total is not None and sum(counts) != total:
        data = " and ".join(map(_rows_of, factors))
        raise ValueError(f"The prior has {total} sites, one a row, but {data}")
    if sum(counts) == 0:
        raise ValueError("There are no rows of data")
    return counts


def _rows_of(factor: Factor) -> str:
    name, fields = type(factor).__name__, [field for field in factor.per_site() if field != "mask"]
    if not fields:
        return f"{name}, whose fields are all shared, counts for {factor.size or 1}"
    return f"{name}'s {fields[0]} has {factor.size} rows"


class Likelihood(eqx.Module):
    """Factors that cover the sites in order, with the power of each site."""

    factors: tuple[Factor, ...]
    power: Power
    counts: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, factors: tuple[Factor, ...], power: Power, total: int | None) -> None:
        counts = site_counts(factors, total)
        if np.shape(power) not in ((), (sum(counts),)):
            raise ValueError(
                f"power must be one number or one a site, but has shape {np.shape(power)}"
            )
        self.factors = tuple(f.cleaned() for f, count in zip(factors, counts, strict=True) if count)
        self.counts = tuple(count for count in counts if count)
        self.power = power if is_one(power) else jnp.broadcast_to(power, self.size)

    @property
    def size(self) -> int:
        return sum(self.counts)

    @property
    def log_concave(self) -> bool:
        return all(factor.log_concave for factor in self.factors)

    @property
    def mask(self) -> Bool[Array, " n"]:
        return jnp.concatenate(
            [
                jnp.broadcast_to(True if factor.mask is None else factor.mask != 0, stop - start)
                for factor, start, stop in self._spans()
            ]
        )

    def propose(self, cavities: Distribution) -> tuple[Tilted, Site]:
        """Every site's tilted moments, and the site that they propose."""
        parts = []
        for factor, start, stop in self._spans():
            own, power = jax.tree.map(
                lambda x, rows=slice(start, stop): x if is_one(x) else x[rows],
                (cavities, self.power),
            )
            parts.append(propose(factor, own, power))
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)

    def propose_at(self, indices: Int[Array, " k"], cavities: Distribution) -> tuple[Tilted, Site]:
        """The same for the sites `indices`, whose `cavities` are given."""
        power = self.power if is_one(self.power) else trees.take(self.power, indices)
        chosen = None
        for factor, start, _ in self._spans():
            part = propose(factor.take(jnp.maximum(indices - start, 0)), cavities, power)
            chosen = part if chosen is None else trees.select(indices >= start, part, chosen)
        assert chosen is not None
        return chosen

    def _spans(self) -> list[tuple[Factor, int, int]]:
        edges = itertools.pairwise(itertools.accumulate(self.counts, initial=0))
        return [(factor, *span) for factor, span in zip(self.factors, edges, strict=True)]
