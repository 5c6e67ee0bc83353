"""Likelihoods and constraints. The first argument is the data, with one entry a site."""

from ep_jax.factors.base import Factor, Tilted
from ep_jax.factors.binary import Logit, Probit, Step
from ep_jax.factors.censored import Censored, Ordinal
from ep_jax.factors.counts import Binomial, NegativeBinomial, Poisson
from ep_jax.factors.density import Density
from ep_jax.factors.gaussian import Gaussian
from ep_jax.factors.grouped import Grouped
from ep_jax.factors.heteroscedastic import Heteroscedastic
from ep_jax.factors.interval import Interval
from ep_jax.factors.log_density import LogDensity
from ep_jax.factors.monte_carlo import MonteCarlo
from ep_jax.factors.multiclass import Multiclass
from ep_jax.factors.observation import Compound
from ep_jax.factors.positive import Beta, Gamma, Weibull
from ep_jax.factors.predictive import Bernoulli, Levels
from ep_jax.factors.robust import Laplace, StudentT

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Censored",
    "Compound",
    "Density",
    "Factor",
    "Gamma",
    "Gaussian",
    "Grouped",
    "Heteroscedastic",
    "Interval",
    "Laplace",
    "Levels",
    "LogDensity",
    "Logit",
    "MonteCarlo",
    "Multiclass",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "Probit",
    "Step",
    "StudentT",
    "Tilted",
    "Weibull",
]
