import jax
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import labelled, rbf
from scipy import stats

import ep_jax as ep
from ep_jax.factors import Gaussian, Probit
from ep_jax.kernels import RBF

X, Y = labelled(3)
NEW = np.concatenate([labelled(4, n=5)[0], X[:1], [[40.0, 0.0]]])
TARGETS = np.sin(X[:, 0]) + X[:, 1]


def regress(noise=0.1, **options):
    return ep.infer(ep.GP(RBF(0.9, 2.0), X, mean=0.3), Gaussian(TARGETS, variance=noise), **options)


def exact_at(new, rows=slice(None)):
    cross = rbf(new, X[rows], 0.9, 2.0)
    gain = np.linalg.solve(
        rbf(X, X, 0.9, 2.0)[rows][:, rows] + 0.1 * np.eye(cross.shape[1]), cross.T
    ).T
    return 0.3 + gain @ (TARGETS[rows] - 0.3), rbf(new, new, 0.9, 2.0) - gain @ cross.T


def test_predictions_are_those_of_exact_regression(dtype):
    post, (mean, covariance) = regress(), exact_at(NEW)
    tol = 1e-11 if dtype == np.float64 else 2e-5
    latent, joint = post.predict(NEW), post.predict(NEW, full_covariance=True)
    assert_allclose([latent.mean, latent.variance], [mean, np.diag(covariance)], atol=tol)
    assert_allclose(joint.covariance, covariance, atol=tol)


def test_chunks_give_the_same_predictions():
    many = np.random.default_rng(0).normal(size=(100_003, 2))
    latent, rows = regress().predict(many), [0, 33_334, 33_335, 100_002]
    mean, covariance = exact_at(many[rows])
    assert_allclose(np.asarray(latent.mean)[rows], mean)
    assert_allclose(np.asarray(latent.variance)[rows], np.diag(covariance))


def test_the_variance_at_a_nearly_noiseless_input_is_the_noise(dtype):
    t = np.arange(8.0)
    post = ep.infer(ep.GP(ep.kernels.Matern32(), t), Gaussian(np.sin(t), variance=1e-8))
    assert_allclose(post.predict(t).variance, 1e-8, rtol=1e-3)


@pytest.mark.parametrize("power", [1.0, 0.5])
def test_loo_equals_refitting_without_each_row(power):
    refits = [exact_at(X[[i]], np.arange(24) != i) for i in range(24)]
    mean, variance = np.array([(m[0], c[0, 0]) for m, c in refits]).T
    assert_allclose(
        regress(power=power).loo(), stats.norm(mean, (variance + 0.1) ** 0.5).logpdf(TARGETS)
    )


def test_loo_of_labels_is_the_tilted_normaliser():
    exact = oracles.textbook_ep(rbf(X, X, 1, 1), oracles.label_moments(Y))
    assert_allclose(ep.infer(ep.GP(RBF(), X), Probit(Y)).loo(), exact.log_normalizers, atol=1e-6)


@pytest.mark.parametrize("at", [None, NEW], ids=["data", "new"])
def test_samples_have_the_posterior_moments(at, dtype):
    draws = regress().sample(jax.random.key(0), 40_000, at=at)
    mean, covariance = exact_at(X if at is None else at)
    std = np.diag(covariance) ** 0.5
    assert_allclose((draws.mean(axis=0) - mean) / std, 0, atol=0.025)
    assert_allclose((np.cov(draws.T) - covariance) / np.outer(std, std), 0, atol=0.03)


def test_a_batch_of_posteriors_answers_as_its_members_do():
    batch, second = jax.vmap(regress)(np.array([0.5, 0.1])), regress()
    assert_allclose(batch.predict(NEW).mean[1], exact_at(NEW)[0])
    assert_allclose(batch.covariance[1], exact_at(X)[1], atol=1e-11)
    assert_allclose(batch.loo()[1], second.loo())
    assert batch.sample(jax.random.key(0), 3).shape == (2, 3, 24)
    assert "2 converged" in repr(batch)
    assert len(repr(second)) < 100
