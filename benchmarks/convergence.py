"""How often EP converges on seeded random problems: python -m benchmarks.convergence

Each problem draws a kernel, its scales, from 10 to 80 inputs and a latent function, and then data
from the factor. In half of them the prior's lengthscale and variance are wrong by up to three and
ten times. In half, independently, up to 20% of the rows are outliers, unless the factor is a hard
constraint. Nothing is left out for having no fixed point. Most of the time goes on compiling.
"""

import argparse
import collections
import sys

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import ep_jax as ep
from ep_jax import factors as F
from ep_jax import kernels

# Smaller problems are masked, so that each factor is compiled once for each schedule.
ROWS = 80
SCHEDULES = {
    "default": None,
    "Parallel()": ep.schedules.Parallel(),
    "DoubleLoop()": ep.schedules.DoubleLoop(),
}
KERNELS = [
    kernels.RBF,
    kernels.Matern12,
    kernels.Matern32,
    kernels.Matern52,
    kernels.RationalQuadratic,
    lambda scale, variance: kernels.Periodic(scale, variance, period=2.0),
    lambda scale, variance: kernels.RBF(scale, variance / 2) + kernels.DotProduct(3.0, variance),
]


class Draw:
    """The random parts of one problem, from which a factor makes its data."""

    def __init__(self, seed, log_variances):
        rng = self.rng = np.random.default_rng(seed)
        X = rng.normal(size=(ROWS, 5)) * (np.arange(5) < rng.choice([1, 2, 5]))
        kernel, scale = KERNELS[rng.integers(len(KERNELS))], self.between(0.2, 10)
        variance = 10 ** rng.uniform(*log_variances)
        values, vectors = np.linalg.eigh(kernel(scale, variance)(X))
        self.f = vectors @ (np.sqrt(np.maximum(values, 0)) * rng.normal(size=ROWS))
        # Hard constraints that a prior of the wrong smoothness cannot meet are bad data.
        self.right = ep.LatentGaussian(0.0, covariance=kernel(scale, variance)(X))
        self.prior = self.right
        if rng.random() < 0.5:
            wrong = kernel(scale * self.between(1 / 3, 3), variance * self.between(0.1, 10))
            self.prior = ep.LatentGaussian(0.0, covariance=wrong(X))
        self.std, self.mask = variance**0.5, np.arange(ROWS) < rng.integers(10, ROWS + 1)
        self.noise = self.std * self.between(0.01, 1)
        self.outliers = rng.random(ROWS) < rng.choice([0, rng.uniform(0.02, 0.2)])
        # What the data see: the latent value, or for an outlier one that is unrelated to it.
        self.seen = np.where(self.outliers, 2 * self.std * rng.normal(size=ROWS), self.f)

    def between(self, low, high):
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def noisy(self, scale):
        return self.seen + scale * self.rng.normal(size=ROWS)

    def coins(self, chance):
        return self.rng.random(ROWS) < chance


def _clutter(f, y, scale, width):
    density = jax.scipy.stats.norm.logpdf
    return jnp.logaddexp(np.log(0.9) + density(y, f, scale), np.log(0.1) + density(y, 0, width))


def gaussian(d):
    return F.Gaussian(d.noisy(d.noise), variance=d.noise**2, mask=d.mask)


def probit(d):
    return F.Probit(d.noisy(1) > 0, mask=d.mask)


def probit_with_lapses(d):
    guess, lapse = d.rng.choice([0.02, 0.25, 0.5]), d.between(0.005, 0.1)
    y = d.coins(guess + (1 - guess - lapse) * special.ndtr(d.seen))
    return F.Probit(y, guess=guess, lapse=lapse, mask=d.mask)


def logit(d):
    return F.Logit(d.coins(special.expit(d.seen)), mask=d.mask)


def step(d):
    d.prior = d.right
    return F.Step(d.f > 0, mask=d.mask)


def step_with_flips(d):
    flip = d.between(0.01, 0.2)
    return F.Step((d.seen > 0) ^ d.coins(flip), flip=flip, mask=d.mask)


def interval(d):
    d.prior = d.right
    below, above = d.noise * d.rng.random((2, ROWS))
    return F.Interval(d.f - below, np.where(d.coins(0.3), np.inf, d.f + above), mask=d.mask)


def censored(d):
    y, limit = d.noisy(d.noise), d.std * d.rng.normal()
    ends = np.minimum(y, limit), np.where(y > limit, np.inf, y)
    return F.Censored(*ends, variance=d.noise**2, mask=d.mask)


