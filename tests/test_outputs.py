"""Several latent functions, against NumPy, plain EP on a larger model, and samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, linalg, stats

import ep_jax as ep
from ep_jax.factors import Gaussian, Heteroscedastic, Multiclass, Probit
from ep_jax.kernels import RBF

N = 8
RNG = np.random.default_rng(0)
X, X_NEW = RNG.normal(size=(N, 2)), RNG.normal(size=(3, 2))
LABELS = np.array([0, 1, 2, 2, 1, 0, 0, 2])
Y = np.array([0.3, -0.2, 2.5, 0.1, -1.4, 0.0, 0.6, -0.3])
MASK = np.arange(N) != 3
SCALES, MEANS = [(1.0, 4.0), (2.0, 1.0), (0.7, 9.0)], np.array([0.3, -0.5, 0.0])
# It compiles in half the time of the default, and its sites leave the form of contrasts.
DAMPED = ep.schedules.Parallel(0.6)


def gp(count, stretch=1.0, shift=0.0):
    kernels = tuple(RBF(stretch * length, variance) for length, variance in SCALES[:count])
    return ep.GP(kernels, X, mean=MEANS[:count] + shift * np.eye(count)[0], outputs=count)


def prior_of(count, points, stretch=1.0, shift=0.0, xp=np):
    """The mean and covariance of all values, point by point."""
    squares = ((points[:, None] - points) ** 2).sum(axis=-1)
    K = sum(
        xp.kron(variance * xp.exp(-squares / (stretch * length) ** 2 / 2), np.diag(unit))
        for (length, variance), unit in zip(SCALES, np.eye(count), strict=False)
    )
    return xp.tile(MEANS[:count] + shift * np.eye(count)[0], len(points)), K


def conditioned(sites, count):
    """`q` over the values at X and then X_NEW."""
    mean, K = prior_of(count, np.concatenate([X, X_NEW]))
    T = linalg.block_diag(*sites.precision, np.zeros((3 * count, 3 * count)))
    covariance = np.linalg.solve(np.eye(len(K)) + K @ T, K)
    slope = np.append(sites.precision_mean, np.zeros(3 * count)) - T @ mean
    return mean + covariance @ slope, covariance


def point_blocks(covariance, count):
    size = len(covariance) // count
    return np.einsum("icid->icd", covariance.reshape(size, count, size, count))


def assert_is_its_sites(post, count):
    mean, covariance = conditioned(post.sites, count)
    old, new = slice(N * count), slice(N * count, None)
    assert post.mean.shape == post.variance.shape == (N, count)
    assert_allclose(post.mean.ravel(), mean[old], atol=1e-9)
    assert_allclose(post.marginals.covariance, point_blocks(covariance, count)[:N], atol=1e-9)
    assert_allclose(post.covariance, covariance[old, old], atol=1e-9)
    latent, joint = post.predict(X_NEW), post.predict(X_NEW, full_covariance=True)
    assert_allclose(latent.mean, mean[new].reshape(3, count), atol=1e-9)
    assert_allclose(latent.covariance, point_blocks(covariance, count)[N:], atol=1e-9)
    assert_allclose(joint.covariance, covariance[new, new], atol=1e-9)


def differences(labels, count):
    """The matrix that takes all values to each label's leads, and whose rows they are."""
    unit = np.eye(count)
    return linalg.block_diag(*(unit[y] - np.delete(unit, y, axis=0) for y in labels))


def unnested(stretch=1.0, shift=0.0):
    """Nested EP is plain EP on the arguments of all the probits."""
    mean, K = prior_of(3, X, stretch, shift, jnp)
    D = differences(LABELS, 3)
    covariance = D @ K @ D.T + np.kron(np.eye(N), np.ones((2, 2)))
    factor = Probit(np.ones(2 * N), mask=np.repeat(MASK, 2))
    post = ep.infer(ep.LatentGaussian(D @ mean, covariance=covariance), factor, tol=1e-10)
    return post, mean + K @ D.T @ jnp.linalg.solve(covariance, post.mean - D @ mean)


def multiclass(stretch=1.0, shift=0.0, **options):
    factor = Multiclass(np.where(MASK, LABELS, np.nan), classes=3, mask=MASK)
    return ep.infer(gp(3, stretch, shift), factor, **({"tol": 1e-9} | options))


def heteroscedastic(stretch=1.0, shift=0.0, **options):
    factor = Heteroscedastic(np.where(MASK, Y, np.nan), mask=MASK)
    return ep.infer(gp(2, stretch, shift), factor, **({"tol": 1e-8} | options))


