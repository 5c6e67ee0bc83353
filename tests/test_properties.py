"""Invariances, and convergence with default settings on seeded random problems."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import label_moments, labelled
from scipy import stats

import ep_jax as ep
from ep_jax.factors import Gaussian, Interval, Probit, Step
from ep_jax.kernels import Matern52

N = 60


def summary(post, shift=0.0, scale=1.0):
    return np.array([(post.mean - shift) / scale, np.sqrt(post.variance) / scale])


@pytest.mark.parametrize("seed", range(8))
def test_order_of_rows_and_names_of_classes_do_not_matter(seed):
    rng, (X, y) = np.random.default_rng(seed), labelled(seed, N)
    kernel, order = Matern52(*10 ** rng.uniform([-1, -1], [1, 4])), rng.permutation(N)
    post = ep.infer(ep.GP(kernel, X), Probit(y), tol=1e-9)
    other = ep.infer(ep.GP(kernel, X[order]), Probit(~y[order]), tol=1e-9)
    assert_allclose(summary(other) * [[-1], [1]], summary(post)[:, order], rtol=1e-6)
    assert_allclose(other.log_evidence, post.log_evidence, rtol=1e-10)


@pytest.mark.parametrize("seed", range(8))
def test_shift_and_scale_of_inputs_and_values_carry_through(seed, dtype):
    rng, (X, _) = np.random.default_rng(seed), labelled(seed, N)
    f = np.sin(X[:, 0]) + X[:, 1]

    def run(origin, unit, shift, scale):
        prior = ep.GP(Matern52(unit, scale**2), origin + unit * X, mean=shift)
        y = shift + scale * f
        factors = (
            Gaussian(y[:20], variance=0.1 * scale**2),
            Interval(y[20:] - scale, y[20:] + scale),
        )
        post = ep.infer(prior, factors)
        return summary(post, shift, scale), post.log_evidence + 20 * np.log(scale)

    unit, scale = 10 ** rng.uniform(-6, 6, size=2)
    plain, moved = run(0, 1, 0, 1), run(1e6 * unit, unit, 10 * scale * rng.normal(), scale)
    tol = 1e-5 if dtype == np.float64 else 1e-3
    assert_allclose(moved[0], plain[0], atol=tol)
    assert_allclose(moved[1], plain[1], atol=tol)


def random_problem(seed, shared):
    """A prior of any scale, and latent values that it could have given."""
    rng = np.random.default_rng(seed)
    X, kernel = rng.normal(size=(N, 2)), Matern52(*10 ** rng.uniform([-0.7, -1], [1.2, 6]))
    std = float(kernel.variance) ** 0.5
    if shared:
        prior = ep.Normal(2 * std * rng.normal(), variance=std**2)
        return prior, np.full(N, std * rng.normal()), rng
    return ep.GP(kernel, X), rng.multivariate_normal(np.zeros(N), kernel(X), method="eigh"), rng


@pytest.mark.parametrize("shared", [False, True], ids=["GP", "shared"])
@pytest.mark.parametrize(("noise", "flip"), [(1, 0), (0, 0), (0, 0.1)])
def test_the_default_schedule_matches_moments_on_random_problems(shared, noise, flip):
    for seed in range(20):
        prior, f, rng = random_problem(seed, shared)
        y = (f + noise * rng.normal(size=N) > 0) ^ (rng.random(N) < flip)
        factor = Probit(y) if noise else Step(y, flip=flip)
        post = ep.infer(prior, factor, throw=not flip)
        if not post.converged:
            # With wrong labels allowed there may be no proper fixed point to find.
            careful = ep.schedules.Sequential(step_size=0.1)
            assert ep.infer(prior, factor, schedule=careful, throw=False).status == "improper"
            continue
        (mean, variance), site = map(np.asarray, jax.tree.leaves(post.marginals)), post.sites
        precision = 1 / variance - np.asarray(site.precision)
        centre = (mean / variance - np.asarray(site.precision_mean)) / precision
        moments = label_moments(y, noise, flip)
        tilted = np.array([moments(i, centre[i], 1 / precision[i]) for i in range(N)])
        assert_allclose((tilted[:, 1] - mean) / variance**0.5, 0, atol=2e-6)
        assert_allclose(tilted[:, 2], variance, rtol=2e-6)


def test_float32_is_right_or_asks_for_64_bits():
    outcomes = set()
    for seed in range(30):
        prior, f, rng = random_problem(seed, False)
        noise = float(prior.kernel.variance) * 10 ** rng.uniform(-7, 0)
        y = f + noise**0.5 * rng.normal(size=N)
        total = np.asarray(prior.kernel(prior.X)) + noise * np.eye(N)
        settings, X = map(float, jax.tree.leaves(prior.kernel)), np.asarray(prior.X)
        with jax.enable_x64(False):
            post = ep.infer(ep.GP(Matern52(*settings), X), Gaussian(y, variance=noise), throw=False)
            outcomes.add(post.status.name)
            if not post.converged:
                with pytest.raises(ep.InferenceError, match="64-bit"):
                    post.check()
                continue
        variance = noise - noise**2 * np.diag(np.linalg.inv(total))
        assert_allclose(post.variance, variance, rtol=0.02)
        assert_allclose(post.log_evidence, stats.multivariate_normal(cov=total).logpdf(y), atol=0.1)
    assert {"converged", "unresolved"} <= outcomes


def test_many_sites_on_one_variable_give_the_large_sample_limit(dtype):
    n = 100_000
    post = ep.infer(ep.Normal(0.0, variance=100.0), Probit(np.arange(n) % 10 < 8))
    mode = stats.norm.ppf(0.8)
    assert_allclose(post.mean, mode, atol=5e-5)
    assert_allclose(post.variance, 0.16 / (n * stats.norm.pdf(mode) ** 2), rtol=1e-3)
    peak = n * (0.8 * np.log(0.8) + 0.2 * np.log(0.2)) + stats.norm(0, 10).logpdf(mode)
    assert_allclose(post.log_evidence, peak + np.log(2 * np.pi * post.variance) / 2, rtol=2e-6)
