"""Check and time ep_jax on the device that JAX finds. The exit status is 1 if any check fails.

Each case is timed, and what the timed call returned is compared with NumPy's answer in float64.
"""

import argparse
import functools
import os
import platform
import sys
import time
import traceback
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import ep_jax as ep
from benchmarks import reference
from benchmarks.data import classification, observations
from benchmarks.harness import time_calls

KERNEL = (2.0, 4.0)
# Errors are in standard deviations for a mean, and relative for a variance or the evidence.
LIMITS = {"float32": 1e-3, "float64": 1e-5}
# No case is begun after this many seconds.
DEADLINE = 420


def error_of(found, exact):
    """The largest among the moments and the evidence."""
    mean, variance, *log_evidence = found
    errors = [np.abs(mean - exact.mean) / np.sqrt(exact.variance), variance / exact.variance - 1]
    errors += [value / exact.log_evidence - 1 for value in log_evidence]
    return np.max([np.abs(error).max() for error in errors])


def summary(post):
    return post.mean, post.variance, post.log_evidence


def classifier(X, y, kernel=KERNEL):
    return ep.GP(ep.kernels.RBF(*kernel), X), ep.factors.Probit(y)


def regressions(seed, *shape):
    """Designs of that shape, with probit labels."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=shape)
    f = X @ rng.normal(size=shape[-1]) / np.sqrt(shape[-1])
    return X, 1.0 * (f + rng.normal(size=f.shape) > 0)


@functools.cache
def exact_classifier(n):
    return reference.gp(*classification(n), *KERNEL)


# A case returns a function for `jit`, its arguments, and a function from its result to the error.


def gp_infer(n):
    """GP, probit, N = {}"""
    exact = exact_classifier(n)
    return (
        lambda X, y: summary(ep.infer(*classifier(X, y))),
        classification(n),
        lambda found: error_of(found, exact),
    )


def gp_gradient(n):
    """the evidence's gradient, N = {}"""
    exact = exact_classifier(n).gradient()
    return (
        jax.grad(lambda logs, X, y: ep.infer(*classifier(X, y, jnp.exp(logs))).log_evidence),
        (np.log(KERNEL), *classification(n)),
        lambda found: np.abs(found - exact).max() / np.abs(exact).max(),
    )


def gp_predict(n, count):
    """infer and predict, N = {}, at {} points"""
    X_new = classification(count, seed=1)[0]
    mean, variance = exact_classifier(n).predict(X_new[::50])
    return (
        lambda X, y, X_new: ep.infer(*classifier(X, y)).predict(X_new),
        (*classification(n), X_new),
        lambda found: error_of(
            (found.mean[::50], found.variance[::50]), SimpleNamespace(mean=mean, variance=variance)
        ),
    )


def gp_fit(n):
    """fit, N = {}"""
    data = classification(n)

    def run(X, y):
        post = ep.fit(*classifier(X, y))
        return summary(post), post.prior.kernel

    def error(found):
        exact = reference.gp(*data, float(found[1].lengthscale), float(found[1].variance))
        slope = np.abs(exact.gradient() / exact.log_evidence).max()
        return np.maximum(error_of(found[0], exact), slope)

    return run, data, error


def gp_quadrature(n):
    """GP, Poisson by quadrature, N = {}"""
    data = observations("Poisson", n)
    exact = reference.gp(*data, 2.0, 1.0, reference.poisson)
    return (
        lambda X, y: summary(ep.infer(ep.GP(ep.kernels.RBF(2.0), X), ep.factors.Poisson(y))),
        data,
        lambda found: error_of(found, exact),
    )


