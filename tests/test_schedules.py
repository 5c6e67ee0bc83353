"""The double loop, constrained EP, and the default schedule where plain EP fails."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import ep_jax as ep
from ep_jax.factors import Interval, Step
from ep_jax.families import quadratic
from ep_jax.kernels import Matern32
from ep_jax.schedules import DoubleLoop, Parallel

T = np.linspace(0, 5, 14)
Y = (T > 2.4) ^ np.isin(np.arange(14), [3, 11])
K = (1 + 3**0.5 * abs(T - T[:, None]) / 2) * np.exp(-(3**0.5) * abs(T - T[:, None]) / 2)
POINTS = np.array([[2.1, 1.5], [1.4, 2.6], [4.6, 3.0], [2.5, 1.9], [-0.8, 0.4], [1.0, 1.2]])
PLANE = np.array([[9.0, 2.0], [2.0, 4.0]])


class Clutter(ep.factors.Factor):
    """`0.7 N(y; f, I) + 0.3 N(y; 0, 10 I)` on a vector."""

    y: jax.Array = ep.field("data", rank=1)

    @property
    def family(self):
        return ep.MultivariateNormal

    def tilt(self, cavity, power):
        (a, b), (_, d) = cavity.covariance + jnp.eye(2)
        determinant, error = a * d - b * b, self.y - cavity.mean
        inverse = jnp.array([[d, -b], [-b, a]]) / determinant
        near = 0.7 * jnp.exp(-error @ inverse @ error / 2) / (2 * np.pi * determinant**0.5)
        total = near + 0.3 * jnp.exp(-self.y @ self.y / 20) / (20 * np.pi)
        share, gain = near / total, cavity.covariance @ inverse
        shift = gain @ error
        change = (1 - share) * jnp.outer(shift, shift) - gain @ cavity.covariance
        moments = cavity.mean + share * shift, cavity.covariance + share * change
        return ep.Tilted(jnp.log(total), ep.MultivariateNormal(moments[0], covariance=moments[1]))


def clutter_by_grid(y, mean, covariance):
    """The mean and covariance of that factor times a normal."""
    nodes = np.linspace(-8, 8, 201)
    f = mean + np.stack(np.meshgrid(nodes, nodes), -1) @ np.linalg.cholesky(covariance).T
    normal = stats.multivariate_normal.pdf
    weights = normal(f, mean, covariance) * (0.7 * normal(f, y) + 0.3 * normal(y, [0, 0], 10))
    f, weights = f.reshape(-1, 2), weights.ravel()
    return np.average(f, 0, weights), np.cov(f.T, aweights=weights, ddof=0)


def assert_descends(post, tol=1e-8):
    energy = np.asarray(post.history.energy)
    assert np.isfinite(energy).all()
    assert (np.diff(energy) <= 0).all()
    assert_allclose(energy[-1], -post.log_evidence, atol=tol)


def test_the_double_loop_descends_to_the_textbook_fixed_point(dtype):
    post = ep.infer(ep.GP(Matern32(2.0), T), Step(Y, flip=0.05), schedule=DoubleLoop())
    exact = oracles.textbook_ep(K, oracles.label_moments(Y, 0, 0.05))
    tol = 1e-5 if dtype == np.float64 else 1e-3
    assert_descends(post, tol / 10)
    assert_allclose([post.mean, post.variance], [exact.mean, np.diag(exact.covariance)], atol=tol)


def test_the_energy_is_the_free_energy_of_expectation_consistency():
    options = {"schedule": DoubleLoop(), "max_sweeps": 1, "throw": False}
    post = ep.infer(ep.GP(Matern32(2.0), T), Step(Y, flip=0.05), **options)
    mean, covariance = np.asarray(post.mean), np.asarray(post.covariance)

    def divergence(mean, covariance, other):
        ratio = np.linalg.solve(other, covariance)
        spread = np.trace(ratio) - len(mean) - np.linalg.slogdet(ratio)[1]
        return (spread + mean @ np.linalg.solve(other, mean)) / 2

    def loss(cavity, i):
        m, v = cavity[0], np.exp(cavity[1])
        log_normalizer = oracles.label_moments(Y, 0, 0.05)(i, m, v)[0]
        return log_normalizer + divergence(mean[[i]] - m, [[covariance[i, i]]], [[v]])

    inner = [optimize.minimize(loss, [mean[i], 0], args=i).fun for i in range(14)]
    assert_allclose(post.history.energy[0], divergence(mean, covariance, K) - sum(inner), atol=1e-7)
    assert post.history.energy[0] + post.log_evidence > 1e-3


def test_the_double_loop_with_hard_constraints_weights_a_mask_and_a_power():
    lower = np.sin(T) - np.linspace(0.01, 1, 14)
    factor = Interval(lower, np.sin(T) + 0.01, weight=1 + np.arange(14) % 3, mask=T != 5)
    prior, options = ep.GP(Matern32(2.0), T, mean=3.0), {"power": 0.6, "tol": 1e-8}
    post, usual = (ep.infer(prior, factor, schedule=s, **options) for s in (DoubleLoop(), None))
    assert_descends(post)
    assert_allclose([post.mean, post.variance], [usual.mean, usual.variance], rtol=1e-6, atol=1e-8)
    assert post.sites.precision[-1] == 0


def test_the_double_loop_on_vector_sites_in_a_batch():
    def run(y):
        prior = ep.MultivariateNormal(np.zeros(2), covariance=PLANE)
        return ep.infer(prior, Clutter(y), schedule=DoubleLoop())

    data = np.stack([POINTS, POINTS[::-1] - 1])
    batch = jax.vmap(run)(data)
    for i, y in enumerate(data):
        post = jax.tree.map(lambda x, i=i: x[i], batch)
        assert_descends(post)
        for row in zip(y, post.cavities.mean, post.cavities.covariance, strict=True):
            mean, covariance = clutter_by_grid(*map(np.asarray, row))
            assert_allclose(np.vstack([post.mean, post.covariance]), [mean, *covariance], atol=1e-5)


@pytest.mark.parametrize("schedule", [None, DoubleLoop()], ids=["default", "double loop"])
def test_many_tied_constraints_far_from_the_prior(schedule):
    factor, prior = Interval(np.full(60, 30.0), np.inf), ep.Normal(0.0, variance=1.0)
    post = ep.infer(prior, factor, schedule=schedule)
    cavity = np.asarray(post.cavities.mean[0]), np.asarray(post.cavities.variance[0])
    _, mean, variance = oracles.interval_moments([30], [np.inf])(0, *cavity)
    assert_allclose([post.mean - 30, post.variance], [mean - 30, variance], rtol=1e-4)


def test_the_double_loop_fails_loudly_on_contradictory_constraints():
    with pytest.raises(ep.InferenceError):
        ep.infer(ep.Normal(0.0, variance=1.0), Interval([0, 2], [1, 3]), schedule=DoubleLoop())


def constrained(lengthscale, flip, floor, step_size=0.7):
    prior, factor = ep.GP(Matern32(lengthscale), T), Step(Y, flip=flip, mask=T != 5)
    return ep.infer(prior, factor, schedule=Parallel(step_size, min_precision=floor), tol=1e-11)


@pytest.mark.parametrize("floor", [0.0, 0.2, -0.1, -100.0])
def test_constrained_ep_holds_sites_at_the_floor_and_matches_every_mean(floor):
    post, moments = constrained(2.0, 0.05, floor), oracles.label_moments(Y, 0, 0.05)
    cavities = zip(range(13), post.cavities.mean, post.cavities.variance, strict=False)
    _, mean, variance = np.transpose([moments(*map(np.asarray, row)) for row in cavities])
    wanted = 1 / variance - 1 / post.cavities.variance[:13]
    assert_allclose(post.mean[:13], mean, atol=1e-9)
    assert_allclose(post.sites.precision, [*np.maximum(wanted, floor), 0], atol=1e-8)
    assert post.held == (wanted < floor).sum() == (post.sites.precision[:13] == floor).sum()
    assert ("held" in repr(post)) == (floor > -100)
    assert_allclose(post.history.energy[-1], -post.log_evidence)


def test_derivatives_of_constrained_ep_follow_the_sites():
    def evidence(x):
        return constrained(*x).log_evidence

    x = np.array([2.0, 0.05, 0.2])
    assert_allclose(jax.grad(evidence)(x), oracles.differences(evidence, x, 1e-5), atol=1e-5)


def test_a_constrained_fit_ends_at_a_maximum():
    prior, factor = ep.GP(Matern32(2.0), T), Step(Y, flip=0.05, mask=T != 5)
    schedule = Parallel(0.7, min_precision=0.0)
    post = ep.fit(prior, factor, schedule=schedule, fixed=lambda p, f: p.kernel.variance)

    def evidence(x):
        return constrained(np.exp(x[0]), special.expit(x[1]), 0.0).log_evidence

    x = [np.log(post.prior.kernel.lengthscale), special.logit(post.factor.flip)]
    assert post.held > 0
    assert_allclose(oracles.differences(evidence, x), 0, atol=1e-3)


def test_constrained_vector_sites():
    def run(y):
        prior = ep.MultivariateNormal(np.zeros(2), covariance=PLANE)
        return ep.infer(prior, Clutter(y), schedule=Parallel(0.5, min_precision=0.1), tol=1e-10)

    post, held = run(POINTS), 0
    for i, y in enumerate(POINTS):
        cavity = np.asarray(post.cavities.mean[i]), np.asarray(post.cavities.covariance[i])
        mean, covariance = clutter_by_grid(y, *cavity)
        values, V = np.linalg.eigh(np.linalg.inv(covariance) - np.linalg.inv(cavity[1]))
        held += values[0] < 0.1
        assert_allclose(post.mean, mean, atol=1e-8)
        assert_allclose(post.sites.precision[i], V * np.maximum(values, 0.1) @ V.T, atol=1e-8)
    assert post.held == held > 0


def test_the_floor_on_eigenvalues_has_derivatives_where_they_coincide():
    direction = np.random.default_rng(0).normal(size=(4, 4))

    def raised(t):
        precision = jnp.diag(jnp.array([-1.0, -1.0, 2.0, 2.0])) + t[0] * (direction + direction.T)
        site = ep.MultivariateNormal.site(precision[None], np.zeros((1, 4)))
        return quadratic.floored(site, 0.0, jnp.zeros((1, 4))).precision

    raised, slope, at = jax.jit(raised), jax.jit(jax.jacfwd(raised)), np.zeros(1)
    assert_allclose(slope(at), oracles.differences(raised, at, 1e-5), atol=1e-7)
    assert_allclose(jax.jacfwd(slope)(at), oracles.differences(slope, at, 1e-5), atol=1e-6)


@pytest.mark.parametrize("floor", [np.nan, np.inf, [0.0, 1.0]])
def test_a_bad_floor_is_refused(floor):
    with pytest.raises(ValueError, match="min_precision"):
        Parallel(min_precision=floor)


@pytest.mark.parametrize("seed", [0, 3, 16, 21])
def test_the_double_loop_gets_past_the_wall_of_a_hard_constraint(seed):
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(size=30))
    y = np.tanh(8 * (x - 0.5)) + 0.2 * rng.normal(size=30)
    observe = ep.Derivatives([None] * 30 + [0] * 20)
    prior = ep.GP(ep.kernels.RBF(0.1), np.r_[x, np.linspace(0, 1, 20)], observe=observe)
    factors = ep.factors.Gaussian(y, variance=0.04), ep.factors.Interval(np.zeros(20), np.inf)
    post = ep.infer(prior, factors, schedule=ep.schedules.DoubleLoop())
    assert (np.diff(post.history.energy) <= 0).all()
    assert_allclose(post.log_evidence, ep.infer(prior, factors).log_evidence, atol=1e-8)
