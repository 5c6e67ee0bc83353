"""The algebra that every family shares."""

import abc
from typing import Any, ClassVar, Self, overload

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from ep_jax.fields import Declared
from ep_jax.inputs import Numbers


class Site(Declared):
    """An unnormalised member of a family. Its leaves are natural parameters, of any sign."""

    def __mul__(self, other: Self) -> Self:
        if type(other) is not type(self):
            return NotImplemented
        return jax.tree.map(jnp.add, self, other)

    def __truediv__(self, other: Self) -> Self:
        if type(other) is not type(self):
            return NotImplemented
        return jax.tree.map(jnp.subtract, self, other)

    def __pow__(self, power: ArrayLike) -> Self:
        if isinstance(power, int | float) and power == 1:
            return self
        return self.scaled(jnp.asarray(power))

    @abc.abstractmethod
    def scaled(self, power: Float[Array, "*batch"]) -> Self:
        """The site to a power: one number, or one for each member of the batch."""

    @abc.abstractmethod
    def log_value(self, x: Array) -> Float[Array, "*batch"]:
        """The logarithm of the site at `x`."""


class Distribution(Declared):
    """A normalised member of a family, batched over leading axes.

    A distribution times or over a site is a distribution, which `is_proper` may find improper.
    A distribution over a distribution is a site.
    """

    site: ClassVar[type[Site]]
    event_rank: ClassVar[int] = 0
    mean: eqx.AbstractVar[Array]
    variance: eqx.AbstractVar[Array]
    covariance: eqx.AbstractVar[Array]

    def __mul__(self, site: Site) -> Self:
        if not isinstance(site, self.site):
            return NotImplemented
        return self.times(site)

    __rmul__ = __mul__

    @overload
    def __truediv__(self, other: Site) -> Self: ...
    @overload
    def __truediv__(self, other: "Distribution") -> Site: ...
    def __truediv__(self, other: Any) -> Any:
        if type(other) is type(self):
            return self.over(other)
        return self.times(other**-1) if isinstance(other, self.site) else NotImplemented

    def gap(self, change: Site) -> Float[Array, "*batch"]:
        """How far multiplying by `change` moves the moments, free of scale and to first order.

        It is the larger of a mean's move in standard deviations and a variance's relative change.
        """
        rank = len(self.batch_shape)
        moves = [jnp.abs(leaf) for leaf in jax.tree.leaves(self.standardize(change))]
        moves = [x.max(axis=range(rank, x.ndim)) if x.ndim > rank else x for x in moves]
        return jax.tree.reduce(jnp.maximum, moves)

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one value."""
        return jnp.shape(self.mean)[jnp.ndim(self.mean) - self.event_rank :]

    @property
    @abc.abstractmethod
    def batch_shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def broadcast(self, batch_shape: tuple[int, ...]) -> Self:
        """The same distribution with every parameter written out to `batch_shape`."""

    @abc.abstractmethod
    def log_prob(self, x: Numbers) -> Float[Array, "*batch"]:
        """The log density at `x`."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Array:
        """Independent draws, with `shape` in front of the batch axes."""

    @abc.abstractmethod
    def times(self, site: Any) -> Self: ...

    @abc.abstractmethod
    def over(self, other: Any) -> Site: ...

    @abc.abstractmethod
    def neutral(self) -> Site:
        """The sites that change nothing, one for each member of the batch."""

    @abc.abstractmethod
    def is_proper(self) -> Bool[Array, "*batch"]: ...

    @abc.abstractmethod
    def least_precision(self) -> Float[Array, "*batch"]:
        """The precision in the direction where it is smallest."""

    @abc.abstractmethod
    def rounding(self) -> Float[Array, "*batch"]:
        """The `gap` that rounding the parameters amounts to."""

    @abc.abstractmethod
    def strength(self, site: Any) -> Float[Array, "*batch"]:
        """One standard deviation of this distribution, in units of the site's own length scale."""

    @abc.abstractmethod
    def standardize(self, site: Any) -> Site:
        """`site` as a function of the variable shifted and scaled to mean 0 and variance 1."""

    @abc.abstractmethod
    def unstandardize(self, site: Any) -> Site:
        """The inverse of `standardize`."""

    @abc.abstractmethod
    def coordinates(self) -> tuple[Float[Array, "k *batch"], Float[Array, "k *batch"]]:
        """The parameters on a scale where every value is proper, and the natural unit of each."""

    @abc.abstractmethod
    def at(self, coordinates: Float[Array, "k *batch"]) -> Self:
        """The member of the family that has these `coordinates`."""


def sample_shape(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, tuple | list) else (shape,)
