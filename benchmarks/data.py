"""The benchmarks' data, the same in every environment."""

import numpy as np


def classification(data, seed=0):
    """Standardised breast cancer data, or `data` seeded points with five inputs."""
    if data == "breast cancer":
        from sklearn.datasets import load_breast_cancer

        X, y = load_breast_cancer(return_X_y=True)
        return (X - X.mean(axis=0)) / X.std(axis=0), y
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(data, 5))
    return X, (np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * rng.normal(size=data) > 0).astype(int)


def observations(factor, n, seed=0):
    """The inputs of `classification`, with data that suit the factor of that name."""
    if factor in ("Probit", "Logit"):
        return classification(n, seed)
    X, rng = classification(n, seed)[0], np.random.default_rng(seed + 1)
    f = np.sin(2 * X[:, 0]) + X[:, 1]
    return X, rng.poisson(np.exp(f)) if factor == "Poisson" else f + 0.2 * rng.standard_t(4, n)


def ordinary_cavities(n):
    """Counts, and the means and variances of cavities that could have given them."""
    rng = np.random.default_rng(0)
    mean, variance = rng.normal(1, 1, n), rng.uniform(0.05, 1, n)
    return 1.0 * rng.poisson(np.exp(rng.normal(mean, variance**0.5))), mean, variance
