"""Pieces of log densities, arranged so that large counts and concentrations do not cancel."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr
from jaxtyping import Array

LOG_ROOT_2PI = math.log(2 * math.pi) / 2

# B₂ₖ / (2k (2k − 1)), highest first. From `_SHIFT` on, the series is right to 1e-15.
_STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_SHIFT = 8


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    total = jnp.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


@jax.custom_jvp
def exp_excess(x: Array) -> Array:
    """`eˣ − 1 − x`. Near zero it is a series, so that a large multiple of it keeps its digits."""
    reach, order = (0.004, 5) if x.dtype == jnp.float64 else (0.5, 9)
    series = _polynomial(tuple(1 / math.factorial(k) for k in range(order, 1, -1)), x)
    return jnp.where(jnp.abs(x) < reach, x * x * series, jnp.exp(x) - 1 - x)


@exp_excess.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), value = primals, exp_excess(*primals)
    return value, jnp.where(x < -30, -1, value + x) * tangents[0]


@jax.custom_jvp
def log_sigmoid(x: Array) -> Array:
    """`−log(1 + e⁻ˣ)`, through the series of artanh: on the CPU, `log1p` is not vectorised."""
    small = jnp.exp(jnp.where(x < 0, x, -x))
    s = small / (2 + small)
    terms = 15 if x.dtype == jnp.float64 else 7
    return jnp.minimum(x, 0) - s * _polynomial(
        tuple(2 / (2 * k + 1) for k in range(terms))[::-1], s * s
    )


@log_sigmoid.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,) = primals
    small = jnp.exp(jnp.where(x < 0, x, -x))
    return log_sigmoid(x), jnp.where(x < 0, 1, small) / (1 + small) * tangents[0]


def stirling(x: Array) -> Array:
    """`log x! − (x log x − x)` for `x ≥ 0`, which grows only as `log √(2πx)`."""
    small = x < _SHIFT
    low = jnp.where(small, jnp.maximum(x, jnp.finfo(x.dtype).tiny), 1)
    high = jnp.where(small, x + _SHIFT, x)
    series = LOG_ROOT_2PI + jnp.log(high) / 2 + _polynomial(_STIRLING, high**-2) / high
    ratio = math.prod((low + k) / (low + _SHIFT) for k in range(1, _SHIFT + 1))
    back = low * (jnp.log(low + _SHIFT) - jnp.log(low)) - jnp.log(ratio) - _SHIFT
    return series + jnp.where(small, back, 0)


def log_cdf(x: Array) -> Array:
    """`log Φ(x)`. JAX's default series leaves a step of 4e-9 where it takes over."""
    return log_ndtr(x, 6)


def log_between(start: Array, width: Array) -> Array:
    """`log(Φ(start + width) − Φ(start))`, for the interval whose `start` is nearer to zero."""
    middle = start + width / 2
    narrow = width * (1 + jnp.abs(middle)) < 0.25
    # Taylor's series of the integral, in Hermite polynomials.
    w, x = jnp.where(narrow, width, 0.1), jnp.where(narrow, middle, 0)
    w2, x2 = w * w, x * x
    terms = (((x2 - 15) * x2 + 45) * x2 - 15) / 322560, ((x2 - 6) * x2 + 3) / 1920, (x2 - 1) / 24
    series = jnp.log(w * (1 + ((terms[0] * w2 + terms[1]) * w2 + terms[2]) * w2))

    width = jnp.where(narrow, 1, width)
    tail = log_cdf(-start)
    # Far out both tails round to one number, but they differ by at least this.
    fall = jnp.minimum(log_cdf(-start - width) - tail, -width * jnp.maximum(middle, 0))
    return jnp.where(narrow, series - x2 / 2 - LOG_ROOT_2PI, tail + jnp.log1p(-jnp.exp(fall)))


def _rarer(a: Array, b: Array) -> tuple[Array, Array, Array, Array]:
    """The sign and size of the smaller count, and positive stand-ins for it and the larger."""
    sign = jnp.where(a > b, -1, 1).astype(a.dtype)
    few, many = jnp.where(a > b, b, a), jnp.where(a > b, a, b)
    many = jnp.where(many > 0, many, 1)
    return sign, few, jnp.where(few > 0, few, jnp.minimum(many, 1)), many


def logistic_kernel(a: Array, b: Array, x: Array) -> Array:
    """`a log σ(x) + b log σ(−x)`, less a constant that brings its largest value near zero."""
    sign, few, some, many = _rarer(a, b)
    distance = sign * x - jnp.log(some / many)
    near = jnp.minimum(distance, 60)
    rise = jnp.log1p(some / (some + many) * jnp.expm1(near)) + (distance - near)
    return few * distance - (a + b) * rise


def logistic_constant(a: Array, b: Array) -> Array:
    """That constant, plus `log((a + b)! / (a! b!))`."""
    _, few, some, many = _rarer(a, b)
    interior = stirling(some + many) - stirling(some) - stirling(many)
    return jnp.where(few > 0, interior, -(a + b) * jnp.log1p(some / many))