def test_multiclass_is_plain_ep_on_the_probits():
    post, (plain, mean) = multiclass(), unnested()
    assert_allclose(post.log_evidence, plain.log_evidence, atol=1e-9)
    assert_allclose(post.mean.ravel(), mean, atol=1e-7)
    assert_is_its_sites(post, 3)


def test_multiclass_is_near_the_exact_posterior():
    rng = np.random.default_rng(1)
    f = rng.multivariate_normal(
        *prior_of(3, np.concatenate([X, X_NEW])), 200_000, method="cholesky"
    )
    f = f.reshape(-1, N + 3, 3)
    nodes, weights = np.polynomial.hermite_e.hermegauss(12)

    def chances(f, label):
        leads = f[:, [label]] - np.delete(f, label, axis=1)
        return stats.norm.cdf(leads[..., None] + nodes).prod(axis=1) @ weights / weights.sum()

    rows = np.arange(N) < 5
    w = np.prod([chances(f[:, i], LABELS[i]) for i in range(5)], axis=0)
    post = ep.infer(gp(3), Multiclass(LABELS, classes=3, mask=rows), tol=1e-9)
    assert_allclose(post.log_evidence, np.log(w.mean()), atol=0.05)
    assert_allclose(post.mean, np.average(f[:, :N], 0, w), atol=0.15)

    new = post.factor.predictive(post.predict(X_NEW))
    exact = [[np.average(chances(f[:, N + i], c), 0, w) for c in range(3)] for i in range(3)]
    assert_allclose(new.mean, exact, atol=0.02)
    assert_allclose(new.mean.sum(axis=1), 1, atol=1e-12)
    draws = new.sample(jax.random.key(0), 20_000)
    assert_allclose((draws[..., None] == np.arange(3)).mean(axis=0), new.mean, atol=0.015)
    assert_allclose(new.quantile(0.4), np.quantile(draws, 0.4, axis=0))

    own = jax.jit(Multiclass(1, classes=3).log_density)(f[0, 0])
    leads = f[0, 0, 1] - f[0, 0, [0, 2]]
    wanted = stats.multivariate_normal.cdf(leads, cov=np.eye(2) + 1, abseps=1e-12)
    assert_allclose(np.exp(own), wanted, rtol=1e-6)


def test_multiclass_derivatives_are_those_of_plain_ep():
    def run(x):
        post = multiclass(*x, schedule=DAMPED)
        return post.log_evidence, post.predict(X).mean.ravel()

    def plain(x):
        post, mean = unnested(*x)
        return np.append(mean, post.log_evidence)

    x, h = np.array([1.0, 0.0]), 1e-3
    steps = h * np.eye(2)
    hessian, slopes = jax.jit(jax.jacfwd(jax.grad(run, has_aux=True)))(x)
    for i, a in enumerate(steps):
        assert_allclose(slopes[:, i], (plain(x + a) - plain(x - a))[:-1] / 2 / h, atol=2e-5)
        for j, b in enumerate(steps):
            corners = [s * t * plain(x + s * a + t * b)[-1] for s in (1, -1) for t in (1, -1)]
            assert_allclose(hessian[i, j], sum(corners) / 4 / h**2, atol=2e-5)


def test_damped_blocks_reach_the_same_classes():
    post, wanted = (
        multiclass(schedule=ep.schedules.Sequential(block=3, step_size=0.7)),
        multiclass(),
    )
    assert_allclose(post.mean, wanted.mean, atol=1e-7)
    assert_allclose(post.log_evidence, wanted.log_evidence, atol=1e-9)


def test_a_weight_of_three_is_the_row_three_times():
    rows = [0, 1, 2, 3, 4, 5, 0, 0]
    prior = ep.GP(RBF(1.0, 4.0), X[rows], outputs=3)
    factor = Multiclass(LABELS[rows], classes=3, weight=[3, 1, 1, 1, 1, 1, 0, 0])
    tied = ep.infer(prior, factor, schedule=DAMPED, tol=1e-7)

    D, K = differences(LABELS[rows], 3), np.kron(prior.kernel(prior.X), np.eye(3))
    covariance = D @ K @ D.T + np.kron(np.eye(N), np.ones((2, 2)))
    factor = Probit(np.ones(2 * N))
    plain = ep.infer(ep.LatentGaussian(np.zeros(2 * N), covariance=covariance), factor, tol=1e-10)
    assert_allclose(tied.log_evidence, plain.log_evidence, atol=1e-7)
    assert_allclose(tied.mean.ravel(), K @ D.T @ np.linalg.solve(covariance, plain.mean), atol=1e-6)


