"""Box probabilities against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import differences
from scipy import stats

import ep_jax as ep

box, INF = ep.models.box_probability, np.inf
S = np.array([[1.0, 0.4, -0.2], [0.4, 2.0, 0.3], [-0.2, 0.3, 0.5]])
MEAN, LOWER, UPPER = np.array([[0.1, -0.3, 0.2], [-1, -INF, 0], [0.5, 1, INF]])


def test_a_far_tail_keeps_its_digits(dtype):
    post = box(np.zeros(3), np.eye(3), -INF, -40)
    assert_allclose(post.log_evidence, -2413.825326, rtol=max(1e-9, 4 * np.finfo(dtype).eps))


def test_a_box_has_scipys_probability_and_the_moments_of_draws():
    post, peer = box(MEAN, S, LOWER, UPPER), stats.multivariate_normal(MEAN, S, seed=0)
    draws = peer.rvs(10**6)
    inside = draws[((draws > LOWER) & (draws < UPPER)).all(axis=1)]
    assert_allclose(post.log_evidence, np.log(peer.cdf(UPPER, lower_limit=LOWER)), atol=2e-3)
    assert_allclose(post.mean, inside.mean(axis=0), atol=0.01)
    assert_allclose(post.covariance, np.cov(inside.T), atol=0.01)


def test_a_polyhedron_and_one_dimension():
    ordered = box(0, np.eye(4), 0, INF, observe=np.diff(np.eye(4), axis=0))
    assert_allclose(ordered.log_evidence, -np.log(24), atol=2e-3)
    assert_allclose(box(1, 4, 0, INF).log_evidence, stats.norm.logcdf(0.5))


def test_a_coordinate_that_is_certain_counts_in_full_or_fails(dtype):
    covariance = np.diag([1.0, 1.0, 0.0])
    expected = 2 * np.log(stats.norm.cdf(1) - stats.norm.cdf(-1))
    assert_allclose(box(np.zeros(3), covariance, -1, 1).log_evidence, expected, rtol=1e-6)
    with pytest.raises(ep.InferenceError):
        box(np.zeros(3), covariance, 1, 2)


def test_derivatives_in_everything_with_infinite_bounds():
    def log_probability(p):
        return box(MEAN + p[0], S * p[1], LOWER + p[2:5], UPPER + p[5:]).log_evidence

    point = np.eye(8)[1]
    expected = differences(log_probability, point)
    assert_allclose(jax.grad(log_probability)(point), expected, atol=1e-5)


def test_an_empty_box_leaves_its_neighbours_in_a_batch_alone():
    logs = jax.vmap(lambda upper: box(0, np.eye(3), 0, upper).log_evidence)(jnp.array([INF, 0]))
    assert_allclose(logs, [np.log(1 / 8), np.nan])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, S, [0, 1, 0], 1), "lower must be below upper, but row 1"),
        ((0, S, [0, 1], 2), "lower must be one number, or one for each of the 3 coordinates"),
        ((0, S, 0, np.nan), "upper must be"),
        ((0, [[1, 2], [2, 1]], 0, 1), "covariance must be positive semidefinite"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=f"box_probability: {message}"):
        box(*arguments)
