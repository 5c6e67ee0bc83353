"""Labels with any number of classes."""

import math
from collections.abc import Iterator
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ep_jax import constraints, trees
from ep_jax.compilation import compiled
from ep_jax.factors.base import (
    Factor,
    Power,
    Tilted,
    check_family,
    prepared,
    tilt_one,
    tilt_sites,
    trusted,
)
from ep_jax.factors.density import Density
from ep_jax.factors.nested import Nested
from ep_jax.factors.predictive import Levels
from ep_jax.factors.special import log_cdf
from ep_jax.families import Distribution, MultivariateNormal, MultivariateNormalSite
from ep_jax.families.multivariate_normal import multivariate, multivariate_site, vector_length
from ep_jax.families.normal import normal
from ep_jax.fields import Rule, field
from ep_jax.inputs import Numbers
from ep_jax.linalg import matmul, matvec, symmetric


class Multiclass(Factor):
    """The multinomial probit: the label is the `c` with the largest `f[c] + N(0, 1)`.

    Labels run from 0 to `classes − 1`, and each site sees a vector of `classes` values. Its
    moments come from an EP of its own at C³ a site, and a GP's sweep costs C·N³.

    >>> prior = ep.GP(ep.kernels.RBF(2.0, 4.0), [-3, -2, 0, 0.5, 2, 3], outputs=3)
    >>> post = ep.infer(prior, ep.factors.Multiclass([0, 0, 1, 1, 2, 2], classes=3))
    >>> print(post.factor.predictive(post.predict([0.0])).mean)
    [[0.161 0.704 0.134]]
    """

    y: Float[Array, "*n"] = field("data", constraint=constraints.count)
    classes: int = eqx.field(static=True, kw_only=True)

    log_concave: ClassVar[bool] = True
    contrasts: ClassVar[bool] = True

    def __init__(
        self, y: Numbers, *, classes: int, mask: Numbers = None, weight: Numbers = None
    ) -> None:
        self.y, self.classes = y, vector_length(classes, "Multiclass: classes")
        self.mask, self.weight = mask, weight

    def relations(self) -> Iterator[Rule]:
        yield Rule("y", f"a label from 0 to {self.classes - 1}", self.y < self.classes)

    @property
    def family(self) -> type[Distribution]:
        return MultivariateNormal

    def tilt(self, cavity: MultivariateNormal, power: Power) -> Tilted:
        return tilt_one(self, cavity, power)

    def tilt_each(self, cavities: MultivariateNormal, power: Power) -> Tilted:
        D = self._differences(cavities.mean)
        if self.classes == 2:
            # The two noises add up to that of one probit.
            D *= math.sqrt(0.5)
        covariance = symmetric(matmul(matmul(D, cavities.covariance), D.mT))
        tilted = Nested(multivariate(matvec(D, cavities.mean), covariance), power).tilt()
        assert isinstance(tilted.ratio, MultivariateNormalSite)
        site = multivariate_site(
            symmetric(matmul(matmul(D.mT, tilted.ratio.precision), D)),
            matvec(D.mT, tilted.ratio.precision_mean),
        )
        return trees.replace(tilted, matched=cavities * site, ratio=site)

    def log_density(self, f: Float[Array, " c"]) -> Float[Array, ""]:
        leads = trees.build(_Leads, leads=matvec(self._differences(f), f), mask=None, weight=None)
        tilted = leads.tilt(normal(jnp.zeros((), f.dtype), jnp.ones((), f.dtype)), 1.0)
        return trees.nan_unless(trusted(tilted), tilted.log_normalizer)

    def predictive(self, latent: MultivariateNormal, **per_row: Numbers) -> "Classes":
        self.for_new_rows(latent, [], **per_row)
        check_family(self, latent)
        return Classes(_probabilities(*prepared(Multiclass(0, classes=self.classes), latent)))

    def _differences(self, f: Float[Array, "... c"]) -> Float[Array, "... k c"]:
        """The matrices that take values like `f` to the label's lead over each other class."""
        if f.shape[-1:] != (self.classes,):
            raise ValueError(
                f"Multiclass has {self.classes} classes, but its sites see vectors of "
                f"{f.shape[-1]}. A GP needs outputs={self.classes}."
            )
        labels = jnp.arange(self.classes, dtype=f.dtype)
        y = jnp.broadcast_to(self.y, f.shape[:-1])[..., None, None]
        others = labels[:-1, None] + (labels[:-1, None] >= y)
        return (labels == y).astype(f.dtype) - (labels == others)


class _Leads(Density):
    """The chance that the label's value beats all others, given its own noise `f`."""

    leads: Float[Array, " k"] = field("data", rank=1)

    log_concave: ClassVar[bool] = True

    def log_density(self, f: Array) -> Float[Array, ""]:
        return log_cdf(self.leads + f).sum()

    def landmarks(self) -> Float[Array, " 1"]:
        return -self.leads.min(keepdims=True)


@compiled
def _probabilities(factor: Factor, latent: Distribution) -> Float[Array, "*batch c"]:
    def score(label: Array) -> Array:
        tilted = tilt_sites(factor.updated(y=label), latent, 1.0)
        return trees.nan_unless(trusted(tilted), tilted.log_normalizer)

    # Each class has its own approximation, and together they miss 1 by a little.
    scores = jax.lax.map(score, jnp.arange(*latent.event_shape, dtype=latent.mean.dtype))
    return jax.nn.softmax(jnp.moveaxis(scores, 0, -1))


class Classes(eqx.Module):
    """A label that is `c` with probability `mean[..., c]`.

    `mean` and `variance` are those of each class's indicator. `quantile` and `sample` give labels,
    as floats, so that those of a failed run can be NaN.
    """

    mean: Float[Array, "*batch c"]

    @property
    def probs(self) -> Float[Array, "*batch c"]:
        return self.mean

    @property
    def variance(self) -> Float[Array, "*batch c"]:
        return self.mean * (1 - self.mean)

    def quantile(self, probability: Numbers) -> Float[Array, "*batch"]:
        return Levels(self.mean).quantile(probability)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Array:
        return Levels(self.mean).sample(key, shape)
