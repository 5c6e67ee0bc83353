"""A loop of small steps as one CPU kernel.

XLA's CPU runtime calls a kernel for each fused operation, which takes ten times as long as the
arithmetic of a small step. It compiles the smallest loops whole instead, by moving them into a
call with a certain attribute. A call that is given that attribute here is treated alike.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jaxtyping import Array

S = TypeVar("S")
T = TypeVar("T")

# The attribute is no promise of XLA's, so it is used only with the versions it was tested on.
_VERSIONS = ((0, 10),)
# Such a call cannot reach the runtime, which sorts, scatters, calls back and multiplies matrices.
_ARITHMETIC = frozenset(
    """abs add add_any and broadcast_in_dim clamp concatenate convert_element_type copy div eq erf
    erfc exp expm1 gather ge gt integer_pow iota is_finite le log log1p logistic lt max min mul ne
    neg not or pad pow reduce_and reduce_max reduce_min reduce_or reduce_sum reshape rsqrt select_n
    sign slice sqrt square squeeze stack stop_gradient sub tanh transpose unstack dynamic_slice
    """.split()  # noqa: SIM905
)
_ANY_SIZE = frozenset({"custom_jvp_call", "dynamic_update_slice", "jit", "scan"})
# Larger operations go to libraries or to several threads, and gain nothing anyway.
_MOST_ENTRIES = 2048


def is_plain(fn: Callable[[], Any]) -> bool:
    """Whether `fn()` is only arithmetic on small arrays, in loops of known length."""
    return _is_plain(jax.make_jaxpr(fn)().jaxpr)


def in_one_kernel(fn: Callable[[S], T], state: S) -> T:
    """`fn(state)`, as one kernel where that is possible. It has no derivative.

    `fn` is a loop that updates every array of `state` and returns it among its results.
    """
    if jax.default_backend() != "cpu" or jax.__version_info__[:2] not in _VERSIONS:
        return fn(state)
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(state)
    jaxpr = closed.jaxpr

    def run(arrays: list[Array], captured: list[Array]) -> list[Array]:
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, captured))(*arrays)

    # The compiler aborts if such a call has an argument that it does not read. So an entry of
    # each is a result, and a barrier keeps constants from being written into the call instead.
    @jax.jit
    def call(arrays: list[Array], captured: list[Array]) -> tuple[list[Array], list[Array]]:
        return run(arrays, captured), [jnp.stack([jnp.ravel(x)[0]] * 2) for x in captured]

    # A batch takes turns, as it would make a scatter of each update.
    @jax.custom_batching.sequential_vmap
    def marked(arrays: list[Array], captured: list[Array]) -> list[Array]:
        results = call(*jax.lax.optimization_barrier((arrays, captured)))
        tagged: Any = set_xla_metadata(results, xla_cpu_small_call=True, inlineable=False)
        return tagged[0]

    # The attribute goes to whatever makes a result, which must be this call and no earlier one.
    made = [variable for equation in jaxpr.eqns for variable in equation.outvars]
    safe = _is_plain(jaxpr) and all(any(out is own for own in made) for out in jaxpr.outvars)
    safe = safe and all(map(jnp.size, closed.consts))
    results = (marked if safe else run)(jax.tree.leaves(state), closed.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_plain(jaxpr: core.Jaxpr) -> bool:
    def allowed(equation: core.JaxprEqn) -> bool:
        name = equation.primitive.name
        arrays: list[Any] = [*equation.outvars, *(equation.invars if "reduce" in name else ())]
        small = all(math.prod(x.aval.shape) <= _MOST_ENTRIES for x in arrays)
        return name in _ANY_SIZE or (name in _ARITHMETIC and small)

    return all(map(allowed, _equations(jaxpr)))


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)
