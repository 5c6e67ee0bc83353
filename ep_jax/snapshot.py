"""A user's function as a pytree, so that compiled code never answers for its earlier self."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr

from ep_jax.fields import field
from ep_jax.programs import as_bytes


@dataclasses.dataclass(frozen=True)
class _Program:
    """Equal for equal traces of one function, which can then share a compilation."""

    identity: int
    text: tuple[str | bytes, ...]
    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    function: Callable[..., Any] = dataclasses.field(compare=False)


def _inner_constants(jaxpr: Jaxpr) -> Iterator[bytes]:
    """The arrays that jitted helpers close over, which the text of a trace does not show."""
    for value in jax.tree.leaves([equation.params for equation in jaxpr.eqns]):
        if isinstance(value, ClosedJaxpr):
            yield from map(as_bytes, value.consts)
            value = value.jaxpr
        if isinstance(value, Jaxpr):
            yield from _inner_constants(value)


class Snapshot(eqx.Module):
    """What `function` computes now, for arguments shaped like `examples`. It returns one array.

    `jit` knows a function by its identity alone, and would miss a change in the variables that
    it reads. Here the arrays among those become leaves, and the numbers part of the identity.
    """

    constants: list[Any] = field("data", rank=None)
    program: _Program = eqx.field(static=True, kw_only=True, repr=False)

    def __init__(self, function: Callable[..., Any], /, *examples: Any, **named: Any) -> None:
        arrays, rest = eqx.partition((examples, named), eqx.is_array)

        def call(own: Any) -> Any:
            arguments, keywords = eqx.combine(own, rest)
            return jnp.asarray(function(*arguments, **keywords))

        with jax.default_matmul_precision("highest"):
            traced = jax.make_jaxpr(call)(arrays)
        self.constants = [jnp.array(constant) for constant in traced.consts]
        # A lambda that is made anew in each call keeps its code.
        identity = id(getattr(function, "__code__", function))
        self.program = _Program(
            identity, (str(traced.jaxpr), *_inner_constants(traced.jaxpr)), traced.jaxpr, function
        )

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        jaxpr = self.program.jaxpr
        given = [*self.constants, *jax.tree.leaves(eqx.filter((arguments, keywords), eqx.is_array))]
        wanted = [variable.aval for variable in (*jaxpr.constvars, *jaxpr.invars)]
        typed = [x.astype(like.dtype) for x, like in zip(given, wanted, strict=True)]
        count = len(self.constants)
        return eval_jaxpr(jaxpr, typed[:count], *typed[count:])[0]
