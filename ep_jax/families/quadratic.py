"""The geometry of Gaussian sites, on numbers and on vectors alike. Every batch has one axis."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax import linalg, solvers, trees
from ep_jax.families.base import Distribution, Site
from ep_jax.linalg import matmul, matvec

# Each correction of a projector makes one more of its derivatives exact.
_CORRECTIONS = 3


def _lifted(matrix: Array, vector: Array) -> tuple[Float[Array, "n d d"], Float[Array, "n d"]]:
    """A number as a vector with one entry."""
    return (matrix, vector) if vector.ndim > 1 else (matrix[:, None, None], vector[:, None])


def _parts(site: Any) -> tuple[Float[Array, "n d d"], Float[Array, "n d"]]:
    return _lifted(site.precision, site.precision_mean)


def _site(like: Any, matrix: Float[Array, "n d d"], vector: Float[Array, "n d"]) -> Site:
    precision = matrix.reshape(like.precision.shape)
    slope = vector.reshape(like.precision_mean.shape)
    return trees.replace(like, precision=precision, precision_mean=slope)


def inner(first: Site, second: Site) -> Float[Array, " n"]:
    """The covariance of two log sites under the standard normal: Fisher's inner product."""
    (A, a), (B, b) = _parts(first), _parts(second)
    return (A * B).sum(axis=(1, 2)) / 2 + (a * b).sum(axis=1)


def expected_log(site: Site) -> Float[Array, " n"]:
    """The mean of the log site under the standard normal."""
    return -linalg.diagonal(_parts(site)[0]).sum(axis=1) / 2


def displacement(frame: Distribution, other: Distribution) -> Site:
    """The moments of `other` less those of `frame`, written as a standardised site.

    Its `inner` product with a standardised site is the change in the mean of that log site.
    """
    shift = other.mean - frame.mean
    extra, shift = _lifted(other.covariance - frame.covariance, shift)
    if shift.shape[1] == 1:
        V = lax.rsqrt(_lifted(frame.covariance, frame.mean)[0])
    else:
        V = solvers.solve_lower(
            solvers.cholesky(frame.covariance), jnp.eye(shift.shape[1], dtype=shift.dtype)
        )
    shift = matvec(V, shift)
    second = matmul(matmul(V, extra), V.mT) + shift[:, :, None] * shift[:, None, :]
    return _site(frame.neutral(), -second, shift)


def curvature(distribution: Distribution) -> Site:
    """The site that has the distribution's precision, and no slope at zero."""
    covariance, mean = _lifted(distribution.covariance, distribution.mean)
    precision = 1 / covariance if mean.shape[1] == 1 else solvers.inverse(covariance)
    return _site(distribution.neutral(), linalg.symmetric(precision), jnp.zeros_like(mean))


def shortfall(site: Site, least: Float[Array, ""] | float = 0.0) -> Site:
    """The smallest site that takes every eigenvalue of `site`'s precision up to `least`."""
    precision, slope = _parts(site)
    extra = _positive_part(least * jnp.eye(slope.shape[1], dtype=slope.dtype) - precision)
    return _site(site, extra, jnp.zeros_like(slope))


def floored(site: Site, least: Float[Array, ""], centre: Array) -> Site:
    """`site` with its precision's eigenvalues at `least` or more, and its own slope at `centre`."""
    (precision, slope), extra = _parts(site), _parts(shortfall(site, least))[0]
    # On numbers the floor is met to the last digit.
    raised = jnp.where(extra > 0, least, precision) if slope.shape[1] == 1 else precision + extra
    return _site(site, raised, slope + matvec(extra, centre.reshape(slope.shape)))


def _positive_part(A: Float[Array, "n d d"]) -> Float[Array, "n d d"]:
    """A symmetric matrix without its negative eigenvalues.

    Eigenvectors have no derivative where eigenvalues coincide, but the projector `P` onto the
    positive ones has. It follows from `AP = PA` and `PP = P`, in the basis of the eigenvectors.
    """
    if A.shape[-1] == 1:
        return jnp.where(A > 0, A, 0)
    values, V = solvers.eigen(A)
    # An eigenvalue that only rounding makes positive would give an arbitrary derivative.
    noise = 16 * jnp.finfo(A.dtype).eps * jnp.abs(values).max(axis=1, keepdims=True)
    kept, identity = values > noise, jnp.eye(A.shape[-1], dtype=A.dtype)
    B = values[:, None] * identity + matmul(matmul(V.mT, A - lax.stop_gradient(A)), V)
    across = kept[:, :, None] != kept[:, None, :]
    slopes = jnp.where(across, values[:, :, None] - values[:, None, :], 2 * kept[:, None] - 1)
    P = kept[:, None] * identity
    for _ in range(_CORRECTIONS):
        P -= jnp.where(across, matmul(B, P) - matmul(P, B), matmul(P, P) - P) / slopes
    return linalg.symmetric(matmul(matmul(V, matmul(P, B)), V.mT))
