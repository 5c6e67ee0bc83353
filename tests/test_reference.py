"""Results of other software, and problems that break ordinary EP code."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ep_jax as ep
from benchmarks import published

CASES = [
    case
    for case in json.loads((Path(__file__).parent / "data" / "hard_cases.json").read_text())
    if hasattr(ep.factors, case["factor"]["kind"]) and case["power"] == 1
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_hard_cases_with_default_settings(case, dtype):
    settings, data = dict(case["kernel"]), case["factor"]
    kernel = getattr(ep.kernels, settings.pop("kind"))(**settings)
    prior = ep.GP(kernel, case["X"], mean=case["mean"])
    factor = getattr(ep.factors, data["kind"])(*data["args"], **data["kwargs"])
    if dtype == np.float32 and not case["float32"]:
        with pytest.raises(ep.InferenceError, match="enable 64-bit"):
            ep.infer(prior, factor)
        return

    post, tol = ep.infer(prior, factor), 1e-5 if dtype == np.float64 else 5e-3
    variance = np.array(case["posterior_variance"])
    assert_allclose((np.asarray(post.mean) - case["posterior_mean"]) / variance**0.5, 0, atol=tol)
    assert_allclose(post.variance, variance, rtol=tol)
    assert_allclose(post.log_evidence, case["log_evidence"], rtol=0, atol=tol)
    assert (post.sites.precision < 0).sum() == case["negative_sites"]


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


@pytest.mark.parametrize("study", [published.usps, published.ripley])
def test_published_results(study, data_folder):
    for figure in study(data_folder):
        assert figure.agrees, figure
