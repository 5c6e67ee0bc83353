"""A function as it stands now: traced at each call, and compiled only if it has changed."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params


@dataclasses.dataclass(frozen=True)
class Program:
    """Equal for equal traces, also of different functions, so that `jit` can hold it static.

    `jit` knows a function by its identity alone. It would compile each new lambda, and miss a
    change in the variables that an old one reads.
    """

    fingerprint: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)


def traced(fn: Callable[..., Any], *types: Any) -> tuple[Program, list[Any], Callable[..., Any]]:
    """`fn`'s program, the arrays that it closes over, and a map from outputs to its result."""
    others = []

    def numbers(*arrays: Any) -> Any:
        found, rest = eqx.partition(fn(*arrays), eqx.is_array_like)
        others.append(rest)
        return found

    closed, like = jax.make_jaxpr(numbers, return_shape=True)(*types)

    def rebuild(outputs: list[Any]) -> Any:
        return eqx.combine(jax.tree.unflatten(jax.tree.structure(like), outputs), others[0])

    jaxpr, floats = _without_floats(closed.jaxpr)
    return Program(_fingerprint(jaxpr), jaxpr), [*closed.consts, *floats], rebuild


def _without_floats(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """The floats that `jaxpr` spells out become constants, so that new values reuse it."""
    floats: dict[Any, Any] = {}

    def named(atom: Any) -> Any:
        if not (isinstance(atom, Literal) and jnp.issubdtype(type_of(atom).dtype, jnp.floating)):
            return atom
        floats[name := Var(atom.aval)] = np.asarray(atom.val, type_of(atom).dtype)
        return name

    steps = [e.replace(invars=[*map(named, e.invars)]) for e in jaxpr.eqns]
    return jaxpr.replace(constvars=[*jaxpr.constvars, *floats], eqns=steps), [*floats.values()]


def type_of(variable: Any) -> Any:
    """The shape and dtype of a program's variable."""
    return variable.aval


def equations(
    jaxpr: Jaxpr, enter: Callable[[JaxprEqn], bool] = lambda _: True
) -> Iterator[JaxprEqn]:
    """Those of `jaxpr`, and those inside any that `enter` accepts."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params) if enter(equation) else ():
            yield from equations(inner, enter)


def _fingerprint(jaxpr: Jaxpr) -> Hashable:
    made = [v for equation in jaxpr.eqns for v in equation.outvars]
    numbers = {v: i for i, v in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}

    def names(atoms: Any) -> Hashable:
        return tuple(
            (x.aval, as_bytes(x.val)) if isinstance(x, Literal) else numbers[x] for x in atoms
        )

    steps = [(e.primitive, names(e.invars), _parameters(e)) for e in jaxpr.eqns]
    return len(jaxpr.constvars), *(v.aval for v in numbers), *steps, names(jaxpr.outvars)


def _parameters(equation: JaxprEqn) -> Hashable:
    def describe(value: Any) -> Hashable:
        if isinstance(value, ClosedJaxpr):
            return _fingerprint(value.jaxpr), *map(as_bytes, value.consts)
        if isinstance(value, tuple | list):
            return tuple(map(describe, value))
        return _fingerprint(value) if isinstance(value, Jaxpr) else value

    if equation.primitive.name == "jit":
        return equation.params["jaxpr"]  # which JAX keeps from one trace to the next
    # A rule for derivatives is made anew in each trace, and a program is never differentiated.
    rules = equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))
    return describe(equation.params["call_jaxpr"] if rules else list(equation.params.items()))


def as_bytes(value: Any) -> bytes:
    keys = jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if keys else value).tobytes()
