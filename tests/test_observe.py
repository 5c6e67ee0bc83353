"""Sites that see combinations of the latent values, or derivatives."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats

import ep_jax as ep
from ep_jax.factors import Gaussian, Interval, Probit, Step
from ep_jax.kernels import RBF

ITEMS = 10
# Few sites are handled in site space, and many in the latent space.
spaces = pytest.mark.parametrize("count", [7, 30], ids=["few", "many"])


def comparisons(count, seed=0):
    """Items, of which two are equal so that K is singular; pairs; their matrix; outcomes."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, ITEMS)
    X[-1] = X[0]
    first = rng.integers(ITEMS - 1, size=count)
    pairs = np.column_stack([first, (first + rng.integers(1, ITEMS - 1, size=count)) % (ITEMS - 1)])
    A = np.eye(ITEMS)[pairs[:, 0]] - np.eye(ITEMS)[pairs[:, 1]]
    return X, pairs, A, A @ np.sin(X) + 0.6 * rng.normal(size=count) > 0


def preference(X, pairs, lengthscale=1.0, variance=2.0, values=(1, -1), mean=0.0):
    rows = ep.Rows(pairs, values, size=len(X))
    return ep.GP(RBF(lengthscale, variance), X, mean=mean, observe=rows)


def conditional(K, A, mean, covariance):
    """The moments of f ~ N(0, K), if `A f` has these."""
    gain = K @ A.T @ np.linalg.pinv(A @ K @ A.T, rcond=1e-13)
    return gain @ mean, K - gain @ (A @ K @ A.T - covariance) @ gain.T


@spaces
@pytest.mark.parametrize("flip", [None, 0.1], ids=["probit", "negative sites"])
def test_preferences_match_textbook_ep(count, flip, dtype):
    X, pairs, A, y = comparisons(count, seed=3)
    pairs[:3], A[:3], y[:3] = pairs[3], A[3], [y[3], y[3], ~y[3]]  # one contradicts three
    new = np.array([0.3, X[2], 5.0])
    K, wide = oracles.rbf(np.r_[X, new], np.r_[X, new], 0.5, 2.0), np.pad(A, ((0, 0), (0, 3)))
    moments = oracles.label_moments(y) if flip is None else oracles.label_moments(y, 0.0, flip)
    want = oracles.textbook_ep(wide @ K @ wide.T, moments, step=0.5)
    mean, covariance = conditional(K, wide, want.mean, want.covariance)
    assert flip is None or want.precision.min() < 0

    post = ep.infer(preference(X, pairs, 0.5), Probit(y) if flip is None else Step(y, flip=flip))
    joint = post.predict(new, full_covariance=True)
    for found, wanted in [
        (post.log_evidence, want.log_evidence),
        (post.marginals.mean, want.mean),
        (post.marginals.variance, np.diag(want.covariance)),
        (post.loo(), want.log_normalizers),
        (post.mean, mean[:ITEMS]),
        (post.variance, np.diag(covariance)[:ITEMS]),
        (post.covariance, covariance[:ITEMS, :ITEMS]),
        (joint.mean, mean[ITEMS:]),
        (joint.covariance, covariance[ITEMS:, ITEMS:]),
    ]:
        assert found.dtype == dtype
        assert_allclose(found, wanted, atol=1e-5 if dtype == np.float64 else 1e-3)
    assert post.sample(jax.random.key(0), 2).shape == (2, ITEMS)


@spaces
def test_gaussian_sites_are_exact_with_every_schedule_and_power(count):
    rng = np.random.default_rng(1)
    indices, values = rng.integers(ITEMS, size=(count, 2)), rng.normal(size=(count, 2))
    indices[0], indices[1], values[1] = 3, 4, [1, -1]  # a repeated column, and a row of zeros
    A = np.zeros((count, ITEMS))
    np.add.at(A, (np.arange(count)[:, None], indices), values)
    root, mean, y = rng.normal(size=(ITEMS, 4)), rng.normal(size=ITEMS), rng.normal(size=count)
    root[5] = 0
    K, on = root @ root.T, np.arange(count) != 2
    total = stats.multivariate_normal(A[on] @ mean, A[on] @ K @ A[on].T + 0.3 * np.eye(count - 1))
    gain = K @ A[on].T @ np.linalg.inv(total.cov)

    rows, factor = ep.Rows(indices, values, size=ITEMS), Gaussian(y, variance=0.3, mask=on)
    for observe, options in [
        (rows, {"schedule": ep.schedules.ADF()}),
        (rows, {"schedule": ep.schedules.Sequential(block=3), "power": 0.5}),
        (A, {}),
        (sparse.csr_array(A), {}),
    ]:
        post = ep.infer(ep.LatentGaussian(mean, covariance=K, observe=observe), factor, **options)
        assert_allclose(post.log_evidence, total.logpdf(y[on]), rtol=1e-9)
        assert_allclose(post.mean, mean + gain @ (y[on] - total.mean), atol=1e-9)
        assert_allclose(post.covariance, K - gain @ A[on] @ K, atol=1e-9)


