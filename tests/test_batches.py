"""`vmap`: each member gets its own answer, at about its own cost, and nothing hangs."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import differences, labelled, rbf, regression

import ep_jax as ep
from ep_jax import solvers
from ep_jax.engine import groups


@pytest.fixture(params=["cpu", "accelerator"])
def platform(request, monkeypatch):
    """Lowers batches as for that kind of device, where a group holds a few tiny problems."""
    widths = groups.widths
    monkeypatch.setattr(groups, "_ACCELERATOR_ENTRIES", 64)
    monkeypatch.setattr(groups, "widths", lambda _, *sizes: widths(request.param, *sizes))


STEPS = []


class Counted(ep.schedules.Parallel):
    """Records how many problems, finished or not, take part in each sweep."""

    def step(self, problem, iterate, last, state):
        def count(gaps):
            STEPS.append(gaps.size)
            return np.zeros(gaps.shape, np.int32)

        move, state = super().step(problem, iterate, last, state)
        zero = jax.ShapeDtypeStruct((), np.int32)
        shortened = jax.pure_callback(count, zero, last.gap, vmap_method="expand_dims")
        return move._replace(shortened=shortened), state


def test_slow_problems_do_not_hold_up_a_batch(platform):
    y = np.random.default_rng(0).normal(size=(515, 3))
    step_sizes = np.where(np.isin(np.arange(515), [0, 77, 514]), 0.05, 0.99)
    y[5, 1] = np.nan

    def run(y, step_size):
        factor = ep.factors.Gaussian(y, variance=1.0)
        return ep.infer(ep.Normal(0.0, variance=1.0), factor, schedule=Counted(step_size))

    STEPS.clear()
    post = jax.block_until_ready(jax.jit(jax.vmap(run))(y, step_sizes))
    assert_allclose(post.mean, y.sum(axis=1) / 4, atol=1e-5)
    assert post.status.name[5] == "invalid input" and post.converged.sum() == 514
    assert post.sweeps.max() > 250 and np.median(post.sweeps) <= 4
    assert ((post.history.step_size > 0).sum(axis=1) == post.sweeps).all()
    assert sum(STEPS) < 2.5 * post.sweeps.sum() < post.sweeps.max() * 515 / 15


def test_a_slow_fit_does_not_hold_up_a_batch(platform):
    y = np.random.default_rng(0).normal(size=(260, 4))
    step_sizes = np.where(np.arange(260) == 3, 0.05, 1.0)
    starts = np.where(np.arange(260) % 100 == 9, np.exp(1.9), 1.001) * (y**2).mean(axis=1)

    def run(y, start, step_size):
        factor = ep.factors.Gaussian(y, variance=start)
        return ep.fit(ep.Normal(0.0, variance=1e-6), factor, schedule=Counted(step_size))

    STEPS.clear()
    post = jax.block_until_ready(jax.jit(jax.vmap(run))(y, starts, step_sizes))
    assert_allclose(post.factor.variance, (y**2).mean(axis=1), rtol=1e-3)
    slow = 300 * post.fit.evaluations[3]
    assert sum(STEPS) < 2 * post.fit.evaluations.sum() + 8 * slow < 260 * slow / 10


def test_nested_batches_that_share_arguments(platform):
    y, noises = np.random.default_rng(0).normal(size=(3, 90)), np.array([0.5, 1.0, 4.0])

    def run(y, noise):
        return ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Gaussian(y, variance=noise)).mean

    means = jax.jit(jax.vmap(jax.vmap(run, (1, None)), (None, 0), out_axes=1))(y, noises)
    assert_allclose(means, y.sum(axis=0)[:, None] / (3 + noises))


def test_a_batch_of_several_groups_shows_one_bar(capsys):
    def run(y):
        return ep.infer(ep.Normal(0.0, variance=1.0), ep.factors.Gaussian(y), progress=True).mean

    jax.block_until_ready(jax.vmap(run)(np.ones((5, 3))))
    jax.effects_barrier()
    shown = capsys.readouterr().err
    assert "5 problems" in shown and "sweeps" not in shown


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
    monkeypatch.setattr(groups, "widths", lambda platform, size, entries: (size, size))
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
