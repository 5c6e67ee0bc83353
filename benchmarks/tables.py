"""Each function yields the rows of one table, as dicts. To add a table, add it to `TABLES`."""

import numpy as np

from benchmarks.harness import at_best_threads, measure

USUAL = {"lengthscale": 2.0, "variance": 4.0}
SIZES = [200, 500, 1000, 2000]


def _time(seconds):
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def _times(slower, faster):
    return f"{slower / faster:.1f}×"


def _against_gpy(gpy, **problem):
    ours = measure("workloads.infer", **problem)
    theirs = at_best_threads("peers.gpy_infer", python=gpy(), **problem)
    difference = abs(ours.outputs["log_evidence"] - theirs.outputs["log_evidence"])
    return ours, {
        "sweeps": ours.outputs["sweeps"],
        "ep_jax": _time(ours.warm),
        "GPy (threads)": f"{_time(theirs.warm)} ({theirs.threads})",
        "speed-up": _times(theirs.warm, ours.warm),
        "log evidence differs by": f"{difference:.0e}",
    }


def infer(gpy):
    """Eager `infer` against GPy's EP and scikit-learn's Laplace approximation"""
    for n in SIZES:
        ours, row = _against_gpy(gpy, data=n, **USUAL)
        laplace = at_best_threads("peers.sklearn_laplace", data=n, **USUAL)
        yield {
            "N": n,
            **row,
            "scikit-learn": _time(laplace.warm),
            "over scikit-learn": _times(laplace.warm, ours.warm),
        }


def kernels(gpy):
    """Other kernel settings"""
    settings = [(700, 0.3, 1), (700, 3, 1e4), (700, 10, 100), (700, 0.7, 1e6)]
    settings += [("breast cancer", *s) for s in [(13, 250), (3, 1e4), (100, 1e6)]]
    for data, lengthscale, variance in settings:
        row = _against_gpy(gpy, data=data, lengthscale=lengthscale, variance=variance)[1]
        yield {"data": data, "lengthscale": lengthscale, "variance": f"{variance:g}", **row}


def gradient(gpy):
    """Value and gradient of the evidence, beside `infer` called in the same way"""
    for n in SIZES:
        row = {"N": n}
        for name, jit in ("jit", True), ("eager", False):
            plain = measure("workloads.infer", data=n, jit=jit, **USUAL)
            both = measure("workloads.gradient", data=n, jit=jit, **USUAL)
            row |= {f"{name} `infer`": _time(plain.warm), f"{name} gradient": _time(both.warm)}
            row[f"{name} ratio"] = f"{both.warm / plain.warm:.2f}"
        yield row


def fit(gpy):
    """`fit` on breast cancer from lengthscale 5 and variance 4"""
    for count, lengthscale in (1, 5.0), (30, [5.0] * 30):
        problem = {"data": "breast cancer", "lengthscale": lengthscale, "variance": 4.0}
        ours = measure("workloads.fit", **problem)
        theirs = at_best_threads("peers.gpy_fit", python=gpy(), seconds=60, **problem)
        over = "" if theirs.outputs["finished"] else "over "
        yield {
            "lengthscales": count,
            "ep_jax": _time(ours.warm),
            "with compilation": _time(ours.first),
            "GPy (threads)": f"{over}{_time(theirs.warm)} ({theirs.threads})",
            "speed-up": over + _times(theirs.warm, ours.warm),
            "with compilation counted": over + _times(theirs.warm, ours.first),
            "log evidence": f"{ours.outputs['log_evidence']:.5f}",
            "GPy's": f"{theirs.outputs['log_evidence']:.5f}",
        }


def first_call(gpy):
    """First call of eager `infer`, beside that of a jitted exact GP regression"""
    for n in SIZES:
        ours = measure("workloads.infer", data=n, **USUAL).first
        exact = measure("workloads.exact_regression", data=n, **USUAL).first
        yield {
            "N": n,
            "`infer`": _time(ours),
            "regression": _time(exact),
            "ratio": _times(ours, exact),
        }


def interfaces(gpy):
    """Other ways to call it. The error is that of the log evidence, against the default's"""
    runs = [
        ("eager", 500, "infer", {}),
        ("`jit`", 500, "infer", {"jit": True}),
        ("float32", 500, "infer", {"dtype": "float32"}),
        ("`Parallel()`", 500, "infer", {"schedule": "Parallel"}),
        ("`Sequential()`", 500, "infer", {"schedule": "Sequential"}),
        ("`ADF()`", 500, "infer", {"schedule": "ADF"}),
        ("`jit` of `value_and_grad`", 500, "gradient", {}),
        ("`jit` of `vmap`, 8 problems", 500, "batch", {"size": 8}),
        ("eager", 50, "infer", {}),
        ("`jit` of `vmap`, 256 problems", 50, "batch", {"size": 256}),
    ]
    references = {}
    for name, n, workload, options in runs:
        run = measure(f"workloads.{workload}", data=n, **USUAL, **options)
        value = run.outputs["log_evidence"]
        yield {
            "call": name,
            "N": n,
            "first": _time(run.first),
            "warm": _time(run.warm),
            "sweeps": run.outputs["sweeps"],
            "error": f"{abs(value - references.setdefault(n, value)):.0e}",
        }


def likelihoods(gpy):
    """Eager `infer` at N = 1000 with other factors, beside `Probit`"""
    probit = None
    for factor in ["Probit", "Logit", "Poisson", "StudentT"]:
        run = measure("workloads.likelihood", data=1000, factor=factor, **USUAL)
        probit = probit or run.warm
        yield {
            "factor": factor,
            "sweeps": run.outputs["sweeps"],
            "first": _time(run.first),
            "warm": _time(run.warm),
            "over Probit": f"{run.warm / probit:.2f}",
        }


def quadrature(gpy):
    """Poisson moments on 10⁶ ordinary cavities, beside a bare 24-node rule centred on the mode"""
    bare = measure("workloads.bare_poisson_moments", sites=10**6)
    for name, jit in ("eager", False), ("`jit`", True):
        run = measure("workloads.poisson_moments", sites=10**6, jit=jit)
        difference = np.abs(np.subtract(run.outputs["mean"], bare.outputs["mean"])).max()
        yield {
            "call": name,
            "`ep.tilt`": _time(run.warm),
            "bare rule": _time(bare.warm),
            "ratio": f"{run.warm / bare.warm:.2f}",
            "means differ by": f"{difference:.0e}",
        }


def memory(gpy):
    """Peak memory that the first call adds, the compiler's included"""
    for name, n, workload, options in [
        ("`infer`", 5000, "infer", {}),
        ("value and gradient", 5000, "gradient", {}),
        ("`predict` at 10⁶ points", 500, "predict", {"points": 10**6}),
    ]:
        run = measure(f"workloads.{workload}", data=n, **USUAL, **options)
        matrices = f"{run.peak / (8 * n * n):.1f}" if n == 5000 else ""
        yield {
            "work": name,
            "N": n,
            "warm": _time(run.warm),
            "peak": f"{run.peak / 1e6:.0f} MB",
            "N × N matrices": matrices,
        }


TABLES = {
    t.__name__: t
    for t in [
        infer,
        kernels,
        gradient,
        fit,
        first_call,
        likelihoods,
        quadrature,
        interfaces,
        memory,
    ]
}
