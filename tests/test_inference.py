"""Every factor with every prior and schedule, against exact answers and a textbook EP."""

import jax
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import labelled, rbf
from scipy import stats
from sklearn.datasets import load_iris

import ep_jax as ep
from ep_jax.factors import Gaussian, Interval, Probit, Step
from ep_jax.kernels import RBF
from ep_jax.schedules import ADF, Parallel, Sequential

X, Y = labelled(1, n=12)
K = rbf(X, X, 0.9, 2.0)
TARGETS = np.sin(X[:, 0]) + X[:, 1]
LOWER, UPPER = np.where(Y, -0.3, -np.inf), np.where(Y, 1.5, 0.4)

FACTORS = {
    "Probit": (lambda: Probit(Y), oracles.label_moments(Y)),
    "Step": (lambda: Step(Y, flip=0.2), oracles.label_moments(Y, noise=0, flip=0.2)),
    "Interval": (lambda: Interval(LOWER, UPPER), oracles.interval_moments(LOWER, UPPER)),
}
PRIORS = {
    "GP": (lambda: ep.GP(RBF(0.9, 2.0), X, mean=0.3), K),
    "shared": (lambda: ep.Normal(0.3, variance=2.0), np.full_like(K, 2.0)),
}
SCHEDULES = {
    "default": lambda: None,
    "parallel": lambda: Parallel(step_size=0.2),
    "sequential": lambda: Sequential(step_size=0.7),
    "blocks": lambda: Sequential(order="random", block=5, step_size=0.4),
}


def assert_same(post, exact, tol):
    assert_allclose(post.marginals.mean, exact.mean, atol=tol)
    assert_allclose(post.marginals.variance, np.diag(exact.covariance), rtol=tol)
    assert_allclose(post.log_evidence, exact.log_evidence, atol=tol)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("factor", FACTORS)
def test_every_combination_finds_the_textbook_fixed_point(factor, prior, schedule):
    (make_factor, moments), (make_prior, covariance) = FACTORS[factor], PRIORS[prior]
    options = {"schedule": SCHEDULES[schedule](), "key": jax.random.key(0), "tol": 1e-8}
    post = ep.infer(make_prior(), make_factor(), max_sweeps=4000, **options)
    assert post.converged
    assert_same(post, oracles.textbook_ep(covariance, moments, mean=0.3), 1e-6)


@pytest.mark.parametrize("schedule", ["parallel", "sequential", "blocks"])
def test_schedules_in_float32(schedule, float32):
    options = {"schedule": SCHEDULES[schedule](), "key": jax.random.key(0)}
    post = ep.infer(ep.LatentGaussian(0.3, covariance=K), FACTORS["Step"][0](), **options)
    assert_same(post, oracles.textbook_ep(K, FACTORS["Step"][1], mean=0.3), 3e-4)


@pytest.mark.parametrize("power", [1.0, 0.5, np.linspace(0.2, 1, 12)], ids=["1", "half", "each"])
def test_gaussian_factors_give_exact_regression(power, dtype):
    noise = np.linspace(0.05, 1, 12)
    post = ep.infer(PRIORS["GP"][0](), Gaussian(TARGETS, variance=noise), power=power)
    exact, tol = oracles.regression(K, TARGETS, noise, 0.3), 1e-10 if dtype == np.float64 else 1e-4
    assert_same(post, exact, tol)
    assert_allclose(post.covariance, exact.covariance, atol=tol)


def test_power_ep_matches_the_moments_of_its_own_tilted_densities():
    post = ep.infer(PRIORS["GP"][0](), Step(Y, flip=0.1), power=0.5, tol=1e-9)
    precision = 1 / post.variance - post.sites.precision / 2
    mean = (post.mean / post.variance - post.sites.precision_mean / 2) / precision
    # √factor is proportional to a Step with this flip.
    moments = oracles.label_moments(Y, noise=0, flip=0.1**0.5 / (0.1**0.5 + 0.9**0.5))
    tilted = np.array([moments(i, mean[i], 1 / precision[i]) for i in range(12)])
    assert_allclose(tilted[:, 1:].T, [post.mean, post.variance], rtol=1e-7)


