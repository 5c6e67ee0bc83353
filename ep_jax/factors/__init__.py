"""Likelihoods and constraints. The first argument is the data, with one entry a site."""

from ep_jax.factors.base import Factor, Tilted
from ep_jax.factors.binary import Probit, Step
from ep_jax.factors.gaussian import Gaussian
from ep_jax.factors.interval import Interval
from ep_jax.factors.predictive import Bernoulli

__all__ = ["Bernoulli", "Factor", "Gaussian", "Interval", "Probit", "Step", "Tilted"]
