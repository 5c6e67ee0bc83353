"""What rounding lets a run resolve: when to stop asking for a smaller gap, and when to fail."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ep_jax.engine.problem import Iterate

LIMIT = 0.01
"""A run fails if rounding may have moved a site's moments by more than this gap."""
_MAGNIFICATION = 100


def error(iterate: Iterate) -> Float[Array, " n"]:
    """An estimate of the error, as a gap, that rounding leaves at each site."""
    marginals = iterate.conditioned.marginals
    # A mean that is merely rounded is no error. It becomes one as far as the site depends on it.
    dependence = jnp.minimum(marginals.strength(iterate.sites), 1)
    return iterate.conditioned.rounding + dependence * marginals.rounding()


def default_tolerance(dtype: jnp.dtype) -> float:
    return 1e-6 if dtype == jnp.float64 else 1e-5


def held(iterate: Iterate) -> Int[Array, ""]:
    """How many proposals a floor on the precisions has moved by more than their own error."""
    if iterate.free is None:
        return jnp.zeros((), jnp.int32)
    moved = iterate.conditioned.marginals.gap(iterate.proposals / iterate.free[0])
    return jnp.sum(moved > _tilting(iterate), dtype=jnp.int32)


def noise(iterate: Iterate, settled: Bool[ArrayLike, ""] = False) -> Float[Array, " n"]:
    """A bound on the gap that rounding alone can keep up at each site.

    A tilted density with a small, distant second mode magnifies the rounding of its cavity. That is
    allowed for only where the schedule has found the run `settled`.
    """
    now = iterate.conditioned
    usual = jnp.minimum(
        8 * (now.rounding + now.marginals.rounding()) + _tilting(iterate), 4 * LIMIT
    )
    return jnp.maximum(usual, jnp.minimum(_MAGNIFICATION * usual, LIMIT) * settled)


def _tilting(iterate: Iterate) -> Float[Array, " n"]:
    # A factor's own formulas may lose up to three digits, and a quadrature what it reports.
    eps = jnp.finfo(iterate.error.dtype).eps
    return 1000 * eps + jnp.minimum(iterate.error, 100 * eps**0.5)
