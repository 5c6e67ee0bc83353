"""A run that fails never gives a plausible number."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import labelled

import ep_jax as ep
from ep_jax.factors import Gaussian, Interval, Probit, Step
from ep_jax.kernels import RBF
from ep_jax.schedules import Parallel

X, Y = labelled(6)


def cut_short(variance, **options):
    prior = ep.GP(RBF(1.0, variance), X)
    return ep.infer(prior, Probit(Y), schedule=Parallel(), max_sweeps=4, **options)


def test_an_eager_failure_says_what_where_and_what_to_try():
    with pytest.raises(
        ep.InferenceError, match=r"4 sweeps.*site \d+ \(Probit\).*max_sweeps"
    ) as caught:
        cut_short(50.0)
    last, sites = caught.value.posterior, None
    for _ in range(4):
        sites = ep.sweep(last.prior, last.factor, sites)
    assert not last.converged
    assert_allclose(last.sites.precision, sites.precision)
    assert_allclose(last.log_evidence, ep.log_evidence(last.prior, last.factor, sites))


def test_eager_grad_raises_too():
    with pytest.raises(ep.InferenceError):
        jax.grad(lambda v: cut_short(v).log_evidence)(50.0)


def test_under_jit_a_failure_is_nan_until_checked():
    post = jax.jit(cut_short)(50.0)
    shown = post.mean, post.variance, post.log_evidence, post.covariance, post.loo()
    shown += (
        post.predict(X),
        post.marginals,
        post.cavities,
        post.sites,
        post.sample(jax.random.key(0), 2),
    )
    shown += (post.factor.predictive(post.predict(X)).mean,)
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(shown))
    with pytest.raises(ep.InferenceError, match="not converged"):
        post.check()


def test_without_throw_the_last_iterate_comes_back_with_nan_derivatives():
    def fn(variance):
        post = cut_short(variance, throw=False)
        return jnp.stack([post.log_evidence, post.mean[0], post.predict(X).mean[0], post.loo()[0]])

    post = cut_short(50.0, throw=False)
    assert post.status == "not converged"
    assert np.isfinite(fn(50.0)).all()
    assert_allclose(jax.jit(fn)(50.0), fn(50.0))
    assert np.isnan(jax.jacfwd(fn)(50.0)).all()
    assert np.isnan(jax.jacrev(fn)(50.0)).all()


def test_failed_members_of_a_batch_leave_the_others_untouched(dtype):
    def fn(variance):
        post = cut_short(variance)
        return post.log_evidence + post.mean[0], post

    batched = jax.jit(jax.vmap(jax.value_and_grad(fn, has_aux=True)))
    (values, post), slopes = batched(np.array([0.01, 50.0, -1.0, np.nan, 0.02]))
    (clean_values, _), clean_slopes = batched(np.array([0.01, 0.01, 0.01, 0.01, 0.02]))
    good = np.array([True, False, False, False, True])
    assert_array_equal(post.converged, good)
    assert list(post.status.name[1:3]) == ["not converged", "invalid input"]
    assert_array_equal(values, np.where(good, clean_values, np.nan))
    assert_array_equal(slopes, np.where(good, clean_slopes, np.nan))
    with pytest.raises(ep.InferenceError, match="3 of 5 runs failed, first run 1"):
        post.check()


def test_a_batch_that_mixes_negative_sites_and_plain_ones():
    t = np.linspace(0, 5, 14)
    labels = np.stack([t > 2.4, (t > 2.4) ^ (np.arange(14) == 3)])

    def evidence(y, flip):
        return ep.infer(ep.GP(ep.kernels.Matern32(2.0), t), Step(y, flip=flip)).log_evidence

    K, flips = np.asarray(ep.kernels.Matern32(2.0)(t)), np.array([0.0, 0.05])
    moments = [oracles.label_moments(y, 0, flip) for y, flip in zip(labels, flips, strict=True)]
    exact = [oracles.textbook_ep(K, own).log_evidence for own in moments]
    assert_allclose(jax.vmap(evidence)(labels, flips), exact, atol=1e-8)


def test_a_tiny_step_cannot_fake_convergence(dtype):
    post = ep.infer(ep.GP(RBF(), X), Probit(Y), schedule=Parallel(1e-9), throw=False)
    assert post.status == "not converged"


def test_an_improper_start_is_shortened_and_not_clipped():
    post = ep.infer(ep.GP(RBF(), X), Probit(Y), init=ep.Normal.site(-5.0, 0.0))
    exact = oracles.textbook_ep(oracles.rbf(X, X, 1, 1), oracles.label_moments(Y))
    assert_allclose(post.mean, exact.mean, atol=1e-6)


def test_shortened_steps_are_counted():
    factor, prior = Step(np.ones(30), flip=0.05), ep.Normal(-1.5, variance=1.0)
    post = ep.infer(prior, factor, schedule=Parallel(), max_sweeps=1, throw=False)
    # Each site proposes the precision −0.3185, so q is proper only below a tenth of the step.
    assert (post.history.step_size[0], post.history.shortened[0]) == (1 / 16, 4)


@pytest.mark.parametrize("shared", [True, False])
def test_contradictory_constraints_fail(shared, dtype):
    prior = ep.Normal(0.0, variance=1.0) if shared else ep.GP(RBF(), [0.0, 0.0])
    for factor in Interval([0, 2], [1, 3]), Step([0, 1]):
        with pytest.raises(ep.InferenceError):
            ep.infer(prior, factor)


def test_the_error_names_the_factor_in_a_tuple(float32):
    factors = Probit([1, 0]), Gaussian([1e6, 1e6], variance=[1e4, 1e-4])
    with pytest.raises(ep.InferenceError, match=r"site 3 \(row 1 of factor 1, Gaussian\).*64-bit"):
        ep.infer(ep.LatentGaussian([0, 0, 1e6, 1e6], covariance=np.eye(4)), factors)


def test_a_kernel_that_is_no_covariance_fails():
    class Indefinite(ep.kernels.Kernel):
        def evaluate(self, x1, x2):
            return 1.0 * (jnp.abs(x1[0] - x2[0]) < 1.5)

    with pytest.raises(ep.InferenceError, match="semidefinite"):
        ep.infer(ep.GP(Indefinite(), np.arange(24)), Probit(Y))
