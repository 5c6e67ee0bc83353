"""Every factor beside SciPy's account of it. A line here puts a factor in all the tests."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import stats
from scipy.special import expit, log_expit, log_ndtr, ndtr

from ep_jax import factors as F

LABELS = np.array([1, 1, 0, 1, 0, 0])
COUNTS = np.array([0, 3, 7, 1, 0, 2])
REALS = np.array([0.3, 0.9, -0.2, 1.9, -0.6, -0.1])
TIMES, SHARES = np.exp(REALS), expit(REALS)
SIGNS, TRIALS = 2 * LABELS - 1, COUNTS + 3 * LABELS + 1
LOWER, UPPER = REALS - [0.5, np.inf, 0.2, 1, 0.3, 2], REALS + np.array([1, 0.5, 1, np.inf, 2, 0.1])
CUTS = np.array([-np.inf, -0.5, 0.2, 1.0, np.inf])
LEVELS = np.array([1, 3, 0, 2, 0, 1])


class Case(NamedTuple):
    """`make(rows, **keywords)` is the factor, and `log_density(i, f)` its value at row `i`."""

    make: Any
    log_density: Any
    data: Any = None
    """The SciPy distribution of row `i`'s data given `f`."""
    edges: Any = lambda i: []
    """Where row `i`'s factor is not smooth."""
    tol: float = 3e-6


class VectorCase(NamedTuple):
    """A factor on two numbers. `tol` is the error of its approximate moments."""

    make: Any
    log_density: Any
    tol: float = 3e-6

    def moments(self, i, mean, covariance, power):
        z, weights = grid(np.linspace(-8, 8, 21))
        z = np.stack(np.meshgrid(z, z), axis=-1).reshape(-1, 2)
        f = mean + z @ np.linalg.cholesky(covariance).T
        logs = power * self.log_density(i, f.T) + stats.norm.logpdf(z).sum(axis=1)
        p = np.outer(weights, weights).ravel() * np.exp(logs)
        return np.log(p.sum()), p @ f / p.sum(), np.cov(f.T, aweights=p, ddof=0)


def _from(make, y, data, **options):
    def log_density(i, f):
        given = data(i, f)
        return (given.logpmf if hasattr(given, "pmf") else given.logpdf)(y[i])

    return Case(make, log_density, data, **options)


def _between(lower, upper, f, std):
    a, b = (lower - f) / std, (upper - f) / std
    return np.log(np.where(a > 0, ndtr(-a) - ndtr(-b), ndtr(b) - ndtr(a)))


def _skewed(f, y, scale):
    """Asymmetric Laplace noise, as in quantile regression."""
    return -jnp.maximum(0.8 * (y - f), 0.2 * (f - y)) / scale + jnp.log(0.16 / scale)


def _logistic(w, y, x):
    return -jnp.logaddexp(0, -y * (x @ w))