def test_sequential_sweeps_over_many_sites_match_those_on_the_dense_prior():
    X, pairs, A, y = comparisons(110)
    dense = ep.LatentGaussian(0.0, covariance=A @ oracles.rbf(X, X, 1.0, 2.0) @ A.T)
    options = {"schedule": ep.schedules.Sequential(), "max_sweeps": 2, "throw": False}
    found, wanted = (ep.infer(p, Probit(y), **options) for p in (preference(X, pairs), dense))
    assert_allclose(found.sites.precision_mean, wanted.sites.precision_mean, atol=1e-9)


@spaces
@pytest.mark.parametrize("factor", [Probit, Step])
def test_an_item_against_itself_is_a_coin_toss(count, factor, dtype):
    X, pairs, A, y = comparisons(count, seed=3)
    y, on = A @ np.sin(X) > 0, np.arange(count) > 0
    pairs[0] = 4
    prior, options = preference(X, pairs, 0.5), {"flip": 0.1} if factor is Step else {}
    post, without = (ep.infer(prior, factor(y, mask=mask, **options)) for mask in (None, on))
    assert_allclose(post.log_evidence, without.log_evidence + np.log(0.5), atol=1e-4)
    assert_allclose(post.mean, without.mean, atol=1e-4)
    assert_allclose(post.variance, without.variance, atol=1e-4)


def test_a_coordinate_that_the_prior_fixes_is_a_tie_too():
    post = ep.infer(ep.LatentGaussian(0.0, covariance=np.diag([0.0, 1.0])), Step([1, 1]))
    assert_allclose(np.exp(post.log_evidence), 0.25)


@spaces
def test_derivatives_match_finite_differences(count):
    X, pairs, _, y = comparisons(count)

    @jax.jit
    def outputs(p):
        prior = preference(X, pairs, p[0], p[1], jnp.stack([p[2], -1.0]), p[3])
        post = ep.infer(prior, Probit(y), tol=1e-11)
        new = post.predict(p[4:])
        parts = [post.log_evidence, post.mean[1], post.variance[2], post.cavities.variance[3]]
        return jnp.stack([*parts, new.mean[0], new.variance[0]])

    p = jnp.array([0.9, 2.0, 1.2, 0.3, 0.5])
    assert_allclose(jax.jit(jax.jacrev(outputs))(p), oracles.differences(outputs, p), atol=1e-6)


def test_the_evidence_has_a_hessian_on_a_singular_covariance():
    X, _, A, y = comparisons(30)

    def evidence(p):
        root = jnp.stack([jnp.sin(p[0] * X), p[1] * X], axis=1)
        prior = ep.LatentGaussian(p[0] * X, covariance=root @ root.T, observe=A)
        return ep.infer(prior, Probit(y), tol=1e-11).log_evidence

    p, gradient = jnp.array([0.9, 0.5]), jax.jit(jax.grad(evidence))
    assert_allclose(jax.jit(jax.jacfwd(gradient))(p), oracles.differences(gradient, p), atol=1e-5)


def test_one_pass_is_differentiable_and_indices_may_be_batched():
    X, pairs, _, y = comparisons(30)

    @jax.jit
    def evidence(p, pairs):
        prior = preference(X, pairs, *p)
        return ep.infer(prior, Probit(y), schedule=ep.schedules.ADF()).log_evidence

    p, batch = jnp.array([0.9, 2.0]), np.stack([pairs, pairs + 2])
    slopes = jax.jit(jax.vmap(jax.grad(evidence), (None, 0)))(p, batch)
    assert_allclose(slopes[0], oracles.differences(lambda p: evidence(p, pairs), p), atol=1e-6)
    assert np.isnan(slopes[1]).all()  # it names a column that is not there


def test_fit_ends_where_the_dense_evidence_is_flat():
    X, pairs, A, y = comparisons(110)
    kernel = ep.fit(preference(X, pairs), Probit(y)).prior.kernel

    def evidence(free):
        prior = ep.LatentGaussian(0.0, covariance=A @ oracles.rbf(X, X, *np.exp(free)) @ A.T)
        return ep.infer(prior, Probit(y)).log_evidence

    top = np.log([kernel.lengthscale, kernel.variance])
    assert_allclose(oracles.differences(evidence, top), 0, atol=1e-3)


