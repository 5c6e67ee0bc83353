"""Batches of small matrices, on both sides of the size where LAPACK takes over."""

import jax
import numpy as np
import pytest

from ep_jax import solvers


@pytest.mark.parametrize("n", [1, 2, 5, 9])
def test_factorisations_match_numpy(n):
    A, B = np.random.default_rng(n).normal(size=(2, 40, n, n))
    if n > 1:
        A[:, 0, 0] = 0  # needs a pivot
    S = A @ A.mT + np.eye(n)
    indefinite = np.concatenate([B + B.mT, np.zeros((1, n, n)), np.eye(n)[None]])

    @jax.jit
    def run(A, B, S, indefinite):
        L = solvers.cholesky(S)
        lower, pull_lower = jax.vjp(lambda R: solvers.solve_lower(L, R), B)
        full, pull_full = jax.vjp(lambda R: solvers.solve(A, R), B)
        found = L, lower, *pull_lower(B), full, *pull_full(B)
        return found, solvers.eigen(indefinite), solvers.cholesky(indefinite)[:, -1, -1]

    found, (values, vectors), last = run(A, B, S, indefinite)
    L = np.linalg.cholesky(S)
    wanted = L, *(np.linalg.solve(M, B) for M in (L, L.mT, A, A.mT))
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(indefinite), atol=1e-13)
    np.testing.assert_allclose(vectors * values[:, None] @ vectors.mT, indefinite, atol=1e-13)
    np.testing.assert_allclose(vectors @ vectors.mT, np.eye(n) + 0 * indefinite, atol=1e-13)
    np.testing.assert_array_equal(np.isnan(last), np.linalg.eigvalsh(indefinite)[:, 0] <= 0)
