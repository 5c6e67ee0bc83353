"""Reproduce published EP results: python -m benchmarks.published DATA_FOLDER

docs/benchmarks.md lists the files that the folder must hold, and their sources.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import ep_jax as ep


class Figure(NamedTuple):
    """One number or array beside its reference, which is known to within `tolerance`."""

    name: str
    found: object
    reference: object
    tolerance: float

    @property
    def difference(self):
        return float(np.abs(np.asarray(self.found) - self.reference).max())

    @property
    def agrees(self):
        return self.difference <= self.tolerance

    def __str__(self):
        values = f"differs by at most {self.difference:.1e}"
        if np.size(self.reference) <= 3:
            values = f"{np.round(np.asarray(self.found), 5)} against {self.reference}"
        return f"{'ok' if self.agrees else 'WRONG':6}{self.name:50}{values}"


def _table(path):
    return np.loadtxt(path, delimiter=",", skiprows=1)


def _split(path):
    table = _table(path)
    return table[:, :-1], table[:, -1]


def _test_scores(post, X, y):
    """The number of errors, and the mean log probability of the true label."""
    scores = ep.factors.Probit(y).log_predictive(post.predict(X))
    return (scores < np.log(0.5)).sum(), scores.mean()


def _gpstuff_log_prior(kernel):
    """Student-t lengthscales and a flat standard deviation, with the Jacobians of their logs."""
    on_scales = jax.scipy.stats.t.logpdf(kernel.lengthscale, 4) + jnp.log(kernel.lengthscale)
    return on_scales.sum() + jnp.log(kernel.variance) / 2 - np.log(2)


def usps(folder):
    """Threes against fives: Rasmussen and Williams (2006), section 3.7.3, and GPML's demo."""
    (X, y), test = _split(folder / "usps35_train.csv"), _split(folder / "usps35_test.csv")

    def model(log_lengthscale, log_std):
        kernel = ep.kernels.RBF(np.exp(log_lengthscale), np.exp(2 * log_std))
        return ep.GP(kernel, X), ep.factors.Probit(y)

    for logs, evidence, errors, bits in [
        ((3, 0), -222.355, 35, 0.716),
        ((2.55, 3.96), -90.227, 19, 0.891),
        ((2.6, 4.1), -90.283, 21, 0.890),
    ]:
        post = ep.infer(*model(*logs))
        wrong, score = _test_scores(post, *test)
        yield Figure(f"USPS at {logs}: log evidence", post.log_evidence, evidence, 5e-4)
        yield Figure(f"USPS at {logs}: test errors", wrong, errors, 0)
        yield Figure(f"USPS at {logs}: information in bits", 1 + score / np.log(2), bits, 5e-4)
    yield Figure(
        "USPS fitted from (3, 0): log evidence", ep.fit(*model(3, 0)).log_evidence, -90, 0.5
    )


def ripley(folder):
    """Ripley's synthetic data, as in GPstuff's classification and leave-one-out demos."""
    (X, y), test = _split(folder / "ripley_train.csv"), _split(folder / "ripley_test.csv")
    grid = _table(folder / "reference" / "gpstuff_ripley_grid.csv")
    loo = _table(folder / "reference" / "gpstuff_ripley_loo.csv")
    logs, factor = np.array([-0.7237, 0.0613, 3.2607]), ep.factors.Probit(y)

    post = ep.infer(ep.GP(ep.kernels.RBF(np.exp(logs[:2]), np.exp(logs[2])), X), factor)
    latent, (wrong, score) = post.predict(grid[:, :2]), _test_scores(post, *test)
    yield Figure("Ripley: log evidence", post.log_evidence, -79.296, 5e-4)
    yield Figure("Ripley: sum of leave-one-out scores", post.loo().sum(), -68.3168, 2e-3)
    yield Figure("Ripley: moments on the grid", [latent.mean, latent.variance], grid.T[2:4], 2e-3)
    left_out = [post.cavities.mean, post.cavities.variance, post.loo()]
    yield Figure("Ripley: leave-one-out moments and scores", left_out, loo.T[1:], 2e-3)
    yield Figure("Ripley: test errors", wrong, 93, 0)
    yield Figure("Ripley: mean test score", score, -0.2268, 5e-5)

    def log_prior(prior, factor):
        return _gpstuff_log_prior(prior.kernel)

    objective = post.log_evidence + log_prior(post.prior, factor)
    yield Figure("Ripley: MAP objective", objective, -81.748, 5e-4)
    # GPstuff's search stops a little short of the maximum, so a fit must end just above it.
    fitted = ep.fit(ep.GP(ep.kernels.RBF([1, 1]), X), factor, log_prior=log_prior)
    yield Figure(
        "Ripley: gain of a MAP fit over GPstuff's", fitted.fit.objective - objective, 0.01, 0.01
    )


def neal(folder):
    """Student-t regression on Neal's outliers, as in GPstuff's robust regression demo."""
    x, y = _table(folder / "reference" / "neal_outliers.csv")[:100].T
    grid = _table(folder / "reference" / "gpstuff_neal_student_t.csv")
    lengthscale, variance, scale = np.exp([0.0321, 1.0871, -4.6357 / 2])

    def model(lengthscale, variance, scale):
        kernel = ep.kernels.RBF(lengthscale, variance) + ep.kernels.White(variance=1e-4)
        return ep.GP(kernel, x), ep.factors.StudentT(y, df=4.0, scale=scale)

    post = ep.infer(*model(lengthscale, variance, scale))
    latent = post.predict(grid[:, 0])
    yield Figure("Neal: log evidence", post.log_evidence, 16.8685, 1e-4)
    yield Figure("Neal: negative sites", (post.sites.precision < 0).sum(), 11, 0)
    yield Figure("Neal: means on the grid", latent.mean, grid[:, 1], 2e-5)
    yield Figure(
        "Neal: variances on the grid, as ratios", latent.variance / grid[:, 2], [1] * 541, 1e-4
    )

    def log_prior(prior, factor):
        return _gpstuff_log_prior(prior.kernel.left)

    objective = post.log_evidence + log_prior(post.prior, post.factor)
    yield Figure("Neal: MAP objective", objective, 15.1794, 1e-4)
    fitted = ep.fit(
        *model(1.0, 1.0, 0.5),
        log_prior=log_prior,
        fixed=lambda prior, factor: (prior.kernel.right, factor.df),
    )
    # Here too GPstuff's search stops a little short of the maximum.
    gain = fitted.fit.objective - objective
    yield Figure("Neal: gain of a MAP fit over GPstuff's", gain, 0.01, 0.01)
    yield Figure("Neal: scale after that fit", fitted.factor.scale, 0.0985, 1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    jax.config.update("jax_enable_x64", True)
    figures = [*usps(folder), *ripley(folder), *neal(folder)]
    print(*figures, sep="\n")
    sys.exit(not all(figure.agrees for figure in figures))


if __name__ == "__main__":
    main()
