"""What the engine asks of a prior."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ep_jax.factors.base import Power
from ep_jax.families import Distribution
from ep_jax.fields import Declared
from ep_jax.inputs import Numbers, dtype_of
from ep_jax.rows import Design

D = TypeVar("D", bound=Distribution)


class Conditioned(eqx.Module, Generic[D]):
    """The prior times some sites, as the sites see it. NaN throughout if it is improper.

    Attributes:
        variable: has the mean and variance of what the prior is on, unless the structure finds
            those only when it is asked.
        marginals: what each site sees.
        cavities: the same, without `site^power`.
        log_share: `log prior(μ) − log q(μ)` at q's mean: the prior's share of the evidence.
        rounding: the error, as a gap, that the linear algebra may have left in each cavity.
    """

    variable: Distribution
    marginals: D
    cavities: D
    log_share: Float[Array, ""]
    rounding: Float[Array, " n"]


class Surrogate(eqx.Module):
    """A cheap model of how cavities answer to sites. It only steers, so it may be inexact."""

    exact: ClassVar[bool] = False
    """Whether it gives the true cavities, so that its fixed point is the answer."""

    @abc.abstractmethod
    def cavities(self, sites: Any, marginals: Any, power: Power) -> Distribution:
        """The cavities under `sites`. `marginals` is the caller's guess of the marginals there."""


class Pilot(NamedTuple):
    """A few of very many rows, on which EP is solved first.

    Attributes:
        structure: of those rows alone. It is its own surrogate.
        marginals: what every row sees, given sites for those.
    """

    rows: Int[np.ndarray, " k"]
    structure: Any
    marginals: Callable[[Any], Distribution]


class Tracker(eqx.Module):
    """Follows `q` cheaply while sites change a few at a time, each at most once."""

    @abc.abstractmethod
    def cavities(self, indices: Int[Array, " k"]) -> Distribution:
        """The cavities of sites that have not changed yet."""

    @abc.abstractmethod
    def admits(self, indices: Int[Array, " k"], change: Any) -> Bool[Array, ""]:
        """Whether `q` stays proper when those sites are multiplied by `change`."""

    @abc.abstractmethod
    def absorb(self, indices: Int[Array, " k"], change: Any) -> Self:
        """The tracker after that change."""

    @abc.abstractmethod
    def restrict(self, indices: Int[Array, " k"]) -> Self:
        """A tracker of those sites alone, numbered from 0."""


class Structure(eqx.Module):
    """A prior that is ready for sweeps: the linear algebra of one structure.

    The costly part of conditioning is `factorize`, which carries no derivative. The other methods
    take its result, and are differentiable to any order in the structure and in the sites.
    """

    costly: ClassVar[bool] = True
    """Whether a sweep is matrix algebra, which is slow to run site by site."""

    @abc.abstractmethod
    def marginals(self) -> Distribution:
        """What each site sees under the prior alone."""

    @abc.abstractmethod
    def factorize(self, sites: Any) -> Any:
        """A pytree of arrays that makes the methods below cheap at these sites."""

    @abc.abstractmethod
    def condition(self, sites: Any, power: Power, factorization: Any) -> Conditioned:
        """Multiply the prior by the sites. `power` is 1.0, or has one entry a site."""

    @abc.abstractmethod
    def distribution(self, sites: Any, factorization: Any) -> Distribution:
        """`q` in full."""

    @abc.abstractmethod
    def evidence_tangent(self, tangent: Any, sites: Any, factorization: Any) -> Float[Array, ""]:
        """The derivative of `log ∫ prior × sites` along `tangent`, whose zeros may be `None`."""

    @abc.abstractmethod
    def joint_gap(self, conditioned: Conditioned, change: Any) -> Float[Array, ""] | float:
        """What to add to each site's gap, where many small changes can sum to a large one."""

    @abc.abstractmethod
    def tracker(self, at: tuple[Any, Conditioned, Any] | None) -> Tracker:
        """Start tracking at `(sites, conditioned, factorization)`, or at the prior itself."""

    @abc.abstractmethod
    def response(self, sites: Any, conditioned: Conditioned, factorization: Any) -> Surrogate:
        """A surrogate that is right to first order near `sites`."""

    @abc.abstractmethod
    def sketch(self) -> Surrogate:
        """A surrogate that is roughly right anywhere, to find a start on."""

    def pilot(self) -> Pilot | None:
        """Rows that tell nearly as much as all do, if there are such."""
        return None

    def variable(self, sites: Any, conditioned: Conditioned, factorization: Any) -> Distribution:
        """The mean and variance of what the prior is on. It is asked once, after the last sweep."""
        return conditioned.variable

    def kept(self, sites: Any, factorization: Any) -> Any:
        """What a posterior keeps in the place of `factorization`. It may carry derivatives."""
        return factorization

    def for_sites(self, power: Power, copies: Float[Array, " n"]) -> "Structure":
        """The same prior, for cavities without `power` of sites whose rows count `copies` times."""
        return self

    def for_contrasts(self) -> "Structure":
        """The same prior, free to assume that every site's precision is `diag(p) − p pᵀ / Σp`."""
        return self


class OnWeights(Structure):
    """The structure of a linear model."""

    @abc.abstractmethod
    def combinations(
        self, design: Design, sites: Any, factorization: Any, joint: bool
    ) -> Distribution:
        """`q` of `design @ weights`: one marginal a row, or with `joint` all rows together."""

    def draws(
        self, design: Design | None, sites: Any, factorization: Any, key: PRNGKeyArray, count: int
    ) -> Float[Array, "count k"]:
        """Joint draws of `design @ weights`, or of the weights, flattened."""
        if design is None:
            return self.distribution(sites, factorization).sample(key, count)
        return self.combinations(design, sites, factorization, True).sample(key, count)


class Prior(Declared):
    """A prior as users state it."""

    @property
    @abc.abstractmethod
    def size(self) -> int | None:
        """The number of sites, or `None` if any number will do."""

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of the value that one site sees."""
        return ()

    @abc.abstractmethod
    def prepare(self, size: int) -> Structure:
        """The work that is done once, for `size` sites."""


class Predictive(Prior):
    """A prior over a function, which can be asked about new inputs."""

    def neighbour_covariance(self, mask: Bool[Array, " n"] | None = None) -> Float[Array, ""]:
        """The typical covariance of a point with its most similar other, given lengthscales."""
        return jnp.ones((), dtype_of(self))

    @abc.abstractmethod
    def new_inputs(self, X_new: Numbers) -> Any:
        """`X_new` checked and converted, outside `jit`."""

    @abc.abstractmethod
    def predict(self, inputs: Any, sites: Any, factorization: Any, joint: bool) -> Distribution:
        """`q` at new inputs: one marginal a row, or with `joint` all rows together."""


class Sampling(Predictive):
    """One that draws from `q` by itself, where a covariance matrix would be too large or coarse."""

    @abc.abstractmethod
    def draws(
        self, inputs: Any, sites: Any, factorization: Any, key: PRNGKeyArray, count: int
    ) -> Float[Array, "count k"]:
        """Joint draws at new inputs, or with `None` of what the prior is on, flattened."""
