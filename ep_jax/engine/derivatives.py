"""Derivatives at a fixed point. None of them passes through the loop.

Each function returns what the loop found, and only attaches a derivative to it. So a call that
is not differentiated pays nothing, and memory does not grow with the number of sweeps.
"""

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ep_jax import trees
from ep_jax.engine import implicit
from ep_jax.engine.likelihood import Likelihood
from ep_jax.engine.problem import Moments, Problem, sites_share
from ep_jax.factors.base import is_one
from ep_jax.families import Site

T = TypeVar("T")


@eqx.filter_custom_jvp
def at_fixed_point(problem: Problem, found: Moments, factorization: Any, ok: Array) -> Moments:
    """`found`, moving with `problem` so that it stays a fixed point."""
    return found


@at_fixed_point.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Moments, Moments]:
    problem, found, factorization, ok = primals
    moments = at_fixed_point(*primals)
    sites, frame = moments.sites, found.marginals

    def evaluate(problem: Problem, sites: Site) -> tuple[Site, Moments]:
        iterate = problem.evaluate_with(sites, factorization)
        return iterate.proposals, problem.moments(iterate)

    # sites = proposals(problem, sites), so (1 − ∂proposals/∂sites) d sites = ∂proposals/∂problem.
    # Each site is measured against its marginal, which gives the system one scale.
    push, direct = implicit.tangent_of(lambda p: evaluate(p, sites), problem, tangents[0])
    _, respond = jax.linearize(lambda s: evaluate(problem, s), sites)
    change = implicit.solve(
        lambda x: x / frame.standardize(respond(frame.unstandardize(x))[0]),
        trees.nan_unless(ok, frame.standardize(push)),
    )
    return moments, jax.tree.map(jnp.add, direct, respond(frame.unstandardize(change))[1])


@eqx.filter_custom_jvp
def stationary_evidence(
    problem: Problem, moments: Moments, factorization: Any, value: Float[Array, ""]
) -> Float[Array, ""]:
    """`value`, the log evidence at a fixed point, where it is stationary in sites and cavities."""
    return value


@stationary_evidence.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
    # The tangents of `moments` are ignored and not stopped: second derivatives do depend on them.
    (problem, moments, factorization, _), tangent = primals, tangents[0]
    change = jnp.zeros_like(primals[3])
    if jax.tree.leaves(tangent.structure):
        change += problem.structure.evidence_tangent(
            tangent.structure, moments.sites, factorization
        )

    def factors_share(likelihood: Likelihood) -> Array:
        # The marginals stand still, so the cavities move with the power.
        cavities, power = moments.cavities, likelihood.power
        if not is_one(power):
            cavities *= moments.sites ** (problem.likelihood.power - power)
        log_normalizers = likelihood.propose(cavities)[0].log_normalizer
        return sites_share(log_normalizers, moments.marginals, cavities, power)

    if jax.tree.leaves(tangent.likelihood):
        change += implicit.tangent_of(factors_share, problem.likelihood, tangent.likelihood)
    return stationary_evidence(*primals), change


@eqx.filter_custom_jvp
def moving_evidence(
    problem: Problem, found: Moments, factorization: Any, value: Float[Array, ""], ok: Array
) -> Float[Array, ""]:
    """`value`, the log evidence at the fixed point of a rule under which it is not stationary."""
    return value


@moving_evidence.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
    problem, found, factorization, _, ok = primals

    def formula(problem: Problem) -> Array:
        sites = at_fixed_point(problem, found, factorization, ok).sites
        return problem.log_evidence(problem.evaluate_with(sites, factorization))

    return moving_evidence(*primals), implicit.tangent_of(formula, problem, tangents[0])


@eqx.filter_custom_jvp
def nan_derivatives_unless(ok: Bool[Array, ""], tree: T) -> T:
    """`tree` as it is, whose derivatives are NaN if the run failed."""
    return tree


@nan_derivatives_unless.def_jvp
def _(primals: Any, tangents: Any) -> Any:
    ok, tree = primals
    return nan_derivatives_unless(*primals), trees.nan_unless(
        ok, implicit.zeros_where_none(tangents[1], tree)
    )
