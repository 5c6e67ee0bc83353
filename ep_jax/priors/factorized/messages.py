"""The variances: Gaussian belief propagation between the rows and the parts' weights.

A site of precision `τ` sends each part the precision `λ = τ / (1 + α τ r)`, where `α` is the power
and `r` the cavity variance of the row's other parts. Those `r` are the unknowns. The map from one
round's to the next's is increasing, whatever the signs of the sites, so the rounds are monotone.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ep_jax import trees
from ep_jax.factors.base import Power
from ep_jax.priors.factorized.parts import Belief, Parts, Table
from ep_jax.priors.factorized.roots import Linear, as_root

# A few rounds are usual, but nearly noiseless data with as many rows as columns take very many.
_MOST_ROUNDS = 200_000
_MOST_MESSAGES = 10**9
_LEAST_ROUNDS = 1000


class Network(NamedTuple):
    """All that the variances depend on."""

    parts: Parts
    precision: Float[Array, " n"]
    power: Power


class Round(NamedTuple):
    """One round of messages.

    Attributes:
        removed: `α λ`, the precision that each part's cavity lacks.
        kept: each part's variance over that of its cavity.
        cavities: the variances of the parts' cavities.
    """

    belief: Belief
    removed: Table
    kept: Table
    cavities: Table

    @property
    def total(self) -> Float[Array, " n"]:
        """The variance of each site's cavity."""
        return self.cavities.sum(axis=1)

    @property
    def others(self) -> Table:
        """The next round's `r`."""
        return self.total[:, None] - self.cavities


def send(network: Network, others: Table) -> Round:
    """NaN where a message, `q` or a cavity is improper."""
    parts, precision, power = network
    share = 1 + (power * precision)[:, None] * others
    messages = precision[:, None] / jnp.where(share > 0, share, jnp.nan)
    belief = parts.belief(messages)
    variances, removed = parts.variances(belief.covariance), jnp.reshape(power, (-1, 1)) * messages
    # A message that holds all of a part's precision leaves only rounding, of either sign.
    kept, least = 1 - removed * variances, 4 * jnp.finfo(others.dtype).eps
    kept = jnp.where(kept > least, kept, jnp.where(kept > -least, least, jnp.nan))
    return Round(belief, removed, kept, variances / kept)


def log_determinant(network: Network, now: Round) -> Float[Array, ""]:
    """Bethe's estimate of `log |I + V Xᵀ T X|`. The solution makes it stationary in `λ`."""
    _, precision, power = network
    # `log(kept)` would lose the digits of a weak message.
    parts = jnp.log1p(now.removed * now.cavities).sum(axis=1)
    rows = (jnp.log1p(power * precision * now.total) - parts) / power
    return now.belief.log_determinant + rows.sum()


class _State(NamedTuple):
    others: Table
    belief: Belief
    change: Float[Array, ""]
    unsettled: Bool[Array, ""]
    rounds: Int[Array, ""]


def propagate(network: Network) -> tuple[Table, Belief, Float[Array, ""]]:
    """`r`, the last belief and the messages' relative error: infinite if they did not settle."""
    # From the prior's variances no message is ever stronger than at the end. Negative sites could
    # be improper there, so they start from zero, which finds a proper solution if there is one.
    variances, rising = network.parts.prior_variances(), (network.precision < 0).any()
    start = jnp.where(rising, 0, variances.sum(axis=1, keepdims=True) - variances)
    eps, most = float(jnp.finfo(start.dtype).eps), _limit(start)
    goal = max(1e-10, 8 * eps)

    def advance(state: _State) -> _State:
        now = send(network, state.others)
        change = jnp.abs(now.removed) * (now.others - state.others) * jnp.where(rising, 1, -1)
        # A change against the direction of the rounds is rounding.
        ahead, noise = change.max(), -change.min()
        unsettled = (ahead > jnp.maximum(goal, 4 * noise)) & ~jnp.isnan(now.total).any()
        return _State(
            now.others, now.belief, jnp.maximum(ahead, noise), unsettled, state.rounds + 1
        )

    def unfinished(state: _State) -> Array:
        # Sites that have run away are not worth the long wait.
        wild = (network.precision * state.others[:, 0]).max() * eps > 1
        return state.unsettled & (state.rounds < jnp.where(wild, min(_LEAST_ROUNDS, most), most))

    belief = trees.zeros_for(lambda: network.parts.belief(start))
    first = _State(start, belief, jnp.zeros((), start.dtype), jnp.array(True), jnp.int32(0))
    end = lax.while_loop(unfinished, advance, first)
    # The slower the rounds have been, the more changes like the last were still to come.
    error = end.change * (1 + end.rounds.astype(start.dtype) / 8)
    return end.others, end.belief, jnp.where(end.unsettled, jnp.inf, error)


def _limit(table: Table) -> int:
    return min(max(_MOST_MESSAGES // table.size, _LEAST_ROUNDS), _MOST_ROUNDS)


def moving(network: Network, others: Table) -> Table:
    """What `propagate` found, with its derivatives."""
    return as_root(network, others, others, equation=_residual, solve=_sum_of_rounds)


def _residual(network: Network, others: Table) -> Table:
    return others - send(network, others).others


def _sum_of_rounds(others: Table, product: Linear, right: Table) -> Table:
    """`(I − J)⁻¹` as a geometric series, which converges as the rounds did. NaN if it does not."""
    unit = others.max(axis=1, keepdims=True)
    unit = jnp.where(unit > 0, unit, 1)
    goal = float(jnp.finfo(unit.dtype).eps) ** 0.75

    def series(product: Linear, right: Table) -> Table:
        def add(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            term = state[0] - product(state[0])
            return term, state[1] + term, state[2] + 1

        def unfinished(state: tuple[Array, Array, Array]) -> Array:
            return jnp.abs(state[0]).max() > goal * jnp.abs(state[1]).max()

        end = lax.while_loop(
            lambda s: unfinished(s) & (s[2] < _limit(right)), add, (right, right, jnp.int32(0))
        )
        return trees.nan_unless(~unfinished(end), end[1])

    return unit * lax.custom_linear_solve(
        lambda x: product(unit * x) / unit, right / unit, series, series
    )
