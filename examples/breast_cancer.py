"""Fit a probit Gaussian process to the Wisconsin breast cancer data, and test it on unseen rows.

The data (Wolberg, Street and Mangasarian, 1995) ship with scikit-learn.
"""

import jax
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import ep_jax as ep

PLOT = "breast_cancer.png"


def plot(latent, probability, benign):
    order, ranks = np.argsort(latent.mean), np.arange(len(benign))
    mean, std, probability, benign = (
        np.asarray(values)[order] for values in (latent.mean, latent.std, probability, benign)
    )
    figure = Figure(figsize=(8, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    for name, rows in ("malignant", benign == 0), ("benign", benign == 1):
        top.errorbar(ranks[rows], mean[rows], 2 * std[rows], fmt=".", elinewidth=0.5, label=name)
        bottom.plot(ranks[rows], probability[rows], ".")
    top.axhline(0, color="grey", linewidth=0.5)
    top.set(title="Held-out tumours", ylabel="latent mean ± 2 standard deviations")
    top.legend(title="diagnosis")
    bottom.set(xlabel="tumours in order of latent mean", ylabel="predicted P(benign)")
    figure.savefig(PLOT, dpi=120)


def main():
    jax.config.update("jax_enable_x64", True)
    X, y = load_breast_cancer(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, stratify=y, random_state=0)
    scaler = StandardScaler().fit(X)

    prior = ep.GP(ep.kernels.RBF(lengthscale=5.0, variance=4.0), scaler.transform(X))
    post = ep.fit(prior, ep.factors.Probit(y))
    latent = post.predict(scaler.transform(X_test))
    probability = post.factor.predictive(latent).mean
    wrong = (probability > 0.5) != y_test

    lengthscale, variance = post.prior.kernel.lengthscale, post.prior.kernel.variance
    print(f"log evidence          {post.log_evidence:.3f}, after {post.fit.steps} steps")
    print(f"fitted parameters     lengthscale {lengthscale:.2f}, variance {variance:.1f}")
    print(f"held-out error        {wrong.mean():.1%} ({wrong.sum()} of {wrong.size})")
    print(
        f"held-out log density  {ep.factors.Probit(y_test).log_predictive(latent).mean():.3f} a row"
    )
    plot(latent, probability, y_test)
    print(f"saved the plot as {PLOT}")


if __name__ == "__main__":
    main()
