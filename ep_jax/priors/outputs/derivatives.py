"""What a `Factored` yields, made differentiable in `K` and the sites.

Eigenvectors have no derivative where eigenvalues meet, as at a masked site, so the rules are
analytic. With `A = I − Σ T` and `W = T A`:

    dΣ = A dK Aᵀ − Σ dT Σ        dA = −A dK W − Σ dT A        dW = Aᵀ dT A − W dK W

Each rule is written with the functions of this file, which makes it differentiable in turn. A
tangent that is known to be zero is `None`, and its terms are skipped.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax.linalg import matvec
from ep_jax.priors.outputs import blocks
from ep_jax.priors.outputs.blocks import ByFunction, ByPoint, Values, Whole, einsum, transposed
from ep_jax.priors.outputs.factored import Factored


@eqx.filter_custom_jvp
def by_point(K: ByFunction, T: ByPoint, known: Factored) -> tuple[ByPoint, ByPoint]:
    """Each point's block of `Σ` and of `A`."""
    return known.covariance, known.kept


@eqx.filter_custom_jvp
def whole(K: ByFunction, T: ByPoint, known: Factored) -> tuple[Whole, Whole]:
    """`Σ` and `A`."""
    between = known.between_points()
    return (
        blocks.with_point_blocks(between, known.covariance),
        blocks.with_point_blocks(-blocks.times_points(between, T), known.kept),
    )


@eqx.filter_custom_jvp
def data_precision(K: ByFunction, T: ByPoint, known: Factored) -> ByFunction:
    """Each function's block of `W`."""
    return known.data_precision()


@eqx.filter_custom_jvp
def log_determinant(K: ByFunction, T: ByPoint, known: Factored) -> Float[Array, ""]:
    """`log |I + K T|`."""
    return known.log_determinant


@eqx.filter_custom_jvp
def moved(K: ByFunction, T: ByPoint, known: Factored, slope: Values) -> tuple[Values, Values]:
    """The move `Σ slope` of the mean, and the weights `Aᵀ slope`."""
    return known.refined(K, slope)


@eqx.filter_custom_jvp
def explained(
    K: ByFunction, T: ByPoint, known: Factored, left: Array, right: Array
) -> Float[Array, "m c c"]:
    """`left[c]ᵀ W[c, d] right[d]` for each pair in two arrays with the axes `(m, c, n)`."""
    return known.explained(left, right)


def solve(
    K: ByFunction, T: ByPoint, known: Factored, cross: Float[Array, "m c n"]
) -> Float[Array, "m c n c"]:
    """`W x`, where each `x` is a row of `cross` on its own function and zero on the others."""

    def one(x: Values) -> Values:
        return lax.custom_linear_solve(
            lambda a: a + matvec(T, blocks.functions_times(K, a)),
            matvec(T, x),
            solve=lambda _, r: known.moved(r)[1],
            transpose_solve=lambda _, r: r - known.moved(matvec(known.precision, r))[0],
        )

    return jax.vmap(jax.vmap(one))(cross[..., None] * jnp.eye(len(K), dtype=K.dtype)[:, None])


def _matrices(K: ByFunction, T: ByPoint, known: Factored) -> tuple[Whole, Whole, Whole]:
    covariance, A = whole(K, T, known)
    return covariance, A, blocks.times_points(transposed(A), T)


def _total(terms: list[Any]) -> Any:
    return jax.tree.map(lambda first, *others: sum(others, first), *terms)


def _covariance_tangents(primals: Any, tangents: Any, product: Callable[..., Array]) -> Any:
    (covariance, A, W), (dK, dT, _), terms = _matrices(*primals), tangents, []
    if dK is not None:
        left = blocks.times_functions(A, dK)
        terms.append((product(left, A), -product(left, W)))
    if dT is not None:
        left = blocks.times_points(covariance, -dT)
        terms.append((product(left, covariance), product(left, transposed(A))))
    return _total(terms)


@by_point.def_jvp
def _(primals: Any, tangents: Any) -> Any:
    return by_point(*primals), _covariance_tangents(primals, tangents, blocks.product_by_point)


@whole.def_jvp
def _(primals: Any, tangents: Any) -> Any:
    return whole(*primals), _covariance_tangents(primals, tangents, blocks.product)


@data_precision.def_jvp
def _(primals: Any, tangents: Any) -> tuple[ByFunction, ByFunction]:
    (_, A, W), (dK, dT, _), terms = _matrices(*primals), tangents, []
    if dK is not None:
        terms.append(-blocks.product_by_function(blocks.times_functions(W, dK), W))
    if dT is not None:
        A = transposed(A)
        terms.append(blocks.product_by_function(blocks.times_points(A, dT), A))
    return data_precision(*primals), _total(terms)


@log_determinant.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
    dK, dT, _ = tangents
    terms = [] if dK is None else [jnp.sum(data_precision(*primals) * dK)]
    if dT is not None:
        terms.append(jnp.sum(by_point(*primals)[0] * dT))
    return log_determinant(*primals), _total(terms)


@moved.def_jvp
def _(primals: Any, tangents: Any) -> Any:
    (covariance, A, W), (dK, dT, _, d_slope) = _matrices(*primals[:3]), tangents
    (shift, a), times, terms = moved(*primals), blocks.times_values, []
    slopes = [] if d_slope is None else [d_slope]
    if dT is not None:
        slopes.append(-matvec(dT, shift))
    if slopes:
        slope = _total(slopes)
        terms.append((times(covariance, slope), einsum("ci,cidj->jd", slope.T, A)))
    if dK is not None:
        mean = blocks.functions_times(dK, a)
        terms.append((times(A, mean), -times(W, mean)))
    return (shift, a), _total(terms)


@explained.def_jvp
def _(primals: Any, tangents: Any) -> Any:
    def by_solving(K: Array, T: Array, known: Factored, left: Array, right: Array) -> Array:
        return einsum("mcn,mdnc->mcd", left, solve(K, T, known, right))

    return explained(*primals), eqx.filter_jvp(by_solving, primals, tangents)[1]
