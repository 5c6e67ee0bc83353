"""Which sites move, and how far."""

from ep_jax.schedules.adf import ADF
from ep_jax.schedules.auto import Auto
from ep_jax.schedules.double_loop import DoubleLoop
from ep_jax.schedules.parallel import Parallel
from ep_jax.schedules.sequential import Sequential

__all__ = ["ADF", "Auto", "DoubleLoop", "Parallel", "Sequential"]
