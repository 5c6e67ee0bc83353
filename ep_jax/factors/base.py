"""What a factor is, and how its one-site `tilt` is run on many sites."""

import abc
import math
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ep_jax import constraints, trees
from ep_jax.compilation import compiled
from ep_jax.families import Distribution, Normal, Site
from ep_jax.fields import Declared, Rule, field, is_valid
from ep_jax.inputs import Numbers, cast, dtype_of

Power: TypeAlias = Float[Array, "..."] | float
"""The Python float 1.0 for ordinary EP, which selects closed forms, and otherwise an array."""


def is_one(power: Power) -> bool:
    return isinstance(power, int | float) and power == 1


class Tilted(eqx.Module):
    """The density `cavity × factor^power`, as far as EP needs it.

    Attributes:
        log_normalizer: the logarithm of its integral.
        matched: the member of the cavity's family that has its moments.
        ratio: `matched / cavity`. Optional: that quotient cancels for a weak site, so a factor
            that has a better formula gives it here.
        error: an estimate, as a gap, of what numerical integration left in the moments.
        doubtful: whether that is too much. A run that ends at such a site has failed.
    """

    log_normalizer: Float[Array, "*batch"]
    matched: Distribution
    ratio: Site | None = None
    error: Float[Array, "*batch"] | None = None
    doubtful: Bool[Array, "*batch"] | None = None

    @property
    def mean(self) -> Array:
        return self.matched.mean

    @property
    def variance(self) -> Array:
        return self.matched.variance


