"""Workloads of ep_jax. Eager ones build their model from NumPy arrays inside the timed call."""

import jax
import jax.numpy as jnp
import numpy as np

import ep_jax as ep
from benchmarks.data import classification

jax.config.update("jax_enable_x64", True)
jax.block_until_ready(jnp.ones(2) + 1)  # starts the backend, which no first call should pay for


def _model(X, y, lengthscale, variance):
    return ep.GP(ep.kernels.RBF(lengthscale, variance), X), ep.factors.Probit(y)


def _summary(post):
    post.check()
    return jax.device_get({"log_evidence": post.log_evidence, "sweeps": post.sweeps})


def infer(data, lengthscale, variance, schedule="Auto", dtype="float64", jit=False):
    X, y = classification(data)
    X, schedule = X.astype(dtype), getattr(ep.schedules, schedule)()

    def run(*arguments):
        return ep.infer(*_model(*arguments), schedule=schedule)

    run = jax.jit(run) if jit else run
    return lambda: _summary(run(X, y, lengthscale, variance))


def gradient(data, lengthscale, variance, jit=True):
    X, y = classification(data)

    def evidence(theta, X, y):
        post = ep.infer(*_model(X, y, *theta))
        return post.log_evidence, post.sweeps

    run = jax.value_and_grad(evidence, has_aux=True)
    run = jax.jit(run) if jit else run

    def work():
        (value, sweeps), _ = jax.device_get(run((lengthscale, variance), X, y))
        return {"log_evidence": value, "sweeps": sweeps}

    return work


def batch(data, lengthscale, variance, size):
    sets = [classification(data, seed) for seed in range(size)]
    Xs, ys = map(np.stack, zip(*sets, strict=True))
    run = jax.jit(jax.vmap(lambda X, y: ep.infer(*_model(X, y, lengthscale, variance))))

    def work():
        summary = _summary(run(Xs, ys))
        return {"log_evidence": summary["log_evidence"][0], "sweeps": summary["sweeps"].max()}

    return work


def fit(data, lengthscale, variance):
    X, y = classification(data)
    return lambda: _summary(ep.fit(*_model(X, y, lengthscale, variance)))


def predict(data, lengthscale, variance, points):
    post = ep.infer(*_model(*classification(data), lengthscale, variance))
    new = classification(points, seed=1)[0]
    return lambda: {"least_variance": np.asarray(post.predict(new).variance).min()}


def exact_regression(data, lengthscale, variance):
    """The yardstick for a first call: the evidence and moments of GP regression, in plain JAX."""
    X, y = classification(data)

    @jax.jit
    def run(X, y):
        K = variance * jnp.exp(-jnp.sum((X[:, None] - X) ** 2, axis=-1) / (2 * lengthscale**2))
        L = jnp.linalg.cholesky(K + jnp.eye(len(X)))
        weights = jax.scipy.linalg.cho_solve((L, True), y)
        V = jax.scipy.linalg.solve_triangular(L, K, lower=True)
        value = -y @ weights / 2 - jnp.log(jnp.diag(L)).sum()
        return {"value": value, "mean": K @ weights, "variance": variance - (V * V).sum(axis=0)}

    return lambda: jax.device_get(run(X, 1.0 * y))
