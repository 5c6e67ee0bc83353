"""Plain EP in NumPy and float64, at the benchmarks' sizes. It shares no code with the package."""

from types import SimpleNamespace

import numpy as np
from scipy import linalg, special, stats
from scipy.spatial.distance import cdist


def rbf(X, Z, lengthscale, variance):
    return variance * np.exp(-cdist(X, Z, "sqeuclidean") / (2 * lengthscale**2))


def probit(y, mean, variance):
    """The tilted log normalisers, means and variances."""
    scale = (2 * y - 1) / np.sqrt(1 + variance)
    z = scale * mean
    log_mass = special.log_ndtr(z)
    ratio = np.exp(-(z**2 + np.log(2 * np.pi)) / 2 - log_mass)
    gain = scale * variance
    return log_mass, mean + gain * ratio, variance - gain**2 * ratio * (z + ratio)


def poisson(y, mean, variance):
    """The same, on a fine grid."""
    grid, step = np.linspace(-12, 12, 1501, retstep=True)
    f = mean[:, None] + np.sqrt(variance)[:, None] * grid
    logs = y[:, None] * f - np.exp(f) - special.gammaln(y + 1)[:, None] + stats.norm.logpdf(grid)
    weights = special.softmax(logs, axis=1)
    centre = (weights * f).sum(axis=1)
    spread = (weights * (f - centre[:, None]) ** 2).sum(axis=1)
    return special.logsumexp(logs, axis=1) + np.log(step), centre, spread


def _ep(condition, moments, y):
    """Damped parallel sweeps. `condition` gives q from the sites, for a prior of mean zero."""
    precision, slope = np.full(len(y), 1e-6), np.zeros(len(y))
    for _ in range(500):
        q = condition(precision, slope)
        mean, variance = q.marginals
        width = 1 / (1 / variance - precision)
        centre = width * (mean / variance - slope)
        log_normalizers, tilted_mean, tilted_variance = moments(y, centre, width)
        gaps = (tilted_mean - mean) / np.sqrt(variance), tilted_variance / variance - 1
        if np.abs(gaps).max() < 1e-9:
            scales = np.log(width / variance) + centre**2 / width - mean**2 / variance
            joint = slope @ mean - q.log_determinant + scales.sum()
            q.log_evidence = log_normalizers.sum() + joint / 2
            return q
        precision += 0.8 * (1 / tilted_variance - 1 / variance)
        slope += 0.8 * (tilted_mean / tilted_variance - mean / variance)
    raise RuntimeError("The reference EP did not converge")


def gp(X, y, lengthscale, variance, moments=probit):
    """With `predict`, and `gradient`: the evidence's, in the logarithms of the two parameters."""
    K = rbf(X, X, lengthscale, variance)

    def condition(precision, slope):
        root = np.sqrt(np.maximum(precision, 0))
        L = linalg.cholesky(np.eye(len(K)) + root[:, None] * K * root, lower=True)
        a = slope - root * linalg.cho_solve((L, True), root * (K @ slope))

        def whiten(columns):
            return linalg.solve_triangular(L, root[:, None] * columns, lower=True)

        def carried(cross):
            return a @ cross, variance - (whiten(cross) ** 2).sum(axis=0)

        def gradient():
            half = whiten(np.eye(len(K)))
            terms = (np.outer(a, a) - half.T @ half) * K / 2
            return np.array(
                [(terms * cdist(X, X, "sqeuclidean")).sum() / lengthscale**2, terms.sum()]
            )

        q = SimpleNamespace(marginals=carried(K), log_determinant=2 * np.log(np.diag(L)).sum())
        q.mean, q.variance = q.marginals
        q.predict, q.gradient = lambda Z: carried(rbf(X, Z, lengthscale, variance)), gradient
        return q

    return _ep(condition, moments, y)


def linear(X, y):
    """Probit regression with standard normal weights."""

    def condition(precision, slope):
        covariance = np.linalg.inv(np.eye(X.shape[1]) + X.T * precision @ X)
        mean = covariance @ (slope @ X)
        return SimpleNamespace(
            mean=mean,
            variance=np.diag(covariance),
            marginals=(X @ mean, (X @ covariance * X).sum(axis=1)),
            log_determinant=-np.linalg.slogdet(covariance)[1],
        )

    return _ep(condition, probit, y)


def filtered(indices, values, y, size):
    """One pass of the same model with independent weights. No row repeats a column."""
    q = SimpleNamespace(mean=np.zeros(size), variance=np.ones(size), log_evidence=0.0)
    for columns, x, label in zip(indices, values, y, strict=True):
        gain = q.variance[columns] * x
        mean, variance = x @ q.mean[columns], x @ gain
        log_normalizer, tilted_mean, tilted_variance = probit(label, mean, variance)
        q.mean[columns] += gain * (tilted_mean - mean) / variance
        q.variance[columns] -= gain**2 * (variance - tilted_variance) / variance**2
        q.log_evidence += log_normalizer
    return q
