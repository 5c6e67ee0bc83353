import csv
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import truncated
from scipy import stats

import ep_jax as ep
from ep_jax.factors import Gaussian, Interval, Probit, Step

with (Path(__file__).parent / "data" / "tilted_moments.csv").open() as file:
    ROWS = list(csv.DictReader(file))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["factor"])
def test_tilted_moments_match_mpmath(row, dtype):
    parameters = {
        name: np.array(value, float).tolist()
        for name, value in json.loads(row["parameters"]).items()
    }
    factor = getattr(ep.factors, row["factor"])(*map(float, row["y"].split()), **parameters)
    cavity = ep.Normal(float(row["cavity_mean"]), variance=float(row["cavity_variance"]))
    tilted = ep.tilt(factor, cavity, float(row["power"]))
    log_z, mean, variance = (float(row[name]) for name in ("log_z", "mean", "variance"))

    closed = not isinstance(factor, ep.factors.Density) or factor.has_closed_form(
        float(row["power"])
    )
    tol = {"float64": (1e-8, 1e-10), "float32": (1e-3, 1e-4)}[dtype.name][closed]
    # Storing an interval's ends in float32 changes its width.
    width = parameters.get("upper", np.inf) - parameters.get("lower", 0)
    if 0 < width < np.inf:
        tol += 2 * np.finfo(dtype).eps * abs(parameters["upper"]) / width
    assert tilted.mean.dtype == dtype
    assert_allclose(tilted.log_normalizer, log_z, rtol=tol, atol=tol)
    assert_allclose(tilted.mean, mean, rtol=4 * np.finfo(dtype).eps, atol=tol * variance**0.5)
    assert_allclose(tilted.variance, variance, rtol=tol)


CUTS = {
    "probit": (lambda: Probit(1), 0, np.inf, 1),
    "step": (lambda: Step(0), -np.inf, 0, 0),
    "wide": (lambda: Interval(-1.0, 2.0), -1, 2, 0),
    "narrow": (lambda: Interval(0.0, 2.0**-10), 0, 2.0**-10, 0),
    "half line": (lambda: Interval(2.0, np.inf), 2, np.inf, 0),
}


@pytest.mark.parametrize("name", CUTS)
def test_moments_and_derivatives_hold_in_every_region(name, dtype):
    make, *cut = CUTS[name]
    distances = [0.5, 2, 2.375, 2.625, 3.5, 4.5, 5.875, 6.125, 8.5, 20, 100, 1e4]
    means = np.array([0, *distances, *(-d for d in distances)], dtype)

    def ours(x):
        tilted = ep.tilt(make(), ep.Normal(x[0], variance=x[1]))
        return jnp.stack([tilted.log_normalizer, tilted.mean, tilted.variance])

    points = np.column_stack([means, np.ones_like(means)])
    found = jax.jit(jax.vmap(lambda x: (ours(x), jax.jacrev(ours)(x))))(points)
    tol = 1e-9 if dtype == np.float64 else 1e-3
    for mean, values, slopes in zip(means, *found, strict=True):
        with mpmath.workdps(100):
            at, h = np.array([mpmath.mpf(float(mean)), mpmath.mpf(1)]), mpmath.mpf(10) ** -25
            exact = np.array(truncated(*at, *cut))
            moved = [np.array(truncated(*(at + h * e), *cut)) for e in np.eye(2)]
            exact_slopes = np.column_stack([(m - exact) / h for m in moved]).astype(float)
        exact = exact.astype(float)
        units = np.array([1, exact[2] ** 0.5, exact[2]])
        assert np.all(abs(values - exact) <= tol / 10 * (units + abs(exact))), mean
        assert np.all(abs(slopes - exact_slopes) <= tol * (units[:, None] + abs(exact_slopes))), (
            mean
        )


def test_a_weak_site_keeps_its_digits(dtype):
    site = ep.update(Step(1), ep.Normal(8.0, variance=1.0), ep.Normal.site())
    with mpmath.workdps(50):
        exact = float(1 / truncated(mpmath.mpf(8), 1, 0, np.inf)[2] - 1)
    assert_allclose(site.precision, exact, rtol=1e-4)


def test_the_gradient_in_flip_is_right_at_zero():
    def log_z(flip):
        return ep.tilt(Step(1, flip=flip), ep.Normal(-1.0, variance=1.0)).log_normalizer

    mass = stats.norm.cdf(-1)
    assert_allclose(jax.grad(log_z)(0.0), (1 - 2 * mass) / mass)


def test_predictive_distributions():
    mean, variance = np.array([-1.0, 0.5, 3.0]), np.array([0.5, 2.0, 1.0])
    latent, exact = ep.Normal(mean, variance=variance), stats.norm(mean, variance**0.5)
    p = stats.norm.cdf(mean / np.sqrt(1 + variance))
    labels = Probit([1, 0]).predictive(latent)
    assert_allclose([labels.mean, labels.variance], [p, p * (1 - p)])
    assert_allclose(labels.quantile(0.5), [0, 1, 1])
    assert_allclose(labels.sample(jax.random.key(0), 40_000).mean(axis=0), p, atol=0.01)
    assert_allclose(Step([1], flip=0.1).predictive(latent).mean, 0.1 + 0.8 * exact.sf(0))
    assert_allclose(Interval(0, 1).predictive(latent).mean, exact.cdf(1) - exact.cdf(0))
    noisy = Gaussian([1, 2], variance=0.3).predictive(latent)
    assert_allclose(noisy.quantile(0.9), stats.norm(mean, (variance + 0.3) ** 0.5).ppf(0.9))


def test_per_site_parameters_are_given_anew():
    factor, latent = Gaussian([1, 2], variance=[1, 2]), ep.Normal(np.zeros(3), variance=np.ones(3))
    assert_allclose(factor.predictive(latent, variance=[1, 2, 3]).variance, [2, 3, 4])
    with pytest.raises(ValueError, match="variance="):
        factor.predictive(latent)


def test_log_predictive_scores_each_row():
    latent = ep.Normal(np.array([-60.0, 0.5, 3.0]), variance=np.ones(3))
    scores = Probit([1, 0, np.nan], mask=[True, True, False]).log_predictive(latent)
    assert_allclose(scores, [*stats.norm.logcdf(np.array([-60, -0.5]) / 2**0.5), 0])
    exact = stats.norm(latent.mean, 2**0.5).logpdf([1, 2, 3])
    assert_allclose(Gaussian([1, 2, 3], variance=1.0).log_predictive(latent), exact)
