"""Batches that are large enough for JAX 0.10 to spread LAPACK calls over its threads."""

import jax
import numpy as np
from numpy.testing import assert_allclose
from oracles import differences, labelled, rbf, regression

import ep_jax as ep
from ep_jax import solvers


def test_independent_batched_runs_in_one_program():
    Xs = np.stack([labelled(seed, n=420)[0] for seed in range(4)])

    def evidences(X):
        priors = [ep.GP(ep.kernels.RBF(scale), X) for scale in (1.0, 2.0)]
        return [ep.infer(prior, ep.factors.Gaussian(X[:, 0])).log_evidence for prior in priors]

    exact = [[regression(rbf(X, X, s, 1), X[:, 0], 1).log_evidence for X in Xs] for s in (1, 2)]
    assert_allclose(jax.jit(jax.vmap(evidences))(Xs), exact)


def test_the_batched_loop_of_accelerators_gives_each_members_own_answer(monkeypatch):
    t = np.linspace(0, 5, 17)
    labels, flips = np.stack([t > 2.4, (t > 2.4) ^ (np.arange(17) == 3), t > 1]), [0, 0.05, np.nan]

    def run(y, flip):
        return ep.infer(ep.GP(ep.kernels.Matern32(2.0), t), ep.factors.Step(y, flip=flip))

    alone = [run(y, flip) for y, flip in zip(labels[:2], flips[:2], strict=True)]
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    batch = jax.vmap(run)(labels, np.array(flips))
    assert_allclose(batch.mean[:2], [post.mean for post in alone], atol=1e-6)
    assert list(batch.sweeps) == [*(post.sweeps for post in alone), 0]
    assert np.isnan(batch.mean[2]).all()


def test_many_vector_sites():
    y = np.random.default_rng(0).normal(size=(20_000, 5))
    post = ep.infer(
        ep.MultivariateNormal(np.zeros(5), covariance=np.eye(5)), ep.factors.Gaussian(y)
    )
    assert_allclose(post.mean, y.sum(axis=0) / 20_001)


def test_batched_solvers_and_their_derivatives():
    base, right = np.random.default_rng(0).normal(size=(2, 4, 3, 3))

    def fn(x, cholesky=solvers.cholesky, lower=solvers.solve_lower, solve=solvers.solve):
        A = base + x
        return lower(cholesky(A @ A.mT + np.eye(3)), solve(A, right * x)).sum(axis=(0, 1))

    x = np.array([0.3, -0.2, 0.9])
    exact = differences(
        lambda x: fn(x, np.linalg.cholesky, np.linalg.solve, np.linalg.solve), x, 1e-6
    )
    assert_allclose(jax.jit(jax.jacrev(fn))(x), exact, rtol=1e-6)
    assert_allclose(jax.jit(jax.jacfwd(fn))(x), exact, rtol=1e-6)
