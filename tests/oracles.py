"""Answers that share no code with the package: NumPy, SciPy and mpmath."""

from types import SimpleNamespace

import mpmath
import numpy as np
from scipy import stats


def rbf(X, Z, lengthscale, variance):
    X, Z = (np.reshape(A, (len(A), -1)) / lengthscale for A in (X, Z))
    return variance * np.exp(-((X[:, None] - Z) ** 2).sum(axis=-1) / 2)


def labelled(seed, n=24):
    """Two inputs, and noisy labels."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 2))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * rng.normal(size=n) > 0


def regression(K, y, noise, mean=0.0):
    """Exact GP regression."""
    total = K + noise * np.eye(len(K))
    gain = np.linalg.solve(total, K).T
    return SimpleNamespace(
        mean=mean + gain @ (y - mean),
        covariance=K - gain @ K,
        log_evidence=stats.multivariate_normal(mean + np.zeros(len(K)), total).logpdf(y),
    )


def label_moments(y, noise=1.0, flip=0.0):
    """The tilted moments of `flip + (1 − 2 flip) Φ(±f / √noise)`, as a function of the site."""

    def moments(i, mean, variance):
        sign, total = 1 if y[i] else -1, variance + noise
        z = sign * mean / np.sqrt(total)
        mass = flip + (1 - 2 * flip) * stats.norm.cdf(z)
        r = (1 - 2 * flip) * stats.norm.pdf(z) / mass
        shift = sign * variance * r / np.sqrt(total)
        return np.log(mass), mean + shift, variance - variance**2 * r * (z + r) / total

    return moments


def interval_moments(lower, upper):
    def moments(i, mean, variance):
        ends = (np.array([lower[i], upper[i]]) - mean) / np.sqrt(variance)
        m, v = stats.truncnorm.stats(*ends)
        return np.log(np.diff(stats.norm.cdf(ends))[0]), mean + np.sqrt(variance) * m, variance * v

    return moments


def textbook_ep(K, moments, *, mean=0.0, sweeps=3000, step=0.7):
    """Sequential EP with a fresh inverse at every site, for a prior N(mean, K)."""
    n = len(K)
    tau, nu, log_z, scales = np.zeros((4, n))  # sites on f − mean

    def q():
        covariance = np.linalg.solve(np.eye(n) + K * tau, K)
        return covariance @ nu, covariance

    for _ in range(sweeps):
        before = np.concatenate([tau, nu])
        for i in range(n):
            mu, covariance = q()
            s = covariance[i, i]
            v = 1 / (1 / s - tau[i])
            m = v * (mu[i] / s - nu[i])
            log_z[i], new_mean, new_variance = moments(i, m + mean, v)
            scales[i] = (np.log(v / s) + m**2 / v - mu[i] ** 2 / s) / 2
            tau[i] += step * (1 / new_variance - 1 / s)
            nu[i] += step * ((new_mean - mean) / new_variance - mu[i] / s)
        if np.allclose(before, np.concatenate([tau, nu]), rtol=1e-11, atol=1e-11):
            break
    mu, covariance = q()
    joint = (nu @ mu - np.linalg.slogdet(np.eye(n) + K * tau)[1]) / 2
    return SimpleNamespace(
        mean=mu + mean,
        covariance=covariance,
        precision=tau,
        log_normalizers=log_z,
        log_evidence=joint + (log_z + scales).sum(),
    )


def truncated(mean, variance, lower, upper, noise=0):
    """log P, mean and variance of f ~ N(mean, variance) given lower < f + noise < upper."""
    std = mpmath.sqrt(variance + noise)
    a, b = (lower - mean) / std, (upper - mean) / std
    mass = mpmath.ncdf(-a) - mpmath.ncdf(-b) if a > 0 else mpmath.ncdf(b) - mpmath.ncdf(a)
    first = (mpmath.npdf(a) - mpmath.npdf(b)) / mass
    ends = [x * mpmath.npdf(x) if mpmath.isfinite(x) else 0 for x in (a, b)]
    shrinkage = first**2 - (ends[0] - ends[1]) / mass
    gain = variance / std
    return mpmath.log(mass), mean + gain * first, variance - gain**2 * shrinkage


def differences(fn, x, step=1e-4):
    """The Jacobian by central differences, with the input's axis last."""
    x = np.asarray(x, float)
    columns = [np.asarray(fn(x + h)) - np.asarray(fn(x - h)) for h in step * np.eye(len(x))]
    return np.stack(columns, axis=-1) / (2 * step)
