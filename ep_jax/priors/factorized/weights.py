"""The prior on the weights, in the class that `q` will have."""

import jax.numpy as jnp

from ep_jax import trees
from ep_jax.families import MultivariateNormal, Normal
from ep_jax.families.partition import inverted, partition_of
from ep_jax.families.structured import BlockNormal, Independent, LowRankNormal, Structured
from ep_jax.priors.factorized.forms import Blocks, Form, LowRank

Weights = Normal | MultivariateNormal | Structured


def in_form(weights: Weights, form: Form) -> Structured:
    """The same distribution. Raises `ValueError` if the form cannot hold its correlations."""
    if isinstance(form, LowRank) and form.rank:
        return _low_rank(weights, min(form.rank, len(weights.mean)))
    if isinstance(form, Blocks):
        return _blocks(weights, form)
    if isinstance(weights, Normal) or len(weights.mean) == 1:
        return trees.build(Independent, mean=weights.mean, variances=weights.variance)
    raise _dropped(weights, "a diagonal structure")


def _blocks(weights: Weights, form: Blocks) -> BlockNormal:
    partition = partition_of(form.labels)
    if isinstance(weights, BlockNormal) and weights.partition == partition:
        return weights
    if isinstance(weights, Normal):
        entries = partition.diagonal(weights.variance)
    elif not partition.label.any():
        entries = weights.covariance.ravel()
    else:
        raise _dropped(weights, "blocks for these groups")
    return trees.build(BlockNormal, mean=weights.mean, entries=entries, partition=partition)


def _low_rank(weights: Weights, rank: int) -> LowRankNormal:
    size, identity = len(weights.mean), jnp.eye(rank, dtype=weights.mean.dtype)
    if isinstance(weights, LowRankNormal) and len(weights.core) <= rank:
        diagonal, held = weights.diagonal, len(weights.core)
        factor = jnp.pad(weights.factor, ((0, 0), (0, rank - held)))
        core = identity.at[:held, :held].set(weights.core)
    elif isinstance(weights, Normal):
        diagonal, factor = 1 / weights.variance, jnp.zeros((size, rank), identity.dtype)
        core = identity
    elif rank == size:
        diagonal, factor = 1 / weights.variance, identity
        core = inverted(weights.covariance)[0] - jnp.diag(diagonal)
    else:
        raise _dropped(weights, f"LowRank({rank})")
    return trees.build(
        LowRankNormal, mean=weights.mean, diagonal=diagonal, factor=factor, core=core
    )


def _dropped(weights: Weights, form: str) -> ValueError:
    return ValueError(
        f"Linear: weights is a {type(weights).__name__} with correlations that {form} would drop. "
        'Use the structure that made it or "full", or drop them yourself with '
        "weights=ep.Normal(q.mean, variance=q.variance)"
    )
