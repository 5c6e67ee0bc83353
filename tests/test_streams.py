"""ADF on structured linear models, against a filter that holds the whole covariance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from likelihoods import ALL, CASES, moments_of
from numpy.testing import assert_allclose
from oracles import differences, label_moments

import ep_jax as ep
from ep_jax.schedules import ADF, Sequential, stream

F = ep.factors
N, D = 30, 13
GROUPS = np.array([0, 1, 0, 2, 2, 1, 0, 3, 2, 0, 0, 1, 0])
STRUCTURES = {"diagonal": "diagonal", "block": "block", "low rank": ep.LowRank(2)}
each_structure = pytest.mark.parametrize("name", STRUCTURES)

_random = np.random.default_rng(0)
# Some rows name a column twice, some are padded, and one is empty.
INDICES, VALUES = _random.integers(D, size=(N, 3)), _random.normal(size=(N, 3))
VALUES[::4, 0] = VALUES[7] = 0
X = np.zeros((N, D))
np.add.at(X, (np.arange(N)[:, None], INDICES), VALUES)
Y = X @ _random.normal(size=D) + _random.normal(size=N) > 0
PRIOR = ep.Normal(0.25, variance=2.0)


def rows(part=slice(None), values=VALUES):
    return ep.Rows(INDICES[part], values[part], size=D)


def filtered(name, design, factor, weights=PRIOR, schedule=None, offset=0.3, **options):
    groups, structure = GROUPS if name == "block" else None, STRUCTURES.get(name, name)
    prior = ep.Linear(design, weights=weights, groups=groups, structure=structure, offset=offset)
    return ep.infer(prior, factor, schedule=schedule or ADF(), **options)


def textbook(name, X, moments, offset=0.3):
    """Condition on each row's tilted moments, and project the covariance."""
    mean, S, d, log_evidence = np.full(D, 0.25), 2 * np.eye(D), np.full(D, 0.5), 0
    for i, x in enumerate(X):
        m, v = x @ mean + offset, max(x @ S @ x, 1e-12)
        log_normalizer, new_m, new_v = moments(i, m, v)
        log_evidence, gain = log_evidence + log_normalizer, S @ x / v
        mean, S = mean + gain * (new_m - m), S - np.outer(gain, gain) * (v - new_v)
        if name == "low rank":
            values, vectors = np.linalg.eigh(np.linalg.inv(S) / np.sqrt(np.outer(d, d)))
            kept, u = vectors[:, -2:] * np.sqrt(d)[:, None], vectors[:, -3]
            d = d / (1 - u**2 * (1 - 1 / values[-3]))
            S = np.linalg.inv(np.diag(d) + kept * (values[-2:] - 1) @ kept.T)
        else:
            S *= GROUPS[:, None] == GROUPS if name == "block" else np.eye(D)
    return mean, S, log_evidence


def assert_same(post, expected, tol):
    mean, S, log_evidence = expected
    covariance = post.covariance
    assert post.status == "completed"
    assert_allclose(post.mean, mean, atol=tol)
    assert_allclose(np.diag(covariance) if covariance.ndim == 1 else covariance, S, atol=tol)
    assert_allclose(post.log_evidence, log_evidence, atol=tol)


@each_structure
def test_a_pass_is_the_textbook_filter(name, dtype):
    tol = 1e-6 if dtype == np.float64 else 2e-3 if name == "low rank" else 2e-5
    post, expected = filtered(name, rows(), F.Probit(Y)), textbook(name, X, label_moments(Y))
    assert_same(post, expected, tol)
    mean, S, _ = expected
    assert_allclose(post.variance, np.diag(S), atol=tol)
    assert_allclose(post.marginals.variance, np.diag(X @ S @ X.T), atol=5 * tol)
    joint = post.predict(X[:4], full_covariance=True)
    assert_allclose(joint.mean, X[:4] @ mean + 0.3, atol=5 * tol)
    assert_allclose(joint.covariance, X[:4] @ S @ X[:4].T, atol=5 * tol)


@each_structure
def test_two_halves_in_turn_equal_the_whole(name):
    # Rows of ones that share no column leave the low rank a tie to break.
    tied = np.vstack([np.kron(np.eye(6), [1, 1]) @ np.eye(12, D), X[6:]])
    factor = lambda part: F.Gaussian(Y[part], variance=0.5)  # noqa: E731
    whole = filtered(name, tied, factor(slice(None)))
    first = filtered(name, tied[:2], factor(slice(2)))
    second = filtered(name, tied[2:], factor(slice(2, N)), first.q)
    assert_allclose(second.mean, whole.mean, atol=1e-7)
    assert_allclose(second.covariance, whole.covariance, atol=1e-7)
    assert_allclose(first.log_evidence + second.log_evidence, whole.log_evidence)


def test_a_full_rank_loses_nothing_also_of_negative_sites():
    factor = F.Step(Y, 0.1, mask=X.any(axis=1))
    full = filtered("full", X, factor)
    assert full.sites.precision.min() < 0
    expected = full.mean, full.covariance, full.log_evidence
    assert_same(filtered(ep.LowRank(D), X, factor), expected, 1e-8)


