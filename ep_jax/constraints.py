"""The sets that a field's values may lie in, each with a map from the real line onto it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def _same(x: Array) -> Array:
    return x


@dataclasses.dataclass(frozen=True)
class Constraint:
    """A set of numbers.

    Attributes:
        description: completes the sentence "the value must be ...".
        contains: an elementwise test. It must work on NumPy and JAX arrays alike.
        example: a member, which stands in for data that is switched off.
        constrain: the map from the real line onto the set, which `fit` optimises through.
        unconstrain: its inverse, infinite on the boundary.
        ends: the arguments of `between`, if that made it.
    """

    description: str
    contains: Callable[[Any], Any]
    example: float
    constrain: Callable[[Array], Array] = _same
    unconstrain: Callable[[Array], Array] = _same
    ends: tuple[float, float] | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Lambdas cannot be pickled, so this module's constraints are pickled by name.
        names = [name for name, value in globals().items() if value is self]
        if self.ends is not None:
            return between, self.ends
        return names[0] if names else super().__reduce_ex__(protocol)


real = Constraint("finite", lambda x: (x > -math.inf) & (x < math.inf), 0.0)
positive = Constraint(
    "positive and finite", lambda x: (x > 0) & (x < math.inf), 1.0, jnp.exp, jnp.log
)
non_negative = Constraint(
    "zero or more, and finite", lambda x: (x >= 0) & (x < math.inf), 1.0, jnp.exp, jnp.log
)
count = Constraint(
    "a whole number from 0", lambda x: (x >= 0) & (x.round() == x) & (x < math.inf), 0.0
)
proportion = Constraint(
    "strictly between 0 and 1",
    lambda x: (x > 0) & (x < 1),
    0.5,
    jax.nn.sigmoid,
    jax.scipy.special.logit,
)
flag = Constraint("True or False", lambda x: (x == 0) | (x == 1), 1.0)
not_nan = Constraint("a number", lambda x: abs(x) <= math.inf, 1.0)
share = Constraint("above 0 and at most 1", lambda x: (x > 0) & (x <= 1), 1.0)
binary = Constraint("boolean, 0/1 or -1/+1", lambda x: (x == 0) | (abs(x) == 1), 1.0)
lower_bound = Constraint("a number or -inf", lambda x: x < math.inf, -math.inf)
upper_bound = Constraint("a number or +inf", lambda x: x > -math.inf, math.inf)


def _rises(x: Any) -> Any:
    xp = x.__array_namespace__()
    before = xp.concat([xp.full_like(x[..., :1], -math.inf), x[..., :-1]], axis=-1)
    return (x > before) & (x < math.inf)


rising = Constraint(
    "finite and strictly increasing",
    _rises,
    0.0,
    lambda free: jnp.cumsum(free.at[..., 1:].set(jnp.exp(free[..., 1:])), axis=-1),
    lambda x: jnp.concatenate([x[..., :1], jnp.log(jnp.diff(x))], axis=-1),
)
"""A vector whose entries rise."""


@functools.cache
def between(lower: float, upper: float) -> Constraint:
    """The closed interval. `fit` holds a value that starts on either end."""
    width = upper - lower
    return Constraint(
        f"between {lower:g} and {upper:g}",
        lambda x: (x >= lower) & (x <= upper),
        lower + width / 2,
        lambda free: lower + width * jax.nn.sigmoid(free),
        lambda x: jax.scipy.special.logit((x - lower) / width),
        (lower, upper),
    )
