"""`observe=`: sites that see combinations of a prior's values, or a GP's derivatives."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int

from ep_jax import trees
from ep_jax.compilation import compiled
from ep_jax.families import NormalSite
from ep_jax.families.multivariate_normal import covariance_rules
from ep_jax.fields import Declared, Rule
from ep_jax.inputs import Numbers, as_integers, cast, concrete, dtype_of, is_traced
from ep_jax.kernels import Kernel, slopes
from ep_jax.kernels.points import Points
from ep_jax.linalg import diagonal
from ep_jax.priors.base import Structure
from ep_jax.priors.dense import Dense
from ep_jax.priors.dense.prediction import Carrier, Predictor
from ep_jax.priors.latent import Latent
from ep_jax.priors.latent.prediction import LatentPredictor
from ep_jax.priors.projected import Projected, blur_of, blurred
from ep_jax.rows import Design, as_design


class Derivatives(Declared):
    """For `GP(observe=)`: site `i` sees the partial derivative of `f` along `columns[i]` at `X[i]`.

    An entry of -1 or `None` stands for the plain value, and one number serves every row. Building
    the covariances costs a few Gram matrices, and a sweep N³.

    >>> prior = ep.GP(ep.kernels.RBF(), [0.0, 0.0], observe=ep.Derivatives([None, 0]))
    >>> post = ep.infer(prior, ep.factors.Gaussian([0.0, 1.0], variance=1e-4))  # f = 0, f′ = 1
    >>> print(post.predict([-0.1, 0.1]).mean)
    [-0.099  0.099]
    """

    columns: Int[Array, "*n"]

    def __init__(self, columns: Numbers) -> None:
        if not is_traced(columns) and np.asarray(columns).dtype.kind == "b":
            raise ValueError("Derivatives: columns must be column numbers or -1, and not flags")
        columns = as_integers(columns, "Derivatives: columns", missing=-1)
        self.columns = columns[:, 0] if columns.shape[1:] == (1,) else columns
        if self.columns.ndim > 1:
            raise self.shape_error("columns", "one number, or one for each row of X")

    def relations(self) -> Iterator[Rule]:
        yield Rule("columns", "column numbers, -1 or None", concrete(self.columns) >= -1)

    def rules_on(self, kernel: Kernel, width: int) -> Iterator[Rule]:
        """What a GP with this kernel, on inputs of this width, asks of the columns."""
        columns = concrete(self.columns)
        yield Rule("observe", f"along columns of X, which has {width}", columns < width)
        for column in sorted(kernel.rough_columns(width)):
            advice = f"Matern12 has none along column {column}: use Matern32 or a smoother kernel"
            yield Rule("observe", f"derivatives that exist ({advice})", columns != column)

    def check(self, kernel: Kernel, points: Points, mean: Any) -> None:
        """Raise `ValueError` unless they suit a GP with these parts."""
        if self.columns.shape not in ((), (len(points.X),)):
            raise self.shape_error(
                "columns", f"one number, or one for each of {len(points.X)} rows"
            )
        if not callable(mean) and np.size(mean) > 1:
            raise ValueError("GP: to have derivatives, mean must be one number or a function")
        if kernel.is_built_in():
            return
        smooth = concrete(_is_smooth(*cast((kernel, points), dtype_of(points)), self.columns))
        if not (isinstance(smooth, Tracer) or smooth):
            raise ValueError(
                f"GP: the derivatives of {type(kernel).__name__} form no covariance matrix. The "
                "kernel must have two derivatives at zero distance that JAX can take, which a "
                "square root or an absolute value of the distance does not"
            )

    def structure(
        self, kernel: Kernel, points: Points, mean_at: Callable[[Array], Array], K: Array
    ) -> Projected:
        """For a GP whose values at `points` have the covariance `K`."""
        cross, seen = (x.astype(K.dtype) for x in slopes.joint(kernel, points, self.columns, K))
        if not kernel.is_built_in():
            seen = trees.nan_unless(is_covariance(seen), seen)
        mean = slopes.along(lambda own: mean_at(own.X), points, self.columns)
        zeros = jnp.zeros_like(mean)
        return Projected(blurred(mean, seen, zeros), zeros, mean_at(points.X), K, cross)


Observed: TypeAlias = Design | Derivatives | None


@compiled
def _is_smooth(kernel: Kernel, points: Points, columns: Array) -> Bool[Array, ""]:
    return is_covariance(slopes.joint(kernel, points, columns, kernel.matrix(points))[1])


def is_covariance(K: Float[Array, "n n"]) -> Bool[Array, ""]:
    return jnp.stack([rule.holds.all() for rule in covariance_rules(lax.stop_gradient(K))]).all()


def as_combinations(observe: Any, owner: str, size: int) -> Design | None:
    """`observe` as a matrix with a column for each of `size` latent values."""
    if observe is None:
        return None
    if isinstance(observe, Derivatives):
        raise ValueError(f"{owner}: only a GP has derivatives to observe")
    design = as_design(observe, f"{owner}: observe")
    if design.shape[1] != size:
        raise ValueError(
            f"{owner}: observe must have a column for each of the {size} latent values, "
            f"but has {design.shape[1]}"
        )
    return design


def site_count(observe: Observed, size: int) -> int:
    """The number of sites on `size` latent values."""
    return observe.shape[0] if isinstance(observe, Design) else size


def _in_site_space(design: Design) -> bool:
    # Up to twice as many sites, the dense structure's few Newton steps are still the faster way.
    return design.shape[0] <= 2 * design.shape[1]


def seen_through(design: Design | None, mean: Array, K: Array) -> Structure:
    """The structure of `N(mean, K)` whose sites see the rows of `design`, or its coordinates."""
    if design is None:
        return Dense(mean, K)
    design = design.prepared()
    if not _in_site_space(design):
        return Latent(mean, K, design)
    cross = design.times(K).T
    seen = design.times(cross)
    blur = blur_of(design, diagonal(K), seen)
    return Projected(blurred(design.times(mean), seen, blur), blur, mean, K, cross)


def predictor_of(structure: Structure, sites: NormalSite, factorization: Any) -> Carrier:
    """What carries `q` to new points, given their `cross_covariance`."""
    if isinstance(structure, Latent):
        return LatentPredictor(structure.system(sites, factorization))
    if isinstance(structure, Projected):
        return structure.predictor(sites, factorization)
    assert isinstance(structure, Dense)
    return Predictor(structure, sites, factorization)


def cross_covariance(
    observe: Observed, kernel: Kernel, new: Points, points: Points
) -> Float[Array, "m n"]:
    """The covariances of a GP's values at `new` with the values that its structure works on."""
    if isinstance(observe, Derivatives):
        return slopes.cross(kernel, new, points, observe.columns)
    cross = kernel.matrix(new, points)
    if observe is None or not _in_site_space(observe):
        return cross
    return observe.prepared().times(cross.T).T
