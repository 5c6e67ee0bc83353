"""Monte Carlo moments, and groups of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import ep_jax as ep
from ep_jax.factors import (
    Gaussian,
    Grouped,
    Interval,
    Laplace,
    LogDensity,
    MonteCarlo,
    Poisson,
    Probit,
    StudentT,
)

PRIOR = {"mean": np.array([0.3, -0.2]), "covariance": np.array([[2.0, 0.6], [0.6, 1.0]])}


def prior():
    return ep.MultivariateNormal(**PRIOR)


def probit(w, y, x):
    return jax.scipy.special.log_ndtr(jnp.where(y, 1, -1) * (x @ w))


def linear(w, y, x, noise):
    return jax.scipy.stats.norm.logpdf(y, x @ w, jnp.sqrt(noise))


def on_a_line(w, y, x, kind, scale):
    """One of five factors, so that one program serves them all."""
    f = x @ w
    logs = [
        jax.nn.log_sigmoid(y * f),
        y * f - jnp.exp(f),
        jax.scipy.stats.t.logpdf(y, 3.0, f, scale),
        -jnp.abs(y - f) / scale,
        jnp.log(1.0 * (f > y)),
    ]
    return jnp.select([kind == k for k in range(5)], logs)


# kind, y, scale, and the cavity's mean and variance along the line
HARD = {
    "ordinary": (0, 1, 1, 0, 1),
    "skewed": (0, 1, 1, 0, 100),
    "narrow": (1, 1000, 1, 0, 4),
    "far": (1, 50, 1, -20, 1),
    "two modes": (2, 4, 0.1, 0, 1),
    "narrow kink": (3, 1, 1e-3, 0, 1),
    "cut off": (4, 2, 1, 0, 1),
}


def test_hard_moments_match_a_fine_grid_within_their_own_error(dtype):
    kind, y, scale, mean, variance = np.array(list(HARD.values())).T
    x = np.array([0.6, -0.8])
    rows = LogDensity(on_a_line, y, x=np.tile(x, (len(y), 1)), kind=kind, scale=scale)
    cavities = ep.MultivariateNormal(
        np.outer(mean, x), covariance=np.multiply.outer(variance, np.eye(2))
    )
    found = ep.tilt(MonteCarlo(rows, samples=8192), cavities)

    f = np.linspace(-80, 80, 4_000_001) + 2e-5
    for i, name in enumerate(HARD):
        with jax.enable_x64(True):
            logs = np.array(on_a_line(f[None], y[i], np.ones(1), kind[i], scale[i]))
        logs += stats.norm.logpdf(f, mean[i], variance[i] ** 0.5)
        p = special.softmax(logs)
        covariance = variance[i] * np.eye(2) + (p @ (f - p @ f) ** 2 - variance[i]) * np.outer(x, x)
        white = np.linalg.inv(np.linalg.cholesky(covariance))
        errors = [
            float(found.log_normalizer[i]) - special.logsumexp(logs) - np.log(4e-5),
            *white @ (np.array(found.mean[i]) - p @ f * x),
            *(white @ np.array(found.matched.covariance[i]) @ white.T - np.eye(2)).ravel(),
        ]
        rounding = np.finfo(dtype).eps * (abs(logs.max()) + np.linalg.cond(covariance))
        assert np.abs(errors).max() < min(3 * found.error[i], 0.01) + rounding, name


def test_a_number_works_too_at_any_power():
    cavity, factor = ep.Normal([0.0, -3.0], variance=[1.0, 9.0]), Probit([1, 1])
    found, wanted = (ep.tilt(own, cavity, 0.5) for own in (MonteCarlo(factor), factor))
    for name in ("log_normalizer", "mean", "variance"):
        assert_allclose(getattr(found, name), getattr(wanted, name), atol=1e-6)


def test_weak_factors_get_their_small_sites_right():
    # log cosh(s·x) is s²x²/2 − s⁴x⁴/12 + ..., so the site's precision is −s²(1 − s² Var x).
    x, s = np.array([1.0, -1.0]), np.array([0.0, 1e-4, 1e-2])
    rows = LogDensity(lambda w, y: jnp.log(jnp.cosh(y * (x @ (w - PRIOR["mean"])))), s)
    site = ep.tilt(MonteCarlo(rows, samples=256), prior()).ratio
    wanted = np.multiply.outer(-(s**2) * (1 - s**2 * (x @ PRIOR["covariance"] @ x)), np.outer(x, x))
    assert_allclose(site.precision, wanted, rtol=1e-4, atol=1e-14)


def test_draws_that_cannot_do_the_job_fail_the_run():
    # Stripes far finer than 64 draws can resolve, and a support that no draw reaches.
    rows = LogDensity(lambda f, y: jnp.where(f > y, 20 * jnp.sin(300 * f), -jnp.inf), [-1e9])
    for y in (-1e9, 1e6):
        with pytest.raises(ep.InferenceError, match=r"inaccurate.*site 0 \(MonteCarlo\)"):
            ep.infer(ep.Normal(0.0, variance=1.0), MonteCarlo(rows.updated(y=np.array([y])), 64))


def test_probit_regression_matches_textbook_ep(float32):
    X, y = oracles.labelled(0, 16)
    K, mean = X @ PRIOR["covariance"] @ X.T, X @ PRIOR["mean"]
    exact = oracles.label_moments(y)
    want = oracles.textbook_ep(
        K, lambda i, m, v: np.subtract(exact(i, m + mean[i], v), [0, mean[i], 0])
    )

    on = np.arange(17) < 16
    rows = LogDensity(probit, np.append(y, np.nan), x=np.r_[X, [[np.nan, 0]]], mask=on)
    post = ep.infer(prior(), MonteCarlo(rows))
    assert post.mean.dtype == np.float32
    assert_allclose(X @ post.mean, mean + want.mean, atol=2e-3)
    assert_allclose(X @ post.covariance @ X.T, want.covariance, atol=2e-3)
    assert_allclose(post.log_evidence, want.log_evidence, atol=2e-3)
    assert_allclose(post.loo(), np.append(want.log_normalizers, 0), rtol=2e-3, atol=2e-3)


def test_it_serves_several_latent_functions_with_weights():
    X, Y = oracles.labelled(0, 6)[0], oracles.labelled(1, 6)[0]
    rows = LogDensity(lambda f, y: jax.scipy.stats.norm.logpdf(y, f).sum(), Y)
    post = ep.infer(ep.GP(ep.kernels.RBF(), X, outputs=2), MonteCarlo(rows, 64, weight=2))
    K = oracles.rbf(X, X, 1.0, 1.0)
    assert_allclose(post.mean, K @ np.linalg.solve(K + 0.5 * np.eye(6), Y), atol=1e-8)


def test_the_gradient_is_that_of_the_estimate():
    y = np.array([0.0, 3.0, 1.0, 7.0])

    def outputs(p):
        factor = MonteCarlo(StudentT(y, df=4.0, scale=p[0]), samples=256)
        post = ep.infer(ep.Normal(p[1], variance=1.0), factor, tol=1e-8)
        return post.log_evidence + post.mean + post.variance

    p = jnp.array([2.0, 0.5])
    assert_allclose(jax.grad(outputs)(p), oracles.differences(outputs, p), atol=1e-5)


def test_a_long_vector_has_derivatives_too():
    x = np.linspace(-1, 1, 8)

    @jax.jit
    def shift(scale):
        rows = LogDensity(
            lambda w, y, scale: y * scale * (x @ w) - jnp.exp(x @ w), 2.0, scale=scale[0]
        )
        return x @ ep.tilt(MonteCarlo(rows), ep.MultivariateNormal(x, covariance=np.eye(8))).mean

    scale = jnp.ones(1)
    assert_allclose(jax.jit(jax.grad(shift))(scale), oracles.differences(shift, scale), rtol=1e-4)


def test_a_jump_has_its_share_in_the_gradient():
    def moments(mean, wrap):
        tilted = ep.tilt(wrap(Interval(0.0, np.inf)), ep.Normal(mean, variance=2.0))
        return jnp.stack([tilted.log_normalizer, tilted.mean, tilted.variance])

    found = jax.jit(jax.jacrev(lambda m: moments(m, MonteCarlo)))(0.5)
    wanted = oracles.differences(
        lambda m: np.array(oracles.interval_moments([0], [np.inf])(0, m[0], 2.0)), [0.5]
    )
    assert_allclose(found, wanted[:, 0], atol=5e-3)


def regression(n=20):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 2))
    return X, X @ [1.0, -2.0] + 0.5 * rng.normal(size=n), np.array(list("cab" * 3 + "c" * (n - 9)))


def test_grouped_linear_rows_are_exact_and_fit_learns_their_noise():
    X, y, groups = regression()

    def evidence(noise):
        covariance = X @ PRIOR["covariance"] @ X.T + noise * np.eye(len(y))
        return stats.multivariate_normal(X @ PRIOR["mean"], covariance).logpdf(y)

    rows = LogDensity(linear, y, x=X, noise=1.0, constraints={"noise": ep.constraints.positive})
    post = ep.fit(prior(), Grouped(MonteCarlo(rows, samples=64), pd.Series(groups)))
    assert post.sites.precision.shape == (3, 2, 2)
    assert_allclose(post.log_evidence, evidence(post.factor.noise), rtol=1e-9)
    assert_allclose(
        oracles.differences(lambda p: evidence(p[0]), [post.factor.noise]), 0, atol=1e-2
    )


def test_grouped_gaussian_rows_are_exact_with_masks_weights_and_a_power():
    Y, _, groups = regression()
    variance, weight = np.linspace(0.5, 2, 20), np.tile([1, 2, 0.5, 0], 5)
    on = groups != "b"  # a whole group
    rows = Gaussian(np.where(on[:, None], Y, np.nan), variance=variance, mask=on, weight=weight)
    post = ep.infer(prior(), Grouped(rows, groups), power=0.5)

    own, precision = np.linalg.inv(PRIOR["covariance"]), on * weight / variance
    covariance = np.linalg.inv(own + precision.sum() * np.eye(2))
    mean = covariance @ (own @ PRIOR["mean"] + precision @ Y)
    likelihood = (on * weight) @ stats.norm.logpdf(Y, mean, variance[:, None] ** 0.5).sum(axis=1)
    ratio = stats.multivariate_normal.logpdf(mean, *PRIOR.values())
    ratio -= stats.multivariate_normal.logpdf(mean, mean, covariance)
    assert_allclose(post.mean, mean, rtol=1e-10)
    assert_allclose(post.covariance, covariance, rtol=1e-10)
    assert_allclose(post.log_evidence, likelihood + ratio, rtol=1e-10)
    assert not post.sites.precision[1].any()
    assert Grouped(Gaussian(Y), groups).predictive(post.q).mean.shape == (2,)


def test_a_group_on_a_number_has_the_moments_of_its_product(dtype):
    # Sizes of 3 and 597, so that the large one is summed in chunks.
    y, groups = np.random.default_rng(0).poisson(2.0, 600), np.arange(600) % 200 > 0
    found = ep.tilt(Grouped(Poisson(y), groups), ep.Normal(0.0, variance=4.0))
    f = np.linspace(-8, 4, 24_001)
    for site, own in enumerate([y[~groups], y[groups]]):
        logs = stats.norm.logpdf(f, 0, 2) + own.sum() * f - len(own) * np.exp(f)
        p, rtol = special.softmax(logs), 1e-7 if dtype == np.float64 else 1e-3
        mass = np.log(integrate.trapezoid(p, f)) + special.logsumexp(logs)
        assert_allclose(found.log_normalizer[site], mass - special.gammaln(own + 1).sum(), rtol)
        assert_allclose(found.mean[site], p @ f, rtol)
        assert_allclose(found.variance[site], p @ (f - p @ f) ** 2, rtol)


def test_a_group_may_have_hundreds_of_kinks():
    y, f = np.random.default_rng(0).laplace(1.0, size=400), np.linspace(0, 2, 40_001)
    found = ep.tilt(Grouped(Laplace(y, scale=1.0), np.zeros(400)), ep.Normal(0.0, variance=4.0))
    p = special.softmax(-np.abs(y[:, None] - f).sum(axis=0) - f**2 / 8)
    assert_allclose([found.mean[0], found.variance[0]], [p @ f, p @ (f - p @ f) ** 2], rtol=1e-6)


def test_a_group_of_log_densities_may_have_many_parameters():
    y, f = np.random.default_rng(0).standard_cauchy(100), np.linspace(-3, 3, 6001)

    def cauchy(f, y, a, b, c, d):
        return -jnp.log(a * b * c * d + (y - f) ** 2)

    rows = LogDensity(cauchy, y, a=1.0, b=1.0, c=1.0, d=1.0)
    found = ep.tilt(Grouped(rows, np.zeros(100)), ep.Normal(0.0, variance=1e4))
    p = special.softmax(stats.cauchy.logpdf(y[:, None], f).sum(axis=0) - f**2 / 2e4)
    assert_allclose([found.mean[0], found.variance[0]], [p @ f, p @ (f - p @ f) ** 2], rtol=1e-6)


def test_grouped_bounds_leave_their_narrow_overlap():
    lower, upper = [-5, 1.0, 0, -np.inf], [1.001, 9, np.inf, 4]
    found = ep.tilt(Grouped(Interval(lower, upper), [7] * 4), ep.Normal(0.0, variance=1.0))
    wanted = oracles.interval_moments([1.0], [1.001])(0, 0.0, 1.0)
    assert_allclose([found.log_normalizer[0], found.mean[0]], wanted[:2], rtol=1e-6)


def test_one_group_on_a_vector_has_the_true_posteriors_moments():
    X, y = oracles.labelled(0, 16)
    grid = np.stack(np.meshgrid(*[np.linspace(-7, 7, 281)] * 2), axis=-1).reshape(-1, 2)
    logs = special.log_ndtr((2 * y - 1) * (grid @ X.T)).sum(axis=1)
    p = special.softmax(logs + stats.multivariate_normal.logpdf(grid, *PRIOR.values()))
    found = ep.tilt(Grouped(LogDensity(probit, y, x=X), np.zeros(16)), prior())
    assert_allclose(found.mean[0], p @ grid, atol=1e-3)
    assert_allclose(found.matched.covariance[0], np.cov(grid.T, aweights=p, ddof=0), atol=1e-3)


class Opaque(ep.factors.Factor):
    def tilt(self, cavity, power):
        return ep.Tilted(jnp.zeros(()), cavity)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MonteCarlo(Probit([1]), samples=0), "samples must be"),
        (lambda: MonteCarlo(Opaque()), "Opaque defines no log_density"),
        (lambda: MonteCarlo(Probit([1, 0]), mask=[1, 1, 0]), "each of 2 sites"),
        (lambda: MonteCarlo(Probit([1, 0]), weight=[1, -1]), "weight must be .* row 1"),
        (lambda: ep.infer(prior(), MonteCarlo(Probit([1, 0]))), "Probit acts on one number"),
        (lambda: Grouped(Probit([1, 0]), [0, 1, 2]), "each of 2 rows"),
        (lambda: Grouped(Probit([1, 0]), [0, np.nan]), "row 1 has none"),
        (lambda: Grouped(Probit([1, 0]), pd.array(["a", None])), "row 1 has none"),
        (lambda: Grouped(Probit([1, 0]), [0, 0], mask=[1, 1]), "numbers of rows differ"),
        (lambda: jax.jit(lambda g: Grouped(Probit([1, 0]), g))(np.arange(2)), "cannot be traced"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
