"""`Linear(structure=)` under the schedules that seek a fixed point."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from scipy import linalg, sparse, stats

import ep_jax as ep
from ep_jax.priors.factorized import means, messages

GROUPS = np.array([0, 1, 0, 2, 1, 0])
STRUCTURES = ["diagonal", "block", ep.LowRank(2)]


def data(seed=0, n=20, d=6):
    """Correlated columns, and noisy labels."""
    rng = np.random.default_rng(seed)
    X = 0.6 * rng.normal(size=(n, d)) + 0.5 * rng.normal(size=(n, 2)) @ rng.normal(size=(2, d))
    return X, X @ rng.normal(size=d) + rng.normal(size=n) > 0


def run(X, factor, structure, groups=GROUPS, variance=1.0, **options):
    weights = ep.Normal(0.0, variance=variance)
    prior = ep.Linear(X, weights=weights, groups=groups, structure=structure)
    return ep.infer(prior, factor, tol=1e-9, **options)


def assert_same(post, other, tolerance=1e-7):
    for name in "mean", "variance", "log_evidence":
        wanted = getattr(other, name)
        np.testing.assert_allclose(getattr(post, name), wanted, rtol=tolerance, atol=tolerance)


def message_passing(X, groups, moments, power=1.0):
    """Textbook EP for a standard normal prior, with a message from every row to every block."""
    blocks = [np.flatnonzero(groups == g) for g in np.unique(groups)]
    P = [np.zeros((len(X), len(b), len(b))) for b in blocks]
    h = [np.zeros((len(X), len(b))) for b in blocks]

    def without(i, share):
        covariances = [np.linalg.inv(np.eye(p.shape[1]) + p.sum(0) - share * p[i]) for p in P]
        covariances = [(V + V.T) / 2 for V in covariances]
        slopes = [own.sum(0) - share * own[i] for own in h]
        return [(V @ s, V, s) for V, s in zip(covariances, slopes, strict=True)]

    def log_partition(parts):
        return sum(m @ s + np.linalg.slogdet(V)[1] for m, V, s in parts) / 2

    for _ in range(200):
        before, terms = np.concatenate(h, axis=1), 0
        for i, x in enumerate(X):
            cavity = without(i, power)
            mean = sum(x[b] @ m for b, (m, _, _) in zip(blocks, cavity, strict=True))
            variance = sum(x[b] @ V @ x[b] for b, (_, V, _) in zip(blocks, cavity, strict=True))
            log_z, new_mean, new_variance = moments(i, mean, variance)
            terms += (log_z + log_partition(cavity) - log_partition(without(i, 0))) / power
            for g, (b, (m, V, s)) in enumerate(zip(blocks, cavity, strict=True)):
                gain = V @ x[b] / variance
                precision = np.linalg.inv(V + (new_variance - variance) * np.outer(gain, gain))
                P[g][i] += 0.7 * ((precision - np.linalg.inv(V)) / power - P[g][i])
                slope = precision @ (m + gain * (new_mean - mean))
                h[g][i] += 0.7 * ((slope - s) / power - h[g][i])
        if np.abs(np.concatenate(h, axis=1) - before).max() < 1e-11:
            break
    q, order = without(0, 0), np.argsort(np.concatenate(blocks))
    covariance = linalg.block_diag(*[V for _, V, _ in q])[order][:, order]
    return SimpleNamespace(
        mean=np.concatenate([m for m, _, _ in q])[order],
        variance=np.diag(covariance),
        covariance=covariance,
        log_evidence=log_partition(q) + terms,
    )


@pytest.mark.parametrize("structure", ["diagonal", "block"])
def test_the_fixed_point_is_that_of_message_passing(structure):
    X, y = data()
    groups = GROUPS if structure == "block" else np.arange(6)
    post = run(X, ep.factors.Probit(y), structure)
    wanted = message_passing(X, groups, oracles.label_moments(y))
    assert_same(post, wanted)
    new = data(1)[0][:4]
    seen = post.predict(new, full_covariance=True)
    np.testing.assert_allclose(seen.covariance, new @ wanted.covariance @ new.T, atol=1e-7)
    np.testing.assert_allclose(seen.mean, new @ wanted.mean, atol=1e-7)
    np.testing.assert_allclose(post.loo(), ep.factors.Probit(y).log_predictive(post.cavities))
    assert post.sample(jax.random.key(0), 3).shape == (3, 6)


def test_negative_sites():
    X, y = data()
    y[np.argmax(np.abs(run(X, ep.factors.Probit(y), "diagonal").marginals.mean))] ^= True
    post = run(X, ep.factors.Step(y, flip=0.15), "block")
    assert post.sites.precision.min() < -0.01
    assert_same(post, message_passing(X, GROUPS, oracles.label_moments(y, 0.0, 0.15)))


def test_a_power():
    X, y = data()
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)

    def moments(i, mean, variance):
        f = mean + np.sqrt(variance) * nodes
        p = weights * stats.norm.cdf(f if y[i] else -f) ** 0.5 / weights.sum()
        return np.log(p.sum()), p @ f / p.sum(), p @ f**2 / p.sum() - (p @ f / p.sum()) ** 2

    post = run(X, ep.factors.Probit(y), "diagonal", power=0.5)
    wanted = message_passing(X, np.arange(6), moments, 0.5)
    assert_same(post, wanted, 1e-6)
    np.testing.assert_allclose(post.q.variance, wanted.variance, rtol=1e-6)


def test_three_players_in_a_cycle(dtype):
    games = ep.Rows([[0, 1], [1, 2], [2, 0]], [1, -1], size=3)
    prior = ep.Linear(games, weights=ep.Normal(0.0, variance=36.0), structure="diagonal")
    post = ep.infer(prior, ep.factors.Censored(0.0, np.full(3, np.inf), variance=2.0))
    np.testing.assert_allclose(post.q.std, 2.394808, rtol=2e-6 if dtype == "float64" else 1e-4)
    np.testing.assert_allclose(post.mean, 0, atol=1e-4)


def test_the_structures_meet_at_their_ends():
    X, y = data()
    factor, singles = ep.factors.Probit(y), np.arange(6)
    full, diagonal = run(X, factor, "full"), run(X, factor, "diagonal")
    for post in run(X, factor, "block", 0 * singles), run(X, factor, ep.LowRank(9)):
        assert_same(post, full)
        np.testing.assert_allclose(post.covariance, full.covariance, atol=1e-7)
    assert_same(run(X, factor, "block", singles), diagonal)
    assert_same(run(X, factor, ep.LowRank(0)), diagonal)

    one_hot = np.eye(6)[np.arange(20) % 6] * X
    one_hot[3] = 0
    assert_same(run(one_hot, factor, "diagonal"), run(one_hot, factor, "full"))
    for rank in 1, 2:
        narrow, variance = X[:, :rank] @ X[:rank], np.array([0.5, 2.0, 1.0])
        post, full = (run(narrow, factor, s, variance=variance) for s in (ep.LowRank(2), "full"))
        assert_same(post, full)
        np.testing.assert_allclose(post.covariance, full.covariance, atol=1e-7)


def test_more_rank_is_closer():
    X, y = data(n=60, d=12)
    full, *posts = (
        run(X, ep.factors.Probit(y), s, None) for s in ("full", *map(ep.LowRank, (0, 1, 2)))
    )
    errors = [np.abs(np.log(post.variance / full.variance)).mean() for post in posts]
    assert errors[0] > errors[1] > errors[2] and errors[2] < errors[0] / 2


@pytest.mark.parametrize("structure", STRUCTURES[1:], ids=str)
def test_sparse_rows_masks_and_weights(structure):
    # The means are solved by iteration alone, and most columns are never touched.
    rng, (_, y) = np.random.default_rng(1), data()
    indices, values = rng.integers(20, size=(20, 4)) ** 2 // 2, rng.normal(size=(20, 4))
    X = sparse.coo_matrix((values.ravel(), (np.arange(80) // 4, indices.ravel())), (20, 200))
    weight, groups = rng.integers(3, size=20), np.maximum(np.arange(200) // 2, 6)
    post = run(X.toarray(), ep.factors.Probit(y, weight=weight), structure, groups)
    rows = np.repeat(np.arange(20), weight)
    repeated = ep.Rows(indices[rows], values[rows], size=200)
    other = run(repeated, ep.factors.Probit(y[rows]), structure, groups)
    assert_same(post, other)
    np.testing.assert_allclose(post.predict(X).variance, other.predict(X.toarray()).variance, 1e-6)


@pytest.mark.parametrize("structure", STRUCTURES[1:], ids=str)
def test_derivatives(structure):
    (X, y), other = data(), data(1)[0]

    def posterior(x):
        weights = ep.Normal(x[0] - 1, variance=x[1] ** jnp.arange(3))
        prior = ep.Linear(
            X + x[2] * other, weights=weights, groups=GROUPS, offset=x[0], structure=structure
        )
        return ep.infer(prior, ep.factors.Gaussian(y, variance=x[3], weight=x[4]), tol=1e-11)

    @jax.jit
    def outputs(x):
        post = posterior(x)
        seen = post.predict(other[:1])
        own = post.log_evidence, post.mean[0], post.variance[1], post.loo()[2], seen.variance[0]
        return jnp.stack(own)

    x = np.array([0.7, 1.5, 0.1, 0.8, 1.6])
    wanted = oracles.differences(outputs, x)
    np.testing.assert_allclose(jax.jit(jax.jacrev(outputs))(x), wanted, rtol=1e-5, atol=1e-7)


def test_the_hessian_of_the_evidence():
    X, y = data()

    @jax.jit
    @jax.grad
    def gradient(x):
        return run(X, ep.factors.Probit(y), ep.LowRank(2), variance=x).log_evidence

    x = np.array([0.7, 1.5, 1.1])
    wanted = oracles.differences(gradient, x)
    np.testing.assert_allclose(jax.jacfwd(gradient)(x), wanted, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("structure", STRUCTURES, ids=str)
def test_fit_learns_the_groups_variances(structure):
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(400, 60)), np.arange(60) // 30
    w = rng.normal(size=60) * np.array([0.3, 2.0])[groups]
    factor = ep.factors.Gaussian(X @ w + rng.normal(size=400), variance=0.5)
    post = ep.fit(ep.Linear(X, groups=groups, structure=structure), factor)
    np.testing.assert_allclose(post.prior.weights.variance, (w**2).reshape(2, -1).mean(1), 0.15)


@pytest.mark.parametrize(
    ("schedule", "structure"),
    [
        (ep.schedules.Parallel(0.7), "block"),
        (ep.schedules.Sequential(), ep.LowRank(2)),
        (ep.schedules.DoubleLoop(), "diagonal"),
    ],
    ids=["Parallel", "Sequential", "DoubleLoop"],
)
def test_every_schedule_finds_the_same_point(schedule, structure):
    X, y = data()
    factor = ep.factors.Probit(y)
    assert_same(run(X, factor, structure, schedule=schedule), run(X, factor, structure))


def test_a_batch():
    sets = [data(seed) for seed in range(2)]
    Xs, ys = map(np.stack, zip(*sets, strict=True))
    posts = jax.vmap(lambda X, y: run(X, ep.factors.Probit(y), "block"))(Xs, ys)
    wanted = [run(X, ep.factors.Probit(y), "block").covariance for X, y in sets]
    np.testing.assert_allclose(posts.covariance, wanted, atol=1e-8)
    assert posts.sample(jax.random.key(0), 3).shape == (2, 3, 6)


@pytest.mark.parametrize(("rows", "columns"), [(400, 6), (30, 40)])
def test_unscaled_and_collinear_columns(dtype, rows, columns):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns)) * 10 ** rng.uniform(-2, 2, columns)
    X[:, 0], X[:, 1], X[:, 2] = 1, rng.uniform(1990, 2020, rows), X[:, 3]
    y = X @ (rng.normal(size=columns) / np.abs(X).max(axis=0)) + rng.normal(size=rows)
    precision = np.eye(columns) + X.T @ X
    post = ep.infer(ep.Linear(X, structure="diagonal"), ep.factors.Gaussian(y, variance=1.0))
    error = np.asarray(post.mean, float) - np.linalg.solve(precision, X.T @ y)
    assert np.sqrt(error @ precision @ error) < (1e-7 if dtype == "float64" else 0.02)


def test_blocks_continue_from_their_posterior():
    # Each row meets one block, so nothing is dropped.
    X, y = data()
    X, q = X * (np.arange(20)[:, None] % 3 == GROUPS), ep.Normal(0.0, variance=1.0)
    for mask in np.arange(20) < 9, np.arange(20) >= 9:
        prior = ep.Linear(X, weights=q, groups=GROUPS, structure="block")
        q = ep.infer(prior, ep.factors.Gaussian(y, variance=1.0, mask=mask)).q
    wanted = np.linalg.inv(np.eye(6) + X.T @ X)
    np.testing.assert_allclose(q.covariance, wanted, atol=1e-9)
    np.testing.assert_allclose(q.mean, wanted @ X.T @ y, atol=1e-9)


def test_a_low_rank_continues_from_its_posterior():
    X, y = data()
    halves = [
        (X[own], ep.factors.Gaussian(y[own], variance=0.5)) for own in (np.s_[:2], np.s_[2:4])
    ]
    first = run(*halves[0], ep.LowRank(2), None)
    post = ep.infer(ep.Linear(halves[1][0], weights=first.q, structure=ep.LowRank(4)), halves[1][1])
    wanted = np.linalg.inv(np.eye(6) + 2 * X[:4].T @ X[:4])
    np.testing.assert_allclose(post.covariance, wanted, atol=1e-9)
    np.testing.assert_allclose(post.mean, 2 * wanted @ X[:4].T @ y[:4], atol=1e-9)
    for structure in "diagonal", "block", ep.LowRank(1):
        with pytest.raises(ValueError, match="correlations"):
            prior = ep.Linear(X, weights=first.q, groups=GROUPS, structure=structure)
            ep.infer(prior, ep.factors.Probit(y))


@pytest.mark.parametrize("structure", STRUCTURES, ids=str)
def test_many_columns_are_never_squared(structure):
    size, (_, y) = 2**17, data()
    rows = ep.Rows(np.random.default_rng(0).integers(size, size=(20, 3)), 1.0, size=size)

    def results(variance):
        post = run(rows, ep.factors.Probit(y), structure, np.arange(size) // 2, variance)
        return post.variance, post.predict(rows, True), post.sample(jax.random.key(0), 2)

    assert f"{size},{size}" not in str(jax.make_jaxpr(results)(1.0))


@pytest.mark.parametrize(
    ("module", "limit", "rows"), [(means, "_MOST_ITERATIONS", 17), (messages, "_MOST_ROUNDS", 18)]
)
def test_an_inner_solve_that_is_cut_short_fails_the_run(monkeypatch, module, limit, rows):
    monkeypatch.setattr(module, limit, 2)
    X, y = data(n=rows, d=40)
    with pytest.raises(ep.InferenceError, match="unresolved"):
        run(X, ep.factors.Gaussian(y, variance=1.0), "diagonal", None)


@pytest.mark.parametrize("rank", [-1, 1.5, True, "2", [1], np.inf])
def test_a_bad_rank(rank):
    with pytest.raises(ValueError, match="rank must be a whole number"):
        ep.LowRank(rank)
