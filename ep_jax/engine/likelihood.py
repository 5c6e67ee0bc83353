"""One factor, or a tuple of them, laid over a prior's sites."""

import itertools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ep_jax import trees
from ep_jax.engine.step import propose
from ep_jax.factors.base import Factor, Power, Tilted, is_one, score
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
    name, fields = (
        type(factor).__name__,
        [field for field in factor.per_site() if field not in ("mask", "weight")],
    )
    if not fields:
        return f"{name}, whose fields are all shared, counts for {factor.size or 1}"
    return f"{name}'s {fields[0]} has {factor.size} rows"


def _rows(tree: Any, start: int, stop: int) -> Any:
    return jax.tree.map(lambda x: x[start:stop] if np.ndim(x) else x, tree)


class Likelihood(eqx.Module):
    """Factors that cover the sites in order. A site holds all the copies that its weight ties.

    Attributes:
        exponents: for each factor, the power that `tilt` raises it to.
        power: the share of each site that its cavity removes.
    """

    factors: tuple[Factor, ...]
    exponents: tuple[Power, ...]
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
        pairs = [factor.powers(_rows(power, *span)) for factor, *span in self._spans()]
        self.exponents, shares = zip(*pairs, strict=True)
        self.power = 1.0 if all(map(is_one, shares)) else self._joined(shares)

    def untied(self) -> "Likelihood":
        """With each weight as a power of its factor, for a pass that sees a row only once."""
        weights = [1.0 if factor.weight is None else factor.weight for factor in self.factors]
        return trees.replace(self, exponents=tuple(weights), power=1.0)

    def thinned(self, rows: Int[np.ndarray, " k"]) -> "Likelihood":
        """That of the sites `rows`, which rise."""

        def taken(power: Power, own: np.ndarray) -> Power:
            return trees.take(power, jnp.asarray(own)) if np.ndim(power) else power

        parts = []
        for (factor, start, stop), exponent in zip(self._spans(), self.exponents, strict=True):
            if len(own := rows[(rows >= start) & (rows < stop)] - start):
                parts.append((factor.take(jnp.asarray(own)), taken(exponent, own), len(own)))
        fields = dict(
            zip(("factors", "exponents", "counts"), zip(*parts, strict=True), strict=True)
        )
        return trees.replace(self, power=taken(self.power, rows), **fields)

    def scores(self, cavities: Distribution) -> Float[Array, " n"]:
        """Each row's log density under its cavity, whatever its weight and power."""
        tilted = trees.replace(self, exponents=(1.0,) * len(self.factors)).propose(cavities)[0]
        return trees.nan_unless(cavities.is_proper(), score(tilted))

    @property
    def size(self) -> int:
        return sum(self.counts)

    @property
    def log_concave(self) -> bool:
        return all(factor.log_concave for factor in self.factors)

    @property
    def hard(self) -> bool:
        return any(factor.hard for factor in self.factors)

    @property
    def stationary(self) -> bool:
        return all(factor.stationary for factor in self.factors)

    @property
    def contrasts(self) -> bool:
        return all(factor.contrasts for factor in self.factors)

    @property
    def mask(self) -> Bool[Array, " n"]:
        return self._joined([True if f.mask is None else f.mask != 0 for f in self.factors])

    @property
    def copies(self) -> Float[Array, " n"]:
        """How many times each row counts."""
        return self.mask * self._joined([1 if f.weight is None else f.weight for f in self.factors])

    def propose(self, cavities: Distribution) -> tuple[Tilted, Site]:
        """Every site's tilted moments, and the site that they propose."""
        parts = []
        for (factor, *span), exponent in zip(self._spans(), self.exponents, strict=True):
            own, share = _rows((cavities, self.power), *span)
            parts.append(propose(factor, own, exponent, share))
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)

    def propose_at(self, indices: Int[Array, " k"], cavities: Distribution) -> tuple[Tilted, Site]:
        """The same for the sites `indices`, whose `cavities` are given."""
        share = self.power if is_one(self.power) else trees.take(self.power, indices)
        chosen = None
        for (factor, start, _), exponent in zip(self._spans(), self.exponents, strict=True):
            rows = jnp.maximum(indices - start, 0)
            exponent = trees.take(exponent, rows) if np.ndim(exponent) else exponent
            part = propose(factor.take(rows), cavities, exponent, share)
            chosen = part if chosen is None else trees.select(indices >= start, part, chosen)
        assert chosen is not None
        return chosen

    def _joined(self, parts: Sequence[ArrayLike]) -> Array:
        """One value a site, from a part for each factor."""
        sized = zip(parts, self.counts, strict=True)
        return jnp.concatenate([jnp.broadcast_to(part, count) for part, count in sized])

    def _spans(self) -> list[tuple[Factor, int, int]]:
        edges = itertools.pairwise(itertools.accumulate(self.counts, initial=0))
        return [(factor, *span) for factor, span in zip(self.factors, edges, strict=True)]
