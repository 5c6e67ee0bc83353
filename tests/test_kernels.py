import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import differences, rbf
from sklearn.gaussian_process import kernels as sk

import ep_jax as ep
from ep_jax import kernels

X, Z = np.random.default_rng(0).normal(size=(2, 7, 11))
SCALES = np.linspace(2, 5, 11)

PAIRS = {
    "RBF": (lambda: kernels.RBF(3, 2), 2 * sk.RBF(3)),
    "RBF by input": (lambda: kernels.RBF(SCALES), sk.RBF(SCALES)),
    "Matern12": (lambda: kernels.Matern12(3, 2), 2 * sk.Matern(3, nu=0.5)),
    "Matern32": (lambda: kernels.Matern32(SCALES, 2), 2 * sk.Matern(SCALES, nu=1.5)),
    "Matern52": (lambda: kernels.Matern52(3, 2), 2 * sk.Matern(3, nu=2.5)),
    "RQ": (lambda: kernels.RationalQuadratic(3, alpha=0.7), sk.RationalQuadratic(3, 0.7)),
    "DotProduct": (lambda: kernels.DotProduct(2, 3), 0.75 * sk.DotProduct(0)),
    "sum and product": (
        lambda: kernels.RBF(3) * kernels.Constant(2) + kernels.White(0.1),
        2 * sk.RBF(3) + sk.WhiteKernel(0.1),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_kernels_agree_with_scikit_learn(name, dtype):
    ours, theirs = PAIRS[name]
    tol = 20 * np.finfo(dtype).eps
    assert_allclose(ours()(X), theirs(X), rtol=tol, atol=tol)
    assert_allclose(ours()(X, Z), theirs(X, Z), rtol=tol, atol=tol)


@pytest.mark.parametrize("kind", [kernels.Constant, kernels.White])
def test_kernels_without_a_lengthscale_take_the_common_arguments(kind):
    for kernel in kind(2), kind(9, 2), kind(9, variance=2), kind(lengthscale=9, variance=2):
        assert_allclose(kernel([0.0]), 2)


def test_periodic_on_one_column():
    theirs = 2 * sk.ExpSineSquared(0.8, 1.3)
    assert_allclose(
        kernels.Periodic(0.8, 2, period=1.3, dims=4)(X, Z), theirs(X[:, [4]], Z[:, [4]])
    )


@pytest.mark.parametrize("kind", ["RBF", "Matern12", "Matern32", "Matern52", "Periodic"])
def test_gradients_are_right_at_zero_distance(kind):
    inputs = np.repeat(X[:3, :2], 2, axis=0)

    def total(scales):
        return getattr(kernels, kind)(scales)(inputs).sum()

    scales = np.array([0.7, 1.9])
    assert_allclose(jax.grad(total)(scales), differences(total, scales), rtol=1e-6)


def test_unix_times_survive_float32(float32):
    seconds = np.array([0, 7, 61, 130])
    exact = rbf(seconds, seconds, 60, 1)
    assert_allclose(kernels.RBF(60)(1_700_000_000 + seconds), exact, atol=1e-6)


class Laplacian(kernels.Kernel):
    rate: jax.Array = ep.field("parameter", constraint=ep.constraints.positive)

    def evaluate(self, x1, x2):
        return jnp.exp(-self.rate * jnp.abs(x1 - x2).sum())


def test_a_users_kernel_is_fitted_and_predicts_like_a_built_in_one():
    t, factor = np.arange(12.0), ep.factors.Gaussian(np.sin(np.arange(12.0) / 2), variance=0.1)
    own = ep.fit(ep.GP(Laplacian(1), t), factor, fixed=lambda p, f: f)
    built_in = ep.fit(
        ep.GP(kernels.Matern12(), t), factor, fixed=lambda p, f: (f, p.kernel.variance)
    )
    assert_allclose(1 / own.prior.kernel.rate, built_in.prior.kernel.lengthscale, rtol=1e-4)
    assert_allclose(own.predict([2.5]).variance, built_in.predict([2.5]).variance, rtol=1e-4)


def test_a_users_kernel_is_not_given_inputs_that_ran_together(float32):
    with pytest.raises(ValueError, match="64-bit"):
        ep.GP(Laplacian(1), 1_700_000_000 + np.arange(9) * 10)
