"""The result of `infer` and `fit`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ep_jax import arguments, trees
from ep_jax.compilation import compiled
from ep_jax.engine.derivatives import nan_derivatives_unless
from ep_jax.engine.likelihood import Factors, as_tuple, site_counts
from ep_jax.engine.problem import Problem
from ep_jax.engine.result import Options, Result
from ep_jax.engine.schedule import Record
from ep_jax.engine.status import Code, Status
from ep_jax.factors import Factor
from ep_jax.failure import InferenceError, explain
from ep_jax.families import Distribution, Normal
from ep_jax.fields import validate
from ep_jax.inputs import Numbers, concrete, dtype_of
from ep_jax.priors.base import Predictive, Prior, Sampling

T = TypeVar("T")


class Fit(NamedTuple):
    """What `fit`'s optimiser did.

    Attributes:
        steps: how many steps it took.
        evaluations: how many runs of EP that needed.
        failures: how many of those failed, and so shortened a step.
        converged: whether it ended at a maximum or on a plateau.
        objective: the log evidence plus the log prior, at the end.
        gradient: the objective's largest derivative in a free parameter, at the end.
    """

    steps: Int[Array, ""]
    evaluations: Int[Array, ""]
    failures: Int[Array, ""]
    converged: Bool[Array, ""]
    objective: Float[Array, ""]
    gradient: Float[Array, ""]


class Posterior(eqx.Module):
    """EP's approximation `q` and its record. `covariance`, `q` and the methods work on demand.

    A posterior that `vmap` returned has the batch axes in front of everything that it gives.

    Attributes:
        fit: the optimiser's record, or `None` after `infer`.
    """

    fit: Fit | None
    _model: tuple[Any, Any]
    _result: Result
    _learned: tuple[int, ...] = eqx.field(static=True)
    _throw: bool = eqx.field(static=True)

    # As in `Declared`: wrapping each method at each look-up takes longer than a small run.
    __getattribute__ = object.__getattribute__

    @property
    def prior(self) -> Any:
        """As given to `infer`, or with the parameters that `fit` found."""
        return self._shown_model()[0]

    @property
    def factor(self) -> Any:
        """As given to `infer`, or with the parameters that `fit` found."""
        return self._shown_model()[1]

    @property
    def mean(self) -> Array:
        """The mean of what the prior is on: for a GP, of `f(X)`."""
        return self._shown(self._result.moments.variable.mean)

    @property
    def variance(self) -> Array:
        return self._shown(self._result.moments.variable.variance)

    @property
    def covariance(self) -> Array:
        """Costs N³ for a dense prior."""
        q = self.q
        if isinstance(q, Normal) and len(q.batch_shape) > self.status.code.ndim:
            return q.variance[..., None] * jnp.eye(q.batch_shape[-1], dtype=q.variance.dtype)
        return q.covariance

    @property
    def q(self) -> Any:
        """The approximation as a distribution, which can be the next prior."""
        return self._compute(_distribution)

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        """EP's estimate of the log marginal likelihood. It is not a bound."""
        return self._shown(self._result.log_evidence)

    @property
    def sites(self) -> Any:
        """One site a row. They can be the `init` of another run."""
        return self._shown(self._result.moments.sites)

    @property
    def marginals(self) -> Any:
        """What each site sees under `q`."""
        return self._seen()[0]

    @property
    def cavities(self) -> Any:
        """What each site sees under `q / site^power`."""
        return self._seen()[1]

    @property
    def status(self) -> Status:
        return self._result.status

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        """Whether tilted and marginal moments match at every site."""
        return self.status == "converged"

    @property
    def sweeps(self) -> Int[Array, "*batch"]:
        return self._result.sweeps

    @property
    def history(self) -> Record:
        """For each sweep: `gap`, `step_size`, `shortened`, `least_cavity_precision`, `energy`."""
        return self._result.history

    @property
    def held(self) -> Int[Array, "*batch"]:
        """How many sites `Parallel(min_precision=)` holds at its floor. Otherwise 0."""
        return self._result.held

    def predict(self, X_new: Numbers, full_covariance: bool = False, **per_row: Numbers) -> Any:
        """The latent function at new inputs: a `Normal` with one entry a row, at N² a row.

        Rows are taken in chunks. With `full_covariance` it is one `MultivariateNormal`.
        A `Linear` prior whose `offset` has one value a row takes the new rows' as `offset=`.
        """
        if not isinstance(self.prior, Predictive):
            raise TypeError(f"A {type(self.prior).__name__} prior has no inputs to predict at")
        inputs = self.prior.new_inputs(X_new, **per_row)
        return self._compute(_predict, inputs, bool(full_covariance))

    def loo(self) -> Float[Array, "*batch n"]:
        """Each row's log density given all the others, from the cavities. Masked rows give 0."""
        return self._compute(_leave_one_out)

    def sample(
        self, key: PRNGKeyArray, n: int, at: Numbers = None, **per_row: Numbers
    ) -> Float[Array, "n ..."]:
        """`n` joint draws from `q`, or of the latent function at the inputs `at`.

        Several functions each get an entry of the last axis, as in `mean`.
        """
        prior, n, batch = self.prior, arguments.count(n, "n"), self.status.code.shape
        if isinstance(prior, Sampling):
            inputs = None if at is None else prior.new_inputs(at, **per_row)
            draws = self._compute(_draws, inputs, n, keys=_split(key, batch))
        else:
            q = self.q if at is None else self.predict(at, full_covariance=True, **per_row)
            draws = _sample(q, key, n, len(batch))
        event = self.prior.event_shape if isinstance(self.prior, Predictive) else ()
        return draws.reshape(*draws.shape[:-1], -1, *event) if event else draws

    def check(self) -> None:
        """Raise `InferenceError` if the run, or any in the batch, failed. Call it outside `jit`."""
        codes = concrete(self.status.code)
        if isinstance(codes, Tracer):
            raise TypeError("check() needs concrete values: return the posterior from jit or vmap")
        failed = codes > Code.COMPLETED
        if not failed.any():
            return
        index = np.unravel_index(np.argmax(failed), failed.shape)
        own = jax.tree.map(lambda x: concrete(x)[index] if eqx.is_array(x) else x, self)
        message = own._explain()
        if index:
            first = ", ".join(str(i) for i in index)
            message = f"{failed.sum()} of {failed.size} runs failed, first run {first}. {message}"
        raise InferenceError(message, trees.replace(self, _throw=False))

    def __repr__(self) -> str:
        name, status = type(self.prior).__name__, self.status
        factors = " + ".join(type(factor).__name__ for factor in as_tuple(self.factor))
        if isinstance(status.code, Tracer):
            return f"Posterior({name}, {factors}, traced)"
        if status.code.ndim:
            names, counts = np.unique(status.name, return_counts=True)
            tally = ", ".join(f"{n} {label}" for label, n in zip(names, counts, strict=True))
            return f"Posterior({name}, {factors}, a batch of shape {status.code.shape}: {tally})"
        held = f"{self.held} site{'s' * int(self.held > 1)} held, " if self.held else ""
        return (
            f"Posterior({name}, {factors}, {status} after {self.sweeps} sweeps, {held}"
            f"log_evidence={concrete(self.log_evidence):.6g})"
        )

    def _shown(self, value: T) -> T:
        """`value`, or NaN for a run that has nothing to show."""
        code = self.status.code
        worst = Code.COMPLETED if self._throw else Code.FIT_NOT_CONVERGED
        if not isinstance(code, Tracer) and np.all(np.asarray(code) <= worst):
            return value
        return trees.nan_unless(code <= worst, value)

    def _seen(self) -> tuple[Any, Any]:
        """The marginals and the cavities. A filter leaves them until they are read."""
        moments = self._result.moments
        if moments.marginals is None:
            return self._compute(_seen_at_the_end)
        return self._shown((moments.marginals, moments.cavities))

    def _shown_model(self) -> tuple[Any, Any]:
        leaves = jax.tree.leaves(self._model)
        return trees.put(self._model, self._shown({i: leaves[i] for i in self._learned}))

    def _compute(self, query: Callable[..., T], *args: Any, keys: Any = ()) -> T:
        # One run's model is cast here, so that new values of any type find it compiled.
        model = self._model if self.status.code.ndim else arguments.model(*self._model)
        return self._shown(_query(query, *model, self._result, keys, args))

    def _explain(self) -> str:
        code, site = Code(self.status.code), int(self.status.site)
        prior, factors = arguments.model(*self._model)
        row, owner = site, 0
        for count in site_counts(factors, prior.size)[:-1]:
            if row < count:
                break
            row, owner = row - count, owner + 1
        name = type(factors[owner]).__name__
        where = name if len(factors) == 1 else f"row {row} of factor {owner}, {name}"
        detail = "power, init or the schedule's settings"
        try:
            validate((prior, factors))
        except ValueError as error:
            detail = str(error)
        facts = {"site": f"site {site} ({where})", "gap": self.history.gap[-1], "detail": detail}
        return explain(code, dtype_of(prior), self.fit, sweeps=self.sweeps, **facts)


