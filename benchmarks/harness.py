"""Time one piece of work in a process of its own, under any Python environment.

A workload is a function in this package that takes JSON keywords, does its set-up, and returns the
work: a function of no arguments. The work returns a dict of arrays, which it must have waited for.
This file imports nothing beyond NumPy, so that peers can use it from their own environments.
"""

import dataclasses
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
# Warm calls are repeated for about this many seconds, and at least three times.
_BUDGET = 3.0
# Work that takes longer than this, and compiles nothing, is timed once.
_SLOW = 20.0


@dataclasses.dataclass
class Measurement:
    """Seconds for the first call and the median warm call, and bytes added at the peak."""

    first: float
    warm: float
    peak: int
    outputs: dict
    threads: int | None = None


def measure(workload, *, python=sys.executable, threads=None, **keywords):
    """Run `workload`, named as "module.function", in a fresh process."""
    environment = dict(os.environ)
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    if threads is not None:
        environment |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads))
    command = [str(python), "-m", "benchmarks.harness", workload, json.dumps(keywords)]
    run = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True)
    return Measurement(**json.loads(run.stdout.splitlines()[-1]), threads=threads)


def at_best_threads(workload, **keywords):
    """The fastest of one thread, and doubled counts up to all of them."""
    cores = os.cpu_count() or 1
    counts = sorted({cores, *(2**k for k in range(cores.bit_length()))})
    return min((measure(workload, threads=n, **keywords) for n in counts), key=lambda m: m.warm)


def print_table(title, rows):
    """Dicts as a Markdown table, each row as soon as it is known."""
    print(f"\n### {title}\n")
    for index, row in enumerate(rows):
        for cells in [row.values()] if index else [row, ["---"] * len(row), row.values()]:
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def _peak_bytes():
    jax = sys.modules.get("jax")
    on_device = jax and jax.devices()[0].memory_stats()
    if on_device:
        return on_device["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _timed(work):
    start = time.perf_counter()
    outputs = work()
    return time.perf_counter() - start, outputs


def time_calls(work, budget=_BUDGET):
    """Time `work` in this process, whose earlier peak of memory may hide that of the work."""
    before = _peak_bytes()
    first, outputs = _timed(work)
    peak = _peak_bytes() - before
    times = [first] if first > _SLOW and "jax" not in sys.modules else []
    while times != [first] and (len(times) < 3 or sum(times) < budget):
        seconds, outputs = _timed(work)
        times.append(seconds)
    return Measurement(first, statistics.median(times), peak, outputs)


def _run_here(workload, keywords):
    module, name = workload.split(".")
    work = getattr(importlib.import_module(f"benchmarks.{module}"), name)(**json.loads(keywords))
    run = time_calls(work)
    outputs = {name: np.asarray(value).tolist() for name, value in run.outputs.items()}
    print(json.dumps({"first": run.first, "warm": run.warm, "peak": run.peak, "outputs": outputs}))


if __name__ == "__main__":
    _run_here(*sys.argv[1:])
