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
