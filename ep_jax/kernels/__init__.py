"""Covariance functions. They add and multiply, and hold plain arrays in natural units."""

from ep_jax.kernels.base import Kernel, Product, Sum
from ep_jax.kernels.constant import Constant, White
from ep_jax.kernels.dot_product import DotProduct
from ep_jax.kernels.periodic import Periodic
from ep_jax.kernels.stationary import RBF, Matern12, Matern32, Matern52, RationalQuadratic

__all__ = [
    "RBF",
    "Constant",
    "DotProduct",
    "Kernel",
    "Matern12",
    "Matern32",
    "Matern52",
    "Periodic",
    "Product",
    "RationalQuadratic",
    "Sum",
    "White",
]
