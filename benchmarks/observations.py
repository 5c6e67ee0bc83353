"""Preferences, monotone GPs and sampled moments against NUTS, and the time of many comparisons.

`python -m benchmarks.observations [preference monotone regression speed]`. NUTS needs NumPyro.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import ep_jax as ep
from benchmarks.harness import measure
from ep_jax.factors import Gaussian, Grouped, Interval, LogDensity, MonteCarlo, Probit

CHAINS, DRAWS = 4, 25_000


def nuts(log_density, start):
    """Draws by chain, and a line on how good they are."""
    from numpyro import diagnostics, infer

    kernel = infer.NUTS(
        potential_fn=lambda z: -log_density(z), dense_mass=True, target_accept_prob=0.9
    )
    options = {"num_chains": CHAINS, "chain_method": "vectorized", "progress_bar": False}
    run = infer.MCMC(kernel, num_warmup=1000, num_samples=DRAWS, **options)
    run.run(jax.random.key(0), init_params=jnp.tile(start, (CHAINS, 1)))
    size = diagnostics.effective_sample_size(np.asarray(run.get_samples(group_by_chain=True))).min()
    divergent = int(run.get_extra_fields()["diverging"].sum())
    return np.asarray(run.get_samples()), f"{size:,.0f} effective draws, {divergent} divergent"


def report(name, q, draws, quality):
    mean = np.abs((q.mean - draws.mean(axis=0)) / draws.std(axis=0)).max()
    spread = np.abs(np.sqrt(q.variance) / draws.std(axis=0) - 1).max()
    print(f"| {name} | {mean:.3f} | {spread:.1%} | {quality} |")


def rbf(a, b, lengthscale):
    return np.exp(-(np.subtract.outer(a, b) ** 2) / (2 * lengthscale**2))


def root(K):
    values, vectors = np.linalg.eigh(K)
    return vectors * np.sqrt(np.maximum(values, 0))


def comparisons(items, count):
    rng = np.random.default_rng(0)
    x, pairs = rng.uniform(size=items), rng.integers(items, size=(count, 2))
    return x, pairs, np.sin(6 * x)[pairs] @ [1, -1] + rng.normal(size=count) > 0


def preference_prior(x, pairs):
    return ep.GP(ep.kernels.RBF(0.2, 2.0), x, observe=ep.Rows(pairs, [1, -1], size=len(x)))


def preference():
    for count in (15, 100):
        x, pairs, y = comparisons(12, count)
        R = root(2 * rbf(x, x, 0.2))
        D = R[pairs[:, 0]] - R[pairs[:, 1]]
        signed = np.where(y, 1, -1)[:, None] * D
        z, quality = nuts(
            lambda z, A=signed: jax.scipy.special.log_ndtr(A @ z).sum() - z @ z / 2, np.zeros(12)
        )
        post = ep.infer(preference_prior(x, pairs), Probit(y))
        report(f"12 items, {count} comparisons: utilities", post, z @ R.T, quality)
        differ = pairs[:, 0] != pairs[:, 1]
        seen = jax.tree.map(lambda own, rows=differ: own[rows], post.marginals)
        report(f"12 items, {count} comparisons: differences", seen, z @ D[differ].T, quality)


def monotone():
    """Given positive slopes the values are normal, so NUTS runs on the slopes alone."""
    rng, scale, noise = np.random.default_rng(0), 0.25, 0.04
    x, virtual = np.sort(rng.uniform(size=15)), np.linspace(0, 1, 7)
    y = np.tanh(8 * (x - 0.5)) + noise**0.5 * rng.normal(size=15)

    # The RBF kernel's derivatives, by hand.
    cross = rbf(x, virtual, scale) * np.subtract.outer(x, virtual) / scale**2
    slopes = rbf(virtual, virtual, scale) * (1 - (np.subtract.outer(virtual, virtual) / scale) ** 2)
    K = np.block([[rbf(x, x, scale), cross], [cross.T, slopes / scale**2]])
    gain = np.linalg.solve(K[:15, :15] + noise * np.eye(15), K[:15]).T
    mean, C = gain @ y, K - gain @ K[:15]
    precision = np.linalg.inv(C[15:, 15:])

    def log_density(z):
        error = jax.nn.softplus(z) - mean[15:]
        return jax.nn.log_sigmoid(z).sum() - error @ precision @ error / 2

    z, quality = nuts(log_density, np.ones(7))
    drawn, link = np.logaddexp(0, z), C[:15, 15:] @ precision
    rest = rng.normal(size=(len(z), 15)) @ root(C[:15, :15] - link @ C[15:, :15]).T
    values = mean[:15] + (drawn - mean[15:]) @ link.T + rest

    observe = ep.Derivatives([None] * 15 + [0] * 7)
    prior = ep.GP(ep.kernels.RBF(scale), np.r_[x, virtual], observe=observe)
    post = ep.infer(prior, (Gaussian(y, variance=noise), Interval(np.zeros(7), np.inf)))
    report("monotone, 15 values", post.predict(x), values, quality)
    report("monotone, 7 slopes", jax.tree.map(lambda own: own[15:], post.marginals), drawn, quality)


def logistic(w, y, x):
    return jax.nn.log_sigmoid(y * (x @ w))


def regression():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 4))
    y = np.sign(X @ rng.normal(size=4) + rng.logistic(size=100))
    draws, quality = nuts(lambda w: logistic(w, y, X).sum() - w @ w / 8, np.zeros(4))
    prior, rows = (
        ep.MultivariateNormal(np.zeros(4), covariance=4 * np.eye(4)),
        LogDensity(logistic, y, x=X),
    )
    report("MonteCarlo, a site a row", ep.infer(prior, MonteCarlo(rows)), draws, quality)
    report("Grouped, 5 sites", ep.infer(prior, Grouped(rows, np.arange(100) % 5)), draws, quality)


def many_comparisons(items, count):
    jax.config.update("jax_enable_x64", True)
    x, pairs, y = comparisons(items, count)
    return lambda: {"evidence": float(ep.infer(preference_prior(x, pairs), Probit(y)).log_evidence)}


def speed():
    for items, count in [(300, 50_000), (3000, 300)]:
        run = measure("observations.many_comparisons", items=items, count=count)
        costs = f"{run.first:.1f} s | {run.warm:.2f} s | {run.peak / 2**20:.0f} MB"
        print(f"| {items} | {count:,} | {costs} |")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    tables = {table.__name__: table for table in (preference, monotone, regression, speed)}
    for name in sys.argv[1:] or tables:
        tables[name]()
