"""The main functions, lowered for accelerators on whatever machine runs the tests."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ep_jax as ep

N, D = 24, 10
KEY = jax.random.key(0)


def faults(fn, *arguments):
    """What in the lowered program would be slow, inexact or refused on a GPU or a TPU."""
    exported = jax.export.export(jax.jit(fn), platforms=["cuda", "tpu"])(*arguments)
    found = set()
    for line in exported.mlir_module().splitlines():
        if re.search(r"[<x]f64>", line):
            found.add("float64")
        if re.search(r"stablehlo\.(send|recv|infeed|outfeed)\b", line):
            found.add("host transfer")
        if call := re.search(r"custom_call @(\w*(callback|lapack|blas_|cpu)\w*)", line):
            found.add(call[1])
        if re.search(r"stablehlo\.(dot|convolution)", line) and line.count("HIGHEST") < 2:
            found.add("a product at reduced precision")
    return found


def gp(X, **keywords):
    return ep.GP(ep.kernels.Matern52(jnp.ones(D)) + ep.kernels.DotProduct(), X, **keywords)


def readings(post, X):
    latent = post.predict(X[:5] + 1)
    return post.log_evidence, post.mean, post.variance, post.loo(), latent.mean, latent.variance


def inferred(prior, factor=ep.factors.Probit, **keywords):
    return lambda X, y: readings(ep.infer(prior(X), factor(y), **keywords), X)


def fitted(prior, factor=ep.factors.Probit):
    return lambda X, y: readings(ep.fit(prior(X), factor(y)), X)


def sampled(prior):
    def fn(X, y):
        post = ep.infer(prior(X), ep.factors.Probit(y))
        return post.covariance, post.sample(KEY, 2), post.sample(KEY, 2, at=X + 1)

    return fn


def differentiated(fn):
    return jax.value_and_grad(lambda X, y: sum(part.sum() for part in fn(X, y)))


def batched(fn):
    return lambda X, y: jax.vmap(fn)(jnp.stack([X, 2 * X]), jnp.stack([y, 1 - y]))


PROGRAMS = {
    "GP, vmap of grad": batched(differentiated(inferred(gp))),
    "GP, fit": fitted(gp),
    "GP, draws": sampled(gp),
    "GP, quadrature and negative sites": differentiated(
        inferred(gp, lambda y: ep.factors.StudentT(y, df=4.0, scale=0.5))
    ),
    "GP, sequential": inferred(gp, schedule=ep.schedules.Sequential(block=4)),
    "GP, ADF": differentiated(inferred(gp, schedule=ep.schedules.ADF())),
    "GP, three classes": differentiated(
        inferred(lambda X: gp(X, outputs=3), lambda y: ep.factors.Multiclass(y, classes=3))
    ),
}


@pytest.fixture
def accelerator(monkeypatch, float32):
    """Code that asks for the backend while it is traced takes an accelerator's path."""
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    jax.clear_caches()


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_fit_for_accelerators(name, accelerator):
    assert not faults(PROGRAMS[name], np.ones((N, D), np.float32), np.ones(N, np.float32))


def test_the_search_finds_what_it_looks_for():
    assert faults(lambda A: A @ A, np.eye(3)) == {"float64", "a product at reduced precision"}
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        faults(lambda x: jax.debug.callback(print, x), np.float32(1))
