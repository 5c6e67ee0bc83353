"""Results of other software, and problems that break ordinary EP code."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ep_jax as ep
from benchmarks import published
from ep_jax.engine import resolution

CASES = json.loads((Path(__file__).parent / "data" / "hard_cases.json").read_text())


def hard_model(case):
    settings, data = dict(case["kernel"]), case["factor"]
    kernel = getattr(ep.kernels, settings.pop("kind"))(**settings)
    # JSON has no infinity, so the table spells it out.
    arguments = [np.array(column, float) for column in data["args"]]
    factor = getattr(ep.factors, data["kind"])(*arguments, **data["kwargs"])
    return ep.GP(kernel, case["X"], mean=case["mean"]), factor


def assert_is_stored_point(post, case, tol):
    variance = np.array(case["posterior_variance"])
    assert_allclose((np.asarray(post.mean) - case["posterior_mean"]) / variance**0.5, 0, atol=tol)
    assert_allclose(post.variance, variance, rtol=tol)
    assert_allclose(post.log_evidence, case["log_evidence"], rtol=0, atol=tol)
    # A site that is flat has a precision of either sign, as rounding has it.
    assert (post.sites.precision * post.variance < -tol / 1e4).sum() == case["negative_sites"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_hard_cases_with_default_settings(case, dtype):
    if dtype == np.float32 and not case["float32"]:
        with pytest.raises(ep.InferenceError, match="enable 64-bit"):
            ep.infer(*hard_model(case))
        return
    post = ep.infer(*hard_model(case), power=case["power"])
    # With a thousand trials, float32's factor of K moves a mean by 6e-3, inside the promised limit.
    narrow = resolution.LIMIT if case["name"] == "binomial_many_trials" else 5e-3
    assert_is_stored_point(post, case, 1e-5 if dtype == np.float64 else narrow)


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if "two_conflicting" in case["name"] or "step_far" in case["name"]],
    ids=lambda case: case["name"],
)
def test_hard_cases_with_the_double_loop(case):
    post = ep.infer(*hard_model(case), schedule=ep.schedules.DoubleLoop())
    assert_is_stored_point(post, case, 1e-5)
    assert (np.diff(post.history.energy) <= 0).all()
    assert_allclose(post.history.energy[-1], -case["log_evidence"], rtol=0, atol=1e-7)


def test_the_default_converges_where_damped_sequential_updates_jam():
    x, y = np.ravel(CASES[-1]["X"]), np.array(CASES[-1]["factor"]["args"][0])
    y[12:14] = 2.4, -1.1
    prior, factor = ep.GP(ep.kernels.RBF(1.1, 9.0), x), ep.factors.StudentT(y, df=2.0, scale=0.1)
    with pytest.raises(ep.InferenceError, match="improper"):
        ep.infer(prior, factor, schedule=ep.schedules.Sequential(step_size=0.5))

    post, f = ep.infer(prior, factor), np.linspace(-60, 60, 60_001)[:, None]
    tilted = stats.norm.pdf(f, post.cavities.mean, post.cavities.std) * stats.t.pdf(f, 2, y, 0.1)
    z, tilted = (f - post.mean) / post.marginals.std, tilted / tilted.sum(axis=0)
    assert_allclose([(tilted * z).sum(axis=0), (tilted * z**2).sum(axis=0) - 1], 0, atol=1e-5)


def test_breast_cancer_agrees_with_gpy_and_gpml(breast_cancer, dtype):
    X, y = breast_cancer

    def evidence(kernel):
        post = ep.infer(ep.GP(kernel, X), ep.factors.Probit(y))
        return post.log_evidence, post

    (value, post), slopes = jax.value_and_grad(evidence, has_aux=True)(ep.kernels.RBF(5.0, 4.0))
    tol = 1e-7 if dtype == np.float64 else 1e-4
    means = [-3.364216450, -3.835277746, -6.003367281, -2.050100863, -3.515446177]
    variances = [2.452302200, 1.117689448, 1.291403780, 2.217620592, 1.469246823]
    assert value.dtype == dtype
    assert_allclose(value, -74.4324142004778, rtol=tol / 100)
    assert_allclose([slopes.variance, slopes.lengthscale], [2.189375482, 3.573647240], rtol=tol)
    assert_allclose([post.mean[:5], post.variance[:5]], [means, variances], rtol=tol)


def test_fit_on_breast_cancer_reaches_gpys_maximum(breast_cancer, dtype):
    X, y = breast_cancer
    post = ep.fit(ep.GP(ep.kernels.RBF(5.0, 4.0), X), ep.factors.Probit(y))
    assert_allclose(post.log_evidence, -56.91325, atol=1e-5 if dtype == np.float64 else 5e-3)


def test_thirty_lengthscales_reach_at_least_gpys_local_maximum(breast_cancer, dtype):
    X, y = breast_cancer
    post = ep.fit(ep.GP(ep.kernels.RBF(np.full(30, 5.0), 4.0), X), ep.factors.Probit(y))
    assert post.log_evidence > -47.3007


@pytest.mark.parametrize("study", [published.usps, published.ripley, published.neal])
def test_published_results(study, data_folder):
    for figure in study(data_folder):
        assert figure.agrees, figure