def _batch(model, Xs, ys, solve):
    """The second member's data are spoilt, which must give NaN there and nowhere else."""
    exact = {i: solve(Xs[i], ys[i]) for i in range(0, len(Xs), len(Xs) // 10)}
    Xs[1, 0] = np.nan

    def error(found):
        if list(np.flatnonzero(np.isnan(found[2]))) != [1]:
            return np.inf
        return np.max([error_of([x[i] for x in found], own) for i, own in exact.items()])

    return jax.vmap(lambda X, y: summary(ep.infer(*model(X, y)))), (Xs, ys), error


def gp_batch(count, n):
    """vmap over {} GPs, N = {}"""
    sets = [classification(n, seed) for seed in range(count)]
    Xs, ys = map(np.stack, zip(*sets, strict=True))
    return _batch(classifier, Xs, ys, lambda X, y: reference.gp(X, y, *KERNEL))


def linear_batch(*shape):
    """vmap over {} probit regressions, {} × {}"""
    data = regressions(0, *shape)
    return _batch(lambda X, y: (ep.Linear(X), ep.factors.Probit(y)), *data, reference.linear)


def linear(*shape):
    """Linear, probit, {} × {}"""
    data = regressions(0, *shape)
    exact = reference.linear(*data)
    return (
        lambda X, y: summary(ep.infer(ep.Linear(X), ep.factors.Probit(y))),
        data,
        lambda found: error_of(found, exact),
    )


def structured(structure, n, d):
    """Linear, {}, the means under normal noise, {} × {}"""
    X, y = regressions(0, n, d)
    covariance = np.linalg.inv(np.eye(d) + X.T @ X)
    # With normal noise the means are exact under every structure.
    mean, std = covariance @ (y @ X), np.sqrt(np.diag(covariance))

    def run(X, y):
        prior = ep.Linear(X, groups=np.arange(d) // 10, structure=structure)
        return ep.infer(prior, ep.factors.Gaussian(y)).mean

    return run, (X, y), lambda found: np.abs((found - mean) / std).max()


def stream(n, size):
    """ADF, {} sparse rows of 20 entries, {} weights"""
    rng, width = np.random.default_rng(0), size // 20
    indices = rng.integers(width, size=(n, 20)) + width * np.arange(20)
    values = rng.normal(size=(n, 20)) / 4
    y = 1.0 * ((rng.normal(size=size)[indices] * values).sum(axis=1) + rng.normal(size=n) > 0)
    exact = reference.filtered(indices, values, y, size)

    def run(values, y):
        prior = ep.Linear(ep.Rows(indices, values, size=size), structure="diagonal")
        return summary(ep.infer(prior, ep.factors.Probit(y), schedule=ep.schedules.ADF()))

    return run, (values, y), lambda found: error_of(found, exact)


def cases(n):
    """For dense problems of `n` points, and the others in proportion."""
    return [
        (gp_infer, n),
        (gp_gradient, n),
        (gp_predict, n, 5 * n),
        (gp_batch, n // 2, 64),
        (linear, 50 * n, 50),
        (linear_batch, n, 100, 8),
        (gp_fit, n // 4),
        (gp_quadrature, n // 2),
        (stream, 25 * n, 32 * n),
        *((structured, form, 5 * n, 200) for form in ("diagonal", "block", ep.LowRank(5))),
    ]


def measured(fn, arguments, error, dtype):
    """The times of the first and the warm call, with the data on the device, and the error."""
    with jax.enable_x64(dtype == "float64"):
        run, arrays = jax.jit(fn), jax.device_put([np.asarray(x, dtype) for x in arguments])
        timing = time_calls(lambda: jax.block_until_ready(run(*arrays)), budget=0.5)
    return timing.first, timing.warm, float(error(jax.device_get(timing.outputs)))


def passes(name, prepared, dtype, deadline):
    """Print one row. A case that raises has failed, and the others still run."""
    cells, passed = "| | not run: out of time", False
    if time.monotonic() < deadline:
        try:
            first, warm, error = measured(*prepared(), dtype)
            passed = error <= LIMITS[dtype]
            cells = f"{first:.1f} s | {1000 * warm:.4g} ms | {error:.0e}"
        except Exception as problem:
            traceback.print_exc()
            cells = f"| | {type(problem).__name__}"
    print(f"| {name} | {dtype} | {cells} | {'ok' if passed else 'FAILED'} |", flush=True)
    return passed


def main(argv=None):
    start, device = time.monotonic(), jax.devices()[0]
    dtypes = ["float32"] if device.platform == "tpu" else list(LIMITS)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--size", type=int, default=2000, help="the dense problems' N")
    parser.add_argument("--dtypes", nargs="+", choices=LIMITS, default=dtypes)
    names = sorted({case.__name__ for case, *_ in cases(1)})
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    given = parser.parse_args(argv)
    if given.size < 40:
        parser.error("--size must be at least 40")

    print(f"{device.device_kind} ({device.platform}); JAX {jax.__version__}; ", end="")
    print(f"host with {os.cpu_count()} {platform.machine()} cores\n")
    print("| case | dtype | first call | warm call | error | |\n" + "| --- " * 6 + "|")
    results = []
    for case, *sizes in cases(given.size):
        if case.__name__ in given.only:
            name = case.__doc__.format(*sizes)
            prepared = functools.cache(functools.partial(case, *sizes))
            results += [passes(name, prepared, dtype, start + DEADLINE) for dtype in given.dtypes]
    print(f"\n{sum(results)} of {len(results)} checks passed in {time.monotonic() - start:.0f} s")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
