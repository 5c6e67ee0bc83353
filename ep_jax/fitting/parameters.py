"""Which leaves of a model are learned, and the map to and from their free values."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ep_jax import constraints, trees
from ep_jax.constraints import Constraint
from ep_jax.factors import Factor
from ep_jax.fields import Leaf, leaves
from ep_jax.inputs import cast, concrete, dtype_of
from ep_jax.priors.base import Prior

T = TypeVar("T")

Learned = dict[int, Constraint]
"""The constraint of each learned leaf, by its place in `jax.tree.leaves`."""


def learned(model: Any, fixed: Callable[..., Any] | None = None) -> Learned:
    """The leaves that `fit` learns, less those that `fixed(*model)` names."""
    held = set() if fixed is None else _named(fixed, model)
    chosen = {
        i: leaf for i, leaf in enumerate(leaves(model)) if _is_parameter(leaf) and i not in held
    }
    for leaf in chosen.values():
        if leaf.refusal:
            raise ValueError(leaf.refusal)
    return {
        place: constraints.real if leaf.declaration is None else leaf.declaration.constraint
        for place, leaf in chosen.items()
    }


def _is_parameter(leaf: Leaf) -> bool:
    if not (isinstance(leaf.value, float) or eqx.is_inexact_array(leaf.value)):
        return False
    in_factor = isinstance(leaf.owner, Factor)
    if leaf.declaration is None:
        # Any module can be a mean function, so its arrays need no declaration.
        return not in_factor
    per_site = isinstance(leaf.owner, Factor) and leaf.name in leaf.owner.per_site()
    return leaf.declaration.kind == "parameter" and not per_site


class _Place:
    """Stands for a leaf while `fixed` picks some out."""

    def __init__(self, index: int) -> None:
        self.index = index


def _named(fixed: Callable[..., Any], model: Any) -> set[int]:
    structure = jax.tree.structure(model)
    stand_in = jax.tree.unflatten(structure, map(_Place, range(structure.num_leaves)))
    advice = "fixed must return parts of its arguments, as lambda prior, factor: prior.kernel does"
    try:
        places = jax.tree.leaves(fixed(*stand_in))
    except TypeError as error:
        raise TypeError(f"{advice}, and only whole arrays: {error}") from None
    if not all(isinstance(place, _Place) for place in places):
        raise TypeError(advice)
    return {place.index for place in places}


def unconstrain(model: T) -> T:
    """The same tree, with each parameter that `fit` would learn mapped to the real line.

    The model is a kernel, a prior, a factor or any tree of them. A value on a boundary, such as
    `flip=0.0`, becomes infinite. Only `constrain` gives the result a meaning again.

    >>> free = ep.unconstrain(ep.kernels.RBF(lengthscale=1.0, variance=4.0))
    >>> print(free.lengthscale, f"{ep.constrain(free).variance:.1f}")
    0.0 4.0
    """
    model = _strongly_typed(model)
    values = jax.tree.leaves(model)
    return trees.put(model, {i: c.unconstrain(values[i]) for i, c in learned(model).items()})


def _strongly_typed(model: T) -> T:
    """An optimiser's updates would fix the types of Python's numbers, and compile its step anew."""

    def typed(part: Any) -> Any:
        dtype = dtype_of(part if isinstance(part, Prior) else model)
        return jax.tree.map(lambda x: cast(x, dtype) if getattr(x, "weak_type", 0) else x, part)

    return jax.tree.map(typed, model, is_leaf=lambda node: isinstance(node, Prior))


def constrain(free: T) -> T:
    """The model for a tree from `unconstrain`. All that `fit` would hold gets a zero gradient.

    >>> free = ep.unconstrain((ep.GP(ep.kernels.RBF(), [0, 1]), ep.factors.Probit([1, 1])))
    >>> slopes = jax.grad(lambda free: ep.infer(*ep.constrain(free)).log_evidence)(free)
    >>> print(slopes[0].kernel.lengthscale > 0, slopes[0].X.any())
    True False
    """
    values = jax.tree.leaves(free)
    changed = {i: _constrained(values[i], c) for i, c in learned(free).items()}
    return trees.put(trees.frozen(free), changed)


def _constrained(free: Array, constraint: Constraint) -> Array:
    if constraint is constraints.real:
        # It may be a network's setting, such as a dropout rate, which must stay a Python float.
        return free
    return constraint.constrain(jnp.where(jnp.isinf(free), jax.lax.stop_gradient(free), free))


def trainable(free: T, fixed: Callable[[Any], Any] | None = None) -> T:
    """For a tree from `unconstrain`: True at each array that `fit` would learn, and else False.

    It is a filter for `equinox.partition`. An optimiser that sees only those arrays cannot move
    the data, as weight decay does in spite of a zero gradient.

    Args:
        fixed: `lambda model: (...)`, which returns more leaves or modules to hold.

    >>> flags = ep.trainable(ep.unconstrain(ep.GP(ep.kernels.RBF(), [0, 1])))
    >>> flags.kernel.lengthscale, flags.X
    (True, False)
    """
    places = learned((free,), fixed)
    flags = [
        place in places and eqx.is_array(value) and not _on_boundary(value)
        for place, value in enumerate(jax.tree.leaves(free))
    ]
    return jax.tree.unflatten(jax.tree.structure(free), flags)


def _on_boundary(free: Array) -> bool:
    known = concrete(free)
    return isinstance(known, np.ndarray) and bool(np.isinf(known).all())
