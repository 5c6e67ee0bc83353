"""Workloads of ep_jax. Eager ones build their model from NumPy arrays inside the timed call."""

import jax
import jax.numpy as jnp
import numpy as np

import ep_jax as ep
from benchmarks.data import classification, observations, ordinary_cavities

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


def likelihood(data, lengthscale, variance, factor):
    X, y = observations(factor, data)
    parameters = {"df": 4.0, "scale": 0.2} if factor == "StudentT" else {}

    def work():
        prior = ep.GP(ep.kernels.RBF(lengthscale, variance), X)
        return _summary(ep.infer(prior, getattr(ep.factors, factor)(y, **parameters)))

    return work


def _time_moments(moments, sites):
    arrays = jax.device_put(ordinary_cavities(sites))
    return lambda: {"mean": np.asarray(jax.block_until_ready(moments(*arrays))[1])[:1000]}


def poisson_moments(sites, jit):
    def moments(y, mean, variance):
        tilted = ep.tilt(ep.factors.Poisson(y), ep.Normal(mean, variance=variance))
        return tilted.log_normalizer, tilted.mean, tilted.variance

    return _time_moments(jax.jit(moments) if jit else moments, sites)


def bare_poisson_moments(sites):
    """The yardstick for quadrature: four Newton steps and 24 Gauss–Hermite nodes, unchecked."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    basis = (weights * np.exp(nodes**2 / 2))[:, None] * np.vander(nodes, 3, increasing=True)

    def moments(y, mean, variance):
        def log_density(f):
            return y * f - jnp.exp(f) - (f - mean) ** 2 / (2 * variance)

        mode = (mean / variance + (y + 0.5) * jnp.log(y + 0.5)) / (1 / variance + y + 0.5)
        for _ in range(4):
            mode += (y - jnp.exp(mode) - (mode - mean) / variance) / (jnp.exp(mode) + 1 / variance)
        width, top = (jnp.exp(mode) + 1 / variance) ** -0.5, log_density(mode)
        mass, first, second = jnp.exp(log_density(mode + width * nodes) - top) @ basis
        log_z = top + jnp.log(mass * width / jnp.sqrt(2 * np.pi * variance)) - jax.lax.lgamma(y + 1)
        return log_z, mode + width * first / mass, width**2 * (second / mass - (first / mass) ** 2)

    return _time_moments(jax.jit(jax.vmap(moments)), sites)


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
