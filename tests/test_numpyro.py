"""`marginalize` under NumPyro's samplers and SVI, against closed forms and posteriordb."""

import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, SVI, Predictive, Trace_ELBO, init_to_value
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import initialize_model, log_density
from oracles import differences, label_moments, labelled, rbf, textbook_ep
from scipy import stats

import ep_jax as ep
from ep_jax.numpyro import NUTS, draw, marginalize

KEY = jax.random.key(0)
# level ~ N(0, 1), f ~ N(level, 1) and two readings of f, 0.5 and 1.5, with a variance of 2.
LEVEL = stats.norm(1 / 3, (2 / 3) ** 0.5)


def chain(edge=np.inf, **options):
    """EP is exact here, but cannot converge at a level above `edge`."""
    level = numpyro.sample("level", dist.Normal())
    post = marginalize(
        "f",
        ep.Normal(level, variance=1.0),
        ep.factors.Gaussian([0.5, 1.5], variance=2.0),
        schedule=ep.schedules.Parallel(jnp.where(level > edge, 1e-3, 1.0)),
        max_sweeps=3,
        **options,
    )
    numpyro.deterministic("mean", post.mean)
    draw("value", post)
    return post


def sampled(kernel, *arguments, draws=1500, chains=1, **keywords):
    mcmc = MCMC(
        kernel,
        num_warmup=200,
        num_samples=draws,
        num_chains=chains,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(KEY, *arguments, **keywords)
    return mcmc


def test_importing_the_package_leaves_numpyro_alone():
    code = "import sys, ep_jax; assert 'numpyro' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_log_density_and_its_gradient_are_those_of_textbook_ep():
    X, y = labelled(0, n=10)

    def model():
        scale = numpyro.sample("scale", dist.Exponential())
        marginalize("f", ep.GP(ep.kernels.RBF(scale), X), ep.factors.Probit(y))

    def exact(scale):
        return textbook_ep(rbf(X, X, scale[0], 1), label_moments(y)).log_evidence - scale[0]

    value, slope = jax.value_and_grad(lambda s: log_density(model, (), {}, {"scale": s})[0])(0.8)
    assert_allclose(value, exact([0.8]), rtol=1e-8)
    assert_allclose(slope, differences(exact, [0.8])[0], rtol=1e-5)


def test_numpyros_own_nuts_and_predictive_give_the_joint_posterior():
    samples = sampled(numpyro.infer.NUTS(chain)).get_samples()
    assert samples.keys() == {"level", "mean", "f_failed"} and not samples["f_failed"].any()
    assert_allclose(samples["mean"], (samples["level"] + 1) / 2, atol=1e-12)
    value = Predictive(chain, samples)(KEY)["value"]
    joint = np.stack([samples["level"], value])
    assert_allclose(joint.mean(axis=1), [1 / 3, 2 / 3], atol=0.1)
    assert_allclose(np.cov(joint), [[2 / 3, 1 / 3], [1 / 3, 2 / 3]], atol=0.1)


@pytest.mark.parametrize("chains", [1, 3])
def test_failures_are_recorded_apart_from_divergences(chains):
    def model():
        chain(edge=1.0)
        numpyro.factor("wall", jnp.where(numpyro.sample("other", dist.Normal()) > 1, -1e6, 0))

    mcmc = sampled(NUTS(model), chains=chains, extra_fields=["ep_status"])
    fields, level = mcmc.get_extra_fields(group_by_chain=True), mcmc.get_samples()["level"]
    failed, diverging = fields["ep_failed"], fields["diverging"]
    assert failed.shape == (chains, 1500) and (failed <= diverging).all()
    assert (failed.mean(axis=1) > 0.05).all() and ((diverging & ~failed).mean(axis=1) > 0.05).all()
    assert ((fields["ep_status"] == "not converged") == failed).all()
    assert_allclose(level.mean(), LEVEL.expect(ub=1, conditional=True), atol=0.12)
    assert level.max() <= 1 and mcmc.get_samples().keys() == {"level", "other", "mean"}


def test_where_only_ep_ends_trajectories_the_record_is_the_divergences():
    mcmc = sampled(NUTS(chain), 1.0, chains=2, draws=300)
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(KEY, 1.0)
    fields = mcmc.get_extra_fields()
    assert fields["ep_failed"].any() and (fields["ep_failed"] == fields["diverging"]).all()


def test_a_sampler_that_keeps_no_record_warns_of_many_failures():
    with pytest.warns(RuntimeWarning, match=r"not converged.*ep_jax.numpyro.NUTS.*max_sweeps"):
        sampled(numpyro.infer.NUTS(chain), 0.5, draws=500).get_samples()["level"].max().item()
        jax.effects_barrier()


def test_a_bad_start_is_replaced_and_no_start_at_all_is_explained():
    def model(edge):
        post = chain(edge)
        numpyro.sample("more", dist.Normal(post.mean, post.variance**0.5), obs=0.0)

    with warnings.catch_warnings(action="error"):
        start = initialize_model(KEY, model, model_args=(-1.5,)).param_info
    assert start.z["level"] < -1.5 and np.isfinite(start.potential_energy)
    with pytest.warns(RuntimeWarning, match="not converged"), pytest.raises(RuntimeError):
        initialize_model(KEY, chain, model_args=(-3.0,))


def test_a_failed_run_shows_no_number():
    shown = Predictive(chain, {"level": jnp.array([0.0, 2.0])}, parallel=True)(KEY, 1.0)
    assert list(shown["f_failed"]) == [False, True]
    assert [list(np.isnan(shown[name])) for name in ("mean", "value")] == [[False, True]] * 2
    density, trace = log_density(chain, (1.0,), {"throw": False}, {"level": 2.0})
    assert np.isnan(density) and np.isfinite(trace["mean"]["value"])


def fitted(edge, particles, **keywords):
    guide = AutoNormal(chain, init_loc_fn=init_to_value(values={"level": -0.5}))
    adam = numpyro.optim.Adam(lambda step: 0.1 * 0.995**step)
    svi = SVI(chain, guide, adam, Trace_ELBO(particles))
    result = svi.run(KEY, 800, edge, progress_bar=False, **keywords)
    found = [float(result.params[f"level_auto_{name}"]) for name in ("loc", "scale")]
    jax.effects_barrier()
    return found, result.losses


def test_svi_finds_the_posterior():
    with warnings.catch_warnings(action="error"):
        assert_allclose(fitted(np.inf, 16)[0], [LEVEL.mean(), LEVEL.std()], atol=0.05)


@pytest.mark.parametrize("stable", [False, True])
def test_svi_says_when_and_why_ep_fails(stable):
    with pytest.warns(RuntimeWarning, match="not converged.*SVI") as caught:
        found, losses = fitted(1.0, 2, stable_update=stable)
    assert len(caught) == 1 and np.isnan(losses).any() and np.isfinite(found).all() == stable


def test_misuse_is_refused():
    model = ep.Normal(0.0, variance=1.0), ep.factors.Gaussian([0.5, 1.5])
    with pytest.raises(ValueError, match="plate 'rows'"), numpyro.plate("rows", 2):
        marginalize("f", *model)
    with pytest.raises(TypeError, match="name first"):
        marginalize(*model, "f")
    with pytest.raises(ValueError, match="forward_mode"):
        sampled(NUTS(chain, forward_mode_differentiation=True))
    with pytest.raises(ValueError, match="3 sites"):
        marginalize("f", ep.GP(ep.kernels.RBF(), [0, 1, 2]), model[1])


def test_gp_pois_regr_agrees_with_posteriordb(data_folder, float32):
    data = pd.read_csv(data_folder / "posteriordb" / "gp_pois_regr_data.csv")
    summary = pd.read_csv(data_folder / "posteriordb" / "gp_pois_regr_summary.csv")

    def model():
        rho = numpyro.sample("rho", dist.Gamma(25.0, 4.0))
        alpha = numpyro.sample("alpha", dist.HalfNormal(2.0))
        prior = ep.GP(ep.kernels.RBF(rho, alpha**2), data.x)
        draw("values", marginalize("f", prior, ep.factors.Poisson(data.y)))

    mcmc = sampled(NUTS(model), draws=2000)
    samples = mcmc.get_samples()
    values = Predictive(model, samples)(KEY)["values"]
    draws = np.column_stack([samples["rho"], samples["alpha"], values])
    assert not mcmc.get_extra_fields()["ep_failed"].any()
    # About 1000 draws are effective, so these are four standard errors.
    assert_allclose((draws.mean(axis=0) - summary["mean"]) / summary.sd, 0, atol=0.13)
    assert_allclose(draws.std(axis=0), summary.sd, rtol=0.12)