def conclude(
    prior: Any,
    factor: Factors,
    result: Result,
    options: Options,
    throw: bool,
    fit: Fit | None = None,
    learned: tuple[int, ...] = (),
) -> Posterior:
    """The posterior of a run. Where the run's values are known, a failure is raised now."""
    factor = tuple(factor) if isinstance(factor, list) else factor
    post = trees.build(
        Posterior,
        fit=fit,
        _model=(prior, factor),
        _result=result,
        _learned=learned,
        _throw=bool(throw),
    )
    code = concrete(result.status.code)
    if isinstance(code, Tracer) or code <= Code.COMPLETED:
        return post
    if code == Code.INVALID_INPUT:
        validate((prior, factor, options, arguments.model(prior, factor)))
    if throw or code == Code.INVALID_INPUT:
        post.check()
    return post


@compiled
def _query(
    query: Callable[..., T], prior: Any, factor: Factors, result: Result, keys: Any, args: Any
) -> T:
    """Each run of a batch has its own `keys`, and all share the `args`."""

    def one_run(prior: Any, factor: Factors, result: Result, keys: Any) -> T:
        value = query(*arguments.model(prior, factor), result, *keys, *args)
        return nan_derivatives_unless(result.status.ok, value)

    for _ in result.status.code.shape:
        one_run = eqx.filter_vmap(one_run)
    return one_run(prior, factor, result, keys)


