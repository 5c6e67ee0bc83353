"""A filter whose precision stays a diagonal plus a matrix of low rank."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ep_jax import solvers, trees
from ep_jax.families.orthonormal import orthonormal
from ep_jax.families.structured import LowRankNormal
from ep_jax.linalg import diagonal, matmul, symmetric
from ep_jax.priors.filter import Filter, written_out
from ep_jax.rows import Design

# What a row has outside the basis is taken for zero once it is this many roundings of the whole.
_ROUNDINGS = 16


class LowRankFilter(Filter):
    """`w / scale` has the precision `I + Q core Qᵀ`, with `Q` orthonormal. A row costs D·k².

    A row adds one direction, and the weakest of the k + 1 then goes to the diagonal as a row does
    in `DiagonalFilter`. So nothing is lost while the rows span at most k directions.

    Attributes:
        root: `V` with `VᵀV = (I + core)⁻¹`.
    """

    mean: Float[Array, " d"]
    scale: Float[Array, " d"]
    basis: Float[Array, "d k"]
    core: Float[Array, "k k"]
    root: Float[Array, "k k"]

    @staticmethod
    def of(q: LowRankNormal) -> "LowRankFilter":
        scale = lax.rsqrt(q.diagonal)
        return _whitened(q.mean, scale, scale[:, None] * q.factor, q.core)

    def moments(self, row: Design) -> tuple[Array, Array]:
        inside, outside = self._split(row)
        variance = jnp.sum(outside**2) + jnp.sum(matmul(self.root, inside) ** 2)
        return jnp.sum(written_out(row) * self.mean), variance

    def absorbed(
        self, row: Design, precision: Array, slope: Array
    ) -> tuple["LowRankFilter", Array]:
        (inside, outside), eps = self._split(row), jnp.finfo(slope.dtype).eps
        gain = outside + matmul(self.basis, matmul(matmul(self.root, inside), self.root))
        mean = self.mean + slope / (1 + precision * self.moments(row)[1]) * self.scale * gain

        square = jnp.sum(outside**2)
        new = square > (_ROUNDINGS * eps) ** 2 * jnp.sum(inside**2)
        unit = new * lax.rsqrt(jnp.where(new, square, 1))
        Q, x = jnp.column_stack([self.basis, unit * outside]), jnp.append(inside, unit * square)
        core = jnp.pad(self.core, (0, 1)) + precision * jnp.outer(x, x)
        V = _by_strength(Q, core)
        Q, x, core = matmul(Q, V), matmul(x, V), matmul(V.T, matmul(core, V))
        values = lax.stop_gradient(diagonal(core))

        # What is left without the weakest direction has that as a null vector, which fixes its
        # last row and column.
        weakest = _last_eigenvector(core)
        direction = weakest / jnp.linalg.norm(weakest)
        value = matmul(direction, matmul(core, direction))
        columns = Q[:, :-1] - jnp.outer(Q[:, -1], weakest[:-1])
        core = (core - value * jnp.outer(direction, direction))[:-1, :-1]
        # A row inside the basis can still move out of it, and the basis then leans after it.
        lean = precision * x[:-1] / jnp.where(new | (jnp.abs(values) < eps), jnp.inf, values)[:-1]
        columns += jnp.outer(outside - lax.stop_gradient(outside), lean)
        columns *= jnp.sum(columns**2, axis=0) > eps

        # Two negative directions could be improper together once one of them is spread out.
        value *= (value > 0) | (values[:-1] >= 0).all()
        parts = matmul(Q, direction) ** 2
        shrink = lax.rsqrt(1 + value * parts / (1 + value * jnp.maximum(1 - parts, 0)))
        after = _whitened(mean, shrink * self.scale, shrink[:, None] * columns, core)
        return after, after.moments(row)[1]

    def distribution(self) -> LowRankNormal:
        factor, precision = self.basis / self.scale[:, None], self.scale**-2
        return trees.build(
            LowRankNormal, mean=self.mean, diagonal=precision, factor=factor, core=self.core
        )

    def _split(self, row: Design) -> tuple[Float[Array, " k"], Float[Array, " d"]]:
        """The whitened row's coordinates in the basis, and its part outside."""
        x = self.scale * written_out(row)
        inside = matmul(x, self.basis)
        outside = x - matmul(self.basis, inside)
        return inside, outside - matmul(self.basis, matmul(outside, self.basis))


def _whitened(
    mean: Array, scale: Array, columns: Float[Array, "d k"], core: Float[Array, "k k"]
) -> LowRankFilter:
    """From the precision `I + columns core columnsᵀ` of `w / scale`."""
    Q, identity = orthonormal(columns), jnp.eye(len(core), dtype=core.dtype)
    R = matmul(Q.T, columns)
    core = symmetric(matmul(R, matmul(core, R.T)))
    root = solvers.solve_lower(solvers.cholesky(identity + core), identity)
    return LowRankFilter(mean, scale, Q, core, root)


def _by_strength(Q: Float[Array, "d k"], core: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """The eigenvectors of `core`, by how much each changes the variance. With no derivative."""
    # Rows of ones give equal eigenvalues. The columns' order then decides, and not rounding.
    size = jnp.sqrt(jnp.abs(diagonal(core)))
    order = matmul(Q.T * jnp.sqrt(jnp.linspace(0, 1, len(Q), dtype=Q.dtype)), Q)
    nudge = jnp.finfo(Q.dtype).eps ** 0.5 * jnp.outer(size, size) * order
    values, vectors = solvers.eigen(core + nudge)
    return vectors[:, jnp.argsort(-jnp.abs(jnp.log1p(values)))]


def _last_eigenvector(A: Float[Array, "k k"]) -> Float[Array, " k"]:
    """The last unit vector, moving as an eigenvector of `A`, which is diagonal at present."""
    values, eps = lax.stop_gradient(diagonal(A)), jnp.finfo(A.dtype).eps
    gaps = values[-1] - values
    gaps = jnp.where(jnp.abs(gaps) > 4 * eps**0.5 * jnp.abs(values) + eps, gaps, jnp.inf)
    vector = jnp.zeros_like(values).at[-1].set(1)
    # Each step of Newton's method makes one more derivative right.
    for _ in range(2):
        image = matmul(A, vector)
        residual = image - image[-1] * vector
        vector += (residual - lax.stop_gradient(residual)) / gaps
    return vector