class Factor(Declared):
    """A likelihood or constraint. To write one, declare its fields and give `tilt`.

    Every factor takes `mask=`. False switches a site off exactly, and its data may then be NaN.
    Every factor takes `weight=` too. A weight of `w` is `w` tied copies of the site, so 2 is the
    row entered twice. A weight below 1 is a power of the factor, and 0 switches the site off.

    >>> class Exponential(ep.factors.Factor):
    ...     '''exp(y · f)'''
    ...     y: jax.Array = ep.field("data")
    ...     def tilt(self, cavity, power):
    ...         slope = power * self.y
    ...         mean = cavity.mean + slope * cavity.variance
    ...         matched = ep.Normal(mean, variance=cavity.variance)
    ...         return ep.Tilted(slope * (cavity.mean + mean) / 2, matched)
    >>> print(f"{ep.infer(ep.Normal(0.0, variance=2.0), Exponential([1, 2])).mean:.1f}")
    6.0
    """

    mask: Float[Array, "*n"] | None = field(
        "data", constraint=constraints.flag, default=None, kw_only=True
    )
    weight: Float[Array, "*n"] | None = field(
        "data", constraint=constraints.non_negative, default=None, kw_only=True
    )

    log_concave: ClassVar[bool] = False
    """A promise that spares quadrature its search for modes, and the default its caution."""
    hard: ClassVar[bool] = False
    """Whether it is a constraint, many of which can stall parallel steps."""
    stationary: ClassVar[bool] = True
    """Whether the moments are exactly the derivatives of the log normaliser in the cavity."""
    contrasts: ClassVar[bool] = False
    """A promise that a site's precision is `diag(p) − p pᵀ / Σp`, with `p ≥ 0`."""

    @abc.abstractmethod
    def tilt(self, cavity: Any, power: Power) -> Tilted:
        """The normaliser and moments of `cavity × factor^power`, written for one site."""

    def tilt_each(self, cavities: Any, power: Power) -> Tilted:
        """`tilt` along the first axis of the cavities, the per-site fields and an array `power`."""

        def one_site(rows: dict[str, Array], cavity: Distribution, exponent: Any) -> Tilted:
            tilted = self.updated(**rows).tilt(cavity, 1.0 if exponent is None else exponent)
            if jnp.ndim(tilted.log_normalizer):
                raise ValueError(
                    f"{type(self).__name__}.tilt must give one site's moments. Declare each field "
                    "that has one value a site with ep.field."
                )
            return tilted

        return jax.vmap(one_site)(self.per_site(), cavities, None if is_one(power) else power)

    def log_density(self, f: Array) -> Float[Array, ""]:
        """The logarithm of one site's factor at the latent value `f`, without its weight."""
        raise NotImplementedError(f"{type(self).__name__} defines no log_density")

    def traced(self, example: Float[np.ndarray, "*event"]) -> Self:
        """The factor as it stands now, for latent values like `example`. Called outside `jit`."""
        return self

    @property
    def family(self) -> type[Distribution]:
        """The family of the variable that one site sees."""
        return Normal

    def predictive(self, latent: Any, **per_row: Numbers) -> Any:
        """The distribution of new data, given the distribution of their latent values.

        Parameters that have one value a site are given anew, as keywords.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no predictive distribution")

    def log_predictive(self, latent: Distribution) -> Float[Array, "*batch"]:
        """The log density of each row's data under `latent`, and zero where it is masked."""
        if self.size is not None and self.size > 1 and latent.batch_shape == (self.size, 1):
            latent = jax.tree.map(lambda x: x[:, 0], latent.broadcast(latent.batch_shape))
        return _log_predictive(*prepared(self, latent))

    def for_new_rows(self, latent: Distribution, names: list[str], **per_row: Numbers) -> list[Any]:
        """The fields `names` for `predictive`: from `per_row` if there, else the shared value."""
        owner = f"{type(self).__name__}.predictive"
        for name in per_row.keys() - set(names):
            raise TypeError(f"{owner} takes no keyword {name!r}")
        for name in set(names) - per_row.keys():
            if name in self.per_site():
                raise ValueError(f"{owner} needs {name}= for the new rows, as it varies by site")
        declared = self.declared()
        # Data of the old rows could break a rule that ties them to the new ones, as y ≤ trials.
        old = (self.per_site().keys() | {"y"} & declared.keys()) - set(names)
        unused = {name: np.asarray(declared[name].constraint.example) for name in old}
        new = self.updated(**(unused | {"mask": None, "weight": None} | per_row))
        if per_row:
            Declared.__check_init__(new)
        new.batch_shape_with(latent)
        return [getattr(cast(new, dtype_of(latent)), name) for name in names]

    def parameters_for(self, latent: Distribution, data: Iterable[str], **per_row: Numbers) -> Self:
        """The factor for new rows, with no mask or weight. The caller replaces the `data`."""
        names = [name for name in self.arrays() if name not in (*data, "mask", "weight")]
        given = dict(zip(names, self.for_new_rows(latent, names, **per_row), strict=True))
        return self.updated(mask=None, weight=None, **given)

    def per_site(self) -> dict[str, Any]:
        """The fields that have one value a site."""
        ranks = self.declared()
        return {n: v for n, v in self.arrays().items() if np.ndim(v) > (ranks[n].rank or 0)}

    @property
    def size(self) -> int | None:
        """The number of sites, or `None` if every field is shared."""
        return next((len(value) for value in self.per_site().values()), None)

    def batch_shape_with(self, latent: Distribution) -> tuple[int, ...]:
        """The shape that the sites and `latent` broadcast to."""
        name, shape = type(self).__name__, latent.batch_shape
        if self.size is None:
            return shape
        if shape[-1:] not in ((), (self.size,)) and 1 not in (shape[-1], self.size):
            raise ValueError(f"{name} has {self.size} rows, but the latent values have {shape[-1]}")
        return np.broadcast_shapes(shape, (self.size,))

    def reshaped(self) -> dict[str, Any]:
        columns, sizes = {}, {}
        for name, value in self.per_site().items():
            rank = self.declared()[name].rank
            if not rank and value.shape[1:] == (1,):
                columns[name] = value[:, 0]
            elif value.ndim > (2 if rank is None else rank + 1):
                raise self.shape_error(name, "shared, or have one entry a site")
            sizes[name] = len(value)
        if len(set(sizes.values())) > 1:
            listing = ", ".join(f"{name} has {size}" for name, size in sizes.items())
            raise ValueError(f"{type(self).__name__}: the numbers of rows differ: {listing}")
        return columns

    def rules(self) -> Iterator[Rule]:
        for rule in super().rules():
            rank = np.ndim(rule.holds)
            per_site = rule.name in self.per_site() or (rank and self.arrays()[rule.name].ndim == 0)
            if self.mask is None or rule.name == "mask" or not per_site:
                yield rule
            else:
                off = (self.mask == 0).reshape((-1,) + (1,) * (rank - 1))
                yield rule._replace(holds=rule.holds | off)

    def take(self, indices: Int[Array, " k"]) -> Self:
        """The factor of the sites `indices`."""
        return self.updated(**trees.take(self.per_site(), indices))

    def cleaned(self) -> Self:
        """Masked rows overwritten with a valid one, or their NaN would reach the gradient.

        Rows with a weight of zero become masked ones.
        """
        mask, rows = self.mask, {}
        if self.weight is not None:
            mask = (self.weight != 0) * (jnp.ones_like(self.weight) if mask is None else mask)
            rows["weight"] = jnp.where(mask != 0, self.weight, 1)
        if mask is None:
            return self
        on = jnp.atleast_1d(mask != 0)
        for name, value in self.per_site().items():
            example = self.declared()[name].constraint.example
            stand_in = jnp.where(on.any(), trees.take(value, jnp.argmax(on)), example)
            rows.setdefault(name, trees.select(on, value, stand_in))
        return self.updated(**(rows | {"mask": mask}))

    def powers(self, power: Power) -> tuple[Power, Power]:
        """The exponent of the factor, and the share of its tied sites that the cavity removes."""
        if self.weight is None:
            return power, power
        return power * jnp.minimum(self.weight, 1), power / jnp.maximum(self.weight, 1)


