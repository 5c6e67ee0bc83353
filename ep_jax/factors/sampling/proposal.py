"""Where the draws are put: a mixture of three Student-t distributions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ep_jax import solvers
from ep_jax.factors.sampling.draws import PARTS, degrees_of_freedom
from ep_jax.linalg import diagonal, matmul


class Ellipse(NamedTuple):
    """The centre and shape of `mean + root u`, with `root` lower triangular. Points are columns."""

    mean: Float[Array, " d"]
    root: Float[Array, "d d"]

    @property
    def log_volume(self) -> Float[Array, ""]:
        return jnp.log(diagonal(self.root)).sum()

    def place(self, u: Float[Array, "d s"]) -> Float[Array, "d s"]:
        return self.mean[:, None] + matmul(self.root, u)

    def inverse(self) -> Float[Array, "d d"]:
        return solvers.solve_lower(self.root, jnp.eye(len(self.root), dtype=self.root.dtype))

    def nest(self, inner: "Ellipse") -> "Ellipse":
        """`inner`, which is given in this one's standard coordinates, in the outer ones."""
        return Ellipse(self.mean + matmul(self.root, inner.mean), matmul(self.root, inner.root))

    def unnest(self, outer: "Ellipse") -> "Ellipse":
        """The inverse of `nest`."""
        table = solvers.solve_lower(
            self.root, jnp.column_stack([outer.mean - self.mean, outer.root])
        )
        return Ellipse(table[:, 0], table[:, 1:])


class Proposal(NamedTuple):
    """Half the draws cover the `body`, and a quarter each the `core` and the `cavity`.

    Attributes:
        body: has the tilted density's moments.
        core: has the mean and twice the covariance of its square, and so stays on a narrow peak.
    """

    body: Ellipse
    core: Ellipse
    cavity: Ellipse

    def spread(
        self, draws: Float[Array, "parts d s"]
    ) -> tuple[Float[Array, "d n"], Float[Array, "3 d n"], Float[Array, " n"]]:
        """The points, their coordinates in the body, core and cavity, and their log density.

        The density leaves out a constant.
        """
        parts = jax.tree.map(lambda *x: jnp.stack(x), self.body, *self)
        points = jnp.concatenate(jax.vmap(Ellipse.place)(parts, draws), axis=1)
        distinct = jax.tree.map(lambda x: x[1:], parts)
        u = jax.vmap(lambda own: matmul(own.inverse(), points - own.mean[:, None]))(distinct)
        # Each density is `reach` to a whole negative power, which spares most logarithms.
        df = degrees_of_freedom(len(points))
        power = (df + len(points)) // 2
        widths = jnp.exp(jax.vmap(lambda own: own.log_volume)(distinct) / power)
        reach = (1 + jnp.square(u).sum(axis=1) / df) * widths[:, None]
        least = jax.lax.stop_gradient(reach.min(axis=0))
        body, core, rest = (least / reach) ** power
        return points, u, jnp.log((PARTS - 2) * body + core + rest) - power * jnp.log(least)
