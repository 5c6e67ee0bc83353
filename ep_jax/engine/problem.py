"""A prior with its likelihood, and all that is known about them at one set of sites."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ep_jax import trees
from ep_jax.engine.likelihood import Likelihood
from ep_jax.engine.status import Code
from ep_jax.factors.base import Factor, Power
from ep_jax.families import Distribution, Site, quadratic
from ep_jax.priors.base import Conditioned, Prior, Structure


class Iterate(NamedTuple):
    """Sites, with what `condition` and the step make of them.

    Attributes:
        log_normalizers: of each site's tilted density.
        proposals: the sites that undamped updates would give.
        error: what numerical integration may have left in each proposal, as a gap.
        doubtful: where that is too much.
        free: under a floor on the precisions, the proposals without it and the tilted means.
    """

    sites: Site
    factorization: Any
    conditioned: Conditioned
    log_normalizers: Float[Array, " n"]
    proposals: Site
    error: Float[Array, " n"]
    doubtful: Bool[Array, " n"]
    free: tuple[Site, Array] | None

    @property
    def at(self) -> tuple[Site, Conditioned, Any]:
        """What a structure's `tracker` and `response` start from."""
        return self.sites, self.conditioned, self.factorization

    def tilt_faults(self) -> Int[Array, " n"]:
        """The `Code` of each site whose step is not finite, and 0 for the others."""
        finite = trees.finite_rows((self.log_normalizers, self.proposals))
        code = jnp.where(self.log_normalizers == -jnp.inf, Code.IMPOSSIBLE, Code.NOT_FINITE)
        return jnp.where(finite, 0, jnp.where(self.doubtful, Code.INACCURATE, code))


class Moments(NamedTuple):
    """The parts of a posterior that cost N to hold. See `Conditioned` for their meaning."""

    sites: Site
    variable: Distribution
    marginals: Distribution
    cavities: Distribution


class Problem(eqx.Module):
    """What a run works on.

    Attributes:
        min_precision: the floor that proposals are projected onto, in constrained EP.
    """

    structure: Structure
    likelihood: Likelihood
    min_precision: Float[Array, ""] | None

    def __init__(
        self,
        prior: Prior,
        factors: tuple[Factor, ...],
        power: Power,
        min_precision: Float[Array, ""] | None = None,
        any_sites: bool = False,
    ) -> None:
        """With `any_sites`, sites may leave the form in which their factors propose them."""
        self.min_precision = min_precision
        self.likelihood = Likelihood(factors, power, prior.size)
        structure = prior.prepare(self.likelihood.size)
        structure = structure.for_sites(self.likelihood.power, self.likelihood.copies)
        contrasts = self.likelihood.contrasts and not any_sites
        self.structure = structure.for_contrasts() if contrasts else structure

    @property
    def stationary(self) -> bool:
        """Whether the evidence is stationary in the sites at a fixed point."""
        return self.likelihood.stationary and self.min_precision is None

    def constrained(self, sites: Site, means: Array) -> Site:
        """`sites` raised to the floor. Where they took the marginals to `means`, they still do."""
        assert self.min_precision is not None
        raised = quadratic.floored(sites, self.min_precision, means)
        return trees.select(self.likelihood.mask, raised, sites)

    def neutral(self) -> Site:
        return self.structure.marginals().neutral()

    def given_sites(self, sites: Site | None, name: str) -> Site:
        """A user's sites, written out to one a row, with the masked ones switched off."""
        neutral = self.neutral()
        if sites is None:
            return neutral
        if type(sites) is not type(neutral):
            raise ValueError(f"{name} must be a {type(neutral).__name__}, such as post.sites")
        for given, wanted in zip(jax.tree.leaves(sites), jax.tree.leaves(neutral), strict=True):
            if given.shape not in ((), wanted.shape[1:], wanted.shape):
                raise ValueError(f"{name} must have shape {wanted.shape}, but has {given.shape}")
        return trees.select(self.likelihood.mask, neutral * sites, neutral)

    def evaluate(self, sites: Site) -> Iterate:
        """Condition on the sites, and take the step at each of them."""
        return self.evaluate_with(sites, self.structure.factorize(sites))

    def evaluate_with(self, sites: Site, factorization: Any) -> Iterate:
        power = self.likelihood.power
        conditioned = self.structure.condition(sites, power, factorization)
        tilted, proposals = self.likelihood.propose(conditioned.cavities)
        assert tilted.error is not None and tilted.doubtful is not None
        accuracy = tilted.error / jax.lax.stop_gradient(power), tilted.doubtful
        free = None if self.min_precision is None else (proposals, tilted.mean)
        proposals = proposals if free is None else self.constrained(*free)
        return Iterate(
            sites, factorization, conditioned, tilted.log_normalizer, proposals, *accuracy, free
        )

    def moments(self, iterate: Iterate) -> Moments:
        now = iterate.conditioned
        variable = self.structure.variable(*iterate.at)
        return Moments(iterate.sites, variable, now.marginals, now.cavities)

    def gaps(self, iterate: Iterate) -> Float[Array, " n"]:
        """The distance between each site's tilted and marginal moments, undamped.

        It is taken through the proposed change of the site, so a power below 1 cannot shrink it.
        """
        change = iterate.proposals / iterate.sites
        own = iterate.conditioned.marginals.gap(change)
        return own + self.structure.joint_gap(iterate.conditioned, change)

    def log_evidence(self, iterate: Iterate) -> Float[Array, ""]:
        """`log prior(μ) − log q(μ) + Σᵢ [log Zᵢ + log marginalᵢ(μᵢ) − log cavityᵢ(μᵢ)] / power`.

        Any point `μ` gives the same value. At q's mean no large terms cancel.
        """
        now = iterate.conditioned
        return now.log_share + sites_share(
            iterate.log_normalizers, now.marginals, now.cavities, self.likelihood.power
        )


def sites_share(
    log_normalizers: Float[Array, " n"],
    marginals: Distribution,
    cavities: Distribution,
    power: Power,
) -> Float[Array, ""]:
    """The sum over the sites in `Problem.log_evidence`."""
    scales = marginals.log_prob(marginals.mean) - cavities.log_prob(marginals.mean)
    return jnp.sum((log_normalizers + scales) / power)
