"""`Linear`'s structures beside "full": their errors and their times.

`python -m benchmarks.structures [accuracy speed]`. The first needs scikit-learn.
"""

import sys

import jax
import numpy as np

import ep_jax as ep
from benchmarks.harness import measure

# The kind of design, its rows and its columns.
SIZES = [
    ("correlated", 532, 8),
    ("correlated", 20_000, 50),
    ("correlated", 300, 3000),
    ("matches", 50_000, 2000),
    ("hashed", 2000, 2**20),
]


def simulated(kind, rows, columns):
    """A design, and probit labels from weights that were drawn for it."""
    rng = np.random.default_rng(0)
    if kind in ("independent", "correlated"):
        X = rng.normal(size=(rows, columns))
        if kind == "correlated":
            X += rng.normal(size=(rows, 3)) @ rng.normal(size=(3, columns))
        latent = X @ rng.normal(size=columns) / columns**0.5
    else:
        if kind == "matches":
            indices, values = rng.integers(columns, size=(rows, 2)), np.array([1.0, -1.0])
        else:
            indices, values = (columns ** rng.random((rows, 20))).astype(int) - 1, np.ones(20)
        X = ep.Rows(indices, values, size=columns)
        latent = rng.normal(size=columns)[indices] @ values
    return X, latent + rng.normal(size=rows) > 0


def posterior(X, y, structure, groups):
    """A number as `structure` is a rank."""
    groups = groups if structure == "block" else None
    structure = structure if isinstance(structure, str) else ep.LowRank(structure)
    return ep.infer(ep.Linear(X, groups=groups, structure=structure), ep.factors.Probit(y))


def accuracy():
    from sklearn.datasets import load_breast_cancer

    X, y = load_breast_cancer(return_X_y=True)
    sets = {"breast cancer": ((X - X.mean(axis=0)) / X.std(axis=0), y)}
    sets |= {kind: simulated(kind, *X.shape) for kind in ("correlated", "independent", "matches")}
    for name, (X, y) in sets.items():
        X = np.asarray(X.times(np.eye(30))) if isinstance(X, ep.Rows) else X
        full = posterior(X, y, "full", None)
        for structure in "diagonal", "block", 1, 3, 10, 20:
            post = posterior(X, y, structure, np.arange(30) % 10)
            mean = np.max(np.abs(post.mean - full.mean) / np.sqrt(full.variance))
            spread = np.median(np.sqrt(post.variance / full.variance))
            seen = np.median(np.sqrt(post.predict(X).variance / full.marginals.variance))
            evidence = post.log_evidence - full.log_evidence
            errors = f"{mean:.3f} | {spread:.2f} | {seen:.2f} | {evidence:+.1f}"
            print(f"| {name} | {structure} | {errors} |")


def inference(kind, rows, columns, structure):
    jax.config.update("jax_enable_x64", True)
    (X, y), groups = simulated(kind, rows, columns), np.arange(columns) // 4
    return lambda: {"variance": float(posterior(X, y, structure, groups).variance[0])}


def speed():
    for kind, rows, columns in SIZES:
        cells = []
        for structure in "full", "diagonal", "block", 4:
            if structure == "full" and min(rows, columns) > 10_000:
                cells.append("not run")
                continue
            size = {"kind": kind, "rows": rows, "columns": columns}
            run = measure("structures.inference", **size, structure=structure)
            cells.append(f"{run.warm * 1000:.3g} ms")
        print(f"| {kind} | {rows:,} × {columns:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    tables = {table.__name__: table for table in (accuracy, speed)}
    for name in sys.argv[1:] or tables:
        tables[name]()
