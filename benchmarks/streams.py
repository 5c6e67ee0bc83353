"""One pass over a million sparse rows, against one epoch of scikit-learn's SGDClassifier.

`python -m benchmarks.streams [uniform zipf]`
"""

import sys

import numpy as np
from scipy import sparse, special

from benchmarks.harness import measure

ROWS, HELD_OUT, WIDTH, SIZE = 10**6, 10**5, 20, 2**20
VARIANCE = 0.1


def clicks(features):
    """Rows of ones with probit labels. With "zipf", a few features are common and one is in all."""
    rng, shape = np.random.default_rng(0), (ROWS + HELD_OUT, WIDTH)
    if features == "zipf":
        ranks = np.exp(rng.uniform(0, np.log(SIZE), shape)).astype(np.int32)
        ranks[:, 0] = 0
        indices = rng.permutation(SIZE).astype(np.int32)[ranks]
    else:
        indices = rng.integers(SIZE, size=shape, dtype=np.int32)
    f = rng.normal(0, VARIANCE**0.5, SIZE)[indices].sum(axis=1)
    y = f + rng.normal(size=len(f)) > 0
    return (indices[:ROWS], y[:ROWS]), (indices[ROWS:], y[ROWS:])


def _once(compute):
    """The held-out loss is found in the first call, and so is not in a warm one's time."""
    known = {}
    return lambda model: known or known.update(loss=float(compute(model))) or known


def ours(features, factor):
    import ep_jax as ep

    (indices, y), (new, y_new) = clicks(features)
    values, make = np.ones(indices.shape, np.float32), getattr(ep.factors, factor)
    # A logit is about 1.7 probits.
    weights = ep.Normal(0.0, variance=VARIANCE * (1.7**2 if factor == "Logit" else 1))
    held_out = ep.Rows(new, 1.0, size=SIZE)
    loss = _once(lambda post: -make(y_new).log_predictive(post.predict(held_out)).mean())

    def work():
        rows = ep.Rows(indices, values, size=SIZE)
        prior = ep.Linear(rows, weights=weights, structure="diagonal")
        return loss(ep.infer(prior, make(y), schedule=ep.schedules.ADF()))

    return work


def sgd(features, **settings):
    from sklearn.linear_model import SGDClassifier

    (indices, y), (new, y_new) = clicks(features)
    starts = np.arange(0, indices.size + 1, WIDTH, dtype=np.int32)
    X = sparse.csr_matrix(
        (np.ones(indices.size, np.float32), indices.ravel(), starts), (ROWS, SIZE)
    )

    def held_out(model):
        f = model.coef_[0][new].sum(axis=1) + model.intercept_
        return -special.log_expit(np.where(y_new, f, -f)).mean()

    loss, options = _once(held_out), {"max_iter": 1, "tol": None, "random_state": 0} | settings
    return lambda: loss(SGDClassifier("log_loss", **options).fit(X, y))


def table(features):
    tuned = [
        {"shuffle": False, "learning_rate": "constant", "alpha": 1e-8, "eta0": step}
        for step in (0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
    ]
    best = min(tuned, key=lambda settings: sgd(features, **settings)()["loss"])
    runs = {
        "`Probit`": measure("streams.ours", features=features, factor="Probit"),
        "`Logit`": measure("streams.ours", features=features, factor="Logit"),
        "SGD, defaults": measure("streams.sgd", features=features),
        f"SGD, unshuffled, step {best['eta0']}": measure("streams.sgd", features=features, **best),
    }
    for name, run in runs.items():
        print(f"| {features} | {name} | {run.warm:.2f} s | {run.outputs['loss']:.4f} |")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("uniform", "zipf"):
        table(name)
