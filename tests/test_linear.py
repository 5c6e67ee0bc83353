"""Linear models that keep every correlation, in weight space and in data space."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, sparse, special, stats

import ep_jax as ep
from ep_jax.factors import Gaussian, Interval, Multiclass, Probit, Step
from ep_jax.kernels import DotProduct
from ep_jax.schedules import ADF, Sequential

COLUMNS = 9
GROUPS = np.array([2, 0, 0, 1, 1, 1, 2, 0, 1])
spaces = pytest.mark.parametrize("n", [4, 30], ids=["data space", "weight space"])


def problem(n, seed=0):
    """Two entries a row, as a matrix and as `Rows`, with labels."""
    rng = np.random.default_rng(seed)
    indices, values = rng.integers(COLUMNS, size=(n, 2)), rng.normal(size=(n, 2))
    X = np.einsum("nk,nkd->nd", values, np.eye(COLUMNS)[indices])
    return X, ep.Rows(indices, values, size=COLUMNS), X.sum(axis=1) + rng.normal(size=n) > 0


def close(pairs, tol):
    for found, wanted in pairs:
        assert_allclose(found, wanted, rtol=tol, atol=tol)


@spaces
@pytest.mark.parametrize("kind", ["dense", "rows", "singular prior"])
def test_it_matches_textbook_ep(n, kind, dtype):
    (X, rows, y), (new, new_rows, _) = problem(n), problem(3, seed=1)
    mean, variances = np.linspace(-1, 1, COLUMNS), np.array([0.5, 2.0, 4.0])
    V, weights = np.diag(variances[GROUPS]), ep.Normal(mean, variance=variances[GROUPS])
    if kind == "singular prior":
        V -= np.outer(V.sum(axis=0), V.sum(axis=0)) / V.sum()
        weights = ep.MultivariateNormal(mean, covariance=V)
    moments = oracles.label_moments(y, 0.0, 0.2)
    want = oracles.textbook_ep(X @ V @ X.T, lambda i, m, v: _shifted(moments, i, m, v, X @ mean))
    gain = V @ X.T @ np.linalg.pinv(X @ V @ X.T, rcond=1e-12)
    w, S = mean + gain @ want.mean, V - gain @ (X @ V @ X.T - want.covariance) @ gain.T
    assert n < COLUMNS or want.precision.min() < 0

    given, at = (rows, new_rows) if kind == "rows" else (X, new)
    prior = ep.Linear(given, weights=weights, groups=GROUPS, offset=0.3)
    post = ep.infer(prior, Step(y, flip=0.2))
    joint = post.predict(at, full_covariance=True)
    pairs = [
        (post.log_evidence, want.log_evidence),
        (post.loo(), want.log_normalizers),
        (post.mean, w),
        (post.variance, np.diag(S)),
        (post.covariance, S),
        (joint.mean, new @ w + 0.3),
        (joint.covariance, new @ S @ new.T),
        (post.predict(new).variance, np.diag(new @ S @ new.T)),
    ]
    close(pairs, 1e-5 if dtype == np.float64 else 5e-4)
    draws = post.sample(jax.random.key(0), 40_000)
    close([(draws.mean(axis=0), w), (np.cov(draws.T), S)], 0.1)
    assert post.mean.dtype == dtype


def _shifted(moments, i, mean, variance, base):
    log_z, centre, spread = moments(i, mean + base[i] + 0.3, variance)
    return log_z, centre - base[i] - 0.3, spread


@spaces
@pytest.mark.parametrize("outputs", [None, 3])
@pytest.mark.parametrize("schedule", [None, ADF()], ids=["default", "one pass"])
def test_it_equals_a_gp_with_the_dot_product(n, outputs, schedule):
    rng = np.random.default_rng(2)
    X, new, y = rng.normal(size=(n, 5)), rng.normal(size=(3, 5)), np.arange(n) % (outputs or 2)
    factor = Multiclass(y, classes=3) if outputs else Probit(y)

    def summary(make):
        def run(variance):
            post = ep.infer(make(variance), factor, schedule=schedule)
            joint = post.predict(new, full_covariance=True)
            return post.log_evidence, (
                joint,
                post.marginals,
                post.predict(np.eye(5)),
                post.variance,
            )

        return jax.jit(jax.value_and_grad(run, has_aux=True))(1.5)

    found = summary(lambda v: ep.Linear(X, weights=ep.Normal(0.0, variance=v), outputs=outputs))
    wanted = summary(lambda v: ep.GP(DotProduct(variance=v), X, outputs=outputs))
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True))
    close([*pairs[:-2], pairs[-1], (found[0][1][3], wanted[0][1][2].variance)], 1e-5)


def test_minkas_bayes_point_machine():
    post = ep.infer(ep.Linear([[0, 0, 1], [0, 1, 1], [1, 0, 1]]), Step([1, 1, -1]), tol=1e-10)
    upper = [0.35786196, 0.05893838, -0.11838348, 0.54242640, -0.08091882, 0.16253333]
    assert_allclose(post.mean, [-1.17841019, 0.51420403, 0.53303091], atol=1e-8)
    assert_allclose(post.covariance[np.triu_indices(3)], upper, atol=1e-8)
    assert_allclose(post.log_evidence, -2.486152518337, atol=1e-11)


def test_infer_nets_bayes_point_machine(dtype):
    # Noise of variance 0.1 on w·x is a probit on x / √0.1.
    X = np.column_stack([[63, 16, 28, 55, 22, 20], [38, 23, 40, 27, 18, 40], np.ones(6)])
    post = ep.infer(ep.Linear(X / 0.1**0.5), Probit([1, 0, 1, 1, 0, 0]))
    latent = post.predict(np.array([[58, 36, 1], [18, 24, 1], [22, 37, 1]]) / 0.1**0.5)
    pairs = [
        (post.mean, [0.06322542, -0.00645262, -1.40815639]),
        (post.log_evidence, -10.572730),
        (post.factor.predictive(latent).mean, [0.955512, 0.156549, 0.287048]),
    ]
    close(pairs, 2e-6 if dtype == np.float64 else 1e-4)


@pytest.mark.parametrize("n", [500, 200_001])
def test_unscaled_and_collinear_columns(n, dtype):
    rng = np.random.default_rng(3)
    big = 1e9 if dtype == np.float64 else 1e2
    a, b = rng.normal(size=(2, n)).astype(np.float32).astype(float)
    years = rng.integers(1990, 2020, size=n)
    X = np.column_stack([np.ones(n), years, big * a, big * a, 1e-4 * b, np.zeros(n)])
    y = 0.01 * (years - 2005) + a + b + rng.normal(size=n)
    # The two equal columns are one, and the least squares are solved without squaring.
    merged = np.column_stack([X[:, :2], 2**0.5 * X[:, 2], X[:, 4]])
    Q, R = np.linalg.qr(np.vstack([merged / 2, np.eye(4)]))
    w, root = linalg.solve_triangular(R, Q[:n].T @ y / 2), linalg.solve_triangular(R, np.eye(4))
    residual = ((y - merged @ w) ** 2).sum() / 4 + w @ w + n * np.log(8 * np.pi)
    std = np.linalg.norm(merged @ root, axis=1)

    post = ep.infer(ep.Linear(X), Gaussian(y, variance=4.0))
    tol = 1e-5 if dtype == np.float64 else 1e-2
    assert_allclose((post.marginals.mean - merged @ w) / std, 0, atol=tol)
    assert_allclose(post.marginals.std, std, rtol=tol)
    assert_allclose(post.variance[2:], [0.5, 0.5, root[3] @ root[3], 1], rtol=tol)
    log_evidence = -residual / 2 - np.log(np.abs(np.diag(R))).sum()
    assert_allclose(post.log_evidence, log_evidence, rtol=tol / 1000)


def test_float32_says_when_the_columns_are_beyond_it(float32):
    X, _, y = problem(30)
    with pytest.raises(ep.InferenceError, match="64-bit"):
        ep.infer(ep.Linear(1e7 * np.column_stack([X[:, 1:], X[:, 1] + X[:, 2]])), Probit(y))


@pytest.mark.parametrize("case", ["collinear", "nearly noiseless", "negative sites"])
def test_draws_and_predictions_keep_narrow_directions(case, float32):
    rng = np.random.default_rng(8)
    X, noise = rng.normal(size=(29, 30)), 1e-5
    if case == "collinear":
        large = rng.normal(3000, 1000, 100).round()
        X, noise = np.column_stack([np.ones(100), large, large, rng.normal(size=100)]), 1.0
    X = X.astype(np.float32).astype(float)
    factor, offset = Gaussian(rng.normal(size=len(X)), variance=noise), 0.0
    if case == "negative sites":
        factor, offset = Step(np.arange(29) > 3, flip=0.02), 10.0
    post = ep.infer(ep.Linear(X, offset=offset), factor)
    precision = np.asarray(post.sites.precision, float)
    assert (precision.min() < 0) == (case == "negative sites")
    S = np.linalg.inv(np.eye(X.shape[1]) + (X.T * precision) @ X)
    std, key = np.sqrt(np.diag(X @ S @ X.T)), jax.random.key(0)
    assert_allclose(post.predict(X).std, std, rtol=0.01)
    for values in np.asarray(post.sample(key, 8000), float) @ X.T, post.sample(key, 8000, at=X):
        assert_allclose(values.std(axis=0), std, rtol=0.05)


def test_a_batch_of_posteriors_draws_with_noise_of_its_own():
    X, _, y = problem(30)
    posts = jax.vmap(lambda y: ep.infer(ep.Linear(X), Probit(y)))(np.stack([y, y]))
    draws = posts.sample(jax.random.key(0), 4000, at=X[:2])
    assert draws.shape == (2, 4000, 2) and abs(np.corrcoef(draws[:, :, 0])[0, 1]) < 0.06
    assert_allclose(draws.std(axis=1), posts.marginals.std[:, :2], rtol=0.05)


def test_variances_find_their_columns_whether_traced_or_not():
    def variances(groups, mean, variance):
        prior = ep.Linear(np.eye(4), weights=ep.Normal(mean, variance=variance), groups=groups)
        marginals = prior.prepare(4).marginals()
        return marginals.mean, marginals.variance

    pairs, wanted = np.array([1, 1, 0, 0]), [[2, 2, 3, 3], [1, 1, 9, 9]]
    for given in wanted, [[3, 2], [9, 1]]:
        for run in variances, jax.jit(variances):
            assert_allclose(run(pairs, *np.array(given, float)), wanted)
    assert_allclose(variances(list("dcba"), 0.0, [1, 4, 9, 16])[1], [1, 4, 9, 16])
    prior = ep.Linear(np.eye(4), weights=ep.Normal(0.0, variance=[1, 2, 3, 4]), groups=pairs)
    with pytest.raises(ValueError, match="Give one for each group"):
        ep.fit(prior, Probit([1, 0, 1, 0]))


def test_few_sparse_rows_on_a_million_weights():
    rng = np.random.default_rng(4)
    used, y = rng.choice(2**20, 40, replace=False), rng.normal(size=12)
    X = rng.normal(size=(12, 40)) * (rng.random((12, 40)) < 0.2)
    X[0], noise = np.eye(40)[0], np.r_[1e-14, np.full(11, 0.5)]
    rows, columns = X.nonzero()
    wide = sparse.csr_array((X[rows, columns], (rows, used[columns])), shape=(12, 2**20))
    post = ep.infer(ep.Linear(wide), Gaussian(y, variance=noise))
    S = np.linalg.inv(np.eye(40) + (X.T / noise) @ X)
    assert_allclose(post.mean[used], S @ X.T @ (y / noise), atol=1e-9)
    assert_allclose(post.variance[used], np.diag(S), rtol=1e-7)
    assert (np.delete(post.variance, used) == 1).all()
    draws = post.sample(jax.random.key(0), 4)[:, used[0]]
    assert_allclose(draws, y[0], atol=1e-6)
    assert_allclose(post.predict(wide[1:]).variance, np.diag(X @ S @ X.T)[1:], rtol=1e-7)


@spaces
@pytest.mark.parametrize("kind", ["dense", "rows"])
def test_derivatives(n, kind):
    (X, rows, y), new = problem(n), problem(3, seed=1)[0]

    def run(x):
        values = rows.values.at[0].add(x[0])
        given = X + x[0] * X[::-1] if kind == "dense" else ep.Rows(rows.indices, values, size=9)
        weights = ep.Normal(x[1], variance=jnp.exp(x[2:5]))
        prior = ep.Linear(given, weights=weights, groups=GROUPS, offset=x[5])
        post = ep.infer(prior, Probit(y), tol=1e-11)
        latent = post.predict(new * x[5])
        moments = post.mean, post.variance, post.covariance[0], latent.mean, latent.variance
        return jnp.concatenate([post.log_evidence[None], *moments, post.loo()])

    x = np.array([0.1, 0.2, -0.5, 0.3, 0.8, 0.7])
    assert_allclose(jax.jit(jax.jacrev(run))(x), oracles.differences(jax.jit(run), x), atol=1e-6)
    if kind == "dense":
        gradient = jax.jit(jax.grad(lambda x: run(x)[0]))
        hessian = jax.jit(jax.jacfwd(gradient))(x)
        assert_allclose(hessian, oracles.differences(gradient, x), atol=1e-6)


def test_fit_learns_a_variance_for_each_group(dtype):
    rng = np.random.default_rng(5)
    school, teacher = rng.integers(12, size=300), rng.integers(20, size=300)
    X = np.hstack([np.eye(12)[school], np.eye(20)[teacher]])
    y = X @ np.r_[2 * rng.normal(size=12), 0.5 * rng.normal(size=20)] + rng.normal(size=300)

    def loss(x):
        K = (X * np.repeat(np.exp(x[:2]), [12, 20])) @ X.T + np.exp(x[2]) * np.eye(300)
        L = np.linalg.cholesky(K)
        return (linalg.solve_triangular(L, y, lower=True) ** 2).sum() / 2 + np.log(np.diag(L)).sum()

    best = np.exp(optimize.minimize(loss, np.zeros(3)).x)
    prior = ep.Linear(sparse.csr_matrix(X), groups=["school"] * 12 + ["teacher"] * 20)
    post = ep.fit(prior, Gaussian(y, variance=1.0))
    assert_allclose([*post.prior.weights.variance, post.factor.variance], best, rtol=2e-3)
    assert post.prior.weights.mean == 0


@pytest.mark.parametrize("first", [4, 15])
def test_a_stream_continues_from_the_last_posterior(first):
    X, _, y = problem(30)
    whole = ep.infer(ep.Linear(X), Probit(y), schedule=ADF())
    start = ep.infer(ep.Linear(X[:first]), Probit(y[:first]), schedule=ADF())
    rest = ep.infer(ep.Linear(X[first:], weights=start.q), Probit(y[first:]), schedule=ADF())
    pairs = [(rest.mean, whole.mean), (rest.covariance, whole.covariance)]
    close([*pairs, (start.log_evidence + rest.log_evidence, whole.log_evidence)], 1e-10)


@spaces
@pytest.mark.parametrize("schedule", [None, Sequential(block=3)], ids=["default", "blocks"])
def test_rows_of_zeros_count_for_their_own_chance(n, schedule):
    X, _, y = problem(n)
    X[:2] = 0
    mask = np.arange(n) > 0
    post = ep.infer(ep.Linear(X, offset=0.4), Probit(y, mask=mask), schedule=schedule)
    rest = oracles.textbook_ep(X[2:] @ X[2:].T, oracles.label_moments(y[2:]), mean=0.4)
    own = stats.norm.logcdf(0.4 if y[1] else -0.4)
    close(
        [(post.log_evidence, rest.log_evidence + own), (post.marginals.mean[2:], rest.mean)], 1e-5
    )


def test_inputs_as_users_hold_them(compilations):
    rng = np.random.default_rng(6)
    frame = pd.DataFrame({"a": rng.integers(5, size=30), "b": rng.random(30) < 0.5, "c": 0.5})
    clean, y, offset = frame.to_numpy(float), rng.random(30) < 0.5, rng.normal(size=30)
    weights = ep.Normal(0.0, variance=[2.0, 3.0])
    want = ep.infer(ep.Linear(clean, weights=weights, groups=[1, 0, 1], offset=offset), Probit(y))
    compiled = len(compilations)
    for X in frame, clean.tolist():
        given = {"groups": pd.Series(["z", "k", "z"]), "offset": offset[:, None]}
        prior = ep.Linear(X, weights=ep.Normal(0, variance=[3, 2, 3]), **given)
        assert_allclose(ep.infer(prior, Probit(y)).mean, want.mean, rtol=1e-12)
    assert len(compilations) == compiled
    assert_allclose(want.predict(frame, offset=offset).mean, want.marginals.mean)
    with pytest.raises(ValueError, match="give the new rows theirs"):
        want.predict(frame)
    with pytest.raises(ValueError, match="must have 3 columns"):
        want.predict([1, 2, 3], offset=0)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"X": [[1, 2], [3, np.nan]]}, "X must be finite, but row 1"),
        ({"X": np.ones((2, 2, 2))}, "X must be a matrix"),
        ({"offset": [1, 2, 3]}, "offset must be one number, or one for each of 2 rows"),
        ({"groups": [0]}, "a label for each of the 2 columns"),
        ({"groups": [0, np.nan]}, "labels of one kind"),
        ({"structure": "banded"}, "structure must be"),
        ({"structure": "block"}, "needs groups"),
        ({"weights": lambda: ep.Normal(0, variance=[1, 2, 3])}, "variance of weights"),
        ({"weights": lambda: ep.MultivariateNormal([0], covariance=[[1]])}, "on 2 weights"),
    ],
)
def test_bad_input_is_named(keywords, message):
    keywords = {name: value() if callable(value) else value for name, value in keywords.items()}
    with pytest.raises(ValueError, match=message):
        ep.Linear(**({"X": np.eye(2)} | keywords))


@pytest.mark.parametrize("name", ["Probit", "Logit"])
def test_pima_is_close_to_the_exact_posterior(name, data_folder):
    table = np.loadtxt(data_folder / "pima532.csv", delimiter=",", skiprows=1)
    X, y = np.column_stack([np.ones(532), stats.zscore(table[:, :-1])]), table[:, -1]
    link = special.log_ndtr if name == "Probit" else special.log_expit

    def log_joint(w):
        return link(w @ (X.T * y)).sum(axis=-1) + stats.norm.logpdf(w).sum(axis=-1)

    # Importance sampling around the mode, in mirrored pairs.
    mode = optimize.minimize(lambda w: -log_joint(w), np.zeros(8)).x
    curvature = oracles.differences(lambda w: oracles.differences(log_joint, w), mode)
    proposal = stats.multivariate_t(mode, np.linalg.inv(-curvature), df=30, seed=0)
    draws = np.vstack([half := proposal.rvs(40_000), 2 * mode - half])
    log_ratios = log_joint(draws) - proposal.logpdf(draws)
    shares = special.softmax(log_ratios)
    mean = shares @ draws
    std = np.sqrt(shares @ (draws - mean) ** 2)

    post = ep.infer(ep.Linear(X), getattr(ep.factors, name)(y))
    close([((post.mean - mean) / std, 0), (np.sqrt(post.variance) / std - 1, 0)], 0.02)
    assert_allclose(post.log_evidence, special.logsumexp(log_ratios) - np.log(80_000), atol=0.01)


def test_many_sorted_rows_reach_the_fixed_point(dtype):
    """There are enough for a pilot and for blocks, and a rare column that the pilot may miss."""
    rng, n = np.random.default_rng(7), 70_001
    X = np.column_stack([np.ones(n), 50 * rng.normal(size=n), np.arange(n) < 5])
    f = np.sort(X[:, 1]) / 20 + 0.5
    X[:, 1], y, mask = np.sort(X[:, 1]), f + rng.normal(size=n) > 0, rng.random(n) < 0.9
    factors = Probit(y[:100], mask=mask[:100]), Probit(y[100:], mask=mask[100:])
    post = ep.infer(ep.Linear(X), factors)

    tau, nu = (np.asarray(x, float)[mask] for x in jax.tree.leaves(post.sites))
    X, sign = X[mask], np.where(y[mask], 1, -1)

    def moments(tau, nu):
        S = np.linalg.inv(np.eye(3) + (X.T * tau) @ X)
        return S @ X.T @ nu, S

    w, S = moments(tau, nu)
    s = ((X @ S) * X).sum(axis=1)
    v = s / (1 - tau * s)
    m = v * (X @ w / s - nu)
    z = sign * m / np.sqrt(1 + v)
    r = np.exp(stats.norm.logpdf(z) - stats.norm.logcdf(z))
    new = r * (r + z) / (1 + v - v * r * (r + z))
    again, covariance = moments(new, new * m + (1 + new * v) * sign * r / np.sqrt(1 + v))
    std = np.sqrt(np.diag(covariance))
    pairs = [((post.mean - again) / std, 0), (post.variance / std**2, 1)]
    close(pairs, 1e-5 if dtype == np.float64 else 2e-3)


@pytest.mark.parametrize(
    "hard", [lambda: Step(np.ones(600)), lambda: Interval(np.zeros(600), np.inf)]
)
def test_many_equal_constraints_converge(hard, dtype):
    """All sites are alike, so the fixed point is the root of two equations."""

    def mismatch(site):
        precision, slope = np.exp(site)
        variance = 1 / (1 + 599 * precision)
        _, mean, spread = oracles.label_moments([1], 0.0)(0, 599 * slope * variance, variance)
        return np.log([1 / spread / (1 + 600 * precision), mean / spread / (600 * slope)])

    post = ep.infer(ep.Linear(np.ones(600)), hard())
    start = np.log([post.sites.precision[0], post.sites.precision_mean[0]])
    precision, slope = 600 * np.exp(optimize.fsolve(mismatch, start.astype(float)))
    pairs = [(post.variance * (1 + precision), 1), (post.mean * (1 + precision) / slope, 1)]
    close(pairs, 1e-4 if dtype == np.float64 else 5e-3)
    assert post.sweeps < 30
