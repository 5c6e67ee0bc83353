"""Coordinates for the weights in which unscaled and collinear columns lose no digits.

A sum over the rows of `x xᵀ` squares the condition of `X`. So the sum is taken over combinations of
the columns that are nearly orthogonal. Any basis gives the same `q`, and none carries a derivative.
"""

import equinox as eqx
import equinox.internal as eqxi
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ep_jax import solvers, trees
from ep_jax.linalg import diagonal, matmul, with_diagonal
from ep_jax.rows import Design, Matrix

# Up to this many entries, the combinations are stored. Beyond, memory counts for more than time.
_STORED = 2**20
# Columns are collinear if the others leave less than this share of one's square unexplained.
_COLLINEAR = 0.01


class Basis(eqx.Module):
    """`w = matrix u`. Its methods act on the first axis, which may be D times several outputs.

    Attributes:
        matrix: `None` for the identity.
        log_scale: `log |det matrix|`.
        features: `X matrix` and its transpose, if they are stored. The CPU multiplies by a
            transpose on other threads, which takes longer than a small product.
        collinear: whether `gram` must form the features, or `None` if it cannot afford to.
    """

    matrix: Float[Array, "d d"] | None = None
    inverse: Float[Array, "d d"] | None = None
    log_scale: Float[Array, ""] | None = None
    features: tuple[Float[Array, "n d"], Float[Array, "d n"]] | None = None
    collinear: Bool[Array, ""] | None = None

    def to_weights(self, u: Array) -> Array:
        return _applied(self.matrix, u)

    def slope(self, design: Design, slopes: Float[Array, " n"]) -> Float[Array, " d"]:
        """`(X matrix)ᵀ slopes`."""
        if self.features is not None:
            return matmul(self.features[1], slopes)
        total = design.transposed_times(slopes)
        return total if self.matrix is None else matmul(total, self.matrix)

    def gram(self, design: Design, weights: Float[Array, " n"]) -> Float[Array, "d d"]:
        """`(X matrix)ᵀ diag(weights) X matrix`."""
        if self.features is not None:
            return matmul(self.features[1] * weights, self.features[0])
        if (B := self.matrix) is None:
            return design.gram(weights)

        def afterwards() -> Array:
            return matmul(B.T, matmul(design.gram(weights), B))

        if self.collinear is None or not isinstance(design, Matrix):
            return afterwards()
        return lax.cond(
            eqxi.unvmap_any(self.collinear), lambda: design.gram(weights, B), afterwards
        )

    def on_weights(self, P: Array) -> Array:
        """The diagonal of the precision on the weights, given `P` in this basis."""
        if self.inverse is None:
            return diagonal(P)
        return diagonal(_applied(self.inverse.T, _applied(self.inverse.T, P).T))


def _applied(matrix: Array | None, x: Array) -> Array:
    return x if matrix is None else matmul(matrix, x.reshape(len(matrix), -1)).reshape(x.shape)


def basis_for(design: Design, root: Float[Array, "d *d"]) -> Basis:
    """For a prior with this lower triangular root of its covariance, or these deviations."""
    root = lax.stop_gradient(root)
    identity = jnp.eye(len(root), dtype=root.dtype)
    if root.ndim == 1:
        if not isinstance(design, Matrix):
            # Sparse columns must stay sparse, and Cholesky's method does not mind their scales.
            return Basis()
        R, R_inverse, log_scale = identity * root, identity / root, jnp.log(root).sum()
    else:
        R, R_inverse = root, solvers.solve_lower(root, identity)
        log_scale = jnp.log(diagonal(root)).sum()
    if not isinstance(design, Matrix):
        return Basis(R, R_inverse, log_scale)

    P = trees.frozen(design).gram(jnp.ones(design.shape[0], root.dtype))
    P = root[:, None] * P * root if root.ndim == 1 else matmul(R.T, matmul(P, R))
    order, U, U_inverse, least = _orthogonalizing(P)
    matrix, inverse = matmul(R[:, order], U_inverse.T), matmul(U.T, R_inverse[order])
    stored = design.entries.size <= _STORED
    features = (design.times(matrix), design.times(matrix).T) if stored else None
    return Basis(matrix, inverse, log_scale, features, least < _COLLINEAR)


def _orthogonalizing(P: Float[Array, "d d"]) -> tuple[Array, Array, Array, Array]:
    """An order of the columns, `U` of their `P ≈ U diag Uᵀ`, `U⁻¹`, and the least squared pivot.

    With the longest column first `U` stays moderate, and so does the prior's precision.
    """
    info, index = jnp.finfo(P.dtype), jnp.arange(len(P))
    norms = jnp.sqrt(jnp.maximum(diagonal(P), info.tiny))
    # Sorting by counting, as a batch of tiny sorts is slow.
    before = jnp.where(index[:, None] < index, norms[:, None] >= norms, norms[:, None] > norms)
    order = jnp.where(before.sum(axis=0)[:, None] == index, index[:, None], 0).sum(axis=0)
    correlation, norms = (P / norms / norms[:, None])[order[:, None], order], norms[order]
    shift = float(info.eps**0.5 + 10 * len(P) * info.eps)
    correlation = with_diagonal(correlation, 1 + shift)
    V, ratios = solvers.whitening(correlation), jnp.tril(norms[:, None] / norms)
    U = ratios * matmul(correlation, V.T) * diagonal(V)
    return order, U, ratios * V / diagonal(V)[:, None], diagonal(V).max() ** -2
