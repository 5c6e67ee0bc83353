"""The distributions that a structured `q` is, against their covariances written out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ep_jax as ep
from ep_jax import trees
from ep_jax.families.partition import partition_of
from ep_jax.families.structured import BlockNormal, LowRankNormal
from ep_jax.rows import Matrix

LABELS = (5, 0, 0, 1, 2, 0, 3, 0, 0, 0, 4, 0, 0, 4, 0, 0)
SIZE = len(LABELS)


def blocks(rng):
    partition, root = partition_of(LABELS), rng.normal(size=(SIZE, 2 * SIZE))
    same = np.equal.outer(LABELS, LABELS)
    covariance, (i, j) = root @ root.T * same, np.nonzero(same)
    entries = partition.diagonal(jnp.ones(SIZE))
    entries = entries.at[partition.start[i] + partition.place[j]].set(covariance[i, j])
    return BlockNormal(rng.normal(size=SIZE), entries, partition=partition), covariance


def low_rank(rng):
    # One column is empty, one repeats another, and one takes precision away.
    diagonal, factor = rng.uniform(1, 2, SIZE), rng.normal(size=(SIZE, 5))
    factor[:, 0], factor[:, 3] = 0, factor[:, 1]
    core = np.diag([1, 3, -0.02, 1, 50])
    covariance = np.linalg.inv(np.diag(diagonal) + factor @ core @ factor.T)
    return LowRankNormal(rng.normal(size=SIZE), diagonal, factor, core), covariance


@pytest.mark.parametrize("make", [blocks, low_rank])
def test_methods_agree_with_the_written_out_covariance(make):
    rng = np.random.default_rng(0)
    q, covariance = make(rng)
    np.testing.assert_allclose(q.covariance, covariance, atol=1e-12)
    np.testing.assert_allclose(q.variance, np.diag(covariance))
    x = rng.normal(size=(3, SIZE))
    np.testing.assert_allclose(
        q.log_prob(x), stats.multivariate_normal(q.mean, covariance).logpdf(x)
    )
    white = np.linalg.solve(
        np.linalg.cholesky(covariance), (q.sample(jax.random.key(0), 40_000) - q.mean).T
    )
    np.testing.assert_allclose(white @ white.T / 40_000, np.eye(SIZE), atol=0.03)

    indices, values = rng.integers(SIZE, size=(20, 3)), rng.normal(size=(20, 3))
    values[::2, 0] = 0
    X = np.zeros((20, SIZE))
    np.add.at(X, (np.arange(20)[:, None], indices), values)
    for design in ep.Rows(indices, values, size=SIZE), Matrix(X):
        seen = jax.jit(lambda q, design: q.combinations(design, True))(q, design)
        np.testing.assert_allclose(seen.mean, X @ q.mean, atol=1e-12)
        np.testing.assert_allclose(seen.covariance, X @ covariance @ X.T, atol=1e-11)

    other, second = make(rng)
    both = jax.tree.map(lambda *leaves: jnp.stack(leaves), q, other)
    np.testing.assert_allclose(both.covariance, [covariance, second], atol=1e-12)
    np.testing.assert_allclose(both.log_prob(x[:, None])[:, 1], other.log_prob(x))


def test_small_blocks_are_not_padded_to_a_large_one():
    sizes = [300] + [1] * 5000 + [2, 3, 5, 9] * 500
    partition = partition_of(tuple(np.repeat(np.arange(len(sizes)), sizes).tolist()))
    assert sum(own.size * own.shape[1] for own in partition.members) <= 2 * np.square(sizes).sum()


def test_a_variance_far_below_the_diagonal_keeps_its_digits(float32):
    factor = np.array([[1e4], [1.0], [-2.0], [0.5]])
    q = LowRankNormal(np.zeros(4), np.ones(4), factor, np.eye(1))
    wanted = np.diag(np.linalg.inv(np.eye(4) + factor @ factor.T))
    np.testing.assert_allclose(q.variance, wanted, rtol=1e-4)
    assert np.isnan(trees.replace(q, core=-q.core).variance).all()