def test_many_comparisons_of_close_items_work_in_float32():
    rng = np.random.default_rng(0)
    X, pairs = rng.uniform(size=300), rng.integers(300, size=(50_000, 2))
    y = np.sin(6 * X)[pairs] @ [1, -1] + rng.normal(size=len(pairs)) > 0
    wanted = ep.infer(preference(X, pairs, 0.3), Probit(y))
    with jax.enable_x64(False):
        found = ep.infer(preference(X, pairs, 0.3), Probit(y))
        new = found.predict(X[:20])
    assert np.std(wanted.mean - np.sin(6 * X)) < 0.03
    # Rounding K moves a mean by δK a, and here the weights `a` have a norm of about 200.
    assert_allclose(found.marginals.mean, wanted.marginals.mean, atol=4 * 2**-23 * 2.0 * 200)
    assert_allclose(found.variance, wanted.variance, rtol=3e-3)
    assert_allclose(new.variance, wanted.variance[:20], rtol=3e-3)


def test_the_variance_of_a_pinned_value_keeps_its_digits(float32):
    X, rows = np.arange(6.0), ep.Rows([1, 4], [-3.0, 0.5], size=6)
    post = ep.infer(ep.GP(RBF(), X, observe=rows), Gaussian([1.0, 1.0], variance=1e-9))
    assert_allclose(post.variance[np.array([1, 4])], 1e-9 / np.array([9, 0.25]), rtol=1e-3)


def test_rows_keep_indices_that_float32_cannot_hold(float32):
    rows = ep.Rows(pd.DataFrame([[2**24 + 1, 0]]), [True, False], size=2**25)
    assert rows.indices.tolist() == [[2**24 + 1, 0]]


class Cauchy(ep.kernels.Kernel):
    def evaluate(self, x1, x2):
        return 1 / (1 + jnp.sum((x1 - x2) ** 2))


class Rough(ep.kernels.Kernel):
    def evaluate(self, x1, x2):
        return jnp.exp(-jnp.linalg.norm(x1 - x2))


def _distance(a, b):
    return mpmath.sqrt(((a[0] - b[0]) / 0.7) ** 2 + ((a[1] - b[1]) / 1.5) ** 2)


def _matern32(a, b):
    x = mpmath.sqrt(3) * _distance(a, b)
    return 2 * (1 + x) * mpmath.exp(-x)