# Two classes are exact. For more, these are the errors that docs/outputs.md states.
@pytest.mark.parametrize(("classes", "tolerances"), [(2, [1e-7] * 3), (3, [0.005, 0.025, 0.025])])
def test_multiclass_at_a_power(classes, tolerances):
    mean, V = MEANS[:classes], (np.diag([1.0, 2.0, 0.5]) + 0.4)[:classes, :classes]
    powers = np.array([0.05, 0.5, 1.0])
    tilted = ep.tilt(
        Multiclass(1, classes=classes), ep.MultivariateNormal(mean, covariance=V), powers
    )

    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    weights /= weights.sum()
    grid = np.stack(np.meshgrid(*[np.arange(30)] * classes), axis=-1).reshape(-1, classes)
    f = mean + nodes[grid] @ np.linalg.cholesky(V).T
    leads = f @ differences([1], classes).T
    chance = stats.norm.cdf(leads[..., None] + nodes).prod(axis=1) @ weights
    for i, power in enumerate(powers):
        w = weights[grid].prod(axis=1) * chance**power
        close = {"atol": tolerances[i]}
        assert_allclose(tilted.log_normalizer[i], np.log(w.sum()), **close)
        assert_allclose(tilted.mean[i], np.average(f, 0, w), **close)
        assert_allclose(tilted.matched.covariance[i], np.cov(f.T, aweights=w, ddof=0), **close)


@pytest.mark.parametrize("power", [0.4, 1.0])
def test_heteroscedastic_moments(power):
    # Ordinary, an outlier, nearly noiseless, nearly uninformative, and strongly correlated.
    y = np.array([0.5, 9.0, 0.3, 1.0, 2.0])
    means = np.array([[0, 0], [0, -2], [0, -16], [0, 14], [0, -3.0]])
    links = np.array([0.3, -0.2, 0.5, 0.5, 1.38])
    V = np.array([[[1, link], [link, 2]] for link in links])
    cavities = ep.MultivariateNormal(means, covariance=V)
    tilted = ep.tilt(Heteroscedastic(y), cavities, power)

    g = np.linspace(-12, 12, 20_001)
    for i in range(len(y)):
        centre, spread = links[i] / 2 * g, 1 - links[i] ** 2 / 2
        noise = np.exp(means[i, 1] + g)
        w = stats.norm.pdf(g, 0, 2**0.5) * (2 * np.pi * noise) ** ((1 - power) / 2) / power**0.5
        w *= stats.norm.pdf(y[i], centre, np.sqrt(spread + noise / power))
        variance = 1 / (1 / spread + power / noise)
        f = np.stack([variance * (centre / spread + power * y[i] / noise), means[i, 1] + g])
        covariance = np.cov(f, aweights=w, ddof=0) + np.diag([np.average(variance, 0, w), 0])
        std = np.sqrt(np.diag(covariance))
        assert_allclose(tilted.log_normalizer[i], np.log(integrate.trapezoid(w, g)), atol=1e-7)
        assert_allclose((tilted.mean[i] - np.average(f, 1, w)) / std, 0, atol=1e-7)
        assert_allclose(
            (tilted.matched.covariance[i] - covariance) / np.outer(std, std), 0, atol=1e-7
        )
    assert tilted.matched.gap(tilted.ratio / (tilted.matched / cavities)).max() < 1e-7


def test_heteroscedastic_matches_moments_with_indefinite_sites():
    post = heteroscedastic()
    assert np.linalg.eigvalsh(post.sites.precision).min() < -0.01
    assert_is_its_sites(post, 2)

    g = np.linspace(-8, 8, 1201)
    for i in np.flatnonzero(MASK)[:3]:
        precision = np.linalg.inv(post.marginals.covariance[i])
        V = np.linalg.inv(precision - post.sites.precision[i])
        mean = V @ (precision @ post.mean[i] - post.sites.precision_mean[i])
        f = np.stack(np.meshgrid(g, g), axis=-1).reshape(-1, 2)
        w = stats.multivariate_normal.pdf(f, mean, V) * stats.norm.pdf(
            Y[i], f[:, 0], np.exp(f[:, 1] / 2)
        )
        assert_allclose(post.mean[i], np.average(f, 0, w), atol=1e-6)
        assert_allclose(post.marginals.covariance[i], np.cov(f.T, aweights=w, ddof=0), atol=1e-6)
        assert_allclose(post.loo()[i], np.log(w.sum() * (g[1] - g[0]) ** 2), atol=1e-6)


