"""A user's function as a pytree, so that compiled code never answers for its earlier self."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr

from ep_jax.fields import field


@dataclasses.dataclass(frozen=True)
class _Program:
    """Equal for equal traces of one function, which can then share a compilation."""

    identity: int
    text: str
    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    function: Callable[..., Any] = dataclasses.field(compare=False)


class Snapshot(eqx.Module):
    """What `function` computes now, for arguments shaped like `examples`. It returns one array.

    `jit` knows a function by its identity alone, and would miss a change in the variables that
    it reads. Here the arrays among those become leaves, and the numbers part of the identity.
    """

    constants: list[Any] = field("data", rank=None)
    program: _Program = eqx.field(static=True, kw_only=True, repr=False)

    def __init__(self, function: Callable[..., Any], *examples: Any) -> None:
        arrays, rest = eqx.partition(examples, eqx.is_array)
        traced = jax.make_jaxpr(lambda own: jnp.asarray(function(*eqx.combine(own, rest))))(arrays)
        self.constants = [jnp.array(constant) for constant in traced.consts]
        self.program = _Program(id(function), str(traced.jaxpr), traced.jaxpr, function)

    def __call__(self, *arguments: Any) -> Any:
        jaxpr = self.program.jaxpr
        given = [*self.constants, *jax.tree.leaves(eqx.filter(arguments, eqx.is_array))]
        wanted = [variable.aval for variable in (*jaxpr.constvars, *jaxpr.invars)]
        typed = [x.astype(like.dtype) for x, like in zip(given, wanted, strict=True)]
        count = len(self.constants)
        return eval_jaxpr(jaxpr, typed[:count], *typed[count:])[0]
