"""Linear models, where site `i` sees `xᵢ · w + offsetᵢ` and `q` keeps every correlation."""

from ep_jax.priors.linear.prior import Linear

__all__ = ["Linear"]
