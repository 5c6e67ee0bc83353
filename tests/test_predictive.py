"""The distribution of new data, against SciPy's conditional one mixed over a fine grid."""

import jax
import numpy as np
import pytest
from likelihoods import ALL, CASES, grid
from numpy.testing import assert_allclose, assert_array_equal
from oracles import differences
from scipy import stats

import ep_jax as ep

MEANS, VARIANCES = (
    np.array([-1.0, 0.3, 2.0, 0.1, 1.0, -2.5]),
    np.array([0.5, 1e-4, 0.1, 1, 0.02, 0.3]),
)
LEVELS = np.array([[0.02], [0.5], [0.9]])


def new_data(name, latent):
    factor = CASES[name].make(ALL)
    per_row = {n: x for n, x in factor.per_site().items() if n in ("exposure", "trials")}
    return factor.predictive(latent, **per_row)


def mixed(name, statistic):
    z, weights = grid(np.linspace(-9, 12, 43))
    given = [CASES[name].data(i, MEANS[i] + VARIANCES[i] ** 0.5 * z) for i in ALL]
    return np.stack(
        [statistic(i, g) @ (weights * stats.norm.pdf(z)) for i, g in enumerate(given)], -1
    )


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].data])
def test_moments_quantiles_and_draws(name):
    new = new_data(name, ep.Normal(MEANS, variance=VARIANCES))
    mean = mixed(name, lambda i, given: given.mean())
    variance = mixed(name, lambda i, given: given.var() + (given.mean() - mean[i]) ** 2)
    assert_allclose([new.mean, new.variance], [mean, variance], rtol=1e-7)

    def cdf(y):
        return mixed(name, lambda i, given: given.cdf(y[:, i, None]))

    found = np.asarray(new.quantile(LEVELS))
    if hasattr(CASES[name].data(0, 0.0), "pmf"):
        assert np.all((cdf(found - 1) < LEVELS) & (cdf(found) >= LEVELS))
    else:
        assert_allclose(cdf(found) - LEVELS, 0, atol=1e-7)
    draws = np.asarray(new.sample(jax.random.key(0), 10_000))
    assert_allclose((draws <= found[:, None]).mean(axis=1), cdf(found), atol=0.02)


def test_large_counts_in_float32(float32):
    new = ep.factors.Poisson([3]).predictive(ep.Normal(np.log([500.0, 1e5]), variance=1e-10))
    assert_allclose(new.quantile(0.975), stats.poisson([500, 1e5]).ppf(0.975), atol=1)
    assert_allclose(
        new.sample(jax.random.key(0), 20_000).std(axis=0), np.sqrt([500, 1e5]), rtol=0.03
    )
    assert_array_equal(new.quantile(np.array([[0.0], [1.0]])), [[0, 0], [np.inf, np.inf]])


def test_a_quantile_has_its_derivatives():
    def upper(x):
        factor = ep.factors.Laplace([0.0], scale=x[2])
        return factor.predictive(ep.Normal(x[0], variance=x[1])).quantile(0.9)

    x = np.array([0.3, 0.5, 0.7])
    assert_allclose(jax.grad(upper)(x), differences(upper, x, 1e-3), rtol=1e-5)


def test_levels_censoring_and_missing_moments():
    latent = ep.Normal(MEANS, variance=VARIANCES)
    below = stats.norm.cdf(
        [-np.inf, -0.5, 0.2, 1, np.inf], MEANS[:, None], (1 + VARIANCES[:, None]) ** 0.5
    )
    new = new_data("Ordinal", latent)
    assert_allclose(new.probs, np.diff(below))
    assert_allclose(new.mean, np.diff(below) @ np.arange(4))
    assert_array_equal(new.quantile(0.4), (below[:, 1:] < 0.4).sum(axis=1))
    assert_allclose(new.sample(jax.random.key(0), 20_000).var(axis=0), new.variance, rtol=0.1)
    assert_allclose(new_data("Censored", latent).variance, VARIANCES + 0.25)
    heavy = ep.factors.StudentT([0, 0], df=[1, 2]).predictive(
        ep.Normal(0.0, variance=1.0), df=[1, 2]
    )
    assert_array_equal([heavy.mean, heavy.variance], [[np.nan, 0], [np.nan, np.inf]])