def _distribution(prior: Prior, factors: tuple[Factor, ...], result: Result) -> Distribution:
    structure = Problem(prior, factors, 1.0).structure
    return structure.distribution(result.moments.sites, result.factorization)


def _predict(
    prior: Predictive, factors: tuple[Factor, ...], result: Result, inputs: Any, joint: bool
) -> Distribution:
    return prior.predict(inputs, result.moments.sites, result.factorization, joint)


def _seen_at_the_end(
    prior: Prior, factors: tuple[Factor, ...], result: Result
) -> tuple[Distribution, Distribution]:
    structure = Problem(prior, factors, 1.0).structure
    now = structure.condition(result.moments.sites, 1.0, result.factorization)
    return now.marginals, now.cavities


def _draws(
    prior: Sampling, factors: Any, result: Result, key: PRNGKeyArray, inputs: Any, count: int
) -> Array:
    return prior.draws(inputs, result.moments.sites, result.factorization, key, count)


def _split(key: PRNGKeyArray, batch: tuple[int, ...]) -> tuple[PRNGKeyArray]:
    return (jax.random.split(key, batch) if batch else key,)


def _leave_one_out(prior: Prior, factors: tuple[Factor, ...], result: Result) -> Float[Array, " n"]:
    # One whole copy of the site is left out, also when the run had a power below 1.
    problem = Problem(prior, factors, 1.0)
    structure, likelihood = problem.structure, problem.likelihood
    now = structure.condition(result.moments.sites, likelihood.power, result.factorization)
    return likelihood.scores(now.cavities)


@compiled
def _sample(q: Distribution, key: PRNGKeyArray, n: int, batch_axes: int) -> Array:
    return jnp.moveaxis(q.sample(key, n), 0, batch_axes)