def test_negative_sites_are_kept():
    t = np.linspace(0, 5, 14)
    y = (t > 2.4) ^ (np.arange(14) == 3)
    post = ep.infer(ep.GP(ep.kernels.Matern32(2.0), t), Step(y, flip=0.05), tol=1e-9)
    exact = oracles.textbook_ep(np.asarray(post.prior.kernel(t)), oracles.label_moments(y, 0, 0.05))
    assert exact.precision.min() < -0.1
    assert_allclose(post.sites.precision, exact.precision, atol=1e-6)
    assert_allclose(post.covariance, exact.covariance, atol=1e-8)
    assert_allclose(post.predict(t, full_covariance=True).covariance, exact.covariance, atol=1e-8)


@pytest.mark.parametrize("prior", PRIORS)
def test_adf_is_one_pass_with_its_own_evidence(prior, dtype):
    make_prior, covariance = PRIORS[prior]
    post = ep.infer(make_prior(), Probit(Y), schedule=ADF())
    exact = oracles.textbook_ep(covariance, oracles.label_moments(Y), mean=0.3, sweeps=1, step=1)
    exact.log_evidence = exact.log_normalizers.sum()
    assert post.status == "completed"
    assert_same(post, exact, 1e-10 if dtype == np.float64 else 1e-4)


def test_a_sequential_sweep_follows_its_order_across_many_sites():
    inputs, y = labelled(2, n=110)
    order = np.random.default_rng(0).permutation(110)
    options = {"schedule": Sequential(order=order), "max_sweeps": 1, "throw": False}
    post = ep.infer(ep.GP(RBF(), inputs), Probit(y), **options)
    covariance = rbf(inputs[order], inputs[order], 1, 1)
    exact = oracles.textbook_ep(covariance, oracles.label_moments(y[order]), sweeps=1, step=1)
    assert_allclose(post.mean[order], exact.mean, atol=1e-10)


@pytest.mark.parametrize("schedule", [None, Sequential, ADF])
def test_a_vector_variable_with_vector_sites(schedule, dtype):
    y, prior = X[:5], ep.MultivariateNormal([0.3, 0.3], covariance=K[:2, :2])
    post = ep.infer(prior, Gaussian(y, variance=0.5), schedule=schedule and schedule())
    exact = oracles.regression(np.kron(np.ones((5, 5)), K[:2, :2]), y.ravel(), 0.5, 0.3)
    tol = 1e-10 if dtype == np.float64 else 1e-4
    assert_allclose(post.mean, exact.mean[:2], atol=tol)
    assert_allclose(post.covariance, exact.covariance[:2, :2], atol=tol)
    assert_allclose(post.log_evidence, exact.log_evidence, atol=tol)


@pytest.mark.parametrize("schedule", ["default", "blocks"])
def test_a_tuple_of_factors_covers_the_sites_in_order(schedule):
    factors = Probit(Y[:5]), Interval(LOWER[5:9], UPPER[5:9]), Step(Y[9:], flip=0.2)

    def moments(i, *cavity):
        return FACTORS["Probit" if i < 5 else "Interval" if i < 9 else "Step"][1](i, *cavity)

    options = {"schedule": SCHEDULES[schedule](), "key": jax.random.key(0), "tol": 1e-8}
    post = ep.infer(ep.LatentGaussian(0.0, covariance=K), factors, **options)
    assert_same(post, oracles.textbook_ep(K, moments), 1e-6)


@pytest.mark.parametrize("schedule", ["default", "sequential"])
def test_masked_rows_are_as_if_absent(schedule):
    on = np.arange(12) % 3 > 0
    factor = Probit(np.where(on, Y, np.nan), mask=on)
    post = ep.infer(ep.GP(RBF(0.9, 2.0), X), factor, schedule=SCHEDULES[schedule](), tol=1e-9)
    exact = oracles.textbook_ep(K[on][:, on], oracles.label_moments(Y[on]))
    assert_allclose(post.log_evidence, exact.log_evidence, atol=1e-9)
    assert_allclose(post.mean, K[:, on] @ np.linalg.solve(K[on][:, on], exact.mean), atol=1e-7)
    assert not post.sites.precision[~on].any()


