import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import differences, labelled

import ep_jax as ep
from ep_jax.factors import Gaussian, Interval, Probit, Step
from ep_jax.kernels import RBF, Matern32

X, Y = labelled(5, n=14)
ON = np.arange(14) != 2
T = np.linspace(0, 5, 14)
NEW = np.array([[0.3, -0.2], [5.0, 1.0], X[0]])
THETA = np.array([1.3, 1.7, 0.2])


def probit(theta, **options):
    prior = ep.GP(RBF(theta[0], theta[1]), X, mean=theta[2])
    return ep.infer(prior, Probit(np.where(ON, Y, np.nan), mask=ON), **options)


def negative_sites(theta, **options):
    factor = Step((T > 2.4) ^ (np.arange(14) == 3), flip=theta[2] / 4)
    return ep.infer(ep.GP(Matern32(theta[:2]), np.column_stack([T, T / 9])), factor, **options)


def mixed_at_half_power(theta, **options):
    factors = Gaussian(theta[0] * T[:7], variance=theta[2]), Interval(np.zeros(7), theta[1])
    return ep.infer(ep.GP(RBF(), theta[1] * X), factors, power=0.5, **options)


def shared(theta, **options):
    return ep.infer(ep.Normal(theta[0], variance=theta[1]), Step(T < 4, flip=theta[2]), **options)


def adf(theta, **options):
    return probit(theta, schedule=ep.schedules.ADF())


MODELS = [probit, negative_sites, mixed_at_half_power, shared, adf]


def outputs(post):
    parts = [post.log_evidence, post.mean, post.variance, post.loo(), post.covariance]
    parts += [post.cavities.mean, post.sites.precision]
    if isinstance(post.prior, ep.GP):
        latent = post.predict(NEW)
        parts += [latent.mean, latent.variance, post.predict(NEW, full_covariance=True).covariance]
    return jnp.concatenate([jnp.ravel(part) for part in parts])


@pytest.mark.parametrize("model", MODELS)
def test_every_output_has_its_derivative_in_both_modes(model):
    def fn(theta):
        return outputs(model(theta, tol=1e-11))

    exact = differences(fn, THETA, 1e-5)
    assert_allclose(jax.jit(jax.jacfwd(fn))(THETA), exact, rtol=1e-5, atol=1e-6)
    weights = np.random.default_rng(0).normal(size=len(exact))
    assert_allclose(jax.jit(jax.grad(lambda t: weights @ fn(t)))(THETA), weights @ exact, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "outer", "inner"),
    [(probit, *modes) for modes in itertools.product([jax.jacfwd, jax.jacrev], repeat=2)]
    + [(model, jax.jacfwd, jax.jacrev) for model in MODELS[1:]],
)
def test_hessians_of_the_evidence(model, outer, inner):
    def evidence(theta):
        return model(theta, tol=1e-11).log_evidence

    exact = differences(lambda theta: differences(evidence, theta, 2e-4), THETA, 2e-4)
    assert_allclose(jax.jit(outer(inner(evidence)))(THETA), exact, rtol=1e-4, atol=1e-5)


def test_second_derivatives_of_a_prediction():
    def fn(theta):
        latent = probit(theta, tol=1e-11).predict(NEW)
        return (latent.mean + latent.variance).sum()

    exact = differences(lambda theta: differences(fn, theta, 1e-3), THETA, 1e-3)
    assert_allclose(jax.jit(jax.hessian(fn))(THETA), exact, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("model", [probit, negative_sites])
def test_derivatives_in_float32(model):
    exact = differences(lambda theta: outputs(model(theta, tol=1e-11)), THETA)
    with jax.enable_x64(False):
        found = jax.jit(jax.jacrev(lambda theta: outputs(model(theta))))(THETA)
    assert found.dtype == np.float32
    assert_allclose(found, exact, rtol=2e-3, atol=2e-3)


def test_the_float32_gradient_survives_a_large_variance(breast_cancer):
    def evidence(logs):
        prior = ep.GP(RBF(*jnp.exp(logs)), breast_cancer[0])
        return ep.infer(prior, Probit(breast_cancer[1])).log_evidence

    logs = np.log([15.0, 2000.0])
    exact = differences(evidence, logs)
    with jax.enable_x64(False):
        assert_allclose(jax.grad(evidence)(logs), exact, atol=0.02)


def test_predictions_have_a_gradient_in_their_inputs():
    post = probit(THETA)

    def fn(x):
        latent = post.predict(x[None])
        return jnp.concatenate([latent.mean, latent.variance])

    for x in NEW:
        assert_allclose(jax.jacrev(fn)(x), differences(fn, x), atol=1e-6)


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["jit", "vmap", "grad"])), ids="-".join
)
def test_jit_vmap_and_grad_in_every_order(order):
    def evidence(lengthscale, X, y):
        return ep.infer(ep.GP(RBF(lengthscale), X), Probit(y)).log_evidence

    def grad(fn):
        return jax.grad(lambda *args: fn(*args).sum())

    fn = evidence
    for name in order:
        fn = {"jit": jax.jit, "vmap": jax.vmap, "grad": grad}[name](fn)
    scales, data = np.array([0.5, 1.0, 3.0]), [labelled(seed, n=14) for seed in range(3)]
    exact = [
        differences(lambda s, own=own: evidence(s[0], *own), [scale])[0]
        for scale, own in zip(scales, data, strict=True)
    ]
    assert_allclose(fn(scales, *map(np.stack, zip(*data, strict=True))), exact, rtol=1e-5)


def test_a_gradient_with_respect_to_the_whole_model():
    model = ep.GP(RBF(*THETA[:2]), X, mean=THETA[2]), Probit(np.where(ON, Y, np.nan), mask=ON)
    slopes = jax.grad(lambda model: ep.infer(*model).log_evidence)(model)
    found = slopes[0].kernel.lengthscale, slopes[0].kernel.variance, slopes[0].mean
    assert_allclose(found, differences(lambda t: probit(t).log_evidence, THETA), rtol=1e-5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))
