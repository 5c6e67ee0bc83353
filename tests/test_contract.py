"""Every factor through every prior that it accepts, and every schedule.

The factors run as a tuple, two rows and a masked one each. NumPy and SciPy then check that the
sites are a fixed point, factor by factor. To save compilation the scalar ones take turns, so that
each meets every prior and every schedule. With EP_JAX_EVERY_CASE set, each meets every pair.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from likelihoods import CASES, VECTOR_CASES, moments_of
from numpy.testing import assert_allclose
from oracles import rbf

import ep_jax as ep
from ep_jax import factors as F
from ep_jax.kernels import RBF
from ep_jax.schedules import ADF, DoubleLoop, Parallel, Sequential

ROWS, ON = np.array([0, 5, 2]), np.array([True, False, True])
MEAN = 0.3

SCHEDULES = {
    "default": lambda: None,
    "parallel": lambda: Parallel(step_size=0.5),
    "sequential": lambda: Sequential(step_size=0.8),
    "double loop": DoubleLoop,
    "one pass": ADF,
}


def _inputs(n):
    return np.random.default_rng(0).normal(size=(n, 3))


def _gram(n):
    return rbf(_inputs(n), _inputs(n), 0.9, 2.0)


def _combined(n, size):
    A = np.random.default_rng(1).dirichlet(np.full(size, 0.2), n)
    return ep.GP(RBF(0.9, 2.0), _inputs(size), mean=MEAN, observe=A), A @ _gram(size) @ A.T


def _linear(n, columns, outputs=None):
    X = np.random.default_rng(2).dirichlet(np.full(columns, 0.2), n)
    prior = ep.Linear(X, weights=ep.Normal(MEAN, variance=2.0), outputs=outputs)
    return prior, np.kron(2 * X @ X.T, np.eye(outputs or 1))


def _shared_vector(n):
    covariance = np.array([[2.0, 0.5], [0.5, 1.0]])
    prior = ep.MultivariateNormal([MEAN, MEAN], covariance=covariance)
    return prior, np.kron(np.ones((n, n)), covariance)


# For each: its factors, and for n sites the prior beside the covariance of what they see.
PRIORS = {
    "shared": (CASES, lambda n: (ep.Normal(MEAN, variance=2.0), np.full((n, n), 2.0))),
    "dense": (CASES, lambda n: (ep.GP(RBF(0.9, 2.0), _inputs(n), mean=MEAN), _gram(n))),
    "few values": (CASES, lambda n: _combined(n, 9)),
    "many values": (CASES, lambda n: _combined(n, 2 * n)),
    "few weights": (CASES, lambda n: _linear(n, 5)),
    "few vectors of weights": (VECTOR_CASES, lambda n: _linear(n, 4, outputs=2)),
    "shared vector": (VECTOR_CASES, _shared_vector),
    "outputs": (
        VECTOR_CASES,
        lambda n: (
            ep.GP(RBF(0.9, 2.0), _inputs(n), mean=MEAN, outputs=2),
            np.kron(_gram(n), np.eye(2)),
        ),
    ),
}


def tilt(case, row, mean, covariance, power):
    """One site's log normaliser, mean vector and covariance matrix."""
    if len(mean) == 1:
        log_z, centre, spread = moments_of(case, power)(row, mean[0], covariance[0, 0])
        return log_z, np.array([centre]), np.array([[spread]])
    return case.moments(row, mean, covariance, power)


