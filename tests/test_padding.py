"""Problems of unequal size in one batch: padded rows change nothing that a posterior gives."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import label_moments, labelled, rbf, regression, textbook_ep
from scipy import optimize

import ep_jax as ep

SIZES = [5, 9, 12]
MASK = np.arange(12) < np.array(SIZES)[:, None]
X, Y = map(np.stack, zip(*(labelled(seed, n=12) for seed in range(3)), strict=True))
PADDED = np.where(MASK[..., None], X, 0)
NEW = np.array([[0.3, -1.0], [2.0, 0.5]])

# Each prior, with the covariance of what its sites see.
PRIORS = {
    "gp": (lambda X: ep.GP(ep.kernels.RBF(1.5, 2.0), X), lambda A, B: rbf(A, B, 1.5, 2.0)),
    "linear": (ep.Linear, lambda A, B: A @ B.T),
    "shared": (lambda X: ep.Normal(0.0, variance=2.0), lambda A, B: np.full((len(A), len(B)), 2.0)),
}


@pytest.mark.parametrize("name", PRIORS)
def test_every_method_of_a_padded_batch(name):
    prior, covariance = PRIORS[name]

    def run(X, y, mask):
        return ep.infer(prior(X), ep.factors.Probit(y, mask=mask))

    post = jax.vmap(run)(PADDED, np.where(MASK, Y, np.nan), MASK)
    loo, draws = post.loo(), post.sample(jax.random.key(0), 20_000)
    for i, n in enumerate(SIZES):
        K, moments = covariance(X[i, :n], X[i, :n]), label_moments(Y[i])
        exact = textbook_ep(K, moments)
        assert_allclose(post.log_evidence[i], exact.log_evidence, atol=1e-6)
        assert_allclose(post.marginals.mean[i, :n], exact.mean, atol=1e-5)
        scores = [
            moments(j, post.cavities.mean[i, j], post.cavities.variance[i, j]) for j in range(n)
        ]
        assert_allclose(loo[i], [score[0] for score in scores] + [0] * (12 - n), atol=1e-9)
        assert_allclose(np.cov(draws[i].T), post.covariance[i], atol=0.06)
        if name != "shared":
            mean = covariance(NEW, X[i, :n]) @ np.linalg.lstsq(K, exact.mean)[0]
            assert_allclose(post.predict(NEW).mean[i], mean, atol=1e-4)
    if name != "shared":
        inside = jax.vmap(lambda own: own.predict(NEW, full_covariance=True))(post)
        assert_allclose(inside.variance, post.predict(NEW).variance)
        assert post.sample(jax.random.key(0), 7, at=NEW).shape == (3, 7, 2)


@pytest.mark.parametrize("name", ["gp", "linear"])
def test_padding_leaves_the_optimum_of_fit(name):
    prior, covariance = PRIORS[name]
    y = X @ [1.0, -2.0] + np.random.default_rng(5).normal(size=Y.shape)

    def run(X, y, mask):
        held = (lambda prior, _: prior.kernel.lengthscale) if name == "gp" else None
        return ep.fit(prior(X), ep.factors.Gaussian(y, mask=mask), fixed=held).log_evidence

    def best(X, y):
        def loss(logs):
            return -regression(np.exp(logs[0]) * covariance(X, X), y, np.exp(logs[1])).log_evidence

        return -optimize.minimize(loss, np.zeros(2)).fun

    found = jax.vmap(run)(PADDED, np.where(MASK, y, np.nan), MASK)
    assert_allclose(found, [best(X[i, :n], y[i, :n]) for i, n in enumerate(SIZES)], atol=1e-3)
