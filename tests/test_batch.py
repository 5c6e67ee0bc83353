"""`ep.batch`: the answer of `vmap`, a chunk at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import differences, rbf, regression

import ep_jax as ep

X, Y = np.random.default_rng(0).normal(size=(2, 11, 6))


def posterior(x, y, lengthscale=1.0):
    return ep.infer(ep.GP(ep.kernels.RBF(lengthscale), x), ep.factors.Gaussian(y))


def exact(name, lengthscale=1.0):
    runs = [regression(rbf(x, x, lengthscale, 1), y, 1) for x, y in zip(X, Y, strict=True)]
    return np.array([getattr(run, name) for run in runs])


def test_posteriors_are_gathered_on_the_host_and_fail_alone(tmp_path):
    spoiled = np.where(np.arange(11)[:, None] == 9, np.nan, Y)
    np.save(tmp_path / "X.npy", X)
    post = ep.batch(posterior, np.load(tmp_path / "X.npy", mmap_mode="r"), spoiled, batch_size=4)
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(post))
    wanted = exact("mean") + 0 * spoiled
    assert_allclose(post.mean, wanted)
    assert_allclose(post.covariance, exact("covariance") + 0 * spoiled[..., None], atol=1e-12)
    assert_allclose(ep.batch(lambda own, x: own.predict(x).mean, post, X, batch_size=4), wanted)
    with pytest.raises(ep.InferenceError, match="1 of 11 runs failed, first run 9"):
        post.check()


def test_one_compilation_serves_all_chunks_and_later_calls(compilations):
    def evidences(count, scale):
        return ep.batch(
            lambda x, y: posterior(x, y, scale).log_evidence, X[:count], Y[:count], batch_size=4
        )

    assert_allclose(evidences(11, 1.0), exact("log_evidence"))
    assert len(compilations) == 1
    assert_allclose(evidences(7, 2.0), exact("log_evidence", 2.0)[:7])
    assert len(compilations) == 1


def test_a_change_in_what_the_function_reads_is_seen():
    def fn(x):
        return jax.lax.cond(x > 0, lambda: scale * x, lambda: jax.nn.relu(x) + table[1])

    for scale, table in (1.0, np.zeros(2)), (2.0, np.zeros(2)), (2.0, np.ones(2)):
        assert_array_equal(ep.batch(fn, [3.0, -1.0]), [3 * scale, table[1]])


@pytest.mark.parametrize("batch_size", [1, 3, 11, 50, None])
def test_any_container_and_any_size(batch_size, dtype):
    frame, keys = pd.DataFrame(X), jax.random.split(jax.random.key(0), 11)
    flags = pd.Series(Y[:, 0] > 0, index=range(11, 0, -1))
    kernels = [ep.kernels.RBF(1.0 + i) for i in range(11)]

    def fn(named, nested, rows, kernel, key):
        total = named["x"] * named["flag"] + nested[0] + rows + kernel.lengthscale
        return {"total": total, "draw": jax.random.uniform(key), "one": 1, "label": "text"}

    given = {"x": frame, "flag": flags}, (Y.tolist(),), list(jnp.asarray(Y)), kernels, keys
    found = ep.batch(fn, *given, batch_size=batch_size)
    wanted = X * (Y[:, :1] > 0) + 2 * Y + np.arange(1, 12)[:, None]
    assert_allclose(found["total"], wanted, atol=1e-5)
    assert_array_equal(found["draw"], jax.vmap(jax.random.uniform)(keys))
    assert found["total"].dtype == dtype and found["one"].sum() == 11 and found["label"] == "text"


def test_masked_entries_in_a_list_stay_missing():
    row = np.ma.array([1.0, 2.0, -999.0], mask=[0, 0, 1])
    assert_array_equal(ep.batch(jnp.nansum, [row, 2 * row]), [3, 6])


def test_no_problems_give_empty_results():
    assert ep.batch(posterior, X[:0], Y[:0], batch_size=4).mean.shape == (0, 6)


def test_only_a_chunk_is_read_at_a_time(capsys):
    class Lazy:
        shape, reads = Y.shape, []

        def __getitem__(self, rows):
            self.reads.append(len(Y[rows]))
            return Y[rows]

    assert_allclose(ep.batch(jnp.sum, Lazy(), batch_size=4, progress=True), Y.sum(axis=1))
    assert max(Lazy.reads) <= 4 and "11/11" in capsys.readouterr().err


def test_under_jit_and_grad():
    def total(scale, Y):
        return ep.batch(
            lambda x, y: posterior(x, y, scale[0]).log_evidence, X, Y, batch_size=4
        ).sum()

    value, slope = jax.jit(jax.value_and_grad(total))(np.array([1.5]), Y)
    assert_allclose(value, exact("log_evidence", 1.5).sum())
    wanted = differences(lambda s: exact("log_evidence", s[0]).sum(), np.array([1.5]), 1e-5)
    assert_allclose(slope, wanted, rtol=1e-6)


@pytest.mark.parametrize(
    ("arrays", "batch_size", "words"),
    [
        ((X, Y[:5]), 4, r"arrays\[1\] has 5 problems .* arrays\[0\] has 11"),
        ((X, {"scale": 2.0}), 4, r"arrays\[1\]\['scale'\] must have one entry a problem"),
        (([[1, 2], [3]],), 4, "mask="),
        ((["a", "b"],), 4, "real numbers"),
        ((np.array([1, 2**40]),), 4, "beyond int32"),
        ((1.7e9 + 50.5 * Y,), 4, "cannot tell one problem's values"),
        ((1_700_000_000 + np.arange(22).reshape(11, 2),), 4, "cannot tell"),
        ((np.datetime64("2024-01-01T00:00:00") + np.arange(22).reshape(11, 2),), 4, "cannot tell"),
        ((), 4, "at least one array"),
        ((X,), 0, "batch_size must be a whole number"),
        ((X,), 2.5, "batch_size must be a whole number"),
    ],
)
def test_bad_arguments_are_named(arrays, batch_size, words, float32):
    with pytest.raises(ValueError, match=words):
        ep.batch(lambda *entries: entries, *arrays, batch_size=batch_size)
