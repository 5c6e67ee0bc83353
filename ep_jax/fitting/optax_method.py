"""A user's optax transformation as the method of a search."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from ep_jax import trees
from ep_jax.fitting.objective import Vector
from ep_jax.fitting.search import Decision, Method, Point

_MOST_HALVINGS = 12


class OptaxMethod(Method):
    """Every step is taken, and halved for as long as EP fails at its end.

    The optimiser sees `(prior, factor)` with free values, and `None` for all that is held.
    """

    optimizer: optax.GradientTransformation
    as_tree: Callable[[Vector], Any]

    patience: ClassVar[int] = 200
    least_gain: ClassVar[float] = 2e-4

    def init(self, x: Vector) -> tuple[Any, Array]:
        return self.optimizer.init(self.as_tree(x)), jnp.int32(0)

    def decide(
        self, now: Point, trial: Point, state: Any, value_fn: Callable[[Vector], Array]
    ) -> tuple[Decision, Any]:
        own, halvings = state
        gradient = self.as_tree(trial.gradient)
        updates, new = optax.with_extra_args_support(self.optimizer).update(
            gradient,
            own,
            self.as_tree(trial.x),
            value=trial.value,
            grad=gradient,
            value_fn=lambda tree: value_fn(_flat(tree, trial.x)),
        )
        accept = trial.usable
        x = jnp.where(accept, trial.x + _flat(updates, trial.x), (now.x + trial.x) / 2)
        halvings = jnp.where(accept, 0, halvings + 1)
        decision = Decision(accept, x, halvings > _MOST_HALVINGS, jnp.array(False))
        return decision, (trees.select(accept, new, own), halvings)


def _flat(tree: Any, like: Vector) -> Vector:
    return ravel_pytree(tree)[0].astype(like.dtype)
