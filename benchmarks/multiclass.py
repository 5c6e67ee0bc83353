"""Multiclass against NUTS, and its speed.

python -m benchmarks.multiclass nuts DATA_FOLDER [--data wine] [--draws 2000]
python -m benchmarks.multiclass speed [--classes 5 10]
"""

import argparse
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr

import ep_jax as ep
from benchmarks.data import classification

# Lengthscale and variance, rounded from the evidence's maximum on all rows.
KERNELS = {"wine": (10.0, 5000.0), "glass": (3.0, 40.0)}
CHAINS = 4


def nuts(root, y, classes, draws, seed):
    """One chain of whitened values. The label's noise is sampled too, so the density is exact."""
    from numpyro.infer import NUTS

    labels = y[:, None] == np.arange(classes)

    def potential(state):
        z, noise = state
        f = root @ z
        leads = jnp.where(labels, 0, ((labels * f).sum(axis=1) + noise)[:, None] - f)
        log_chances = jnp.log(jax.lax.erfc(-leads / np.sqrt(2)))
        return ((z**2).sum() + (noise**2).sum()) / 2 - log_chances.sum()

    sampler = NUTS(potential_fn=potential)
    warmup = 300

    def step(state, _):
        state = sampler.sample(state, (), {})
        return state, (state.z[0], state.diverging)

    start = jnp.zeros(labels.shape), jnp.zeros(len(y))
    state = sampler.init(jax.random.PRNGKey(seed), warmup, start, (), {})
    return [np.asarray(x)[warmup:] for x in jax.lax.scan(step, state, length=warmup + draws)[1]]


def class_chances(means, std):
    """Of the largest among independent normals with one `std` a row, averaged over the draws."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(16)
    total = np.zeros(means.shape[1:])
    for mean in means / std[:, None]:
        beats = ndtr((mean[:, :, None] - mean[:, None])[..., None] + nodes)
        total += (beats.prod(axis=2) / ndtr(nodes)) @ weights / weights.sum()
    return total / len(means)


def against_nuts(folder, name, draws):
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

    table = np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)
    X, y = table[:, :-1], table[:, -1].astype(int)
    X, classes, held = (X - X.mean(axis=0)) / X.std(axis=0), y.max() + 1, np.arange(len(y)) % 3 == 0
    kernel = ep.kernels.RBF(*KERNELS[name])
    post = ep.infer(
        ep.GP(kernel, X[~held], outputs=classes), ep.factors.Multiclass(y[~held], classes=classes)
    )
    ours = np.asarray(post.factor.predictive(post.predict(X[held])).mean)

    # Glass has a repeated row.
    K = np.asarray(kernel(X[~held])) + 1e-8 * KERNELS[name][1] * np.eye((~held).sum())
    root = np.linalg.cholesky(K)
    chains = [nuts(root, y[~held], classes, draws, seed) for seed in range(CHAINS)]
    z, diverging = map(np.stack, zip(*chains, strict=True))
    f, divergences = root @ z, diverging.sum()
    links = np.linalg.solve(root, kernel(X[~held], X[held])).T
    std = np.sqrt(1 + KERNELS[name][1] - (links**2).sum(axis=1))
    theirs = class_chances(links @ z[:, :: max(draws // 1000, 1)].reshape(-1, *z.shape[2:]), std)

    mean, spread = f.mean(axis=(0, 1)), f.std(axis=(0, 1))
    errors, ratios = np.abs(post.mean - mean) / spread, np.sqrt(post.variance) / spread
    scores = [np.log(p[np.arange(held.sum()), y[held]]).mean() for p in (ours, theirs)]
    right = [(p.argmax(axis=1) == y[held]).sum() for p in (ours, theirs)]
    print(f"{name}: {(~held).sum()} rows, {held.sum()} held out, {post}")
    print(
        f"  NUTS: {CHAINS} x {draws} draws, {divergences} divergences, least effective size "
        f"{effective_sample_size(f).min():.0f}, largest R-hat {split_gelman_rubin(f).max():.3f}"
    )
    print(
        f"  latent means, in NUTS's deviations: mean {errors.mean():.3f}, most {errors.max():.3f}"
    )
    print(f"  latent deviations over NUTS's: {ratios.min():.3f} to {ratios.max():.3f}")
    gaps = np.abs(ours - theirs)
    print(f"  held-out probabilities differ by: mean {gaps.mean():.4f}, most {gaps.max():.4f}")
    print(f"  held-out log density, EP and NUTS: {scores[0]:.4f}, {scores[1]:.4f}")
    print(f"  held-out rows right, EP and NUTS: {right[0]}, {right[1]}")


def seconds(prior, factor):
    def once():
        start = time.perf_counter()
        post = jax.block_until_ready(ep.infer(prior, factor))
        return time.perf_counter() - start, post

    first, post = once()
    return statistics.median(once()[0] for _ in range(3)), first, post.sweeps


def speed(counts, size):
    (X, y), kernel = classification(size), ep.kernels.RBF(2.0, 4.0)
    base, first, sweeps = seconds(ep.GP(kernel, X), ep.factors.Probit(y))
    print(f"Probit: {base:.3f} s in {sweeps} sweeps, first call {first:.1f} s")
    for classes in counts:
        rng = np.random.default_rng(0)
        scores = np.sin(X @ rng.normal(size=(5, classes))) + 0.7 * X @ rng.normal(size=(5, classes))
        labels = (scores + 0.5 * rng.normal(size=scores.shape)).argmax(axis=1)
        prior = ep.GP(kernel, X, outputs=classes)
        warm, first, sweeps = seconds(prior, ep.factors.Multiclass(labels, classes=classes))
        print(
            f"{classes} classes: {warm:.2f} s in {sweeps} sweeps, {warm / base:.1f} x Probit, "
            f"first call {first:.1f} s"
        )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = parser.add_subparsers(dest="task", required=True)
    sampling, timing = tasks.add_parser("nuts"), tasks.add_parser("speed")
    sampling.add_argument("folder", type=Path)
    sampling.add_argument("--data", nargs="+", choices=KERNELS, default=list(KERNELS))
    sampling.add_argument("--draws", type=int, default=2000)
    timing.add_argument("--classes", nargs="+", type=int, default=[5])
    timing.add_argument("--size", type=int, default=1000)
    given = parser.parse_args()
    if given.task == "speed":
        speed(given.classes, given.size)
    else:
        for name in given.data:
            against_nuts(given.folder, name, given.draws)
