"""What a `Factorization` yields, made differentiable in `K`, the mean and the sites.

`√τ` has no derivative at zero, so the rules are analytic. Each is written with the functions of
this file, which makes it differentiable in turn. A tangent that is known to be zero is `None`,
and its terms are skipped: a change of the sites alone costs N² once `Σ` is known.

With `b = kept`, site `i`'s cavity has the covariances `Gᵢⱼ = Σᵢⱼ / bᵢ` with the other coordinates,
and its mean answers to the prior's through row `i` of `R = I − G T`.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax.linalg import matmul, with_diagonal
from ep_jax.priors.dense.factorization import Factorization

Matrix = Float[Array, "n n"]
Vector = Float[Array, " n"]


@eqx.filter_custom_jvp
def cavity_variance(K: Matrix, precision: Vector, known: Factorization) -> Vector:
    """Each coordinate's variance without its own site."""
    return known.cavity_variance


@eqx.filter_custom_jvp
def off_diagonal(K: Matrix, precision: Vector, known: Factorization) -> Matrix:
    """`Σ` with a zero diagonal."""
    return known.off_diagonal()


@eqx.filter_custom_jvp
def log_determinant(K: Matrix, precision: Vector, known: Factorization) -> Float[Array, ""]:
    """`log |I + K T|`."""
    return known.log_determinant


@eqx.filter_custom_jvp
def influence(K: Matrix, precision: Vector, known: Factorization, slope: Vector) -> Vector:
    """`G slope`: the cavities' means under a prior mean of zero and these site slopes there."""
    return known.influence(slope)


@eqx.filter_custom_jvp
def kept(K: Matrix, precision: Vector, known: Factorization) -> Vector:
    """`1 / (1 + τ · cavity_variance)`, read from the factor.

    Its rounding then matches that of `off_diagonal`, and the two cancel in `W` as they should.
    """
    return known.kept


def weights(K: Matrix, precision: Vector, known: Factorization, slope: Vector) -> Vector:
    """`a = (I + T K)⁻¹ slope`, which moves the mean by `K a`."""
    return kept(K, precision, known) * (slope - precision * influence(K, precision, known, slope))


def data_precision(K: Matrix, precision: Vector, known: Factorization) -> Matrix:
    """`W = (K + T⁻¹)⁻¹ = T − T Σ T`."""
    W = -precision[:, None] * off_diagonal(K, precision, known) * precision
    return with_diagonal(W, precision * kept(K, precision, known))


def solve(K: Matrix, precision: Vector, known: Factorization, rows: Array) -> Float[Array, "m n"]:
    """`W x` for each row `x`, through the factor: an explicit `W` would cancel."""
    s, signed = known.scale, known.sign * known.scale
    return lax.custom_linear_solve(
        lambda x: x + matmul(x, K) * precision,
        rows * precision,
        solve=lambda _, r: s * known.solve(r / signed),
        transpose_solve=lambda _, r: known.solve(s * r) / signed,
    )


def _cavity_matrices(K: Matrix, precision: Vector, known: Factorization) -> tuple[Matrix, Matrix]:
    G = off_diagonal(K, precision, known) / kept(K, precision, known)[:, None]
    return G, with_diagonal(-G * precision, 1.0)


def _variance_tangent(G: Matrix, R: Matrix, dK: Matrix | None, dT: Vector | None) -> Vector:
    change = jnp.zeros(len(G), G.dtype)
    if dK is not None:
        change += (matmul(R, dK) * R).sum(axis=1)
    if dT is not None:
        change -= matmul(G * G, dT)
    return change


@cavity_variance.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Vector, Vector]:
    return cavity_variance(*primals), _variance_tangent(*_cavity_matrices(*primals), *tangents[:2])


@kept.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Vector, Vector]:
    b = kept(*primals)
    change = eqx.filter_jvp(lambda *own: own[1] * cavity_variance(*own), primals, tangents)[1]
    return b, -b * b * change


@influence.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Vector, Vector]:
    (K, precision, known, _), (dK, dT, _, d_slope) = primals, tangents
    G, R = _cavity_matrices(K, precision, known)
    cavity_mean, a = influence(*primals), weights(*primals)
    change = -a * _variance_tangent(G, R, dK, dT)
    if dK is not None:
        change += matmul(R, matmul(dK, a))
    if dT is not None:
        change -= matmul(G, dT * (cavity_mean + a * cavity_variance(K, precision, known)))
    if d_slope is not None:
        change += matmul(G, d_slope)
    return cavity_mean, change


@off_diagonal.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Matrix, Matrix]:
    (_, precision, _), (dK, dT, _) = primals, tangents
    off, b = off_diagonal(*primals), kept(*primals)
    change = jnp.zeros_like(off)
    if dK is not None:
        A = with_diagonal(-off * precision, b)
        change += matmul(matmul(A, dK), A.T)
    if dT is not None:
        full = with_diagonal(off, b * cavity_variance(*primals))
        change -= matmul(full * dT, full)
    return off, with_diagonal(change, 0.0)


@log_determinant.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
    dK, dT, _ = tangents
    terms = [] if dK is None else [jnp.sum(data_precision(*primals) * dK)]
    if dT is not None:
        terms.append(jnp.sum(kept(*primals) * cavity_variance(*primals) * dT))
    return log_determinant(*primals), jax.tree.reduce(jnp.add, terms)
