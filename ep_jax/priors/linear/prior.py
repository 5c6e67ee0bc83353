"""The linear model, as users state it."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ep_jax import constraints, trees
from ep_jax.families import Distribution, MultivariateNormal, Normal
from ep_jax.families.multivariate_normal import multivariate, vector_length
from ep_jax.fields import Declaration, Leaf, Rule, checked, declarations, field
from ep_jax.inputs import Numbers, as_floats, cast, concrete, dtype_of
from ep_jax.priors import factorized
from ep_jax.priors.base import OnWeights, Sampling
from ep_jax.priors.factorized.forms import Blocks, Diagonal, Form, LowRank
from ep_jax.priors.linear.data_space import DataSpace
from ep_jax.priors.linear.views import Scalars, Vectors
from ep_jax.priors.linear.weight_space import WeightSpace
from ep_jax.priors.linear.weights import as_groups, checked_weights, written_out
from ep_jax.rows import Design, Matrix, Rows, as_design, is_sparse

_STANDARD = trees.build(Normal, mean=0.0, variance=1.0)
_UNTIED = (
    "Linear: weights has a variance for each column, which groups cannot share. Give one for each "
    "group, or hold them with fixed=lambda prior, factor: prior.weights"
)


class Linear(Sampling):
    """Weights `w`, where site `i` sees `X[i] · w + offset[i]`. A sweep costs N·D·min(N, D).

    There is no intercept unless `X` has a column of ones.

    Args:
        X: one row a site: a dense matrix, an `ep.Rows` or a SciPy sparse matrix. A vector is one
            column.
        weights: their prior. An `ep.Normal` has one mean and variance for all, one a column or one
            a group, and `fit` learns the variances. It can also be an `ep.MultivariateNormal`, or
            an earlier `post.q` to continue from.
        groups: a label for each column. Columns with one label share a prior variance, and
            `weights.variance` lists those in the sorted order of the labels. As many variances as
            columns are always one a column.
        offset: a number, or one a row.
        structure: the correlations that `q` keeps: `"full"`, `"diagonal"`, `"block"` for those
            within each of `groups`, or `ep.LowRank(k)`.
        outputs: the number C of values that a site sees. The weights are then a D × C table.

    >>> prior = ep.Linear([[0, 0, 1], [0, 1, 1], [1, 0, 1]])  # with Step, a Bayes point machine
    >>> post = ep.infer(prior, ep.factors.Step([1, 1, 0]))
    >>> print(post.mean, post.factor.predictive(post.predict([[1, 1, 1]])).mean)
    [-1.178  0.514  0.533] [0.441]
    """

    X: Float[Array, "n d"] | Rows = field("data", rank=2)
    weights: Any = eqx.field(kw_only=True)
    groups: Int[Array, " d"] | None = eqx.field(kw_only=True)
    offset: Float[Array, "..."] = field("data", rank=None, kw_only=True)
    structure: str | LowRank = eqx.field(static=True, kw_only=True)
    outputs: int | None = eqx.field(static=True, kw_only=True)
    form: Form | None = eqx.field(static=True, kw_only=True, repr=False)
    by_group: bool = eqx.field(static=True, kw_only=True, repr=False)
    untied: bool = eqx.field(static=True, kw_only=True, repr=False)

    def __init__(
        self,
        X: Any,
        *,
        weights: Any = _STANDARD,
        groups: Any = None,
        offset: Numbers = 0.0,
        structure: str | LowRank = "full",
        outputs: int | None = None,
    ) -> None:
        self.X = _as_matrix(X, "Linear: X")
        columns = self.X.shape[1]
        self.outputs = None if outputs is None else vector_length(outputs, "Linear: outputs")
        places = None if groups is None else as_groups(groups, columns)
        self.weights = checked_weights(weights, columns, self.outputs, places)
        grouped = isinstance(self.weights, Normal) and places is not None
        self.by_group = grouped and len(self.weights.variance) < columns
        distinct = isinstance(places, np.ndarray) and int(places.max()) + 1 == columns
        self.untied = grouped and not (self.by_group or distinct)
        self.groups = jax.device_put(places)
        self.offset, self.structure, self.form = offset, structure, _as_form(structure, places)
        if self.form is not None and outputs is not None:
            raise ValueError('Linear: with outputs, structure must be "full"')

    def declared(self) -> dict[str, Declaration]:
        own = declarations(type(self))
        return {"offset": own["offset"]} if isinstance(self.X, Rows) else own

    def adopted(self, leaf: Leaf) -> Leaf:
        if not (isinstance(self.weights, Normal) and leaf.owner is self.weights):
            return leaf
        if leaf.name != "variance":
            return leaf
        declaration = Declaration("parameter", constraints.positive, None)
        return leaf._replace(declaration=declaration, refusal=_UNTIED if self.untied else None)

    def reshaped(self) -> dict[str, Any]:
        return {"offset": self._per_row(self.offset, self.size, "Linear: offset")}

    def relations(self) -> Iterator[Rule]:
        if self.by_group:
            places, count = concrete(self.groups), np.shape(self.weights.variance)[-1]
            yield Rule("groups", f"numbers from 0 to {count - 1}", (places >= 0) & (places < count))

    @property
    def size(self) -> int:
        return self.X.shape[0]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return () if self.outputs is None else (self.outputs,)

    def prepare(self, size: int) -> OnWeights:
        design, weights, event = _design(self.X).prepared(), self.weights, self.event_shape
        rows, columns = design.shape
        offset = jnp.broadcast_to(self.offset, (rows, *event))
        if isinstance(weights, Normal):
            weights = written_out(
                weights, self.groups if self.by_group else None, (columns, *event)
            )
        if self.form is not None:
            return factorized.structure_of(design, offset, weights, self.form)
        if not isinstance(weights, Normal | MultivariateNormal):
            weights = multivariate(weights.mean, weights.covariance)
        # Data space needs outputs that the prior keeps independent.
        if rows < columns and (isinstance(weights, Normal) or not event):
            return DataSpace(design, offset, weights)
        return WeightSpace(Vectors(event) if event else Scalars(), design, offset, weights)

    def new_inputs(self, X_new: Any, offset: Numbers = None) -> tuple[Design, Any]:
        design = as_design(_as_matrix(X_new, "X_new"), "X_new")
        rows, columns = design.shape
        if columns != self.X.shape[-1]:
            raise ValueError(
                f"X_new must have {self.X.shape[-1]} columns, as X has, but has {columns}"
            )
        if offset is not None:
            offset = self._per_row(checked(offset, "offset", constraints.real), rows, "offset")
        return cast((design, offset), dtype_of(self))

    def predict(
        self, inputs: tuple[Design, Any], sites: Any, factorization: Any, joint: bool
    ) -> Distribution:
        q = self.prepare(self.size).combinations(inputs[0].prepared(), sites, factorization, joint)
        return trees.replace(q, mean=q.mean + self._offset_at(*inputs).reshape(q.mean.shape))

    def draws(
        self, inputs: Any, sites: Any, factorization: Any, key: PRNGKeyArray, count: int
    ) -> Array:
        structure = self.prepare(self.size)
        if inputs is None:
            return structure.draws(None, sites, factorization, key, count)
        values = structure.draws(inputs[0].prepared(), sites, factorization, key, count)
        return values + self._offset_at(*inputs).ravel()

    def _offset_at(self, design: Design, offset: Any) -> Float[Array, "m *c"]:
        if offset is None and self.offset.ndim > len(self.event_shape):
            raise ValueError(
                "The offset has one value a row, so give the new rows theirs: "
                "post.predict(X_new, offset=...). offset=0 predicts X_new @ w alone."
            )
        offset = self.offset if offset is None else offset
        return jnp.broadcast_to(offset, (design.shape[0], *self.event_shape))

    def _per_row(self, offset: Any, rows: int, name: str) -> Any:
        event, shape = self.event_shape, np.shape(offset)
        if shape == (rows, 1) and not event:
            return offset[:, 0]
        if shape not in ((), event, (rows, *event)):
            each = f"one for each of {rows} rows"
            if event:
                each = f"one for each of {self.outputs} outputs, shared or in each of {rows} rows"
            raise ValueError(f"{name} must be one number, or {each}, but has shape {shape}")
        return offset


def _as_matrix(X: Any, name: str) -> Any:
    if is_sparse(X):
        if len(X.shape) != 2:
            raise ValueError(f"{name} must have one row a site, but has shape {X.shape}")
        return as_design(X, name)
    # An array is converted with the other fields, and need not be copied twice.
    X = X if type(X) is np.ndarray else as_floats(X, name)
    if np.ndim(X) not in (1, 2) or X.shape[1:] == (0,):
        raise ValueError(
            f"{name} must be a matrix with one row a site, but has shape {np.shape(X)}"
        )
    return X if X.ndim == 2 else X[:, None]


def _design(X: Array | Rows) -> Design:
    return X if isinstance(X, Rows) else trees.build(Matrix, entries=X)


def _as_form(structure: Any, groups: Any) -> Form | None:
    if isinstance(structure, LowRank):
        return structure
    if not isinstance(structure, str) or structure not in ("full", "diagonal", "block"):
        raise ValueError(
            'Linear: structure must be "full", "diagonal", "block" or ep.LowRank(k), '
            f"but is {structure!r}"
        )
    if structure != "block":
        return None if structure == "full" else Diagonal()
    if groups is None or isinstance(groups, Tracer):
        raise ValueError('Linear: structure="block" needs groups, and they must not be traced')
    return Blocks(tuple(groups.tolist()))