def test_with_every_row_masked_the_posterior_is_the_prior(dtype):
    post = ep.infer(PRIORS["GP"][0](), Probit(np.full(12, np.nan), mask=np.zeros(12, bool)))
    assert_allclose(post.log_evidence, 0, atol=1e-6)
    assert_allclose(post.covariance, K, atol=1e-5)


def test_a_coordinate_that_the_prior_fixes(dtype):
    post = ep.infer(ep.LatentGaussian([1, 0], covariance=[[0, 0], [0, 1]]), Probit([1, 1]))
    assert_allclose(post.log_evidence, stats.norm.logcdf(1) + np.log(0.5), rtol=1e-5)
    assert_allclose(post.mean, [1, np.pi**-0.5], rtol=1e-5)


def test_q_is_the_next_prior():
    first = ep.infer(PRIORS["GP"][0](), Gaussian(TARGETS, variance=0.6))
    second = ep.infer(first.q, Gaussian(TARGETS, variance=0.6))
    assert_allclose(second.mean, oracles.regression(K, TARGETS, 0.3, 0.3).mean)


def test_init_resumes_without_keeping_stale_sites():
    prior = PRIORS["GP"][0]()
    post = ep.infer(prior, Probit(Y))
    assert ep.infer(prior, Probit(Y), init=post.sites).sweeps == 0
    exact = oracles.textbook_ep(K, oracles.label_moments(~Y), mean=0.3)
    assert_same(ep.infer(prior, Probit(~Y), init=post.sites), exact, 1e-5)


def test_a_warm_start_that_stalls_is_dropped():
    inputs, species = load_iris(return_X_y=True)

    def run(lengthscale, flip, init=None):
        return ep.infer(ep.GP(RBF(lengthscale), inputs), Step(species == 2, flip=flip), init=init)

    warm = run(3.87, 0.0099, init=run(3.79, 0.0104).sites)
    assert_allclose(warm.log_evidence, run(3.87, 0.0099).log_evidence, atol=1e-8)


def test_float32_converges_where_the_tilted_moments_round_most(float32):
    K, lower = np.array([[1, 0.1], [0.1, 1]]), np.linspace(1.8, 2.7, 46)
    prior = ep.LatentGaussian(0.0, covariance=K)
    post = jax.vmap(lambda a: ep.infer(prior, Interval(a, a + 1)))(lower)
    exact = [
        oracles.textbook_ep(K, oracles.interval_moments([a, a], [a + 1] * 2)) for a in lower[::9]
    ]
    assert post.converged.all()
    assert_allclose(post.mean[::9], [own.mean for own in exact], atol=1e-4)


def test_a_vector_with_one_entry():
    post = ep.infer(ep.MultivariateNormal([0], covariance=[[1]]), Gaussian([[1], [2], [5]]))
    assert_allclose([post.mean, post.variance], [[2], [0.25]])


def test_history_records_each_sweep():
    post = ep.infer(PRIORS["GP"][0](), Probit(Y), schedule=Parallel(0.1), max_sweeps=300)
    history, sweeps = post.history, int(post.sweeps)
    assert history.gap.shape == (300,)
    assert history.gap[sweeps - 1] <= 1e-6 < history.gap[sweeps - 2]
    assert_allclose(history.step_size, np.where(np.arange(300) < sweeps, 0.1, 0))
    assert_allclose(history.least_cavity_precision[-1], 1 / post.cavities.variance.max())


def test_progress_is_shown_on_request(capsys):
    ep.infer(PRIORS["shared"][0](), Probit(Y))
    assert not capsys.readouterr().err
    post = ep.infer(PRIORS["shared"][0](), Probit(Y), progress=True)
    jax.effects_barrier()
    assert f"{post.sweeps} sweeps" in capsys.readouterr().err
