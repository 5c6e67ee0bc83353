"""Moments by sampling, for a factor on a vector."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ep_jax import trees
from ep_jax.factors.base import Factor, Power, Tilted, is_one, tilt_one
from ep_jax.factors.gaussian import Gaussian
from ep_jax.factors.sampling import sampled
from ep_jax.families import Distribution, MultivariateNormal, Normal
from ep_jax.families.multivariate_normal import multivariate
from ep_jax.families.normal import normal, normal_site
from ep_jax.fields import Declaration, checked
from ep_jax.inputs import Numbers

SAMPLES = 2048


class MonteCarlo(Factor):
    """`factor` on a vector or a number, with moments from its `log_density` at quasi-random draws.

    The draws are fixed, and follow the tilted density wherever it is. A normal factor is exact. A
    run fails as "inaccurate" if a site's estimated error is above 5% of a standard deviation or of
    a variance. A site costs two to six passes of `samples` evaluations, plus `samples`·D².

    Args:
        factor: any factor that has a `log_density`. Its fields are attributes of this one.
        samples: the number of draws. Powers of two are spread most evenly.

    >>> def logistic(w, y, x):
    ...     return jax.nn.log_sigmoid(y * (x @ w))
    >>> rows = ep.factors.LogDensity(logistic, [1, -1, 1], x=[[1, 2], [1, -1], [1, 0]])
    >>> prior = ep.MultivariateNormal([0, 0], covariance=jnp.eye(2))
    >>> print(ep.infer(prior, ep.factors.MonteCarlo(rows)).mean.round(1))
    [0.3 0.8]
    """

    factor: Factor = eqx.field(kw_only=True)
    samples: int = eqx.field(static=True, kw_only=True)

    stationary: ClassVar[bool] = False

    def __init__(
        self,
        factor: Factor,
        samples: int = SAMPLES,
        *,
        mask: Numbers = None,
        weight: Numbers = None,
    ) -> None:
        check_log_density(factor, "MonteCarlo")
        if np.ndim(samples) or not (samples >= 1 and samples % 1 == 0):
            raise ValueError(
                f"MonteCarlo: samples must be a whole number above 0, but is {samples}"
            )
        factor = factor.factor if isinstance(factor, MonteCarlo) else factor
        self.mask, self.weight = _times(factor, "mask", mask), _times(factor, "weight", weight)
        self.factor = factor.updated(mask=self.mask, weight=self.weight)
        self.samples = int(samples)

    def __getattr__(self, name: str) -> Any:
        return inner_field(self, name)

    @property
    def log_concave(self) -> bool:
        return self.factor.log_concave

    @property
    def family(self) -> type[Distribution]:
        return family_of(self.factor)

    def declared(self) -> dict[str, Declaration]:
        return self.factor.declared()

    def arrays(self) -> dict[str, Any]:
        return self.factor.arrays()

    def stored(self, changes: dict[str, Any]) -> dict[str, Any]:
        return _holding(self.factor.updated(**changes))

    def cleaned(self) -> Self:
        return trees.replace(self, **_holding(self.factor.cleaned()))

    def traced(self, example: Float[np.ndarray, "*event"]) -> Self:
        return trees.replace(self, factor=self.factor.traced(example))

    def log_density(self, f: Array) -> Float[Array, ""]:
        return self.factor.log_density(f)

    def tilt(self, cavity: Normal | MultivariateNormal, power: Power) -> Tilted:
        return tilt_one(self, cavity, power)

    def tilt_each(self, cavities: Normal | MultivariateNormal, power: Power) -> Tilted:
        return by_sampling(self.factor, cavities, power, self.samples)

    def predictive(self, latent: Any, **per_row: Numbers) -> Any:
        return self.factor.predictive(latent, **per_row)


def by_sampling(
    factor: Factor, cavities: Normal | MultivariateNormal, power: Power, samples: int
) -> Tilted:
    """`factor.tilt_each`, from its `log_density` at the draws."""
    fields, event = factor.per_site(), cavities.event_shape
    shared, rows = (
        factor.updated(**dict.fromkeys(fields)),
        (fields, None if is_one(power) else power),
    )

    def log_factor(own: Any, f: Array) -> Array:
        shared, (row, exponent) = own
        value = log_density_of(shared.updated(**row), f.reshape(event))
        return value if exponent is None else exponent * value

    if isinstance(cavities, MultivariateNormal):
        return sampled(log_factor, shared, rows, cavities, samples)
    vectors = multivariate(cavities.mean[:, None], cavities.variance[:, None, None])
    found = jax.tree.map(jnp.ravel, sampled(log_factor, shared, rows, vectors, samples))
    matched, ratio = normal(*jax.tree.leaves(found.matched)), jax.tree.leaves(found.ratio)
    return trees.replace(found, matched=matched, ratio=normal_site(*ratio))


def log_density_of(factor: Factor, f: Array) -> Float[Array, ""]:
    """One site's `log_density`, which must be one number."""
    value = factor.log_density(f)
    if jnp.size(value) != 1:
        raise ValueError(
            f"{type(factor).__name__} acts on one number, but its sites see a vector of {f.size}. "
            "Give a log density of the whole vector, or use ep.LatentGaussian for a site a row."
        )
    return jnp.reshape(value, ()).astype(f.dtype)


def check_log_density(factor: Any, owner: str) -> None:
    if not isinstance(factor, Factor):
        raise TypeError(f"{owner}: factor must be one factor, but is {factor!r}")
    if type(factor).log_density is Factor.log_density:
        raise ValueError(f"{owner}: {type(factor).__name__} defines no log_density")


def family_of(factor: Factor) -> type[Distribution]:
    """A log density takes whatever its sites see. A `Gaussian`'s data say what that must be."""
    return (
        Distribution if factor.family is Normal and type(factor) is not Gaussian else factor.family
    )


def inner_field(wrapper: Factor, name: str) -> Any:
    """The declared field `name` of the factor inside `wrapper`."""
    inner = vars(wrapper).get("factor")
    if name.startswith("_") or not isinstance(inner, Factor):
        raise AttributeError(f"{type(wrapper).__name__} has no attribute {name!r}")
    return getattr(inner, name)


def _holding(factor: Factor) -> dict[str, Any]:
    """The wrapper's fields. It shows the engine its factor's mask and weight as its own."""
    return {"factor": factor, "mask": factor.mask, "weight": factor.weight}


def _times(factor: Factor, name: str, given: Numbers) -> Any:
    """The factor's own mask or weight, times one that the wrapper was given."""
    own = getattr(factor, name)
    if given is None:
        return own
    given = checked(given, f"MonteCarlo: {name}", factor.declared()[name].constraint)
    given = given[:, 0] if np.shape(given)[1:] == (1,) else given
    if factor.size is not None and np.shape(given) not in ((), (factor.size,)):
        wanted = f"one number, or one for each of {factor.size} sites"
        raise ValueError(f"MonteCarlo: {name} must be {wanted}, but has shape {np.shape(given)}")
    return given if own is None else own * given
