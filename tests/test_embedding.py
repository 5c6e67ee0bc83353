"""EP as a part of users' programs: Equinox models under optax, and Bayesian optimisation."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from oracles import differences, label_moments, labelled, rbf, textbook_ep
from scipy import stats

import ep_jax as ep

X, Y = labelled(0, n=12)
X_HELD, Y_HELD = labelled(1, n=5)


def network():
    return eqx.nn.MLP(2, 3, 4, depth=1, activation=jnp.tanh, key=jax.random.key(0))


class Warped(ep.kernels.Kernel):
    net: eqx.nn.MLP
    base: ep.kernels.Kernel

    def evaluate(self, x1, x2):
        return self.base.evaluate(self.net(x1), self.net(x2))


class NetworkInKernel(eqx.Module):
    prior: ep.GP
    factor: ep.factors.Probit

    def __init__(self):
        self.prior = ep.GP(Warped(network(), ep.kernels.RBF(0.5, 2.0)), X)
        self.factor = ep.factors.Probit(Y)

    def __call__(self, X_new, init=None):
        post = ep.infer(self.prior, self.factor, init=init)
        return post, post.predict(X_new)

    def gram(self, A):
        kernel, features = self.prior.kernel.base, features_of(self.prior.kernel.net, A)
        return rbf(features, features, float(kernel.lengthscale), float(kernel.variance))


class NetworkOnInputs(eqx.Module):
    net: eqx.nn.MLP
    kernel: ep.kernels.RBF
    X: jax.Array = ep.field("data", rank=2)
    factor: ep.factors.Probit

    def __init__(self):
        self.net, self.kernel = network(), ep.kernels.RBF(0.5, 2.0)
        self.X, self.factor = jnp.asarray(X), ep.factors.Probit(Y)

    def __call__(self, X_new, init=None):
        post = ep.infer(ep.GP(self.kernel, jax.vmap(self.net)(self.X)), self.factor, init=init)
        return post, post.predict(jax.vmap(self.net)(X_new))

    def gram(self, A):
        features = features_of(self.net, A)
        return rbf(features, features, float(self.kernel.lengthscale), float(self.kernel.variance))


class LastLayer(eqx.Module):
    net: eqx.nn.MLP
    prior: ep.Linear
    factor: ep.factors.Probit

    def __init__(self):
        self.net, self.factor = network(), ep.factors.Probit(Y)
        self.prior = ep.Linear(np.zeros((len(X), 3)), weights=ep.Normal(0.0, variance=4.0))

    def __call__(self, X_new, init=None):
        prior = eqx.tree_at(lambda prior: prior.X, self.prior, jax.vmap(self.net)(X))
        post = ep.infer(prior, self.factor, init=init)
        return post, post.predict(jax.vmap(self.net)(X_new))

    def gram(self, A):
        features = features_of(self.net, A)
        return features * np.asarray(self.prior.weights.variance) @ features.T


def features_of(net, A):
    first, second = jax.device_get(net.layers)
    return np.tanh(A @ first.weight.T + first.bias) @ second.weight.T + second.bias


def textbook_scores(model):
    """The evidence and the held-out score. Held-out rows are sites that say nothing."""
    known, n = label_moments(Y), len(X)
    exact = textbook_ep(
        model.gram(np.vstack([X, X_HELD])), lambda i, *q: known(i, *q) if i < n else (0, *q), step=1
    )
    z = exact.mean[n:] / np.sqrt(1 + np.diag(exact.covariance)[n:])
    return np.array([exact.log_evidence, stats.norm.logcdf(np.where(Y_HELD, z, -z)).sum()])


@pytest.mark.parametrize("kind", [NetworkInKernel, NetworkOnInputs, LastLayer])
def test_a_module_trains_through_the_evidence_and_predictions(kind):
    free = ep.unconstrain(kind())
    learned, held = eqx.partition(free, ep.trainable(free))
    optimizer, traces = optax.adamw(0.03, weight_decay=0.1), []

    def loss(learned, shares, sites):
        post, latent = ep.constrain(eqx.combine(learned, held))(X_HELD, sites)
        held_out = ep.factors.Probit(Y_HELD).log_predictive(latent).sum()
        return -shares @ jnp.stack([post.log_evidence, held_out]), post.sites

    @eqx.filter_jit
    def step(learned, state, shares, sites):
        traces.append(None)
        (value, sites), slopes = eqx.filter_value_and_grad(loss, has_aux=True)(
            learned, shares, sites
        )
        updates, state = optimizer.update(slopes, state, learned)
        return eqx.apply_updates(learned, updates), state, sites, value, slopes

    flat, unflatten = ravel_pytree(learned)
    assert flat.size == 27 + (1 if kind is LastLayer else 2)
    directions = np.random.default_rng(0).normal(size=(2, flat.size))

    def exact(t):
        return -textbook_scores(ep.constrain(eqx.combine(unflatten(flat + t @ directions), held)))

    state, sites = optimizer.init(learned), ep.Normal.site(*jnp.zeros((2, len(X))))
    wanted = zip(np.eye(2), exact(np.zeros(2)), differences(exact, [0, 0], 1e-5), strict=True)
    for shares, value, slopes in wanted:
        found = step(learned, state, shares, sites)
        assert_allclose(found[3], value, rtol=1e-6)
        assert_allclose(directions @ ravel_pytree(found[4])[0], slopes, rtol=1e-5)

    for _ in range(40):
        learned, state, sites, *_ = step(learned, state, np.ones(2), sites)
    model = ep.constrain(eqx.combine(learned, held))
    assert (textbook_scores(model) > 0.5 - exact(np.zeros(2))).all() and len(traces) == 1
    assert_array_equal(model.factor.y, Y)


def test_a_step_on_the_whole_tree_compiles_once_and_leaves_the_data(float32):
    model = ep.GP(ep.kernels.RBF(), X), ep.factors.Gaussian(X[:, 0], variance=0.5)
    free, optimizer, traces = ep.unconstrain(model), optax.adam(0.1), []

    @jax.jit
    def step(free, state):
        traces.append(None)
        slopes = jax.grad(lambda free: -ep.infer(*ep.constrain(free)).log_evidence)(free)
        updates, state = optimizer.update(slopes, state)
        return optax.apply_updates(free, updates), state

    state = optimizer.init(free)
    for _ in range(4):
        free, state = step(free, state)
    prior, factor = ep.constrain(free)
    assert len(traces) == 1 and factor.variance < 0.4
    assert (prior.X == model[0].X).all() and (factor.y == model[1].y).all()


def test_trainable_leaves_out_settings_boundaries_and_what_is_fixed():
    dropout, step = eqx.nn.Dropout(0.25), ep.factors.Step(Y, flip=0.0)
    free = ep.unconstrain((ep.GP(ep.kernels.RBF(), X.astype(np.float32)), step, dropout))
    flags = ep.trainable(free, fixed=lambda model: model[0].kernel.variance)
    assert flags[0].kernel.lengthscale and sum(jax.tree.leaves(flags)) == 1
    prior, _, dropout = ep.constrain(free)
    assert type(dropout.p) is float and prior.kernel.lengthscale.dtype == np.float32


def matern52(A, B, kernel):
    r = np.sqrt(5 * ((A[:, None] - B) ** 2).sum(axis=-1)) / float(kernel.lengthscale)
    return float(kernel.variance) * (1 + r + r * r / 3) * np.exp(-r)


def improvement(mean, std, cdf, pdf):
    return (mean - 0.5) * cdf((mean - 0.5) / std) + std * pdf((mean - 0.5) / std)


def test_bayesian_optimisation_compiles_once_and_has_the_right_gradients(dtype, compilations):
    size, noise = 10, 0.01
    inputs, values = np.zeros((size, 2)), np.full(size, np.nan)

    @jax.jit
    @jax.grad
    def slope(x, post):
        latent, normal = post.predict(x[None]), jax.scipy.stats.norm
        return improvement(latent.mean, latent.std, normal.cdf, normal.pdf)[0]

    def exact(x, kernel, n):
        cross = matern52(x[None], inputs[:n], kernel)[0]
        gain = np.linalg.solve(matern52(inputs[:n], inputs[:n], kernel) + noise * np.eye(n), cross)
        std = np.sqrt(float(kernel.variance) - gain @ cross)
        return improvement(gain @ values[:n], std, stats.norm.cdf, stats.norm.pdf)

    for n in range(1, size + 1):
        inputs[n - 1], values[n - 1] = X[n - 1], 0.5 + np.sin(2 * (X[n - 1] - X[0])).sum()
        prior = ep.GP(ep.kernels.Matern52(), inputs)
        factor = ep.factors.Gaussian(values, variance=noise, mask=np.arange(size) < n)
        for post in ep.infer(prior, factor), ep.fit(prior, factor, fixed=lambda _, f: f.variance):
            assert np.isfinite(np.asarray(post.predict(X_HELD).mean)).all()
            # A training input, the padding's input, and a point between them.
            for x in X[0], np.zeros(2), X[0] / 2:
                wanted = differences(lambda x: exact(x, post.prior.kernel, n), x, 1e-6)  # noqa: B023
                assert_allclose(slope(x, post), wanted, atol=1e-7 if dtype == np.float64 else 1e-4)
        if n == 1:
            compilations.clear()
    assert not compilations


def test_padding_does_not_change_what_fit_finds():
    # From the first lengthscale only the padding is close to anything.
    inputs = 1000 * (X - X[0])
    values = np.sin(X[:, 0]) + X[:, 1]
    padding = np.random.default_rng(0).normal(size=(30, 2))

    def fitted(inputs, values):
        factor = ep.factors.Gaussian(values, variance=0.01, mask=~np.isnan(values))
        return ep.fit(ep.GP(ep.kernels.RBF(), inputs), factor, fixed=lambda _, f: f.variance)

    alone = fitted(inputs, values)
    padded = fitted(np.vstack([padding, inputs]), np.append(np.full(30, np.nan), values))
    assert alone.prior.kernel.lengthscale > 500
    assert_allclose(padded.prior.kernel.lengthscale, alone.prior.kernel.lengthscale, rtol=1e-4)
