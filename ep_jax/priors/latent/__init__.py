"""A normal vector of D values, where site `i` sees `Aᵢ · f` and sites are many: weight space.

Throughout, `K` is the prior's covariance, `P = Aᵀ T A` the sites' precision on the vector, `h` the
gradient of their logarithms at the prior's mean, and `Σ = (K⁻¹ + P)⁻¹`. `K` may be singular and
`P` indefinite. No matrix has a side of N.
"""

from ep_jax.priors.latent.structure import Latent

__all__ = ["Latent"]
