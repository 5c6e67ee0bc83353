"""The means. At a fixed point of the messages they are exact for the sites, and are solved for.

Messages would carry them too, but slowly or not at all where columns are nearly dependent.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ep_jax import solvers, trees
from ep_jax.families import NormalSite
from ep_jax.families.entries import stored
from ep_jax.families.structured import Product, Structured, Vector
from ep_jax.linalg import matmul
from ep_jax.priors.factorized.roots import as_root
from ep_jax.rows import Design, Rows

_MOST_ITERATIONS = 20_000
# The solve is repeated on its own residual while that moves it by more standard deviations.
_FINE = 1e-4
_MOST_PASSES = 4
# With this few columns one product of matrices is faster than the iterations that it saves.
_FEW_COLUMNS = 256
_FEW_ENTRIES = 8


class System(NamedTuple):
    """`(V⁻¹ + Xᵀ T X) shift = Xᵀ h`, for sites that are written as functions of `X shift`."""

    design: Design
    prior: Structured
    sites: NormalSite

    def product(self) -> Product:
        design, own = self.design, self.prior.precision_product()
        return lambda x: own(x) + design.transposed_times(self.sites.precision * design.times(x))

    def residual(self, shift: Vector) -> Vector:
        """The left side less the right."""
        slope = self.sites.precision_mean - self.sites.precision * self.design.times(shift)
        return self.prior.precision_product()(shift) - self.design.transposed_times(slope)


def preconditioner(system: System, q: Structured) -> Product:
    """The covariance of `q`, which undoes the columns' scales, or for few columns the exact one."""
    design, approximate = system.design, q.covariance_product()
    rows, size = design.shape
    wide = isinstance(design, Rows) and stored(design).shape[1] > _FEW_ENTRIES
    if wide or size > min(_FEW_COLUMNS, max(rows, 32)):
        return approximate
    identity = jnp.eye(size, dtype=q.mean.dtype)
    A = jax.vmap(system.prior.precision_product())(identity) + design.gram(system.sites.precision)
    V = solvers.solve_lower(solvers.cholesky(A), identity)
    # Rounding can leave nearly dependent columns without a factor.
    found = jnp.isfinite(V).all()
    return lambda x: jnp.where(found, matmul(matmul(V, x), V), approximate(x))


class _State(NamedTuple):
    x: Vector
    residual: Vector
    search: Vector
    size: Float[Array, ""]
    steps: Int[Array, ""]


def conjugate_gradients(
    product: Product, precondition: Product, right: Vector, goal: Callable[[Array], Array]
) -> tuple[Vector, Bool[Array, ""]]:
    """The solution, and whether it was reached. It is NaN if a direction has no positive curvature.

    `goal` maps the first size of the residual, in the preconditioner's norm, to the last.
    """
    largest = jnp.abs(right).max()
    unit = jnp.where(largest == 0, 1, largest)
    search = precondition(right / unit)
    first = matmul(right / unit, search)
    last = (goal(unit * jnp.sqrt(first)) / unit) ** 2

    def iterate(old: _State) -> _State:
        pushed = product(old.search)
        curvature = matmul(old.search, pushed)
        step = old.size / jnp.where(curvature > 0, curvature, jnp.nan)
        residual = old.residual - step * pushed
        search = precondition(residual)
        size = matmul(residual, search)
        search += size / old.size * old.search
        return _State(old.x + step * old.search, residual, search, size, old.steps + 1)

    start = _State(0 * search, right / unit, search, first, jnp.zeros((), jnp.int32))
    end = lax.while_loop(lambda s: (s.size > last) & (s.steps < _MOST_ITERATIONS), iterate, start)
    return unit * end.x, ~(end.size > last)


def solve(system: System, q: Structured) -> tuple[Vector, Float[Array, ""]]:
    """The shift of the mean, and its error in standard deviations: infinite if it was not found."""
    product, precondition = system.product(), preconditioner(system, q)
    eps = float(jnp.finfo(q.mean.dtype).eps)
    least = max(1e-10, 8 * eps)

    # A later pass starts from the true residual, and so measures what rounding did to the last.
    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shift, _, passes = state

        def goal(size: Array) -> Array:
            wanted = jnp.where(passes == 0, eps * size, jnp.minimum(size / 10, _FINE))
            return jnp.maximum(wanted, least)

        right = -system.residual(shift)
        step, found = conjugate_gradients(product, precondition, right, goal)
        error = jnp.sqrt(jnp.abs(matmul(step, right)) / min(system.design.shape))
        return shift + step, jnp.where(found, error, jnp.inf), passes + 1

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        _, error, passes = state
        return (passes < jnp.where(error > _FINE, _MOST_PASSES, 2)) & jnp.isfinite(error)

    zeros = jnp.zeros_like(q.mean)
    return lax.while_loop(unfinished, improve, (zeros, zeros[0], jnp.int32(0)))[:2]


def refined(system: System, q: Structured, shift: Vector) -> Vector:
    """A step from `shift` that about squares its error, as the Newton step that it serves does."""
    typical = min(system.design.shape) ** 0.5
    least = max(1e-9, 8 * float(jnp.finfo(shift.dtype).eps))

    def goal(size: Array) -> Array:
        return jnp.maximum(1e-3 * typical * jnp.minimum(size / typical, 1) ** 2, least)

    precondition = preconditioner(system, q)
    return (
        shift - conjugate_gradients(system.product(), precondition, system.residual(shift), goal)[0]
    )


def moving(system: System, q: Structured, shift: Vector) -> Vector:
    """What `solve` found, with its derivatives."""
    return as_root(system, shift, (system, q), equation=System.residual, solve=_inverse)


def _inverse(aid: tuple[System, Structured], product: Product, right: Vector) -> Vector:
    precondition, share = preconditioner(*aid), float(jnp.finfo(right.dtype).eps) ** 0.85

    def inverse(product: Product, right: Vector) -> Vector:
        x, found = conjugate_gradients(product, precondition, right, lambda size: share * size)
        return trees.nan_unless(found, x)

    return lax.custom_linear_solve(product, right, inverse, symmetric=True)