def _mixture(a, b):
    x, wave = mpmath.sqrt(5) * _distance(a, b), mpmath.sin(mpmath.pi * (a[1] - b[1]) / 3)
    smooth = (1 + x + x**2 / 3) * mpmath.exp(-x - 2 * wave**2)
    return smooth + a[0] * b[0] + a[1] * b[1] + 1 / (1 + (a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2)


def by_differences(k, A, columns_a, B, columns_b):
    """Covariances of derivatives, by central differences in 60 digits."""

    def stencil(x, column):
        x, h = mpmath.matrix(list(x)), mpmath.mpf("1e-20")
        step = h * mpmath.eye(2)[:, max(int(column), 0)]
        return [(x, 1)] if column < 0 else [(x + step, 0.5 / h), (x - step, -0.5 / h)]

    with mpmath.workdps(60):
        left, right = list(map(stencil, A, columns_a)), list(map(stencil, B, columns_b))
        table = [[sum(u * v * k(a, b) for a, u in p for b, v in q) for q in right] for p in left]
    return np.array(table, float)


@pytest.mark.parametrize("name", ["Matern32", "mixture"])
def test_derivative_observations_match_exact_regression(name, dtype):
    kernels, scales = ep.kernels, [0.7, 1.5]
    if name == "Matern32":
        kernel, k = kernels.Matern32(scales, 2.0), _matern32
    else:
        product = kernels.Matern52(scales) * kernels.Periodic(period=3.0, dims=1)
        kernel, k = product + kernels.DotProduct() + Cauchy(), _mixture
    rng = np.random.default_rng(0)
    X, new, y = rng.normal(size=(8, 2)), rng.normal(size=(3, 2)), rng.normal(size=8)
    X[0] = X[1] = X[2] = X[3] = [0.25, 0.5]
    X[4] = X[0] + np.finfo(dtype).eps  # apart by rounding alone
    columns = np.array([-1, 0, 0, 1, 0, -1, 1, -1])
    both, plain, noise = np.r_[X, new], np.full(11, -1), 0.2 * np.diag(columns < 0)

    total = by_differences(k, X, columns, X, columns) + noise + 0.1 * np.eye(8)
    cross = by_differences(k, both, plain, X, columns) + np.pad(noise, ((0, 3), (0, 0)))
    seen = np.choose(columns + 1, [X[:, 0] * X[:, 1], X[:, 1], X[:, 0]])
    mean = both[:, 0] * both[:, 1] + cross @ np.linalg.solve(total, y - seen)
    K = by_differences(k, both, plain, both, plain) + 0.2 * np.eye(11)
    covariance = K - cross @ np.linalg.solve(total, cross.T)

    observe = ep.Derivatives([None if column < 0 else column for column in columns])
    prior = ep.GP(kernel + kernels.White(0.2), X, mean=lambda x: x[0] * x[1], observe=observe)
    post = ep.infer(prior, Gaussian(y, variance=0.1))
    latent, atol = post.predict(new), 1e-9 if dtype == np.float64 else 2e-4
    assert_allclose(post.log_evidence, stats.multivariate_normal(seen, total).logpdf(y), atol=atol)
    assert_allclose(np.r_[post.mean, latent.mean], mean, atol=atol)
    assert_allclose(post.covariance, covariance[:8, :8], atol=atol)
    assert_allclose(latent.variance, np.diag(covariance)[8:], atol=atol)


def monotone(kernel):
    x, virtual = np.array([0.0, 1.0, 2.0, 3.0]), np.linspace(0, 3, 4)
    prior = ep.GP(kernel, np.r_[x, virtual], observe=ep.Derivatives([-1] * 4 + [0] * 4))
    return prior, (Gaussian([-1, 0.3, 0.1, 1], variance=0.2), Interval(np.zeros(4), np.inf))


def test_a_monotone_gp_is_close_to_rejection_sampling():
    prior, factors = monotone(RBF(1.2))
    x, y, h = np.arange(4.0), np.asarray(factors[0].y), 1e-3
    # Values, and slopes as differences of values.
    A = np.kron([[1, 0, 0], [0, 0.5 / h, -0.5 / h]], np.eye(4))
    K = A @ oracles.rbf(*[np.r_[x, x + h, x - h]] * 2, 1.2, 1.0) @ A.T
    data = stats.multivariate_normal(np.zeros(4), K[:4, :4] + 0.2 * np.eye(4))
    gain = K[:, :4] @ np.linalg.inv(data.cov)
    draws = np.random.default_rng(0).multivariate_normal(gain @ y, K - gain @ K[:4], 400_000)
    kept = draws[(draws[:, 4:] > 0).all(axis=1)]

    post = ep.infer(prior, factors)
    assert_allclose((post.marginals.mean - kept.mean(axis=0)) / kept.std(axis=0), 0, atol=0.02)
    assert_allclose(post.marginals.std, kept.std(axis=0), rtol=0.03)
    assert_allclose(post.log_evidence, data.logpdf(y) + np.log(len(kept) / len(draws)), atol=0.02)


def test_the_evidence_of_a_monotone_gp_has_a_gradient():
    @jax.jit
    def evidence(p):
        return ep.infer(*monotone(ep.kernels.Matern32(*p)), tol=1e-11).log_evidence

    p = jnp.array([1.5, 2.0])
    assert_allclose(jax.jit(jax.grad(evidence))(p), oracles.differences(evidence, p), atol=1e-6)


def slopes_of(kernel, columns, **options):
    return ep.GP(kernel, np.eye(2), observe=ep.Derivatives(columns), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ep.Rows([[0, 1], [1, 3]], 1, size=3), "from 0 to 2, but row 1"),
        (lambda: ep.Rows([[0, -1]], 1, size=3), "from 0 to 2, but row 0"),
        (lambda: ep.Rows([0, 0.5], 1, size=3), "whole numbers, but row 1 has 0.5"),
        (lambda: ep.Rows([[0, 1]], [1, 2, 3], size=3), "values must broadcast"),
        (lambda: ep.Rows([[0, 1]], [1, np.nan], size=3), "values must be finite, but row 0"),
        (lambda: ep.Rows([0], 1, size=0), "size must be"),
        (lambda: ep.GP(RBF(), [0, 1], observe=np.eye(3)), "each of the 2 latent values"),
        (lambda: ep.GP(RBF(), [0, 1], observe=[1, -1]), "observe must be ep.Rows or a matrix"),
        (lambda: ep.GP(RBF(), [0, 1], observe=[[1, np.nan]]), "observe must be finite"),
        (lambda: ep.infer(ep.GP(RBF(), [0, 1], observe=[[1, -1]]), Probit([1, 1])), "has 1 sites"),
        (lambda: ep.LatentGaussian(0, covariance=[[1]], observe=ep.Derivatives(0)), "only a GP"),
        (lambda: slopes_of(RBF(), [0, 2]), "which has 2, but row 1"),
        (lambda: slopes_of(RBF(), [0, -2]), "-1 or None, but row 1"),
        (lambda: slopes_of(RBF(), [0, 0, 0]), "each of 2 rows"),
        (lambda: slopes_of(RBF(), 0, mean=[1, 2]), "one number or a function"),
        (lambda: slopes_of(RBF() + ep.kernels.Matern12(), [-1, 1]), "Matern12 has none"),
        (lambda: slopes_of(Rough(), 0), "two derivatives at zero distance"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_rough_kernel_may_act_on_the_other_columns():
    assert slopes_of(RBF(dims=0) * ep.kernels.Matern12(dims=1), 0).size == 2
