"""The function that `fit` minimises, and the derivative of its minimum."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from ep_jax import arguments, constraints, trees
from ep_jax.constraints import Constraint
from ep_jax.engine import implicit
from ep_jax.engine.problem import Problem
from ep_jax.engine.result import Options, Result
from ep_jax.engine.schedule import OnePass
from ep_jax.engine.solve import all_valid, differentiable, evidence, run
from ep_jax.families import Site
from ep_jax.inputs import dtype_of

Vector = Float[Array, " p"]


class Objective(eqx.Module):
    """Minus the log evidence and log prior, as a function of the vector of free parameters.

    Attributes:
        model: the prior and the factor, which hold the starting values.
        learned: the place of each learned leaf, with its constraint.
    """

    model: tuple[Any, Any]
    options: Options
    log_prior: Callable[..., Array] | None
    learned: tuple[tuple[int, Constraint], ...] = eqx.field(static=True)

    def start(self) -> Vector:
        """Zero stands in for a value on a boundary, which is held."""
        given = jax.tree.leaves(self.model)
        free = self.flat([c.unconstrain(given[place]) for place, c in self.learned])
        return jnp.where(jnp.isfinite(free), free, 0)

    def bounded(self) -> Bool[Array, " p"]:
        """Which entries pass through a constraint. One unit of those is a large change."""
        given = jax.tree.leaves(self.model)
        flags = [jnp.full_like(given[i], c is not constraints.real) for i, c in self.learned]
        return self.flat(flags) != 0

    def as_tree(self, x: Vector) -> tuple[Any, Any]:
        """`x` in the shape of the model, with `None` for every leaf that is held."""
        blank = dict.fromkeys(range(len(jax.tree.leaves(self.model))))
        return trees.put(self.model, blank | self._split(x))

    def values(self, x: Vector) -> dict[int, Array]:
        """The learned leaves at `x`, by their place."""
        given, free, values = jax.tree.leaves(self.model), self._split(x), {}
        for place, constraint in self.learned:
            moves = jnp.isfinite(constraint.unconstrain(jax.lax.stop_gradient(given[place])))
            values[place] = jnp.where(moves, constraint.constrain(free[place]), given[place])
        return values

    def first_sites(self) -> Site:
        return self.problem(self.start())[0].given_sites(self.options.init, "init")

    def __call__(
        self, x: Vector, sites: Site, budget: Array | None = None
    ) -> tuple[Float[Array, ""], Result]:
        """Run EP from `sites`. The value has its gradient, and is NaN if the run fails."""
        problem, valid = self.problem(x)
        options = self.options._replace(progress=False, budget=budget)
        if isinstance(options.schedule, OnePass):
            result = run(problem, options, valid)
            log_evidence = result.log_evidence
        else:
            result = run(problem, options._replace(init=sites), valid)
            log_evidence = evidence(problem, result)
        return trees.nan_unless(result.status.ok, -log_evidence - self.log_prior_at(x)), result

    def result(self, x: Vector, found: Result) -> Result:
        """`found`, which is the run at `x`, with all its derivatives."""
        problem, valid = self.problem(x)
        if isinstance(self.options.schedule, OnePass):
            found = run(problem, self.options, valid)._replace(status=found.status)
        return differentiable(problem, self.options, found)

    def separates(self, x: Vector, result: Result) -> Bool[Array, ""]:
        """Whether the other rows predict most rows with a probability above 95%."""
        likelihood = self.problem(x)[0].likelihood
        scores = likelihood.propose(result.moments.cavities)[0].log_normalizer
        sure = likelihood.mask & (scores > -0.05) & (scores <= 0)
        return 2 * sure.sum() > likelihood.mask.sum()

    def log_prior_at(self, x: Vector) -> Float[Array, ""] | float:
        if self.log_prior is None:
            return 0.0
        return jnp.sum(self.log_prior(*trees.put(self.model, self.values(x)))).astype(x.dtype)

    def problem(self, x: Vector) -> tuple[Problem, Bool[Array, ""]]:
        model = arguments.model(*trees.put(self.model, self.values(x)))
        problem = self.options.schedule.problem(*model, self.options.power)
        return problem, all_valid(*model, self.options)

    def flat(self, parts: list[Array]) -> Vector:
        """One array for each learned leaf, as a vector."""
        return ravel_pytree(parts)[0].astype(dtype_of(self.model))

    def _split(self, x: Vector) -> dict[int, Array]:
        given = jax.tree.leaves(self.model)
        template = {place: given[place] for place, _ in self.learned}
        return ravel_pytree(template)[1](x) if template else {}


@eqx.filter_custom_jvp
def at_minimum(objective: Objective, x: Vector, found: Result) -> Vector:
    """`x`, moving with the objective so that the gradient there stays zero."""
    return x


@at_minimum.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Vector, Vector]:
    objective, _, found = primals
    x = at_minimum(*primals)

    def gradient(own: Objective, x: Vector) -> Vector:
        return jax.grad(lambda x: own.result(x, found).log_evidence + own.log_prior_at(x))(x)

    push = implicit.tangent_of(lambda own: gradient(own, x), objective, tangents[0])
    curvature = jax.linearize(lambda x: gradient(objective, x), x)[1]
    return x, -implicit.solve(curvature, push)
