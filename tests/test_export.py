"""The main functions, lowered for accelerators on whatever machine runs the tests."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest

import ep_jax as ep
from ep_jax import trees
from ep_jax.linalg import matmul
from ep_jax.numpyro import NUTS, marginalize

N, D = 24, 10
KEY = jax.random.key(0)


def faults(fn, *arguments, platforms=("cuda", "tpu")):
    """What in the lowered program would be slow, inexact or refused on a GPU or a TPU."""
    exported = jax.export.export(jax.jit(fn), platforms=platforms)(*arguments)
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
    return post.log_evidence, post.mean, post.variance, latent.mean, latent.variance


def inferred(prior, factor=ep.factors.Probit, **keywords):
    return lambda X, y: readings(ep.infer(prior(X), factor(y), **keywords), X)


def fitted(prior, factor=ep.factors.Probit):
    return lambda X, y: readings(ep.fit(prior(X), factor(y)), X)


def sampled(prior):
    def fn(X, y):
        post = ep.infer(prior(X), ep.factors.Probit(y))
        return post.covariance, post.loo(), post.sample(KEY, 2), post.sample(KEY, 2, at=X + 1)

    return fn


def differentiated(fn):
    return jax.value_and_grad(lambda X, y: sum(part.sum() for part in fn(X, y)))


def evidence_gradient(prior, factor=ep.factors.Probit):
    return differentiated(lambda X, y: [ep.infer(prior(X), factor(y)).log_evidence])


def batched(fn):
    return lambda X, y: jax.vmap(fn)(jnp.stack([X, 2 * X]), jnp.stack([y, 1 - y]))


def linear(**keywords):
    return lambda X: ep.Linear(X, groups=[0] * 4 + [1] * (D - 4), **keywords)


def sparse(**keywords):
    columns = np.arange(3 * N).reshape(N, 3) % D

    def fn(X, y):
        rows = ep.Rows(columns, X[:, :3], size=D)
        prior = ep.Linear(rows, structure="diagonal")
        post = ep.infer(prior, ep.factors.Probit(y), **keywords)
        return post.log_evidence, post.mean, post.predict(rows).variance

    return fn


class Bilinear(ep.kernels.Kernel):
    def evaluate(self, x1, x2):
        return x1 @ x2


def users_own(X, y):
    priors = [ep.GP(Bilinear(), X, mean=m) for m in (eqx.nn.Linear(D, 1, key=KEY), lambda x: x @ x)]
    return [ep.infer(prior, ep.factors.Probit(y)).log_evidence for prior in priors]


def nuts_step(X, y):
    def model():
        scale = numpyro.sample("scale", numpyro.distributions.LogNormal())
        marginalize("f", ep.GP(ep.kernels.RBF(scale), X), ep.factors.Probit(y))

    kernel = NUTS(model)
    with jax.default_matmul_precision("highest"):  # for NumPyro's own products
        state = kernel.sample(trees.zeros_for(lambda: kernel.init(KEY, 10)), (), {})
    return state.z, state.ep_failed


STRUCTURES = ["full", "diagonal", "block", ep.LowRank(2)]
PROGRAMS = {
    "GP, vmap of grad": batched(differentiated(inferred(gp))),
    "GP, fit": fitted(gp),
    "GP, draws": sampled(gp),
    "GP, quadrature and negative sites": evidence_gradient(
        gp, lambda y: ep.factors.StudentT(y, df=4.0, scale=0.5)
    ),
    "GP, sequential": inferred(gp, schedule=ep.schedules.Sequential(block=4)),
    "GP, ADF": differentiated(inferred(gp, schedule=ep.schedules.ADF())),
    "GP, three classes": inferred(
        lambda X: gp(X, outputs=3), lambda y: ep.factors.Multiclass(y, classes=3)
    ),
    "GP, a user's kernel and means": differentiated(users_own),
    "Linear in data space": differentiated(lambda X, y: inferred(linear())(X[:6], y[:6])),
    "Linear, predictions' gradient": differentiated(inferred(linear())),
    "Linear, quadrature": inferred(linear(), ep.factors.Logit),
    "Linear, sparse": sparse(),
    "Linear, sparse ADF": sparse(schedule=ep.schedules.ADF()),
    "a box": differentiated(
        lambda X, y: [ep.models.box_probability(y, matmul(X, X.T), -y, y).log_evidence]
    ),
    "NUTS": nuts_step,
}
for form in STRUCTURES:
    prior = linear(structure=form)
    PROGRAMS |= {
        f"Linear {form}, vmap of grad": batched(evidence_gradient(prior)),
        f"Linear {form}, fit": fitted(prior),
        f"Linear {form}, draws": sampled(prior),
        f"Linear {form}, ADF": inferred(prior, schedule=ep.schedules.ADF()),
    }


@pytest.fixture(scope="module")
def accelerator():
    """Code that asks for the backend while it is traced takes an accelerator's path."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        yield
    jax.clear_caches()


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_fit_for_accelerators(name, accelerator, float32):
    assert not faults(PROGRAMS[name], np.ones((N, D), np.float32), np.ones(N, np.float32))


def test_the_search_finds_what_it_looks_for():
    assert faults(lambda A: A @ A, np.eye(3)) == {"float64", "a product at reduced precision"}
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        faults(lambda x: jax.debug.callback(print, x), np.float32(1), platforms=["cpu"])
    assert "lapack_dpotrf_ffi" in faults(jnp.linalg.cholesky, np.eye(3), platforms=["cpu"])
