"""A likelihood that the user gives as a function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ep_jax import trees
from ep_jax.constraints import Constraint, not_nan, real
from ep_jax.factors.density import Density
from ep_jax.fields import Declaration, declarations, field
from ep_jax.inputs import Numbers, as_floats, cast
from ep_jax.snapshot import Snapshot


class LogDensity(Density):
    """`exp(fn(f, y, **parameters))`, with `fn` written in JAX for one site. By quadrature.

    `fn` returns `-inf` where the factor is zero. It may have kinks, jumps and several modes.

    Args:
        y: one number or array a site.
        constraints: for any parameters, by name, the one of `ep.constraints` that `fit` keeps to.
        shared: names of parameters that all sites share, whatever their length.
        landmarks: values of `f`, one or a row of them a site, where the factor has a spike or a
            narrow support that is not at `y`, `log y`, a parameter or zero.
        log_concave: a promise about `fn` in `f`. It saves most of the nodes, and compile time.
        **parameters: one whose first axis has as many entries as `y` is one a site. `fit` learns
            the others. They are in `factor.parameters`, and attributes too.

    >>> def cauchy(f, y, scale):
    ...     return jax.scipy.stats.cauchy.logpdf(y, f, scale)
    >>> factor = ep.factors.LogDensity(cauchy, [4.0], scale=0.001)
    >>> print(f"{ep.infer(ep.Normal(0.0, variance=1.0), factor).mean:.2f}")
    3.46
    """

    fn: Any = eqx.field(kw_only=True)
    y: Float[Array, "*n"] = field("data", constraint=not_nan, rank=None)
    marks: Float[Array, "*n"] | None = field("data", rank=None, default=None, kw_only=True)
    parameters: dict[str, Any] = eqx.field(kw_only=True)
    kinds: tuple[tuple[str, Declaration], ...] = eqx.field(static=True, kw_only=True, repr=False)
    concave: bool = eqx.field(static=True, kw_only=True, repr=False)

    def __init__(
        self,
        fn: Callable[..., Any],
        y: Numbers,
        *,
        mask: Numbers = None,
        weight: Numbers = None,
        constraints: Mapping[str, Constraint] | None = None,
        shared: str | Sequence[str] = (),
        landmarks: Numbers = None,
        log_concave: bool = False,
        **parameters: Numbers,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"LogDensity: fn must be a function of f and y, but is {fn!r}")
        y = as_floats(y, "LogDensity: y")
        parameters = {n: as_floats(v, f"LogDensity: {n}") for n, v in parameters.items()}
        constraints = dict(constraints or {})
        for name, constraint in constraints.items():
            if name not in parameters or not isinstance(constraint, Constraint):
                raise ValueError(f"LogDensity: constraints[{name!r}] is no parameter's constraint")

        shared = [shared] if isinstance(shared, str) else shared
        for name in set(shared) - parameters.keys():
            raise ValueError(f"LogDensity: shared names {name!r}, which is no parameter")
        if "marks" in parameters:
            raise ValueError("LogDensity: a parameter cannot be named marks")

        def declare(name: str, shape: tuple[int, ...]) -> Declaration:
            if not shape or name in shared or shape[:1] != np.shape(y)[:1]:
                return Declaration("parameter", constraints.get(name, real), len(shape))
            rank = 0 if name == "y" and shape[1:] == (1,) else len(shape) - 1
            return Declaration("data", constraints.get(name, not_nan), rank)

        shapes = {name: np.shape(value) for name, value in ({"y": y} | parameters).items()}
        self.kinds = tuple((name, declare(name, shape)) for name, shape in shapes.items())
        self.fn = fn if isinstance(fn, eqx.Module | jax.tree_util.Partial) else _Function(fn)
        self.y, self.parameters, self.concave = y, parameters, bool(log_concave)
        self.marks, self.mask, self.weight = landmarks, mask, weight

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["parameters"][name]
        except KeyError:
            raise AttributeError(f"LogDensity has no parameter {name!r}") from None

    @property
    def log_concave(self) -> bool:
        return self.concave

    def declared(self) -> dict[str, Declaration]:
        own = declarations(LogDensity) | dict(self.kinds)
        return own | {"y": own["y"]._replace(kind="data")}

    def arrays(self) -> dict[str, Any]:
        # A parameter may have the name of another attribute, such as `size`.
        own = {"y": self.y, "mask": self.mask, "weight": self.weight}
        own |= self.parameters | {"marks": self.marks}
        return {name: value for name, value in own.items() if value is not None}

    def stored(self, changes: dict[str, Any]) -> dict[str, Any]:
        parameters = {name: changes.get(name, value) for name, value in self.parameters.items()}
        return {n: v for n, v in changes.items() if n not in parameters} | {
            "parameters": parameters
        }

    def landmarks(self) -> Float[Array, " k"]:
        usual = Density.landmarks(self.updated(marks=None))
        return usual if self.marks is None else jnp.append(self.marks, usual)

    def traced(self, example: Float[np.ndarray, "*event"]) -> Self:
        if not isinstance(self.fn, _Function):
            return self
        rows = {name: np.zeros(x.shape[1:]) for name, x in self.per_site().items()}
        one = self.updated(**rows)
        y, parameters = cast((one.y, one.parameters), example.dtype)
        return trees.replace(self, fn=Snapshot(self.fn.function, example, y, **parameters))

    def log_density(self, f: Array) -> Float[Array, ""]:
        value = self.fn(f, self.y, **self.parameters)
        if jnp.size(value) != 1:
            raise ValueError(
                f"LogDensity: fn must return one number for one site, but returns the shape "
                f"{jnp.shape(value)}. A parameter with one value a site must be as long as y."
            )
        return jnp.reshape(value, ()).astype(f.dtype)

    def predictive(self, latent: Any, **per_row: Numbers) -> Any:
        raise NotImplementedError(
            "A log density does not say which data are possible. Score the ones of interest with "
            "LogDensity(fn, y_new, ...).log_predictive(latent)."
        )


class _Function(eqx.Module):
    """A plain function, held static so that the factor can pass through `jit`."""

    function: Callable[..., Any] = eqx.field(static=True)

    def __call__(self, f: Array, y: Array, /, **parameters: Array) -> Array:
        return self.function(f, y, **parameters)
