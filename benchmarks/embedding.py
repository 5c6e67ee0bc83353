"""NUTS on a GP's hyperparameters: with f integrated out by EP, and on the whole model.

Both run in float64 with NumPyro's defaults, each at its best number of BLAS threads. The time is
that of sampling alone, after warm-up and compilation, and the ESS is the worse hyperparameter's.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size

import ep_jax as ep
from benchmarks.data import observations
from benchmarks.harness import at_best_threads, measure
from ep_jax.numpyro import NUTS, marginalize

NAMES = ("lengthscale", "variance")
LIKELIHOODS = {
    "Probit": lambda f, y: jax.scipy.special.log_ndtr((2.0 * y - 1) * f),
    "Poisson": lambda f, y: y * f - jnp.exp(f),
}


def _hyperparameters():
    return [numpyro.sample(name, dist.LogNormal(1.0, 1.0)) for name in NAMES]


def marginal(factor, X, y, tol=None):
    def model():
        prior = ep.GP(ep.kernels.RBF(*_hyperparameters()), X)
        marginalize("f", prior, getattr(ep.factors, factor)(y), tol=tol)

    return NUTS(model)


def whole(factor, X, y):
    """Non-centred, with the distances computed once."""
    squares = ((X[:, None] - X) ** 2).sum(axis=-1)

    def model():
        lengthscale, variance = _hyperparameters()
        correlation = jnp.exp(-squares / (2 * lengthscale**2)) + 1e-8 * jnp.eye(len(X))
        white = numpyro.sample("white", dist.Normal().expand([len(X)]))
        f = jnp.sqrt(variance) * (jnp.linalg.cholesky(correlation) @ white)
        numpyro.factor("y", LIKELIHOODS[factor](f, y).sum())

    return numpyro.infer.NUTS(model)


SAMPLERS = {
    "whole model": whole,
    "marginalize": marginal,
    "marginalize, tol=0.01": functools.partial(marginal, tol=0.01),
}


def chain(sampler, factor, size, warmup, draws):
    """A workload. Each call adds `draws` to one chain, and returns all of it."""
    jax.config.update("jax_enable_x64", True)
    kernel = SAMPLERS[sampler](factor, *observations(factor, size))
    state, parts = kernel.init(jax.random.key(0), warmup), []

    def step(state, _):
        state = kernel.sample(state, (), {})
        sites = kernel.postprocess_fn((), {})(state.z)
        logs = jnp.log(jnp.stack([sites[name] for name in NAMES]))
        return state, sites | {"logs": logs, "steps": state.num_steps, "diverging": state.diverging}

    # This is `MCMC.run`'s loop, which would be compiled again in every call.
    run = jax.jit(lambda state: jax.lax.scan(step, state, length=draws))
    while state.i < warmup:
        state = run(state)[0]

    def work():
        nonlocal state
        state, records = jax.block_until_ready(run(state))
        parts.append({name: records[name] for name in ("logs", "steps", "diverging")})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    return work


def report(sampler, run, draws):
    logs = np.array(run.outputs["logs"])
    ess = effective_sample_size(logs[None])
    rate = ess.min() / len(logs) * draws / run.warm
    errors = logs.std(axis=0) / np.sqrt(ess)
    means = [f"{m:.3f} ± {e:.3f}" for m, e in zip(logs.mean(axis=0), errors, strict=True)]
    print(
        f"{sampler}, {run.threads} threads: {rate:.2f} effective samples a second; "
        f"ESS {ess.min():.0f} of {len(logs)} draws at {1000 * run.warm / draws:.1f} ms and "
        f"{np.mean(run.outputs['steps']):.1f} steps; "
        f"{sum(run.outputs['diverging'])} divergences\n"
        f"  mean logs of {' and '.join(NAMES)}: {' and '.join(means)}; "
        f"their standard deviations: {logs.std(axis=0).round(3)}",
        flush=True,
    )
    return rate, logs.mean(axis=0), errors


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embedding", description=__doc__)
    parser.add_argument("--factor", choices=LIKELIHOODS, default="Probit")
    parser.add_argument("--size", type=int, default=200)
    parser.add_argument("--warmup", type=int, default=500)
    parser.add_argument("--draws", type=int, default=500, help="in each of four or more calls")
    parser.add_argument("--threads", type=int, help="try only this number")
    settings = vars(parser.parse_args())
    timed = measure if settings["threads"] else at_best_threads
    settings = {name: value for name, value in settings.items() if value is not None}
    theirs = None
    for name in SAMPLERS:
        ours = report(name, timed("embedding.chain", sampler=name, **settings), settings["draws"])
        theirs = theirs or ours
        if ours is not theirs:
            apart = (np.abs(ours[1] - theirs[1]) / np.hypot(ours[2], theirs[2])).max()
            print(
                f"  speed-up {ours[0] / theirs[0]:.1f}×; means within {apart:.1f} standard errors"
            )


if __name__ == "__main__":
    main()
