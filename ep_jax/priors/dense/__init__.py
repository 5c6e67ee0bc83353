"""A normal vector with a dense covariance `K`, where site `i` sees coordinate `i`.

Throughout, `T` is the diagonal matrix of site precisions `τ`, and `Σ = (K⁻¹ + T)⁻¹` is the
covariance of `q`. Nothing inverts `K`, which may be singular, and nothing adds jitter to it.
"""

from ep_jax.priors.dense.structure import Dense

__all__ = ["Dense"]
