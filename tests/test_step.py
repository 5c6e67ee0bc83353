import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import differences, labelled

import ep_jax as ep
from ep_jax.factors import Gaussian, Probit, Step

leaves = jax.tree.leaves


def test_a_gaussian_factor_is_its_own_site():
    post = ep.infer(ep.Normal(1.0, variance=4.0), Gaussian([2.0], variance=1.0))
    assert_allclose([post.mean, post.variance], [1.8, 0.8])
    assert_allclose(np.ravel(leaves(post.sites)), [1, 2])
    assert_allclose(np.ravel(leaves(post.cavities)), [1, 4])


@pytest.mark.parametrize(
    ("variance", "moments", "site"),
    [
        (1.0, [0.7978845608, 0.3633802276], [1.751938394, 2.195729157]),
        (4.0, [1.595769122, 1.453520911], [0.4379845985, 1.097864578]),
    ],
)
def test_the_four_parts_make_an_update(variance, moments, site):
    old = ep.Normal.site(0.3, -0.2)
    marginal = ep.Normal(0.0, variance=variance) * old
    cavity = ep.cavity(marginal, old)
    matched = ep.project(ep.tilt(Step(True), cavity))
    assert_allclose(leaves(matched), moments, rtol=1e-9)
    assert_allclose(leaves(ep.divide(matched, cavity)), site, rtol=1e-9)
    assert_allclose(leaves(ep.update(Step(True), marginal, old)), site, rtol=1e-9)


def test_step_size_is_the_share_taken():
    factor, site = Gaussian(1.5 / 1.4, variance=1 / 1.4), ep.Normal.site(0.4, 0.5)
    new = ep.update(factor, ep.Normal(0.0, variance=1.0), site, step_size=0.2)
    assert_allclose(leaves(new), [0.6, 0.7])


def test_a_cavity_leaves_out_one_site():
    post = ep.infer(ep.Normal(0.0, variance=9.0), Gaussian([3, -1], variance=[3, 1]))
    assert_allclose([post.mean, post.variance], [0, 9 / 13], atol=1e-14)
    assert_allclose([post.cavities.mean[0], post.cavities.variance[0]], [-0.9, 0.9])


def test_a_power_removes_that_share_of_the_site():
    marginal, site = ep.Normal(0.5, variance=0.5), ep.Normal.site(1.0, 2.0)
    assert_allclose(leaves(ep.cavity(marginal, site, 0.5)), [0, 1 / 1.5], atol=1e-14)
    assert_allclose(leaves(ep.update(Gaussian(3.0, variance=2.0), marginal, site, 0.5)), [0.5, 1.5])


def test_update_batches_with_and_without_vmap():
    marginals = ep.Normal(np.zeros(2), variance=np.array([1.0, 4.0]))
    expected = [[1.751938394, 0.4379845985], [2.195729157, -1.097864578]]
    direct = ep.update(Step([1, 0]), marginals, ep.Normal.site())
    mapped = jax.vmap(lambda y, q: ep.update(Step(y), q, ep.Normal.site()))(
        np.array([1, 0]), marginals
    )
    assert_allclose(leaves(direct), expected, rtol=1e-9)
    assert_allclose(leaves(mapped), expected, rtol=1e-9)


def test_an_improper_cavity_gives_nan():
    new = ep.update(Probit(1), ep.Normal(0.0, variance=1.0), ep.Normal.site(1.5, 0.0))
    assert np.isnan(leaves(new)).all()


def test_own_loop_of_sweeps_reaches_the_fixed_point():
    X, y = labelled(0)
    prior, sites = ep.GP(ep.kernels.RBF(), X), None
    for _ in range(40):
        sites = ep.sweep(prior, Probit(y), sites)
    post = ep.infer(prior, Probit(y), tol=1e-11)
    assert_allclose(leaves(sites), leaves(post.sites), atol=1e-9)
    assert_allclose(ep.log_evidence(prior, Probit(y), sites), post.log_evidence, rtol=1e-12)


def test_log_evidence_is_differentiable_away_from_the_fixed_point():
    X, y = labelled(0)
    sites = ep.Normal.site(np.tile([0.5, 0.0, -0.02], 8), np.linspace(-1, 1, 24))

    def formula(theta):
        return ep.log_evidence(
            ep.GP(ep.kernels.RBF(*theta[:2]), X, mean=theta[2]), Probit(y), sites
        )

    theta = np.array([0.8, 1.5, 0.2])
    assert_allclose(jax.grad(formula)(theta), differences(formula, theta), rtol=1e-6)