def ordinal(d):
    cutpoints = np.sort(d.std * d.rng.normal(size=4))
    return F.Ordinal(np.searchsorted(cutpoints, d.noisy(1)), cutpoints=cutpoints, mask=d.mask)


def binomial(d):
    trials = d.rng.integers(1, 2 + int(d.between(1, 1000)), ROWS)
    return F.Binomial(d.rng.binomial(trials, special.expit(d.seen)), trials=trials, mask=d.mask)


def poisson(d):
    exposure = d.between(0.01, 100)
    return F.Poisson(d.rng.poisson(exposure * np.exp(d.seen)), exposure=exposure, mask=d.mask)


def negative_binomial(d):
    shape = d.between(0.3, 30)
    y = d.rng.poisson(d.rng.gamma(shape, np.exp(d.seen) / shape))
    return F.NegativeBinomial(y, concentration=shape, mask=d.mask)


def student_t(d):
    df = d.between(1, 10)
    y = d.seen + d.noise * d.rng.standard_t(df, ROWS)
    return F.StudentT(y, df=df, scale=d.noise, mask=d.mask)


def laplace(d):
    return F.Laplace(d.rng.laplace(d.seen, d.noise), scale=d.noise, mask=d.mask)


def gamma(d):
    shape = d.between(0.5, 100)
    return F.Gamma(d.rng.gamma(shape, np.exp(d.seen) / shape), concentration=shape, mask=d.mask)


def beta(d):
    total = d.between(2, 200)
    y = d.rng.beta(total * special.expit(d.seen), total * special.expit(-d.seen))
    return F.Beta(np.clip(y, 1e-6, 1 - 1e-6), concentration=total, mask=d.mask)


def weibull(d):
    shape = d.between(0.5, 5)
    t, end = np.exp(d.seen) * d.rng.weibull(shape, ROWS), np.exp(d.std * d.rng.normal(size=ROWS))
    return F.Weibull(np.minimum(t, end), event=t < end, concentration=shape, mask=d.mask)


def log_density_of_clutter(d):
    y = np.where(d.coins(0.1), 2 * d.std * d.rng.normal(size=ROWS), d.noisy(d.noise))
    return F.LogDensity(_clutter, y, scale=d.noise, width=2 * d.std, mask=d.mask)


# Each kind with the range of the kernel's variance, in powers of ten.
KINDS = [
    *((kind, (-4, 6)) for kind in (gaussian, step, step_with_flips, interval, censored)),
    *((kind, (-4, 6)) for kind in (student_t, laplace, log_density_of_clutter)),
    *((kind, (-1, 4)) for kind in (probit, probit_with_lapses, logit, ordinal)),
    *((kind, (-1, 2)) for kind in (binomial,)),
    *((kind, (-1, 1)) for kind in (poisson, negative_binomial, gamma, beta, weibull)),
]


def problem(seed):
    """The name of the problem's kind, its prior and its factor."""
    kind, log_variances = KINDS[seed % len(KINDS)]
    draw = Draw(seed, log_variances)
    factor = kind(draw)
    return kind.__name__.replace("_", " "), draw.prior, factor


def outcome(prior, factor, schedule):
    """The run's status. It is "silent" if no error was raised, and yet the moments differ."""
    try:
        post = ep.infer(prior, factor, schedule=schedule)
    except ep.InferenceError as error:
        return error.posterior.status.name
    finite = np.isfinite([post.mean, post.variance]).all() and np.isfinite(post.log_evidence)
    return "converged" if finite and post.history.gap[-1] < 1e-4 else "silent"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=500)
    parser.add_argument("--double-loop", action="store_true", help="add a column for DoubleLoop")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    names = list(SCHEDULES)[: 2 + options.double_loop]
    tally = collections.defaultdict(lambda: {name: collections.Counter() for name in names})
    for seed in range(options.problems):
        kind, *model = problem(seed)
        for name in names:
            status = outcome(*model, SCHEDULES[name])
            tally[kind][name][status] += 1
            tally["all"][name][status] += 1

    def cell(counts):
        failures = ", ".join(
            f"{n} {status}" for status, n in counts.items() if status != "converged"
        )
        return f"{counts['converged'] / counts.total():.1%}" + (failures and f" ({failures})")

    total = tally["all"] = tally.pop("all")
    print("| factor | problems |", " | ".join(names), "|\n|", "--- | " * (len(names) + 2))
    for kind, row in tally.items():
        print("|", kind, "|", row["default"].total(), "|", " | ".join(map(cell, row.values())), "|")
    silent = any(counts["silent"] for counts in total.values())
    sys.exit(silent or total["default"]["converged"] < 0.99 * options.problems)


if __name__ == "__main__":
    main()
