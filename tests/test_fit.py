import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import differences, labelled, rbf, regression
from scipy.optimize import minimize

import ep_jax as ep
from ep_jax.factors import Gaussian, Probit, Step
from ep_jax.kernels import RBF

RNG = np.random.default_rng(0)
T = np.linspace(0, 10, 30)
VALUES = np.sin(T) + 0.3 * RNG.normal(size=30)


def model(y=VALUES):
    return ep.GP(RBF(), T), Gaussian(y, variance=0.5)


def parameters(post):
    return jnp.stack([*jax.tree.leaves(post.prior.kernel), post.factor.variance], axis=-1)


def exact_optimum(y=VALUES, extra=lambda *theta: 0.0):
    def loss(logs):
        theta = np.exp(logs)
        return -regression(rbf(T, T, *theta[:2]), y, theta[2]).log_evidence - extra(*theta)

    found = minimize(loss, np.log([1, 1, 0.5]), method="Nelder-Mead", tol=1e-9)
    return np.exp(found.x), -found.fun


def test_the_default_finds_the_maximum(dtype):
    post, (theta, value) = ep.fit(*model()), exact_optimum()
    assert post.fit.converged
    assert_allclose(parameters(post), theta, rtol=1e-4 if dtype == np.float64 else 5e-3)
    assert_allclose(post.log_evidence, value, atol=1e-8 if dtype == np.float64 else 1e-4)


@pytest.mark.parametrize(
    "optimizer", [optax.adam(0.05), optax.sgd(0.01), optax.lbfgs()], ids=["adam", "sgd", "lbfgs"]
)
def test_optax_optimisers_find_it_too(optimizer, dtype):
    post = ep.fit(*model(), optimizer=optimizer)
    assert_allclose(
        parameters(post), exact_optimum()[0], rtol=1e-3 if dtype == np.float64 else 1e-2
    )


@pytest.mark.parametrize(("unit", "scale"), [(1, 1e-3), (1, 1e5), (1e4, 1), (300, 0.02)])
def test_default_starts_work_for_data_on_any_scale(unit, scale, dtype):
    post = ep.fit(ep.GP(RBF(), unit * T), Gaussian(scale * VALUES))
    found = parameters(post) / np.array([unit, scale**2, scale**2])
    assert_allclose(found, exact_optimum()[0], rtol=1e-4 if dtype == np.float64 else 5e-3)


@pytest.mark.parametrize("schedule", [ep.schedules.ADF, ep.schedules.Sequential])
def test_other_schedules_find_it_too(schedule):
    assert_allclose(
        parameters(ep.fit(*model(), schedule=schedule())), exact_optimum()[0], rtol=1e-4
    )


def test_log_prior_makes_it_a_map_fit():
    post = ep.fit(*model(), log_prior=lambda prior, factor: -5 * prior.kernel.lengthscale)
    theta, value = exact_optimum(extra=lambda lengthscale, *_: -5 * lengthscale)
    assert_allclose(parameters(post), theta, rtol=1e-4)
    assert_allclose(
        [post.fit.objective, post.log_evidence], [value, value + 5 * theta[0]], rtol=1e-5
    )


def test_fixed_leaves_are_held_exactly():
    post = ep.fit(*model(), fixed=lambda prior, factor: (prior.kernel.variance, factor.variance))
    assert_array_equal(parameters(post)[1:], [1.0, 0.5])
    scale = [post.prior.kernel.lengthscale]
    slope = differences(lambda s: regression(rbf(T, T, s, 1), VALUES, 0.5).log_evidence, scale)
    assert_allclose(slope, 0, atol=1e-4)
    with pytest.raises(TypeError, match="fixed must"):
        ep.fit(*model(), fixed=lambda prior, factor: "variance")


def test_with_nothing_to_learn_it_is_infer():
    post = ep.fit(*model(), fixed=lambda prior, factor: (prior, factor))
    assert post.fit.steps == 0
    assert_allclose(post.log_evidence, regression(rbf(T, T, 1, 1), VALUES, 0.5).log_evidence)


def test_data_and_boundary_values_are_held():
    noise, prior = np.full(20, 0.2), ep.GP(RBF(), T, mean=0.1)
    post = ep.fit(prior, (Gaussian(VALUES[:20], variance=noise), Step(np.sin(T[20:]) > 0)))
    assert post.prior.kernel.lengthscale != 1
    assert (post.prior.mean, post.factor[1].flip) == (0.1, 0)
    assert_array_equal(post.factor[0].variance, noise)
    assert_array_equal(post.prior.X[:, 0], T)


def test_flip_is_learned_when_it_starts_inside():
    post = ep.fit(ep.Normal(9.0, variance=1.0), Step(np.arange(50) >= 5, flip=0.3))
    assert_allclose(post.factor.flip, 0.1, rtol=1e-4)


class Line(eqx.Module):
    slope: float
    intercept: float

    def __call__(self, x):
        return self.slope * x[0] + self.intercept


