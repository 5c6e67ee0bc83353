"""Expectation propagation in JAX."""

from ep_jax import constraints, factors, kernels, models, schedules
from ep_jax.batch import batch
from ep_jax.engine.step import cavity, divide, project, tilt, update
from ep_jax.factors import Tilted
from ep_jax.failure import InferenceError
from ep_jax.families import MultivariateNormal, Normal
from ep_jax.fields import field
from ep_jax.fit import fit
from ep_jax.fitting.parameters import constrain, trainable, unconstrain
from ep_jax.infer import infer, log_evidence, sweep
from ep_jax.posterior import Posterior
from ep_jax.priors.factorized.forms import LowRank
from ep_jax.priors.gp import GP
from ep_jax.priors.latent_gaussian import LatentGaussian
from ep_jax.priors.linear import Linear
from ep_jax.priors.observed import Derivatives
from ep_jax.rows import Rows

__all__ = [
    "GP",
    "Derivatives",
    "InferenceError",
    "LatentGaussian",
    "Linear",
    "LowRank",
    "MultivariateNormal",
    "Normal",
    "Posterior",
    "Rows",
    "Tilted",
    "batch",
    "cavity",
    "constrain",
    "constraints",
    "divide",
    "factors",
    "field",
    "fit",
    "infer",
    "kernels",
    "log_evidence",
    "models",
    "project",
    "schedules",
    "sweep",
    "tilt",
    "trainable",
    "unconstrain",
    "update",
]

__version__ = "0.1.0"
