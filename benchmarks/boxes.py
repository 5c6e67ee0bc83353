"""The error and the time of box probabilities.

`python -m benchmarks.boxes [equicorrelated random polyhedra speed]`
"""

import functools
import math
import sys

import jax
import numpy as np
from scipy import integrate, special, stats

import ep_jax as ep
from benchmarks.harness import at_best_threads, measure

CORRELATIONS = 0.1, 0.5, 0.9, 0.99


def covariance(size, correlation):
    return (1 - correlation) * np.eye(size) + correlation


def exact(size, correlation, lower, upper):
    """The log probability, mean and variance. Given a common term, coordinates are independent."""
    z, step = np.linspace(-30, 30, 60_001, retstep=True)
    centre, std = correlation**0.5 * z, (1 - correlation) ** 0.5
    a, b = (lower - centre) / std, (np.minimum(upper, 1e3) - centre) / std
    near, far = special.log_ndtr(np.where(a > 0, (-a, -b), (b, a)))
    log_mass = near + np.log1p(-np.exp(far - near))
    low, high = np.exp(stats.norm.logpdf([a, b]) - log_mass)
    logs = stats.norm.logpdf(z) + size * log_mass
    weights, mean = special.softmax(logs), centre + std * (low - high)
    within = std**2 * (1 + a * low - b * high - (low - high) ** 2)
    average = weights @ mean
    variance = weights @ (within + (mean - average) ** 2)
    return special.logsumexp(logs) + np.log(step), average, variance


def exact_polygon(sides, radius):
    """The log probability of a regular polygon round a circle, under N(0, I)."""

    def outside(angle):
        return np.exp(-((radius / np.cos(angle)) ** 2) / 2)

    return np.log1p(-sides / np.pi * integrate.quad(outside, 0, np.pi / sides)[0])


def equicorrelated():
    regions = {"x > 0": (0, np.inf), "x > 3": (3, np.inf), "−1 < x < 1": (-1, 1)}
    for name, bounds in regions.items():
        for size in (2, 10, 100):
            cells = []
            for correlation in CORRELATIONS:
                post = ep.models.box_probability(0.0, covariance(size, correlation), *bounds)
                log_p, mean, variance = exact(size, correlation, *bounds)
                moves = (post.mean[0] - mean) / variance**0.5, (post.variance[0] / variance) ** 0.5
                error = f"{post.log_evidence - log_p:+.2g} of {log_p:.3g}"
                cells.append(f"{error}; {abs(moves[0]):.2f}, {moves[1] - 1:+.0%}")
            print(f"| {name} | {size} | {' | '.join(cells)} |")


def _against_scipy(name, cases):
    errors, logs = [], []
    for S, A, lower, upper in cases:
        seen = S if A is None else A @ S @ A.T
        peer = stats.multivariate_normal(
            cov=seen, allow_singular=True, seed=0, maxpts=50_000, abseps=0
        )
        logs.append(np.log(peer.cdf(upper, lower_limit=lower)))
        post = ep.models.box_probability(0.0, S, lower, upper, observe=A)
        errors.append(abs(post.log_evidence - logs[-1]))
    print(f"| {name} | {np.median(logs):.3g} | {np.median(errors):.1g} | {np.max(errors):.1g} |")


def _bounds(rng, count):
    return -rng.uniform(0, 2, count), rng.uniform(0.5, 3, count)


def random():
    rng = np.random.default_rng(0)
    for size in (2, 10, 30):
        draws = [np.corrcoef(rng.normal(size=(size, 2 * size))) for _ in range(10)]
        _against_scipy(f"box, D = {size}", [(S, None, *_bounds(rng, size)) for S in draws])
    for count in (5, 10, 30):
        draws = [rng.normal(size=(count, 10)) / 10**0.5 for _ in range(10)]
        cases = [(np.eye(10), A, *_bounds(rng, count)) for A in draws]
        _against_scipy(f"{count} slabs, D = 10", cases)


def polyhedra():
    def report(name, log_p, A, lower, upper):
        post = ep.models.box_probability(0.0, np.eye(A.shape[1]), lower, upper, observe=A)
        print(f"| {name} | {log_p:.4g} | {post.log_evidence - log_p:+.2g} |")

    for size in (3, 10, 100):
        steps = np.diff(np.eye(size), axis=0)
        report(f"x₁ < … < x_D, D = {size}", -math.lgamma(size + 1), steps, 0, np.inf)
    for sides in (3, 8, 64):
        angles = 2 * np.pi * np.arange(sides) / sides
        A = np.column_stack([np.cos(angles), np.sin(angles)])
        report(f"polygon of {sides} sides", exact_polygon(sides, 1.0), A, -np.inf, 1)
    for copies in (2, 10):
        report(f"x > 0, {copies} times", np.log(0.5), np.ones((copies, 1)), 0, np.inf)


def ours(size):
    jax.config.update("jax_enable_x64", True)
    box = functools.partial(ep.models.box_probability, np.zeros(size), covariance(size, 0.5))
    return lambda: {"log_p": float(box(-np.inf, np.zeros(size)).log_evidence)}


def scipy(size, points=None):
    cdf = functools.partial(stats.multivariate_normal.cdf, cov=covariance(size, 0.5), maxpts=points)
    return lambda: {"log_p": np.log(cdf(np.zeros(size)))}


def speed():
    for size in (50, 100):
        runs = {
            "ep_jax": measure("boxes.ours", size=size),
            "SciPy": at_best_threads("boxes.scipy", size=size),
            "SciPy, maxpts=1000": at_best_threads("boxes.scipy", size=size, points=1000),
        }
        for name, run in runs.items():
            error = run.outputs["log_p"] + np.log(size + 1)
            print(f"| {size} | {name} | {1000 * run.warm:.3g} ms | {error:+.1g} |")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for table in sys.argv[1:] or ("equicorrelated", "random", "polyhedra", "speed"):
        globals()[table]()
