import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import labelled, rbf, regression

import ep_jax as ep
from ep_jax.factors import Gaussian, Interval, Probit, Step
from ep_jax.kernels import RBF

X, Y = labelled(7, n=10)
X = np.round(3 * X)
HOLED = np.where(np.arange(10)[:, None] == 4, np.nan, X)


def evidence(X=X, y=Y, lengthscale=2, **options):
    return ep.infer(ep.GP(RBF(lengthscale), X), Probit(y), **options).log_evidence


def test_every_way_to_hold_the_data_gives_one_answer(dtype):
    expected = evidence(X, 1.0 * Y)
    signs, shuffled = 2 * Y - 1, np.arange(10)[::-1]
    for y in Y, signs, Y.tolist(), Y[:, None], Y.astype(np.uint8), jax.numpy.asarray(signs):
        assert evidence(y=y) == expected
    for kind in bool, "boolean", "Int64", "category", object:
        assert evidence(y=pd.Series(Y, shuffled).astype(kind)) == expected
    frame = pd.DataFrame({"a": X[:, 0].astype(int), "b": pd.array(X[:, 1], "Float64")})
    for inputs in X.tolist(), X.astype(int), frame, jax.numpy.asarray(X), np.asfortranarray(X):
        assert evidence(X=inputs) == expected


def test_datetimes_count_in_days(dtype):
    hours = np.array([0, 1, 3, 4, 9])
    times, y = pd.Timestamp("2024-03-01") + pd.to_timedelta(hours, "h"), np.sin(hours)
    exact = regression(rbf(hours, hours, 2.4, 1), y, 0.1)
    for held in times, times.to_numpy(), times.tz_localize("UTC"), list(times), times.to_frame():
        post = ep.infer(ep.GP(RBF(0.1), held), Gaussian(y, variance=0.1))
        assert_allclose(post.log_evidence, exact.log_evidence, rtol=1e-5)
        assert_allclose(post.predict(held).mean, exact.mean, atol=1e-5)


def test_unix_times_are_never_silently_rounded(float32):
    seconds = np.arange(10) * 10.0
    with pytest.raises(ValueError, match="64-bit"):
        ep.GP(RBF(), 1.7e9 + seconds, mean=lambda x: x[0] - 1.7e9)
    moved = eqx.tree_at(lambda p: p.X, ep.GP(RBF(2), 1.7e9 + seconds), jax.numpy.asarray(X[:, :1]))
    assert_allclose(ep.infer(moved, Probit(Y)).log_evidence, evidence(X[:, :1]), rtol=1e-6)


def test_a_function_is_read_as_it_is_now(compilations):
    slope, offsets = 1.0, np.zeros(2)

    def mean(x):
        return slope * x[0] + offsets @ x

    def run():
        return ep.infer(ep.GP(RBF(), X, mean=mean), Gaussian(1.0 * Y)).log_evidence

    def exact():
        return regression(rbf(X, X, 1, 1), Y, 1.0, slope * X[:, 0] + X @ offsets).log_evidence

    assert_allclose(run(), exact())
    slope = -3.0
    assert_allclose(run(), exact())
    compilations.clear()
    offsets[1] = 0.5
    assert_allclose(run(), exact())
    assert not compilations