# fmt: off
CASES = {
    "Gaussian": _from(lambda r, **k: F.Gaussian(REALS[r], variance=0.4, **k), REALS, lambda i, f: stats.norm(f, 0.4**0.5)),
    "Probit": Case(lambda r, **k: F.Probit(LABELS[r], **k), lambda i, f: log_ndtr(SIGNS[i] * f)),
    "Probit with lapses": _from(lambda r, **k: F.Probit(LABELS[r], guess=0.2, lapse=0.05, **k), LABELS, lambda i, f: stats.bernoulli(0.2 + 0.75 * ndtr(f))),
    "Logit": Case(lambda r, **k: F.Logit(LABELS[r], **k), lambda i, f: log_expit(SIGNS[i] * f), lambda i, f: stats.bernoulli(expit(f))),
    "Step": Case(lambda r, **k: F.Step(LABELS[r], 0.1, **k), lambda i, f: np.log(np.where(SIGNS[i] * f > 0, 0.9, 0.1)), edges=lambda i: [0]),
    "Interval": Case(lambda r, **k: F.Interval(LOWER[r], UPPER[r], **k), lambda i, f: np.log((LOWER[i] < f) & (f < UPPER[i]), dtype=float), edges=lambda i: [LOWER[i], UPPER[i]]),
    "Censored": Case(lambda r, **k: F.Censored(np.where(LABELS, LOWER, UPPER)[r], UPPER[r], variance=0.25, **k), lambda i, f: _between(LOWER[i], UPPER[i], f, 0.5) if LABELS[i] else stats.norm.logpdf(UPPER[i], f, 0.5)),
    "Ordinal": Case(lambda r, **k: F.Ordinal(LEVELS[r], cutpoints=CUTS[1:-1], **k), lambda i, f: _between(CUTS[LEVELS[i]], CUTS[LEVELS[i] + 1], f, 1)),
    "Binomial": _from(lambda r, **k: F.Binomial(COUNTS[r], trials=TRIALS[r], **k), COUNTS, lambda i, f: stats.binom(TRIALS[i], expit(f))),
    "Binomial with probit": _from(lambda r, **k: F.Binomial(COUNTS[r], trials=9, link="probit", **k), COUNTS, lambda i, f: stats.binom(9, ndtr(f))),
    "Poisson": _from(lambda r, **k: F.Poisson(COUNTS[r], exposure=TIMES[r], **k), COUNTS, lambda i, f: stats.poisson(TIMES[i] * np.exp(f))),
    "NegativeBinomial": _from(lambda r, **k: F.NegativeBinomial(COUNTS[r], concentration=2.5, exposure=2, **k), COUNTS, lambda i, f: stats.nbinom(2.5, 2.5 / (2.5 + 2 * np.exp(f)))),
    "StudentT": _from(lambda r, **k: F.StudentT(REALS[r], df=3, scale=0.5, **k), REALS, lambda i, f: stats.t(3, f, 0.5)),
    "Laplace": _from(lambda r, **k: F.Laplace(REALS[r], scale=0.5, **k), REALS, lambda i, f: stats.laplace(f, 0.5), edges=lambda i: [REALS[i]]),
    "Gamma": _from(lambda r, **k: F.Gamma(TIMES[r], concentration=3, **k), TIMES, lambda i, f: stats.gamma(3, scale=np.exp(f) / 3)),
    "Beta": _from(lambda r, **k: F.Beta(SHARES[r], concentration=9, **k), SHARES, lambda i, f: stats.beta(9 * expit(f), 9 * expit(-f))),
    "Weibull": Case(lambda r, **k: F.Weibull(TIMES[r], event=LABELS[r], concentration=1.5, **k), lambda i, f: (stats.weibull_min.logpdf if LABELS[i] else stats.weibull_min.logsf)(TIMES[i], 1.5, scale=np.exp(f)), lambda i, f: stats.weibull_min(1.5, scale=np.exp(f))),
    "LogDensity": Case(lambda r, **k: F.LogDensity(_skewed, REALS[r], scale=0.3, **k), lambda i, f: stats.laplace_asymmetric.logpdf(REALS[i], 2, f, 0.75), edges=lambda i: [REALS[i]]),
    "Grouped": Case(lambda r, **k: F.Grouped(F.Poisson([*COUNTS[r], *LEVELS[r]]), [*range(len(r))] * 2, **k), lambda i, f: stats.poisson.logpmf([[COUNTS[i]], [LEVELS[i]]], np.exp(f)).sum(axis=0)),
}
PAIRS = np.column_stack([REALS, SHARES])
VECTOR_CASES = {
    "Gaussian": VectorCase(lambda r, **k: F.Gaussian(PAIRS[r], variance=2.0, **k), lambda i, f: stats.norm.logpdf(PAIRS[i], f.T, 2**0.5).sum(axis=1)),
    "Heteroscedastic": VectorCase(lambda r, **k: F.Heteroscedastic(REALS[r], **k), lambda i, f: stats.norm.logpdf(REALS[i], f[0], np.exp(f[1] / 2))),
    "Multiclass": VectorCase(lambda r, **k: F.Multiclass(LABELS[r], classes=2, **k), lambda i, f: log_ndtr(SIGNS[i] * (f[1] - f[0]) / 2**0.5)),
    "MonteCarlo": VectorCase(lambda r, **k: F.MonteCarlo(F.LogDensity(_logistic, SIGNS[r], x=PAIRS[r]), **k), lambda i, f: log_expit(SIGNS[i] * PAIRS[i] @ f), tol=5e-3),
}
# fmt: on
ALL = np.arange(6)

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(24)


def grid(edges):
    """Gauss–Legendre nodes and weights between each of the `edges` and the next."""
    edges = np.unique(edges)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (1 + _NODES)).ravel(), (half * _WEIGHTS).ravel()


def tilted(log_density, mean, variance, edges=(), power=1.0):
    """The log normaliser, mean and variance, from twelve standard deviations either way."""
    edges = [edge for edge in edges if np.isfinite(edge)]
    f, weights = grid([*(mean + variance**0.5 * np.linspace(-12, 12, 49)), *edges])
    with np.errstate(all="ignore"):
        logs = power * log_density(f) + stats.norm.logpdf(f, mean, variance**0.5)
    p = weights * np.exp(logs - logs.max())
    centre = p @ f / p.sum()
    return np.log(p.sum()) + logs.max(), centre, p @ (f - centre) ** 2 / p.sum()


def moments_of(case, power=1.0):
    """The tilted moments as a function of the row and the cavity."""
    return lambda i, m, v: tilted(lambda f: case.log_density(i, f), m, v, case.edges(i), power)
