"""Many small problems under `vmap` and `ep.batch`, against loops over GPy and statsmodels.

Run it as `python -m benchmarks.batches`. Peers import their own libraries, as GPy lives in another
environment, and so the workloads of ep_jax do too.
"""

import argparse

import numpy as np

from benchmarks.data import observations
from benchmarks.harness import at_best_threads, measure, print_table

# A loop costs the same for each problem, so a peer is timed on this many.
_PEERS_SHARE = 60


def _problems(count, n, columns=None, factor="Probit"):
    """Data for a GP, or with `columns` for a probit regression."""
    if columns is None:
        sets = [observations(factor, n, seed) for seed in range(count)]
        return tuple(1.0 * np.stack(part) for part in zip(*sets, strict=True))
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(count, n, columns)), rng.normal(size=(count, columns, 1))
    return X, 1.0 * ((X @ weights)[..., 0] / columns**0.5 + rng.normal(size=(count, n)) > 0)


def _jax():
    import jax

    import ep_jax as ep

    jax.config.update("jax_enable_x64", True)
    return jax, ep


def ours(count, n, columns=None, factor="Probit", task="infer", through="vmap"):
    (jax, ep), data = _jax(), _problems(count, n, columns, factor)

    def solve(X, y, variance=4.0):
        prior = ep.Linear(X) if columns else ep.GP(ep.kernels.RBF(2.0, variance), X)
        post = (ep.fit if task == "fit" else ep.infer)(prior, getattr(ep.factors, factor)(y))
        return post.log_evidence, (post.mean, post.variance)

    def one(X, y):
        if task == "gradient":
            return jax.value_and_grad(solve, 2, has_aux=True)(X, y, 4.0)
        return solve(X, y)

    run = jax.jit(jax.vmap(one)) if through == "vmap" else lambda *data: ep.batch(one, *data)

    def work():
        log_evidence, mean, *_ = jax.tree.leaves(jax.device_get(run(*data)))
        assert np.isfinite(log_evidence).all()
        return {"log_evidence": log_evidence[:_PEERS_SHARE], "mean": mean[:_PEERS_SHARE]}

    return work


def slow(count, n, slowed):
    """Parallel sweeps, of which the first `slowed` problems take far too short ones."""
    (jax, ep), data = _jax(), _problems(count, n)
    step_sizes = np.where(np.arange(count) < slowed, 0.02, 0.9)

    @jax.jit
    @jax.vmap
    def run(X, y, step_size):
        prior, schedule = ep.GP(ep.kernels.RBF(2.0, 4.0), X), ep.schedules.Parallel(step_size)
        return ep.infer(prior, ep.factors.Probit(y), schedule=schedule).sweeps

    return lambda: {"sweeps": np.asarray(run(*data, step_sizes))}


def gpy(count, n):
    import GPy

    def evidence(X, y):
        method = GPy.inference.latent_function_inference.EP(parallel_updates=True)
        return method.inference(GPy.kern.RBF(5, 4.0, 2.0), X, GPy.likelihoods.Bernoulli(), y)[1]

    X, y = (part[:_PEERS_SHARE] for part in _problems(count, n))
    return lambda: {"log_evidence": list(map(evidence, X, y[..., None]))}


def statsmodels(count, n, columns):
    from statsmodels.api import Probit

    X, y = (part[:_PEERS_SHARE] for part in _problems(count, n, columns))
    return lambda: {
        "mean": [
            Probit(*own, check_rank=False).fit(disp=False).params for own in zip(y, X, strict=True)
        ]
    }


def peers():
    """Against a loop over a peer"""
    from benchmarks.__main__ import gpy_python

    for shape in (1000, 64), (1000, 20), (200, 150), (2000, 100, 8), (500, 400, 15):
        problem = dict(zip(("count", "n", "columns"), shape, strict=False))
        if "columns" in problem:
            name, shared = "statsmodels", "mean"
            theirs = at_best_threads("batches.statsmodels", **problem)
        else:
            name, shared = "GPy", "log_evidence"
            theirs = at_best_threads("batches.gpy", python=gpy_python(), **problem)
        loop = theirs.warm * shape[0] / _PEERS_SHARE
        row = {"problems": f"{shape[0]} of {' × '.join(map(str, shape[1:]))}"}
        row["peer"] = f"{name} {loop:.3g} s"
        for through in "vmap", "batch":
            run = measure("batches.ours", through=through, **problem)
            row[through] = f"{run.warm * 1000:.0f} ms ({loop / run.warm:.1f}×)"
        difference = np.abs(np.subtract(run.outputs[shared], theirs.outputs[shared]))
        yield row | {"median difference": f"{np.median(difference):.0e} in the {shared}"}


def tasks():
    """Other work on GPs of 50 points, under `vmap`"""
    for task, factor in [
        ("infer", "Poisson"),
        *((t, "Probit") for t in ("infer", "gradient", "fit")),
    ]:
        count = 32 if task == "fit" else 256
        run = measure("batches.ours", count=count, n=50, task=task, factor=factor)
        times = {
            "a problem": f"{run.warm / count * 1000:.2g} ms",
            "first call": f"{run.first:.1f} s",
        }
        yield {"task": task, "factor": factor, "problems": count, **times}


def stragglers():
    """One slow problem among 1000 GPs"""
    for n in 12, 64:
        even, mixed = (measure("batches.slow", count=1000, n=n, slowed=k) for k in (0, 1))
        usual, most = np.median(even.outputs["sweeps"]), max(mixed.outputs["sweeps"])
        times = {
            "without it": f"{even.warm * 1000:.0f} ms",
            "with it": f"{mixed.warm * 1000:.0f} ms",
        }
        yield {"N": n, "usual sweeps": int(usual), "its sweeps": most, **times}


def main():
    tables = {table.__name__: table for table in (peers, tasks, stragglers)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batches")
    parser.add_argument("table", nargs="?", choices=tables, help="by default all")
    chosen = parser.parse_args().table
    for table in [tables[chosen]] if chosen else tables.values():
        print_table(table.__doc__, table())


if __name__ == "__main__":
    main()