def test_a_mean_module_is_learned():
    y, design = VALUES + 40 * T - 300, np.column_stack([T, np.ones(30)])
    prior, factor = ep.GP(RBF(), T, mean=Line(0.0, 0.0)), Gaussian(y, variance=0.1)
    post = ep.fit(prior, factor, fixed=lambda prior, factor: (prior.kernel, factor))
    weighted = np.linalg.solve(rbf(T, T, 1, 1) + 0.1 * np.eye(30), design).T
    exact = np.linalg.solve(weighted @ design, weighted @ y)
    assert_allclose(jax.tree.leaves(post.prior.mean), exact, rtol=1e-6)
    assert_allclose(post.predict([50.0]).mean, exact @ [50, 1], rtol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_separable_data_and_irrelevant_inputs_end_on_the_plateau(seed, dtype):
    X, new = labelled(seed, n=60)[0], labelled(100, n=200)[0]
    post = ep.fit(ep.GP(RBF(np.ones(2)), X), Probit(X[:, 0] > 0))
    scales, latent = post.prior.kernel.lengthscale, post.predict(new)
    assert scales[1] > 5 * scales[0]
    assert post.prior.kernel.variance > 30
    assert np.mean((post.factor.predictive(latent).mean > 0.5) == (new[:, 0] > 0)) > 0.93
    assert (latent.variance > 0).all()


def test_separable_data_stop_at_the_edge_of_what_float32_resolves(float32):
    X, new = labelled(0, n=500)[0], labelled(1, n=500)[0]
    post = ep.fit(ep.GP(RBF(), X), Probit(X.sum(axis=1) > 0))
    assert post.fit.failures > 0
    assert np.mean((post.predict(new).mean > 0) == (new.sum(axis=1) > 0)) > 0.98


def test_adam_ends_on_the_plateau_too():
    X = labelled(0, n=60)[0]
    model = ep.GP(RBF(np.ones(2)), X), Probit(X[:, 0] > 0)
    post = ep.fit(*model, optimizer=optax.adam(0.05))
    assert_allclose(post.log_evidence, ep.fit(*model).log_evidence, atol=0.01)


def test_an_optimum_beyond_float32_asks_for_64_bits(float32):
    with pytest.raises(ep.InferenceError, match="What to try: enable 64-bit"):
        ep.fit(*model(np.sin(T) + 1e-4 * RNG.normal(size=30)))


def test_a_fit_that_does_not_converge_has_failed():
    with pytest.raises(ep.InferenceError, match="2 steps") as caught:
        ep.fit(*model(), max_steps=2)
    last = caught.value.posterior
    assert not last.converged and not last.fit.converged
    assert last.log_evidence > ep.infer(*model()).log_evidence
    traced = jax.jit(lambda y: ep.fit(*model(y), max_steps=2))(VALUES)
    assert np.isnan([traced.log_evidence, *parameters(traced)]).all()


def test_a_tiny_learning_rate_cannot_fake_convergence():
    assert ep.fit(*model(), optimizer=optax.sgd(1e-14), throw=False).status == "fit not converged"


def test_fit_runs_under_vmap_beside_a_failed_member():
    ys = np.stack([VALUES, np.full(30, np.nan), 3 * VALUES[::-1] + np.cos(T / 2)])
    found = parameters(jax.jit(jax.vmap(lambda y: ep.fit(*model(y))))(ys))
    assert_allclose(found[::2], [exact_optimum(y)[0] for y in ys[::2]], rtol=1e-4)
    assert np.isnan(found[1]).all()


def test_the_optimum_is_differentiated_implicitly():
    def data(weight):
        return VALUES + weight[0] * np.cos(2 * T)

    slopes = jax.jacrev(lambda w: parameters(ep.fit(*model(data(w)))))(np.zeros(1))
    assert_allclose(slopes, differences(lambda w: exact_optimum(data(w))[0], [0], 3e-3), rtol=2e-3)


def test_an_own_loop_through_constrain_finds_the_maximum():
    optimizer, free = optax.adam(0.05), ep.unconstrain(model())

    def step(state, _):
        slopes = jax.grad(lambda free: -ep.infer(*ep.constrain(free)).log_evidence)(state[0])
        updates, own = optimizer.update(slopes, state[1])
        return (optax.apply_updates(state[0], updates), own), None

    (free, _), _ = jax.lax.scan(step, (free, optimizer.init(free)), length=600)
    post = ep.infer(*ep.constrain(free))
    assert_allclose(parameters(post), exact_optimum()[0], rtol=1e-4)
    assert_array_equal(post.factor.y, VALUES)


def test_constrain_undoes_unconstrain_on_the_boundary_too():
    factor = ep.constrain(ep.unconstrain((Step([1], flip=0.0), Step([1], flip=0.2))))
    assert_allclose([factor[0].flip, factor[1].flip], [0, 0.2])
