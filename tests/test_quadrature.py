"""A user's own log density, on shapes that defeat a fixed rule."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from likelihoods import grid
from numpy.testing import assert_allclose
from oracles import differences, rbf, regression
from scipy import stats

import ep_jax as ep
from ep_jax.factors import LogDensity


def _normal(xp, x, s):
    return -((x / s) ** 2) / 2 - xp.log(s)


# For each: the log density, and where its features lie.
SHAPES = {
    "narrow": (lambda xp, f, y, s: _normal(xp, f - y, s), lambda y, s: [y]),
    "cauchy": (lambda xp, f, y, s: -xp.log1p(((f - y) / s) ** 2), lambda y, s: [y]),
    "kink": (lambda xp, f, y, s: -xp.maximum(f - y / 2, 3 * (y / 2 - f)) / s, lambda y, s: [y / 2]),
    "box": (lambda xp, f, y, s: xp.where(abs(f - y) < s, 0, -xp.inf), lambda y, s: [y - s, y + s]),
    "wall": (lambda xp, f, y, s: -xp.exp((f - y / 3) / s), lambda y, s: [y / 3]),
    "mirrored": (
        lambda xp, f, y, s: _normal(xp, abs(f) - abs(y) / 2, s),
        lambda y, s: [y / 2, -y / 2, 0],
    ),
    "square": (
        lambda xp, f, y, s: _normal(xp, f * f - abs(y), s),
        lambda y, s: [abs(y) ** 0.5, -(abs(y) ** 0.5), 0],
    ),
    "clutter": (lambda xp, f, y, s: xp.logaddexp(_normal(xp, f - y, s), -3.0), lambda y, s: [y]),
    "skewed": (lambda xp, f, y, s: (f - y) / s - xp.exp(f - y) / s + 1 / s, lambda y, s: [y]),
}


def any_shape(f, y, s, kind):
    values = jnp.stack([shape(jnp, f, y, s) for shape, _ in SHAPES.values()])
    return values[kind.astype(int)]


def on_a_fine_grid(kind, y, s, mean, variance):
    shape, features = list(SHAPES.values())[int(kind)]
    std, marks = variance**0.5, np.array(features(y, s))
    ladder = np.outer([-1, 1], np.geomspace(1e-9, 1e5, 300)).ravel()
    edges = [*marks, *(marks[:, None] + ladder).ravel(), *(mean + std * np.linspace(-12, 12, 49))]
    for _ in range(4):
        f, weights = grid(edges)
        with np.errstate(all="ignore"):
            logs = shape(np, f, y, s) + stats.norm.logpdf(f, mean, std)
        p = weights * np.exp(logs - logs.max())
        centre = p @ f / p.sum()
        spread = p @ (f - centre) ** 2 / p.sum()
        edges += [*(centre + ladder), *(centre + spread**0.5 * np.linspace(-12, 12, 49))]
    return np.log(p.sum()) + logs.max(), centre, spread


def random_sites(count, decades, seed=0):
    rng = np.random.default_rng(seed)
    std = 10 ** rng.uniform(-decades / 2, decades / 2, count)
    s = 10 ** rng.uniform(-decades, 0.5, count)
    mean = rng.normal(size=count) * np.minimum(std, 5)
    y = mean + std * rng.normal(size=count) * rng.choice([1, 3, 8], count)
    return np.float32([np.arange(count) % len(SHAPES), y, s, mean, std**2]).astype(float)


def errors(sites):
    kind, y, s, mean, variance = sites
    found = ep.tilt(LogDensity(any_shape, y, s=s, kind=kind), ep.Normal(mean, variance=variance))
    log_z, centre, spread = np.transpose([on_a_fine_grid(*site) for site in sites.T])
    return np.abs(
        [
            (found.log_normalizer - log_z) / np.maximum(abs(log_z), 1),
            (found.mean - centre) / spread**0.5,
            found.variance / spread - 1,
        ]
    ).max(axis=0)


def test_it_follows_the_density_wherever_that_is(dtype):
    decades, tol = (4, 1e-6) if dtype == np.float64 else (1, 2e-3)
    assert_allclose(errors(random_sites(270, decades)), 0, atol=tol)


def test_very_weak_sites_keep_their_digits(dtype):
    y, variance = np.array([0.0, 1.0, 5.0]), 1e-6
    site = ep.update(ep.factors.Poisson(y), ep.Normal(0.5, variance=variance), ep.Normal.site())
    # Their error would be multiplied by the million rows that make a cavity so narrow.
    assert_allclose(site.precision, np.exp(0.5), rtol=2e-4)
    assert_allclose(site.precision_mean - 0.5 * site.precision, y - np.exp(0.5), rtol=2e-4)


def test_many_sites_get_the_answers_that_each_gets_alone():
    rng = np.random.default_rng(0)
    count = 2**18 + 1
    y, variance = (
        rng.poisson(1, count),
        10 ** rng.uniform(-2, np.where(np.arange(count) % 100, 0, 10)),
    )
    many = ep.tilt(ep.factors.Poisson(y), ep.Normal(0.0, variance=variance))
    for i in [*range(0, count, 5000), count - 1]:
        one = ep.tilt(ep.factors.Poisson(float(y[i])), ep.Normal(0.0, variance=float(variance[i])))
        assert_allclose([many.mean[i], many.variance[i]], [one.mean, one.variance], rtol=1e-9)
    assert np.isfinite(many.mean).all()


def test_derivatives_include_the_moves_of_kinks_and_jumps():
    kinds, x = np.arange(len(SHAPES)), np.array([1.3, 0.2, 0.4, 2.0])

    def ours(x):
        factor = LogDensity(any_shape, jnp.full(len(kinds), x[0]), s=x[1], kind=kinds)
        found = ep.tilt(factor, ep.Normal(x[2], variance=x[3]))
        return jnp.stack([found.log_normalizer, found.mean, found.variance], axis=1)

    exact = differences(lambda x: [on_a_fine_grid(kind, *x) for kind in kinds], x, 1e-5)
    assert_allclose(jax.jit(jax.jacrev(ours))(x), exact, rtol=1e-5, atol=1e-5)


def laplace_or_box(f, y, s, box):
    return jnp.where(
        box, jnp.where(abs(y - f) < s * s, 0, -jnp.inf), -abs(y - f) / s - jnp.log(2 * s)
    )


def test_second_derivatives_include_them_too():
    def moments(x, *factors):
        found = [ep.tilt(factor, ep.Normal(x[2], variance=x[3])) for factor in factors]
        return jnp.column_stack([jnp.stack([t.log_normalizer, t.mean, t.variance]) for t in found])

    def ours(x):
        return moments(x, LogDensity(laplace_or_box, jnp.full(2, x[0]), s=x[1], box=[0, 1]))

    def closed(x):
        y, s = x[:2]
        return moments(x, ep.factors.Laplace(y, scale=s), ep.factors.Interval(y - s * s, y + s * s))

    x = np.array([0.3, 0.7, -0.2, 1.5])
    assert_allclose(*(jax.jit(jax.hessian(fn))(x) for fn in (ours, closed)), rtol=1e-4, atol=1e-4)


BROKEN = [
    ("inaccurate", lambda f: jnp.log(f)),
    ("inaccurate", lambda f: f**2),
    ("inaccurate", lambda f: f**4),
    ("inaccurate", lambda f: 3 * jnp.sin(1e5 * f)),
    ("impossible", lambda f: -jnp.inf),
]


def broken(f, y):
    return jnp.stack([-(f**2), *(fn(f) for _, fn in BROKEN)])[y.astype(int)]


@pytest.mark.parametrize("kind", range(len(BROKEN)))
def test_an_integral_that_cannot_be_done_names_its_site(kind):
    prior = ep.GP(ep.kernels.RBF(0.1), [0, 1, 2, 3])
    factor = LogDensity(broken, [0, 0, kind + 1, 0])
    with pytest.raises(ep.InferenceError, match=rf"\({BROKEN[kind][0]}\).*site 2 \(LogDensity\)"):
        ep.infer(prior, factor)
    assert np.isnan(ep.tilt(factor, ep.Normal(0.0, variance=1.0)).mean).tolist() == [0, 0, 1, 0]


def test_a_function_is_read_anew_in_each_call(compilations):
    X, y, noise = np.arange(4.0), np.array([0.3, -1, 2, 1]), np.array(0.5)

    def run():
        factor = LogDensity(
            lambda f, y: jax.scipy.stats.norm.logpdf(y, f, jnp.sqrt(noise * np.ones(1))),
            pd.Series(y),
            log_concave=True,
        )
        post = ep.infer(ep.GP(ep.kernels.RBF(), X), factor)
        assert_allclose(post.log_evidence, regression(rbf(X, X, 1, 1), y, noise).log_evidence)

    run()
    compilations.clear()
    noise += 1
    run()
    assert not compilations


def test_functions_that_look_alike_are_told_apart_and_kept():
    def make(offset):
        inner = jax.jit(lambda f, y: -((y - f - offset.sum()) ** 2) / 2)
        return LogDensity(lambda f, y, size: size * inner(f, y), [1.0], size=1, log_concave=True)

    prior = ep.Normal(0.0, variance=1.0)
    assert_allclose([ep.tilt(make(jnp.full(2, k)), prior).mean[0] for k in (0.0, 1.0)], [0.5, -0.5])

    shift = np.zeros(1)
    post = ep.infer(
        prior,
        LogDensity(lambda f, y: -((y - f - shift) ** 2) / 2, [1.0]),
        schedule=ep.schedules.ADF(),
    )
    shift += 5
    assert_allclose(post.loo(), post.log_evidence)


def test_landmarks_lead_to_a_narrow_support():
    def rounded(f, y, scale):
        return jnp.where(abs(y - jnp.exp(scale.sum() * f)) < 0.5, 0, -jnp.inf)

    y, cavity = np.array([5000.0, 300.0]), ep.Normal(2.0, variance=4.0)
    found = ep.tilt(
        LogDensity(rounded, y, scale=[1, 1], shared="scale", landmarks=np.log(y) / 2), cavity
    )
    exact = np.diff(stats.norm.cdf(np.log([y - 0.5, y + 0.5]) / 2, 2, 2), axis=0)[0]
    assert_allclose(np.exp(found.log_normalizer), exact, rtol=1e-6)


def test_a_log_density_can_be_pickled():
    factor = LogDensity(
        laplace_or_box, [1.0], s=1, box=0, constraints={"s": ep.constraints.between(0, 2)}
    )
    assert jax.tree.structure(pickle.loads(pickle.dumps(factor))) == jax.tree.structure(factor)


def test_fit_learns_shared_parameters_within_their_constraints():
    def model(f, y, noise, slope, x):
        return jax.scipy.stats.norm.logpdf(y, f + slope * x, noise)

    x, y = np.array([-2.0, -1, 0, 1, 2]), np.array([-1.1, -0.4, 0.1, 0.3, 1.2])
    constraints = {"noise": ep.constraints.positive}
    factor = LogDensity(model, y, noise=1, slope=0, x=x, constraints=constraints, log_concave=True)
    post = ep.fit(ep.Normal(0.0, variance=1e-12), factor)
    slope = x @ y / (x @ x)
    noise = np.mean((y - slope * x) ** 2) ** 0.5
    assert_allclose([post.factor.slope, post.factor.noise], [slope, noise], rtol=1e-4)
    assert_allclose(post.factor.x, x, rtol=0)
