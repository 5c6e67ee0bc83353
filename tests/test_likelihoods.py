"""What is particular to the scalar factors: their input, extreme parameters, and `fit`."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from likelihoods import ALL, CASES, moments_of
from numpy.testing import assert_allclose
from scipy import optimize, stats

import ep_jax as ep
from ep_jax import factors as F


@pytest.mark.parametrize("name", CASES)
def test_log_density_is_scipys(name):
    factor, f = CASES[name].make(ALL), np.array([-3.0, -0.7, 0.05, 1.1, 4.0])
    with np.errstate(divide="ignore"):
        exact = [CASES[name].log_density(i, f) for i in ALL]
    row = jax.vmap(lambda i, f: factor.take(i).log_density(f), (None, 0))
    assert_allclose(jax.jit(jax.vmap(row, (0, None)))(ALL, f), exact, rtol=1e-9, atol=1e-15)


def _gamma(k, f):
    return (
        k * mpmath.log(k * 2) - k * f - k * 2 * mpmath.exp(-f) - mpmath.loggamma(k) - mpmath.log(2)
    )


def _beta(k, f):
    a, b = k / (1 + mpmath.exp(-f)), k / (1 + mpmath.exp(f))
    return (a - 1) * mpmath.log(0.25) + (b - 1) * mpmath.log(0.75) - mpmath.log(mpmath.beta(a, b))


def _student(k, f):
    top = mpmath.loggamma((k + 1) / 2) - mpmath.loggamma(k / 2) - mpmath.log(k * mpmath.pi) / 2
    return top - (k + 1) / 2 * mpmath.log1p(f * f / k)


def _negative_binomial(k, f):
    mean = mpmath.exp(f)
    return mpmath.log(mpmath.binomial(k + 2, 3) * (mean / (k + mean)) ** 3 * (k / (k + mean)) ** k)


@pytest.mark.parametrize(
    ("make", "exact", "f"),
    [
        (lambda k: F.Gamma(2.0, concentration=k), _gamma, 0.6953125),
        (lambda k: F.Beta(0.25, concentration=k), _beta, -1.1015625),
        (lambda k: F.StudentT(0.0, df=k), _student, 1.5),
        (lambda k: F.NegativeBinomial(3, concentration=k), _negative_binomial, 1.5),
    ],
)
def test_extreme_parameters_do_not_cancel(make, exact, f, dtype):
    for k in 2.0 ** np.array([-10, 0, 3, 10, 20]):
        with mpmath.workdps(50):
            wanted = float(exact(mpmath.mpf(k), mpmath.mpf(f)))
        found = make(jnp.asarray(k)).log_density(jnp.asarray(f))
        assert_allclose(found, wanted, atol=1e-11 if dtype == np.float64 else 2e-4)


@pytest.mark.parametrize("name", ["Probit with lapses", "Censored", "Ordinal", "Laplace"])
def test_closed_forms_and_their_sites(name):
    mean, variance = np.array([0.3, -2, 1, 3, 0, -0.1]), np.array([1e-3, 0.5, 4, 1, 0.1, 2])
    cavity = ep.Normal(mean, variance=variance)
    found = ep.tilt(CASES[name].make(ALL), cavity)
    exact = np.transpose(
        [moments_of(CASES[name])(*row) for row in zip(ALL, mean, variance, strict=True)]
    )
    assert_allclose([found.log_normalizer, found.mean, found.variance], exact, rtol=1e-9)
    assert_allclose(jax.tree.leaves(cavity * found.ratio), exact[1:], rtol=1e-9)


def test_fit_finds_the_cutpoints_of_the_frequencies():
    y = pd.Series([0] * 5 + [1] * 20 + [2] * 3 + [3] * 12)
    post = ep.fit(ep.Normal(0.0, variance=1e-10), F.Ordinal(y, cutpoints=[-1, 0, 1]))
    assert_allclose(post.factor.cutpoints, stats.norm.ppf([5 / 40, 25 / 40, 28 / 40]), atol=1e-4)


def test_fit_finds_the_concentration_of_censored_times():
    t = np.minimum(np.random.default_rng(0).weibull(2.0, 40), 1.2)
    event = t < 1.2

    def loss(k):
        return -np.where(event, stats.weibull_min.logpdf(t, k), stats.weibull_min.logsf(t, k)).sum()

    best = optimize.minimize_scalar(loss, bounds=(0.5, 5), options={"xatol": 1e-8})
    post = ep.fit(ep.Normal(0.0, variance=1e-12), F.Weibull(t, event=event, concentration=1.0))
    assert_allclose([post.factor.concentration, post.log_evidence], [best.x, -best.fun], rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: F.Poisson([1, -2]), "y must be a whole number.*row 1"),
        (lambda: F.Poisson([1, 2.5]), "y must be a whole number.*row 1"),
        (lambda: F.Poisson([1, 2], exposure=[1, 0]), "exposure.*row 1"),
        (lambda: F.Binomial([1, 5], trials=4), "y must be at most trials.*row 1"),
        (lambda: F.Binomial([1], trials=4, link="log"), "link"),
        (lambda: F.Ordinal([0, 3], cutpoints=[0, 1]), "y must be at most 2.*row 1"),
        (lambda: F.Ordinal([0, 1], cutpoints=[0, 1, 1]), "cutpoints.*increasing"),
        (lambda: F.Censored([0, 2], [1, 1]), "lower must be at most upper.*row 1"),
        (lambda: F.Beta([0.5, 1.0]), "y must be strictly between.*row 1"),
        (lambda: F.Gamma([0.5, 0.0]), "y must be positive.*row 1"),
        (lambda: F.Weibull([1, 2], event=[1, 2]), "event.*row 1"),
        (lambda: F.StudentT([1, np.nan]), "y must be finite.*row 1"),
        (lambda: F.Probit([1], guess=0.6, lapse=0.5), "guess must be below 1 - lapse"),
        (lambda: F.Logit([1, 0], weight=[1, -1]), "weight.*row 1"),
        (lambda: F.LogDensity(lambda f, y, x: f, [1, 2], x=[1, np.nan]), "x must.*row 1"),
        (lambda: F.LogDensity([1, 2], [1, 2]), "fn must be a function"),
        (
            lambda: ep.infer(
                ep.Normal(0.0, variance=1.0),
                F.LogDensity(lambda f, y, x: f * x, [1, 2], x=[1, 2, 3]),
            ),
            "one number for one site",
        ),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