@pytest.mark.parametrize("case", ["Step", "Censored", "Poisson"])
def test_one_kernel_changes_nothing(case, monkeypatch):
    monkeypatch.setattr(stream, "_FEW_ROWS", 0)
    post = filtered("diagonal", rows(ALL), CASES[case].make(ALL))
    assert_same(post, textbook("diagonal", X[:6], moments_of(CASES[case])), 1e-5)


def test_a_long_stream_is_one_kernel_on_the_cpu_and_in_a_batch(float32):
    many = np.tile(np.arange(N), 70)

    def mean(y):
        return filtered("diagonal", rows(many), F.Probit(y)).mean

    labels = np.stack([Y[many], ~Y[many]])
    lowered = jax.jit(jax.vmap(mean)).lower(labels)
    if jax.default_backend() == "cpu" and jax.__version_info__[:2] == (0, 10):
        assert "xla_cpu_small_call" in lowered.as_text()
    expected = textbook("diagonal", X[many], label_moments(labels[1]))[0]
    assert_allclose(lowered.compile()(labels)[1], expected, atol=1e-4)


def test_blocks_are_safe_where_rows_repeat_each_other():
    part = np.repeat(np.arange(5), 20)
    exact = textbook("diagonal", X[part], label_moments(Y[part]))
    assert_same(filtered("diagonal", rows(part), F.Probit(Y[part]), schedule=ADF(32)), exact, 0.02)


@each_structure
def test_derivatives_pass_through_the_filter(name):
    # The moving row lies in the span of the two before it.
    start, change = np.vstack([X[:2], X[0] + X[1], X[3:10]]), np.eye(10, 1, -2) * np.arange(D) / D

    def score(p):
        factor = F.Probit(Y[:10], lapse=p[2])
        post = filtered(name, start + p[0] * change, factor, ep.Normal(p[1], variance=1 + p[1]))
        return post.log_evidence + post.predict(X[10:12]).variance.sum() + post.loo().sum()

    point, value = np.array([0.0, 0.4, 0.1]), jax.jit(score)
    expected = differences(value, point)
    assert_allclose(jax.jit(jax.grad(score))(point), expected, atol=1e-5)


def test_second_derivatives_of_a_long_sparse_stream(monkeypatch):
    monkeypatch.setattr(stream, "_FEW_ROWS", 0)
    part = np.tile(np.arange(N), 3)[:-1]

    @jax.jit
    def evidence(scale):
        design = rows(part, scale * jnp.asarray(VALUES))
        return filtered("diagonal", design, F.Probit(Y[part])).log_evidence

    low, middle, high = (evidence(1 + h) for h in (-1e-3, 0.0, 1e-3))
    expected = (high - low) / 2e-3, (low - 2 * middle + high) / 1e-6
    assert_allclose(jax.jvp(jax.grad(evidence), (1.0,), (1.0,)), expected, rtol=1e-5)


def test_leave_one_out_is_close_to_a_pass_without_the_row():
    scores = []
    for i in range(N):
        without = filtered("diagonal", rows(), F.Probit(Y, mask=np.arange(N) != i))
        scores.append(F.Probit(Y).log_predictive(without.marginals)[i])
    post = filtered("diagonal", rows(), F.Probit(Y))
    seen = F.Probit(Y).log_predictive(post.marginals)
    assert np.abs(post.loo() - np.array(scores)).mean() < 0.2 * np.mean(seen - np.array(scores))
    assert_allclose(post.loo()[-1], scores[-1])


def test_weights_are_powers_and_precise_rows_keep_their_digits(float32):
    factor = F.Gaussian(Y, variance=2e-9, weight=2.0)
    design = ep.Rows(np.arange(N) % D, 1.0, size=D)
    post = filtered("diagonal", design, factor, offset=0.0)
    assert_allclose(post.variance, 1e-9 / np.bincount(np.arange(N) % D), rtol=1e-5)


def test_a_row_that_cannot_be_fails_and_is_named():
    lower = np.where(np.arange(N) == 7, 1.0, -np.inf)
    factor = F.LogDensity(lambda f, y: jnp.log(f > y), lower)
    with pytest.raises(ep.InferenceError, match="site 7"):
        filtered("diagonal", rows(), factor)
    assert np.isfinite(filtered("diagonal", rows(), factor, throw=False).mean).all()
    with pytest.raises(ValueError, match="block must be at least 1"):
        ADF(block=0)


@each_structure
def test_sequential_sweeps_find_the_fixed_point_of_parallel_ones(name):
    factor = F.Probit(Y)
    found = filtered(name, rows(), factor, schedule=Sequential(block=1 + (name == "block")))
    parallel = filtered(name, rows(), factor, schedule=ep.schedules.Parallel())
    assert_allclose(found.mean, parallel.mean, atol=1e-5)
