"""C independent normal vectors with dense covariances, where site `i` sees entry `i` of each.

`K` is block diagonal over the functions, the site precisions `T` are block diagonal over the
points, and `Σ = (K⁻¹ + T)⁻¹`. What belongs to one point has the axes `(n, c)` or `(n, c, c)`.
Matrices over all values have the axes `(c, n, c, n)`, so that the long axis is the last.
"""

from ep_jax.priors.outputs.structure import Outputs

__all__ = ["Outputs"]