def prepared(factor: Factor, latent: Distribution) -> tuple[Factor, Distribution]:
    """Both in the dtype of `latent`, ready to enter `jit`."""
    dtype = dtype_of(latent)
    example = np.zeros(latent.event_shape, dtype)
    return cast((factor.traced(example), latent), dtype)


def check_family(factor: Factor, latent: Distribution) -> None:
    if not isinstance(latent, factor.family):
        remedy = (
            "wrap a log density of the vector in MonteCarlo"
            if latent.event_shape
            else "a GP needs outputs="
        )
        raise ValueError(
            f"{type(factor).__name__} acts on a {factor.family.__name__}, "
            f"but its sites see a {type(latent).__name__}: {remedy}"
        )


def tilt_sites(factor: Factor, cavities: Distribution, power: Power) -> Tilted:
    """`factor.tilt` at every site, with every field filled in. The factor must be `cleaned`."""
    check_family(factor, cavities)
    shape = np.broadcast_shapes(factor.batch_shape_with(cavities), np.shape(power))
    rank, count = len(shape), math.prod(shape)

    def flat(x: Array, leading_axes: int) -> Array:
        event = x.shape[leading_axes:]
        return jnp.broadcast_to(x, shape + event).reshape(count, *event)

    factor = factor.updated(**{name: flat(x, 1) for name, x in factor.per_site().items()})
    cavities = jax.tree.map(lambda x: flat(x, rank), cavities.broadcast(shape))
    found = factor.tilt_each(
        cavities, power if is_one(power) else flat(jnp.asarray(power), np.ndim(power))
    )

    zeros = jnp.zeros_like(found.log_normalizer)
    untouched = Tilted(zeros, cavities, cavities.neutral(), zeros, jnp.zeros(count, bool))
    tilted = Tilted(
        found.log_normalizer,
        found.matched,
        found.matched / cavities if found.ratio is None else found.ratio,
        zeros if found.error is None else jax.lax.stop_gradient(found.error),
        untouched.doubtful if found.doubtful is None else found.doubtful,
    )
    if factor.mask is not None:
        tilted = trees.select(factor.mask != 0, tilted, untouched)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), tilted)


def tilt_one(factor: Factor, cavity: Distribution, power: Power) -> Tilted:
    """`tilt`, for a factor that writes `tilt_each` instead."""
    cavities = jax.tree.map(lambda x: jnp.asarray(x)[None], cavity)
    tilted = factor.tilt_each(cavities, power if is_one(power) else jnp.asarray(power)[None])
    return jax.tree.map(lambda x: x[0], tilted)


def trusted(tilted: Tilted) -> Bool[Array, "*batch"]:
    """Where a result of `tilt_sites` may be shown."""
    assert tilted.doubtful is not None
    return ~tilted.doubtful


def score(tilted: Tilted) -> Float[Array, "*batch"]:
    """The log normaliser where it may be shown. A vast one is right even if the moments are not."""
    value = tilted.log_normalizer
    assert tilted.error is not None
    rounded = tilted.error < 100 * jnp.finfo(value.dtype).eps * jnp.abs(value)
    return trees.nan_unless(trusted(tilted) | rounded, value)


@compiled
def _log_predictive(factor: Factor, latent: Distribution) -> Float[Array, "*batch"]:
    return trees.nan_unless(
        is_valid(factor), score(tilt_sites(factor.updated(weight=None).cleaned(), latent, 1.0))
    )
