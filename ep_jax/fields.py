"""`field`, which declares what an array in a model means, and the checks that follow from it."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool

from ep_jax import constraints
from ep_jax.constraints import Constraint
from ep_jax.inputs import Numbers, as_floats, concrete
from ep_jax.trees import replace


class Declaration(NamedTuple):
    kind: Literal["data", "parameter"]
    constraint: Constraint
    rank: int | None


def field(
    kind: Literal["data", "parameter"],
    *,
    constraint: Constraint = constraints.real,
    rank: int | None = 0,
    **options: Any,
) -> Any:
    """Declare an array field of a factor or kernel.

    The constructor then accepts lists, pandas and integers for it and checks its values, and
    `fit` knows whether to learn it and on what scale.

    Args:
        kind: `"data"` is never learned. A `"parameter"` is, unless it has one value a site.
        constraint: one of `ep.constraints`.
        rank: the number of axes for one site. In a factor, one more axis in front means one value
            a site. `None` allows any rank, and in a factor takes the first axis to be the sites.
        **options: passed to `equinox.field`, for example `default=`.

    >>> class Scaled(ep.kernels.Kernel):
    ...     scale: jax.Array = ep.field("parameter", constraint=ep.constraints.positive)
    ...     def evaluate(self, x1, x2):
    ...         return self.scale * (x1 @ x2)
    >>> Scaled(-1)
    Traceback (most recent call last):
    ValueError: Scaled: scale must be positive and finite, but is -1
    """
    if kind not in ("data", "parameter"):
        raise ValueError(f'kind must be "data" or "parameter", but is {kind!r}')
    if not isinstance(constraint, Constraint):
        raise TypeError(f"constraint must be one of ep.constraints, but is {constraint!r}")
    return eqx.field(metadata={"ep_jax": Declaration(kind, constraint, rank)}, **options)


@functools.cache
def declarations(cls: type) -> dict[str, Declaration]:
    fields = dataclasses.fields(cls)
    return {f.name: f.metadata["ep_jax"] for f in fields if "ep_jax" in f.metadata}


class Rule(NamedTuple):
    """The field `name` must be `description`; `holds` says where it is."""

    name: str
    description: str
    holds: Any


class Declared(eqx.Module):
    """A module whose `field`s are converted and checked when it is made.

    Concrete values are checked on the host, before narrowing and also inside `jit`. The same
    rules run traced in `is_valid`, for values that are not known until then.
    """

    # Equinox wraps a method in a new module at each look-up, which triples a constructor's time.
    __getattribute__ = object.__getattribute__

    def __check_init__(self) -> None:
        for f in dataclasses.fields(self):
            if "ep_jax" in f.metadata and f.default is not None and getattr(self, f.name) is None:
                raise ValueError(f"{type(self).__name__}: {f.name} must be numbers, but is None")
        owner = type(self).__name__
        self._assign({n: as_floats(v, f"{owner}: {n}") for n, v in self.arrays().items()})
        self._assign(self.reshaped())
        _raise_if_broken(self)
        on_host = {name: v for name, v in self.arrays().items() if not isinstance(v, jax.Array)}
        self._assign(jax.device_put(on_host))

    def _assign(self, changes: dict[str, Any]) -> None:
        for name, value in self.stored(changes).items():
            object.__setattr__(self, name, value)

    def declared(self) -> dict[str, Declaration]:
        """The declared fields. A module may add attributes that it keeps inside other fields."""
        return declarations(type(self))

    def stored(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The dataclass fields that make these changes to the `declared` ones."""
        return changes

    def updated(self, **changes: Any) -> Self:
        """A copy with some `declared` fields changed, unvalidated."""
        return replace(self, **self.stored(changes))

    def arrays(self) -> dict[str, Any]:
        """The declared fields that hold numbers, and not `None`, a module or a function."""
        values = {name: getattr(self, name) for name in self.declared()}
        return {name: v for name, v in values.items() if v is not None and not callable(v)}

    def adopted(self, leaf: "Leaf") -> "Leaf":
        """A leaf of this module, whose declaration in an inner module it may overrule."""
        return leaf

    def reshaped(self) -> dict[str, Any]:
        """Fields to replace at construction. Raises `ValueError` for a wrong shape."""
        for name, value in self.arrays().items():
            rank = self.declared()[name].rank
            if rank is not None and np.ndim(value) != rank:
                wanted = "one number" if rank == 0 else f"of rank {rank}"
                raise self.shape_error(name, wanted)
        return {}

    def shape_error(self, name: str, wanted: str) -> ValueError:
        shape = np.shape((vars(self) | self.arrays())[name])
        return ValueError(f"{type(self).__name__}: {name} must be {wanted}, but has shape {shape}")

    def relations(self) -> Iterable[Rule]:
        """Rules beyond each field's own constraint. Fields are NumPy arrays or tracers here."""
        return ()

    def rules(self) -> Iterator[Rule]:
        for name, value in self.arrays().items():
            constraint = self.declared()[name].constraint
            yield Rule(name, constraint.description, constraint.contains(value))
        yield from self.relations()


