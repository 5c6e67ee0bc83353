"""Powers below 1, and weights."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import differences, rbf, regression
from scipy import stats

import ep_jax as ep
from ep_jax.factors import Gaussian, Poisson, Probit, Step

X, COUNTS = np.linspace(0, 3, 7), np.array([0, 1, 4, 9, 2, 0, 0])
K = rbf(X, X, 0.8, 2.0)


def prior(inputs=X):
    return ep.GP(ep.kernels.RBF(0.8, 2.0), inputs)


def variational_poisson():
    """The best normal in KL(q ‖ p), by natural gradients, and its bound on the evidence."""
    precision, precision_mean = np.ones(len(X)), np.zeros(len(X))
    for _ in range(500):
        system = np.eye(len(X)) + K * precision
        covariance = np.linalg.solve(system, K)
        mean, variance = covariance @ precision_mean, np.diag(covariance)
        rate = np.exp(mean + variance / 2)
        precision += 0.3 * (rate - precision)
        precision_mean += 0.3 * (COUNTS - rate + rate * mean - precision_mean)
    fit = np.sum(stats.poisson.logpmf(COUNTS, 1) + 1 + COUNTS * mean - rate)
    divergence = (
        mean @ np.linalg.solve(K, mean) - precision @ variance + np.linalg.slogdet(system)[1]
    )
    return np.r_[mean, variance, fit - divergence / 2]


def test_a_power_near_zero_approaches_the_variational_solution(dtype):
    best = variational_poisson()
    for power in [1e-1, 1e-2, 1e-3, 1e-5][: 4 if dtype == np.float64 else 3]:
        post = ep.infer(prior(), Poisson(COUNTS), power=power)
        distance = np.abs(np.r_[post.mean, post.variance, post.log_evidence] - best).max()
        assert distance < 0.3 * power + (0 if dtype == np.float64 else 3e-3)


@pytest.mark.parametrize("schedule", [None, ep.schedules.ADF()])
def test_a_weighted_gaussian_is_one_with_less_noise(schedule):
    weight = np.array([0.3, 1, 2, 5.5, 1, 1, 0.01])
    post = ep.infer(prior(), Gaussian(COUNTS, variance=0.5, weight=weight), schedule=schedule)
    exact = regression(K, COUNTS, 0.5 / weight)
    constants = ((1 - weight) * np.log(np.pi) - np.log(weight)).sum() / 2
    assert_allclose(post.mean, exact.mean)
    assert_allclose(post.log_evidence, exact.log_evidence + constants)


def test_a_whole_weight_is_the_row_entered_that_often(dtype):
    y, weight = COUNTS > 1, np.array([2, 1, 0, 3, 1, 1, 2])
    tied = ep.infer(prior(), Probit(y, weight=weight))
    apart = ep.infer(prior(X.repeat(weight)), Probit(y.repeat(weight)))
    tol = 2e-6 if dtype == np.float64 else 2e-4
    assert_allclose(tied.log_evidence, apart.log_evidence, atol=tol)
    assert_allclose([tied.mean, tied.variance], jax.tree.leaves(apart.predict(X)), atol=tol)
    assert_allclose(np.repeat(tied.loo(), weight), apart.loo(), atol=tol)


def test_the_step_keeps_a_weighted_fixed_point():
    factor = Step(COUNTS > 1, 0.1, weight=[2, 0.5, 0, 3, 1, 1, 2])
    post = ep.infer(prior(), factor, power=0.7, tol=1e-10)
    again = ep.update(factor, post.marginals, post.sites, power=0.7)
    assert_allclose(jax.tree.leaves(again), jax.tree.leaves(post.sites), atol=1e-8)


def test_the_evidence_has_derivatives_in_the_weights_and_the_power():
    def evidence(x):
        factor = Step(COUNTS > 1, 0.1, weight=x[1:])
        return ep.infer(prior(), factor, power=x[0], tol=1e-10).log_evidence

    x = np.array([0.7, 2, 0.5, 0.1, 3, 1.2, 1, 2])
    assert_allclose(jax.grad(evidence)(x), differences(evidence, x, 1e-6), atol=1e-6)
