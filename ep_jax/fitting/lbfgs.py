"""The default method: L-BFGS, with a line search that takes one trial at a time."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from ep_jax import trees
from ep_jax.fitting.objective import Vector
from ep_jax.fitting.search import NEGLIGIBLE, Decision, Method, Point
from ep_jax.linalg import matmul

# A step costs a run of EP, beside which a long memory is free.
_CURVATURE = optax.scale_by_lbfgs(memory_size=40)
# No bounded parameter moves by more than this in a step: a leap could land on a far plateau.
_REACH = 2.0
_MOST_TRIES = 12


class _Line(NamedTuple):
    """The search along `direction`, whose next trial is at `length` times it.

    Attributes:
        steepest: whether the memory was empty, so that the direction is the gradient's.
        shrinking: whether a trial on this line has been too long.
    """

    memory: Any
    direction: Vector
    length: Float[Array, ""]
    tries: Int[Array, ""]
    steepest: Bool[Array, ""]
    shrinking: Bool[Array, ""]
    cornered: Bool[Array, ""]


class LBFGS(Method):
    """A trial at which EP fails counts as too long. A line that fails empties the memory."""

    bounded: Bool[Array, " p"]

    patience: ClassVar[int] = 10
    least_gain: ClassVar[float] = 0.0

    def init(self, x: Vector) -> _Line:
        no, length = jnp.array(False), jnp.zeros((), x.dtype)
        return _Line(_CURVATURE.init(x), jnp.zeros_like(x), length, jnp.int32(0), no, no, no)

    def decide(
        self, now: Point, trial: Point, state: _Line, value_fn: Callable[[Vector], Array]
    ) -> tuple[Decision, _Line]:
        line, length = state, state.length
        before, after = matmul(now.gradient, line.direction), matmul(trial.gradient, line.direction)
        change = trial.value - now.value
        # Where rounding hides the decrease, the slope shows it (approximate Wolfe test).
        lower = (change <= 1e-4 * length * before) | (
            (change <= now.noise) & (after <= -0.8 * before)
        )
        lower &= trial.usable
        longest = self._longest(line.direction)
        extend = lower & (after < 0.9 * before) & ~line.shrinking & (length < 0.9 * longest)
        accept = lower & ~(extend & (line.tries < _MOST_TRIES))
        cornered = (after >= 0) & (-length * before <= NEGLIGIBLE)

        # The minimum of the parabola through both values and the first slope.
        shrink = jnp.clip(length * before / (2 * (length * before - change)), 0.1, 0.5)
        shrink = jnp.where(trial.usable, shrink, 0.25)
        same_line = line._replace(
            length=jnp.where(extend, jnp.minimum(4 * length, longest), shrink * length),
            tries=line.tries + 1,
            shrinking=~extend,
            cornered=line.cornered | cornered,
        )

        failed = ~accept & (line.tries >= _MOST_TRIES)
        base = trees.select(accept, trial, now)
        new_line = self._line_from(base, line.memory, forget=failed | ~(after > before))
        next_line = trees.select(accept | failed, new_line, same_line)
        x = base.x + next_line.length * next_line.direction
        # Both the curvature's estimate and the line just searched must leave little to gain.
        little_left = -matmul(base.gradient, new_line.direction) <= NEGLIGIBLE
        cornered = jnp.where(accept, little_left & ~new_line.steepest, same_line.cornered)
        return Decision(accept, x, failed & line.steepest, cornered), next_line

    def _line_from(self, base: Point, memory: Any, forget: Bool[Array, ""]) -> _Line:
        memory = trees.select(forget, _CURVATURE.init(base.x), memory)
        scaled, memory = _CURVATURE.update(base.gradient, memory, base.x)
        direction, no = -jnp.asarray(scaled), jnp.array(False)
        length = jnp.minimum(self._longest(direction), 1)
        return _Line(memory, direction, length, jnp.int32(0), forget, no, no)

    def _longest(self, direction: Vector) -> Float[Array, ""]:
        return _REACH / jnp.abs(jnp.where(self.bounded, direction, 0)).max(initial=0)