def _raise_if_broken(module: Declared) -> None:
    host = module.updated(**{name: concrete(v) for name, v in module.arrays().items()})
    for rule in host.rules():
        _enforce(rule, host.arrays().get(rule.name), f"{type(module).__name__}: ")


def _enforce(rule: Rule, value: Any, prefix: str = "") -> None:
    name, description, holds = rule
    if isinstance(holds, Tracer) or np.all(holds):
        return
    message = f"{prefix}{name} must be {description}"
    index = np.unravel_index(np.argmin(holds), np.shape(holds))
    if isinstance(value, np.ndarray) and value.ndim <= len(index):
        entry = np.broadcast_to(value, np.shape(holds))[index]
        message += f", but row {index[0]} has {entry:g}" if index else f", but is {entry:g}"
    elif index:
        message += f", but row {index[0]} is not"
    raise ValueError(message)


def checked(value: Numbers, name: str, constraint: Constraint) -> Any:
    """An argument that belongs to no module, converted and checked as a field would be."""
    value = as_floats(value, name)
    known = concrete(value)
    _enforce(Rule(name, constraint.description, constraint.contains(known)), known)
    return value


def _declared_modules(tree: Any) -> Iterator[Declared]:
    for node in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Declared)):
        if isinstance(node, Declared):
            yield node
            yield from _declared_modules([getattr(node, f.name) for f in dataclasses.fields(node)])


def validate(tree: Any) -> None:
    """Raise `ValueError` for the first concrete value in `tree` that breaks a rule."""
    for module in _declared_modules(tree):
        _raise_if_broken(module)


def is_valid(tree: Any) -> Bool[Array, ""]:
    """Whether every rule in `tree` holds, as a traced value."""
    rules = [rule for module in _declared_modules(tree) for rule in module.rules()]
    return jnp.concatenate([jnp.ravel(rule.holds) for rule in rules]).all()


class Leaf(NamedTuple):
    """A pytree leaf with the innermost module that holds it, and its declaration there."""

    value: Any
    owner: eqx.Module | None
    name: str
    declaration: Declaration | None
    refusal: str | None = None
    """Why this parameter cannot be learned as it stands."""


def leaves(tree: Any) -> list[Leaf]:
    """The leaves of `tree`, in the order of `jax.tree.leaves`."""

    def walk(node: Any, owner: eqx.Module | None, name: str) -> Iterator[Leaf]:
        declared = {} if owner is None else declarations(type(owner))
        declared = owner.declared() if isinstance(owner, Declared) else declared
        children = jax.tree.leaves_with_path(node, is_leaf=lambda x: isinstance(x, eqx.Module))
        for path, child in children:
            if not isinstance(child, eqx.Module):
                # A declared attribute may be kept in a dictionary, under its own name.
                key = getattr(path[0], "key", name) if path else name
                own = key if key in declared else name
                yield Leaf(child, owner, own, declared.get(own))
                continue
            for f in dataclasses.fields(child):
                if not f.metadata.get("static"):
                    inner = walk(getattr(child, f.name), child, f.name)
                    yield from map(child.adopted, inner) if isinstance(child, Declared) else inner

    return list(walk(tree, None, ""))
