"""What a `Factorization` yields, made differentiable in `K`, `P` and `h`.

The root of a singular `K` has no derivative, so the rules are analytic. Each is written with the
functions of this file, which makes it differentiable in turn. `G` is `(I + K P)⁻¹`.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ep_jax.linalg import matmul
from ep_jax.priors.latent.factorization import Factorization
from ep_jax.trees import moving_as

Matrix = Float[Array, "d d"]
Vector = Float[Array, " d"]


class System(NamedTuple):
    """The arguments of every rule. In a tangent, what is known to be zero is `None`."""

    K: Matrix
    P: Matrix
    h: Vector
    known: Factorization


@eqx.filter_custom_jvp
def covariance(system: System) -> Matrix:
    return matmul(system.known.spread, system.known.spread.T)


@eqx.filter_custom_jvp
def transfer(system: System) -> Matrix:
    """`G`."""
    return system.known.transfer()


@eqx.filter_custom_jvp
def shift(system: System) -> Vector:
    """`Σ h`: how far the sites move the mean."""
    return matmul(system.known.root.matrix, system.known.z)


@eqx.filter_custom_jvp
def log_determinant(system: System) -> Float[Array, ""]:
    """`log |I + K P|`."""
    return system.known.log_determinant


def weights(system: System) -> Vector:
    """`a = Gᵀ h`, which moves the mean by `K a`."""
    return moving_as(system.known.weights(), matmul(system.h, transfer(system)))


def data_precision(system: System) -> Matrix:
    """`W = (K + P⁻¹)⁻¹`."""
    return matmul(system.P, transfer(system))


def extra_pull(system: System, tangent: System) -> Vector:
    """How the sites' gradient changes at the mean of `q`, while that stands still."""
    change = jnp.zeros_like(system.h) if tangent.h is None else tangent.h
    return change if tangent.P is None else change - matmul(tangent.P, shift(system))


@covariance.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Matrix, Matrix]:
    (system,), ((dK, dP, _, _),) = primals, tangents
    full = covariance(system)
    change = jnp.zeros_like(full)
    if dK is not None:
        G = transfer(system)
        change += matmul(matmul(G, dK), G.T)
    if dP is not None:
        change -= matmul(matmul(full, dP), full)
    return full, change


@transfer.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Matrix, Matrix]:
    (system,), ((dK, dP, _, _),) = primals, tangents
    G = transfer(system)
    change = jnp.zeros_like(G)
    if dK is not None:
        change -= matmul(matmul(G, dK), data_precision(system))
    if dP is not None:
        change -= matmul(matmul(covariance(system), dP), G)
    return G, change


@shift.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Vector, Vector]:
    (system,), (tangent,) = primals, tangents
    change = matmul(covariance(system), extra_pull(system, tangent))
    if tangent.K is not None:
        change += matmul(transfer(system), matmul(tangent.K, weights(system)))
    return shift(system), change


@log_determinant.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
    (system,), ((dK, dP, _, _),) = primals, tangents
    change = jnp.zeros((), system.h.dtype)
    if dK is not None:
        change += jnp.sum(data_precision(system) * dK)
    if dP is not None:
        change += jnp.sum(covariance(system) * dP)
    return log_determinant(system), change
