"""Exponential families: each is a distribution and its site."""

from ep_jax.families.base import Distribution, Site
from ep_jax.families.multivariate_normal import MultivariateNormal, MultivariateNormalSite
from ep_jax.families.normal import Normal, NormalSite

__all__ = [
    "Distribution",
    "MultivariateNormal",
    "MultivariateNormalSite",
    "Normal",
    "NormalSite",
    "Site",
]
