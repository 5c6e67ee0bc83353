import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ep_jax as ep

MEAN = np.array([0.5, -1.0, 2.0])
COVARIANCE = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])


def test_normal_agrees_with_scipy():
    variance = np.array([[0.1], [9.0]])
    ours, theirs = ep.Normal(MEAN, variance=variance), stats.norm(MEAN, variance**0.5)
    assert_allclose(ours.log_prob(0.3), theirs.logpdf(0.3))
    assert_allclose(ours.cdf(0.3), theirs.cdf(0.3))
    assert_allclose(ours.quantile(0.01), theirs.ppf(0.01))
    draws = ours.sample(jax.random.key(0), 20_000)
    assert stats.kstest(theirs.cdf(draws).ravel(), "uniform").pvalue > 1e-3


def test_multivariate_normal_agrees_with_scipy():
    q = ep.MultivariateNormal(MEAN, covariance=COVARIANCE)
    assert_allclose(
        q.log_prob(np.eye(3)), stats.multivariate_normal(MEAN, COVARIANCE).logpdf(np.eye(3))
    )
    draws = q.sample(jax.random.key(0), 100_000)
    assert_allclose(draws.mean(axis=0), MEAN, atol=0.02)
    assert_allclose(np.cov(draws.T), COVARIANCE, atol=0.03)


def test_a_singular_covariance_can_be_sampled(dtype):
    draws = ep.MultivariateNormal([0, 0], covariance=np.ones((2, 2))).sample(jax.random.key(0), 9)
    assert_allclose(draws[:, 0], draws[:, 1], atol=10 * np.finfo(dtype).eps ** 0.5)


def test_normal_sites_add_natural_parameters():
    prior, site = ep.Normal(1.0, variance=4.0), ep.Normal.site(-0.1, 2.0)
    q = prior * site
    assert_allclose([q.variance, q.mean], [1 / 0.15, 2.25 / 0.15])
    assert_allclose(jax.tree.leaves(q / prior), [-0.1, 2.0])
    assert_allclose(jax.tree.leaves(q / site), [1.0, 4.0])
    assert_allclose(jax.tree.leaves(site * site**2 / site**0.5), [-0.25, 5.0])
    assert_allclose(jax.tree.leaves(prior * ep.Normal.site()), [1.0, 4.0])


def test_multivariate_sites_add_natural_parameters():
    prior = ep.MultivariateNormal(MEAN, covariance=COVARIANCE)
    precision = np.diag([1.0, -0.2, 0.0])
    site = ep.MultivariateNormal.site(precision, [1, 2, 3])
    covariance = np.linalg.inv(np.linalg.inv(COVARIANCE) + precision)
    q = prior * site
    assert_allclose(q.covariance, covariance)
    assert_allclose(q.mean, covariance @ (np.linalg.solve(COVARIANCE, MEAN) + np.arange(1, 4)))
    assert_allclose((q / prior).precision, precision, atol=1e-12)
    assert_allclose((q / site).mean, MEAN)
    assert_allclose((prior * ep.MultivariateNormal.site()).covariance, COVARIANCE)


def test_gradients_are_in_the_given_parameters():
    slopes = jax.grad(lambda q: q.log_prob(3.0))(ep.Normal(1.0, variance=2.0))
    assert_allclose([slopes.mean, slopes.variance], [1.0, 0.25])


def test_variance_is_keyword_only():
    with pytest.raises(TypeError):
        ep.Normal(0.0, 1.0)
