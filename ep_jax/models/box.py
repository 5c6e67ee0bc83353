"""The probability of a box or a polyhedron under a normal distribution."""

from typing import Any

import numpy as np

from ep_jax.factors import Interval
from ep_jax.infer import infer
from ep_jax.inputs import Numbers, as_floats
from ep_jax.posterior import Posterior
from ep_jax.priors.latent_gaussian import LatentGaussian


def box_probability(
    mean: Numbers,
    covariance: Numbers,
    lower: Numbers,
    upper: Numbers,
    *,
    observe: Any = None,
    mask: Numbers = None,
    **options: Any,
) -> Posterior:
    """`N(mean, covariance)` cut to `lower < x < upper`. A sweep costs D³.

    The posterior's `log_evidence` is the log probability of the box, and its `mean` and
    `covariance` are the truncated moments. They are exact for independent coordinates, and else
    EP's approximation, whose error grows with the correlations.

    Args:
        mean: a number or a vector.
        covariance: a matrix, which may be singular, or in one dimension a number.
        lower: a number, or one for each coordinate. It may be `-inf`.
        upper: likewise, and above `lower`. It may be `inf`.
        observe: a matrix or an `ep.Rows`. The region is then the polyhedron
            `lower < observe @ x < upper`, with one pair of bounds a row.
        mask: False switches a pair of bounds off.
        **options: as for `ep.infer`.

    >>> post = ep.models.box_probability(0.0, [[1.0, 0.5], [0.5, 1.0]], 0.0, jnp.inf)
    >>> print(f"{jnp.exp(post.log_evidence):.3f}", post.mean)  # exactly 1/3, and 0.898
    0.333 [0.897 0.897]
    """
    try:
        covariance = as_floats(covariance, "covariance")
        covariance = covariance if np.ndim(covariance) else [[covariance]]
        prior = LatentGaussian(mean, covariance=covariance, observe=observe)
        sides = "coordinates" if observe is None else "rows of observe"
        lower = _one_each(lower, "lower", prior.size, sides)
        factor = Interval(lower, _one_each(upper, "upper", prior.size, sides), mask=mask)
    except ValueError as error:
        reason = str(error).removeprefix("LatentGaussian: ").removeprefix("Interval: ")
        if "below upper" in reason:
            reason += ". A box with no width has the probability 0, and no moments"
        raise ValueError(f"box_probability: {reason}") from None
    return infer(prior, factor, **options)


def _one_each(bound: Numbers, name: str, size: int, sides: str) -> Any:
    value = as_floats(bound, name)
    if np.shape(value) not in ((), (size,), (size, 1)):
        raise ValueError(
            f"{name} must be one number, or one for each of the {size} {sides}, "
            f"but has shape {np.shape(value)}"
        )
    return value