def test_heteroscedastic_derivatives():
    def summary(x, **options):
        post = heteroscedastic(*x, **options)
        latent = post.predict(X_NEW)
        return post.log_evidence + latent.mean.sum() + latent.covariance.sum()

    x = np.array([1.0, 0.0])
    slopes = [(summary(x + h) - summary(x - h)) / 2e-3 for h in 1e-3 * np.eye(2)]
    assert_allclose(jax.jit(jax.grad(lambda x: summary(x, schedule=DAMPED)))(x), slopes, rtol=1e-4)


def test_heteroscedastic_predictive():
    latent = ep.MultivariateNormal([[1, -1], [0, 2]], covariance=[[0.5, 0.4], [0.4, 1.0]])
    new = Heteroscedastic(Y).predictive(latent)
    rng = np.random.default_rng(2)
    f = latent.mean + rng.multivariate_normal([0, 0], latent.covariance, (400_000, 2))
    y = rng.normal(f[..., 0], np.exp(f[..., 1] / 2))
    assert_allclose(new.mean, y.mean(axis=0), atol=0.02)
    assert_allclose(new.variance, y.var(axis=0), rtol=0.02)
    for draws in (y, new.sample(jax.random.key(0), 400_000)):
        assert_allclose((draws <= new.quantile(0.1)).mean(axis=0), 0.1, atol=0.002)


@pytest.mark.parametrize("schedule", [ep.schedules.Parallel(), ep.schedules.ADF()])
def test_gaussian_data_are_exact(schedule):
    y = np.random.default_rng(3).normal(size=(N, 2))
    post = ep.infer(gp(2), Gaussian(y, variance=0.3), schedule=schedule)
    mean, K = prior_of(2, X)
    exact = stats.multivariate_normal.logpdf(y.ravel(), mean, K + 0.3 * np.eye(2 * N))
    assert_allclose(post.log_evidence, exact, atol=1e-9)


def test_float32_keeps_the_level_of_the_classes_under_a_wide_prior(float32):
    rng = np.random.default_rng(4)
    points = rng.normal(size=(100, 2))
    labels = (points @ rng.normal(size=(2, 3)) + 0.3 * rng.normal(size=(100, 3))).argmax(axis=1)
    post = ep.infer(ep.GP(RBF(2.0, 1e3), points, outputs=3), Multiclass(labels, classes=3))
    assert post.mean.dtype == np.float32
    # Under one shared kernel the data say nothing about the sum of the functions.
    assert_allclose(post.mean.sum(axis=1) / 3e3**0.5, 0, atol=1e-3)
    assert_allclose(post.marginals.covariance.sum(axis=(1, 2)), 3e3, rtol=0.01)


def test_the_mean_may_be_a_function():
    prior = ep.GP(RBF(), X, mean=lambda x: x * 2, outputs=2)
    assert_allclose(prior.prepare(N).marginals().mean, 2 * X)
    prior = ep.GP(RBF(), X, mean=lambda x: x[0], outputs=2)
    assert_allclose(prior.prepare(N).marginals().mean, X[:, [0, 0]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ep.GP(RBF(), X, outputs=1), "outputs must be a whole number and at least 2"),
        (lambda: ep.GP((RBF(), RBF()), X, outputs=3), "2 kernels, but outputs is 3"),
        (lambda: ep.GP(RBF(), X, mean=[0, 0], outputs=3), "mean must be one number, or one for"),
        (lambda: ep.GP(RBF(), X, observe=np.eye(N), outputs=2), "observe is for one function"),
        (lambda: Multiclass([0, 3], classes=3), "label from 0 to 2, but row 1 has 3"),
        (lambda: Multiclass([0, 0.5], classes=3), "whole number from 0, but row 1"),
        (lambda: Multiclass([0, 1], classes=[0, 1]), "classes must be a whole number"),
        (lambda: ep.infer(gp(2), Multiclass(LABELS, classes=3)), "needs outputs=3"),
        (lambda: ep.infer(gp(3), Heteroscedastic(Y)), "needs outputs=2"),
        (lambda: ep.infer(gp(2), Probit(Y > 0)), "acts on a Normal"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