def check(post, K, cases, power=1.0, weights=(1, 1, 1), one_pass=False):
    n = len(cases) * len(ROWS)
    d = len(K) // n
    P = np.asarray(post.sites.precision).reshape(n, d, d)
    slopes = np.asarray(post.sites.precision_mean).reshape(n, d) - P.sum(axis=2) * MEAN

    def q(shares):
        """Less the prior's mean, given the sites to these powers; and its log normaliser."""
        T, h = (
            np.einsum("ij,iab->iajb", np.diag(shares), P).reshape(K.shape),
            shares[:, None] * slopes,
        )
        system = np.eye(len(K)) + K @ T
        covariance = np.linalg.solve(system, K)
        mean = covariance @ h.ravel()
        log_z = (h.ravel() @ mean - np.linalg.slogdet(system)[1]) / 2
        return mean.reshape(n, d), np.einsum("iaib->iab", covariance.reshape(n, d, n, d)), log_z

    means, covariances, total = q(np.ones(n))
    assert_allclose(np.reshape(post.marginals.mean, (n, d)), MEAN + means, atol=1e-8)
    assert_allclose(np.reshape(post.marginals.covariance, (n, d, d)), covariances, atol=1e-8)
    log_evidence, slack = 0 if one_pass else total, 0
    for i, (name, k) in enumerate((name, k) for name in cases for k in range(len(ROWS))):
        if not ON[k]:
            assert not P[i].any() and not slopes[i].any(), name
            continue
        share, exponent = power / max(weights[k], 1), power * min(weights[k], 1)
        before = 1.0 * (np.arange(n) < i) if one_pass else 1 - share * (np.arange(n) == i)
        cavity, after = q(before), q(before + share * (np.arange(n) == i))
        log_z, mean, covariance = tilt(
            cases[name], ROWS[k], MEAN + cavity[0][i], cavity[1][i], exponent
        )
        std, tol = np.sqrt(np.diag(covariance)), cases[name].tol
        assert_allclose((MEAN + after[0][i] - mean) / std, 0, atol=tol, err_msg=name)
        assert_allclose((after[1][i] - covariance) / np.outer(std, std), 0, atol=tol, err_msg=name)
        log_evidence += log_z if one_pass else (log_z + cavity[2] - total) / share
        slack += tol / 10 / share
    assert_allclose(post.log_evidence, log_evidence, rtol=0, atol=slack)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("prior", PRIORS)
def test_every_factor_reaches_its_fixed_point(prior, schedule):
    cases, make = PRIORS[prior]
    if cases is CASES and "EP_JAX_EVERY_CASE" not in os.environ:
        turns = sum(own is CASES for own, _ in PRIORS.values())
        turn = (list(PRIORS).index(prior) + list(SCHEDULES).index(schedule)) % turns
        cases = dict(list(cases.items())[turn::turns])
    model, K = make(len(cases) * len(ROWS))
    factors = tuple(case.make(ROWS, mask=ON) for case in cases.values())
    post = jax.jit(lambda *model: ep.infer(*model, schedule=SCHEDULES[schedule]()))(model, factors)
    post.check()
    check(post, K, cases, one_pass=schedule == "one pass")


def test_every_factor_takes_a_power_and_weights():
    model, K = PRIORS["dense"][1](len(CASES) * len(ROWS))
    weights = (0.4, 7.0, 2.5)
    factors = tuple(case.make(ROWS, mask=ON, weight=weights) for case in CASES.values())
    run = jax.jit(lambda *model: ep.infer(*model, power=0.6, schedule=Parallel(0.5)))
    check(run(model, factors), K, CASES, 0.6, weights)


@pytest.mark.parametrize("name", CASES)
def test_every_factor_has_its_derivatives_in_float32(name, float32):
    """Of the moments in the cavity and the power, and of the normaliser in all its parameters."""
    case, x = CASES[name], np.array([0.3, 1.5, 0.7])

    def moments(x, factor):
        found = ep.tilt(factor, ep.Normal(x[0], variance=x[1]), x[2])
        return jnp.stack([found.log_normalizer, found.mean, found.variance], axis=1)

    def exact(x):
        return np.array([moments_of(case, x[2])(i, *x[:2]) for i in ROWS]) * ON[:, None]

    def slopes(x, factor):
        value, pull = jax.vjp(moments, x, factor)
        return value, pull(jnp.outer(ON, jnp.array([1.0, 2.0, 3.0])))

    value, (by_x, by_factor) = jax.jit(slopes)(x, case.make(ROWS, mask=ON))
    assert_allclose(value[ON], exact(x)[ON], rtol=1e-4, atol=1e-5)
    changes = [
        (exact(x + h) - exact(x - h)).sum(axis=0) @ [1, 2, 3] / 2e-4 for h in 1e-4 * np.eye(3)
    ]
    assert_allclose(by_x, changes, rtol=1e-3, atol=1e-3)
    assert all(
        np.isfinite(leaf).all() for leaf in jax.tree.leaves(by_factor) if leaf.dtype.kind == "f"
    )


def test_no_factor_is_left_out():
    exported = {c for c in vars(F).values() if isinstance(c, type) and issubclass(c, F.Factor)}
    covered = {type(case.make(ROWS)) for case in (*CASES.values(), *VECTOR_CASES.values())}
    assert exported - covered == {F.Factor, F.Density}
