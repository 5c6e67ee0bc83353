"""One site for each batch of rows."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Float, Int

from ep_jax import trees
from ep_jax.factors.base import Factor, Power, Tilted
from ep_jax.factors.density import Density
from ep_jax.factors.gaussian import Gaussian
from ep_jax.factors.monte_carlo import (
    SAMPLES,
    MonteCarlo,
    by_sampling,
    check_log_density,
    family_of,
    inner_field,
    log_density_of,
)
from ep_jax.factors.robust import Laplace
from ep_jax.families import Distribution, Normal
from ep_jax.fields import field
from ep_jax.inputs import Numbers, as_floats

# A larger group is summed in chunks of at most this many rows, of which the empty are skipped.
_CHUNK = 256
# The quadrature has room for a few hundred panels. It is told this many of the rows' landmarks,
# or of the kinks of `Laplace` rows, each of which needs an edge.
_MARKS, _KINKS = 32, 200


class Grouped(Density):
    """One site for each group of `factor`'s rows: their product, on a variable that they share.

    Fewer and larger sites take less memory, and come closer to the exact posterior. Moments are
    exact for `Gaussian` rows, and else by quadrature on a number and by `MonteCarlo` on a vector.
    Wrap either `factor` or this in `MonteCarlo` to set its `samples`.

    Args:
        factor: one with a `log_density`. A row's mask switches it off, and its weight is a power.
        groups: one label a row, such as integers or strings. Sites follow the sorted labels.
        mask, weight: of whole groups, one a site.

    >>> rows = ep.factors.Poisson([3, 5, 4, 0, 6])
    >>> post = ep.infer(ep.Normal(0.0, variance=4.0), ep.factors.Grouped(rows, list("aabba")))
    >>> print(post.sites.precision.shape, f"{post.mean:.2f}")
    (2,) 1.24
    """

    factor: Factor = eqx.field(kw_only=True)
    members: Int[Array, "groups most"] = eqx.field(kw_only=True, repr=False)
    group: Float[Array, "*n"] = field("data", kw_only=True, repr=False)
    on_vector: bool = eqx.field(static=True, kw_only=True, repr=False)

    def __init__(
        self, factor: Factor, groups: Any, *, mask: Numbers = None, weight: Numbers = None
    ) -> None:
        check_log_density(factor, "Grouped")
        self.members = jax.device_put(_members(groups, factor.size))
        self.group = as_floats(np.arange(len(self.members)), "Grouped: group")
        self.factor, self.on_vector = factor, False
        self.mask, self.weight = mask, weight

    def __getattr__(self, name: str) -> Any:
        return inner_field(self, name)

    @property
    def log_concave(self) -> bool:
        return self.factor.log_concave

    @property
    def stationary(self) -> bool:
        return self._samples() is None

    @property
    def family(self) -> type[Distribution]:
        return family_of(self.factor)

    def traced(self, example: Float[np.ndarray, "*event"]) -> Self:
        return trees.replace(self, factor=self.factor.traced(example), on_vector=example.ndim > 0)

    def cleaned(self) -> Self:
        """A group with no row left is masked."""
        own = trees.replace(self, factor=self.factor.cleaned())
        if own.factor.mask is not None:
            on = (own._weights(own._members()) > 0).any(axis=-1).astype(own.group.dtype)
            own = own.updated(mask=on if own.mask is None else on * own.mask)
        return super(Grouped, own).cleaned()

    def log_density(self, f: Array) -> Float[Array, ""]:
        def total(members: Int[Array, " m"]) -> Array:
            values, weights = self._each(members, lambda row: log_density_of(row, f))
            return jnp.sum(weights * jnp.where(weights > 0, values, 0))

        members = self._members()
        chunks = -(-len(members) // _CHUNK)
        if chunks == 1:
            return total(members)
        members = jnp.pad(members, (0, -len(members) % chunks), constant_values=-1)
        chunk = jax.checkpoint(  # pyright: ignore[reportPrivateImportUsage]
            lambda own: lax.cond(own[0] >= 0, total, lambda _: jnp.zeros((), f.dtype), own)
        )
        return lax.map(chunk, members.reshape(chunks, -1)).sum()

    def landmarks(self) -> Float[Array, " k"]:
        """The median and the extremes of each of the rows' landmarks, and more of their first."""
        describe = (
            type(self.factor).landmarks if isinstance(self.factor, Density) else Density.landmarks
        )
        marks, weights = self._each(self._members(), describe)
        marks = jnp.sort(jnp.where(weights[:, None] > 0, marks, jnp.inf), axis=0)
        last = jnp.maximum((weights > 0).sum() - 1, 0)
        if isinstance(self.factor, Laplace):
            count = min(len(marks), _KINKS)
            more = jnp.clip((last + 1) // 2 - count // 2 + np.arange(count), 0, last)
        else:
            count = min(len(marks), _MARKS)
            more = np.arange(count) * (last + 1) // count
        return jnp.append(marks[jnp.stack([last // 2, 0, last])], marks[more, 0])

    def has_closed_form(self, power: Power) -> bool:
        return type(self.factor) is Gaussian

    def closed_form(self, cavity: Any, power: Power) -> Tilted:
        # Normal rows are one row at their weighted mean, times a constant.
        (y, variance), weights = self._each(self._members(), lambda row: (row.y, row.variance))
        weights = jnp.where(weights.any(), weights, 1)
        precision = weights / variance
        mean = (trees.leading(precision, y) * y).sum(axis=0) / precision.sum()
        pooled = self.factor.updated(y=mean, variance=1 / precision.sum(), mask=None, weight=None)
        squares = jnp.square(y - mean).reshape(len(y), -1).sum(axis=1)
        scales = jnp.sum(weights * jnp.log(2 * math.pi * variance))
        constant = -(jnp.sum(precision * squares) + mean.size * scales) / 2
        tilted = pooled.tilt(cavity, power)
        log_normalizer = tilted.log_normalizer + power * (constant - pooled.log_density(mean))
        return trees.replace(tilted, log_normalizer=log_normalizer)

    def tilt_each(self, cavities: Any, power: Power) -> Tilted:
        samples = trees.replace(self, on_vector=not isinstance(cavities, Normal))._samples()
        if samples is None:
            return Density.tilt_each(self, cavities, power)
        return by_sampling(self, cavities, power, samples)

    def predictive(self, latent: Any, **per_row: Numbers) -> Any:
        return self.factor.predictive(latent, **per_row)

    def _samples(self) -> int | None:
        """The number of draws, or `None` where no sampling is needed."""
        if isinstance(self.factor, MonteCarlo):
            return self.factor.samples
        return SAMPLES if self.on_vector and not self.has_closed_form(1.0) else None

    def _members(self) -> Int[Array, "*n most"]:
        return trees.take(self.members, self.group.astype(jnp.int32))

    def _weights(self, members: Int[Array, "... m"]) -> Float[Array, "... m"]:
        """Each row's power in its group's product, which is zero for padding."""
        weights = (members >= 0).astype(self.group.dtype)
        for own in (self.factor.mask, self.factor.weight):
            if own is not None:
                weights *= trees.take(own, jnp.maximum(members, 0)) if jnp.ndim(own) else own
        return weights

    def _each(self, members: Int[Array, " m"], fn: Any) -> tuple[Any, Float[Array, " m"]]:
        """`fn` of each row's factor, and the weights. A row that is on stands in for the rest."""
        weights = self._weights(members)
        rows = jnp.where(weights > 0, members, jnp.maximum(members[jnp.argmax(weights)], 0))
        return jax.vmap(lambda row: fn(self.factor.take(row)))(rows), weights


def _members(groups: Any, size: int | None) -> np.ndarray:
    """A line of row numbers for each label, padded with -1."""
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(groups)):
        raise ValueError("Grouped: groups fixes the number of sites, so it cannot be traced")
    labels = np.asarray(groups)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1 or not labels.size or size not in (None, len(labels)):
        wanted = "one label a row" if size is None else f"one label for each of {size} rows"
        raise ValueError(f"Grouped: groups must be {wanted}, but has shape {labels.shape}")
    missing = [_is_missing(x) for x in labels] if labels.dtype == object else labels != labels
    if np.any(missing):
        raise ValueError(f"Grouped: groups must be labels, but row {np.argmax(missing)} has none")
    try:
        _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    except TypeError as error:
        raise ValueError(f"Grouped: groups must be labels of one kind: {error}") from None
    members = np.full((len(counts), counts.max()), -1, np.int32)
    members[np.arange(counts.max()) < counts[:, None]] = np.argsort(codes, kind="stable")
    return members


def _is_missing(label: Any) -> bool:
    # pandas' NA has no truth value.
    return label is None or type(label).__name__ == "NAType" or bool(label != label)