def test_the_dtype_follows_the_priors_arrays():
    post = ep.infer(ep.GP(RBF(2.0), X.astype(np.float32)), Gaussian(1.0 * Y, variance=np.ones(10)))
    assert post.mean.dtype == post.log_evidence.dtype == post.predict(X).mean.dtype == np.float32
    assert evidence(y=Y.astype(np.float32)).dtype == np.float64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evidence(X=HOLED), "X must be finite.*row 4"),
        (lambda: evidence(X=pd.DataFrame(HOLED).astype("Float64")), "X must be finite.*row 4"),
        (lambda: evidence(X=[["a", "b"]] * 10), "X must be.*numbers"),
        (lambda: evidence(y=Y[:9]), "10 sites.*y has 9 rows"),
        (lambda: evidence(y=np.zeros((10, 2))), r"y must.*\(10, 2\)"),
        (lambda: evidence(lengthscale=[1, 2, 3]), "lengthscale must.*2 columns"),
        (lambda: evidence(power=1.5), "power must"),
        (lambda: evidence(max_sweeps=0), "max_sweeps must"),
        (lambda: evidence(init=ep.Normal.site(np.ones(3), np.ones(3))), "init must"),
        (lambda: evidence(tol=[1e-3, 1e-3]), "tol must"),
        (lambda: Interval(0.0, None), "upper must.*None"),
        (lambda: ep.cavity(ep.Normal(0, variance=1), ep.Normal.site(), -3), "power must"),
        (lambda: Interval([0, 1], 2).predictive(ep.Normal([0, 0], variance=1)), "lower="),
        (
            lambda: ep.infer(
                ep.MultivariateNormal([0, 0], covariance=np.ones((2, 2))), Gaussian(X)
            ),
            "singular",
        ),
        (lambda: Probit([0, 1, 2]), "y must.*row 2"),
        (lambda: Probit([1, np.nan]), "y must.*row 1"),
        (lambda: Probit([0, 1, 0, -1]), "mix of -1 and 0.*row 3"),
        (lambda: Probit([0, 1], mask=[True]), "mask has 1"),
        (lambda: Step([1], flip=0.7), "flip must"),
        (lambda: Gaussian([1, 2], variance=[1, -1]), "variance must.*row 1"),
        (lambda: Interval([0, 2], [1, 2]), "lower must be below upper.*row 1"),
        (lambda: ep.Normal(0.0, variance=-1.0), "variance must"),
        (lambda: ep.LatentGaussian(0.0, covariance=[[1, 2], [2, 1]]), "semidefinite"),
        (lambda: ep.LatentGaussian(0.0, covariance=[[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: ep.infer(ep.Normal([0, 0], variance=1), Probit([1, 1])), "batch"),
        (lambda: ep.schedules.Sequential(order=[0, 0]), "each site once"),
        (lambda: ep.schedules.Parallel(step_size=0), "step_size must"),
        (lambda: jax.jit(lambda: RBF(-1.0))(), "lengthscale must"),
        (lambda: jax.grad(lambda s: evidence(lengthscale=s))(-1.0), "lengthscale must"),
        (lambda: ep.infer(jax.tree.map(lambda x: -x, ep.GP(RBF(), X)), Probit(Y)), "lengthscale"),
        (lambda: ep.infer(ep.GP(RBF(), X), Probit(Y)).predict(HOLED), "X_new must.*row 4"),
        (lambda: ep.infer(ep.GP(RBF(), X), Probit(Y)).predict(X[:, :1]), "X_new must have 2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_bad_traced_input_is_a_failed_run():
    run = jax.jit(lambda X, y: ep.infer(ep.GP(RBF(), X), Probit(y), throw=False))
    for post, message in (run(HOLED, 1.0 * Y), "X must.*row 4"), (run(X, 2.0 * Y), "y must"):
        assert np.isnan(post.log_evidence)
        with pytest.raises(ep.InferenceError, match=message):
            post.check()


def test_new_values_compile_nothing(dtype, compilations):
    def work(scale, y, mask, power, tol):
        model = ep.GP(RBF(scale, 2), X * scale, mean=scale), Gaussian(y, variance=scale, mask=mask)
        post = ep.infer(*model, power=power, tol=tol)
        return post.predict(X + scale).mean, post.loo(), ep.fit(*model, throw=False).mean

    work(1.0, X[:, 0] + Y, None, 0.5, 1e-2)
    assert compilations
    compilations.clear()
    work(2, (X[:, 1] + Y).astype(int).tolist(), np.arange(10) > 0, 0.7, 1e-3)
    work(np.float64(1.5), X[:, 1] - Y, None, 0.2, 1e-3)
    assert not compilations


def test_importing_changes_no_setting_and_compiles_nothing():
    script = """
import equinox, jax, optax
events, before = [], dict(jax.config.values)
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
import ep_jax
print(events, jax.config.values == before, len(jax.live_arrays()))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout.strip() == "[] True 0"
