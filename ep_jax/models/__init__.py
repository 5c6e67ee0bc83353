"""Ready-made models."""

from ep_jax.models.box import box_probability

__all__ = ["box_probability"]
