"""Linear models whose `q` keeps only some of the correlations between the weights."""

from jaxtyping import Array, Float

from ep_jax.priors.base import OnWeights
from ep_jax.priors.factorized.filtered import Filterable
from ep_jax.priors.factorized.forms import Form
from ep_jax.priors.factorized.structure import Factorized
from ep_jax.priors.factorized.weights import Weights
from ep_jax.rows import Design


def structure_of(
    design: Design, offset: Float[Array, " n"], weights: Weights, form: Form
) -> OnWeights:
    """For a prepared `design`, with sites on `design @ weights + offset`."""
    return Filterable(Factorized(design, offset, weights, form))
