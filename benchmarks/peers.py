"""Workloads of other libraries. Each imports its own, as GPy lives in another environment."""

import time

import numpy as np

from benchmarks.data import classification


def _gpy_parts(data, lengthscale, variance, **options):
    import GPy

    X, y = classification(data)

    def parts():
        kernel = GPy.kern.RBF(X.shape[1], variance, lengthscale, ARD=np.ndim(lengthscale) > 0)
        EP = GPy.inference.latent_function_inference.EP
        method = EP(parallel_updates=True, epsilon=1e-10, **options)
        return kernel, GPy.likelihoods.Bernoulli(), method

    return X, 1.0 * y[:, None], parts


def gpy_infer(data, lengthscale, variance):
    X, y, parts = _gpy_parts(data, lengthscale, variance)

    def work():
        # The bare inference method: a GPy model would add the kernel's gradients.
        kernel, likelihood, method = parts()
        return {"log_evidence": method.inference(kernel, X, likelihood, y)[1]}

    return work


def gpy_fit(data, lengthscale, variance, seconds):
    """If GPy breaks down or takes more than `seconds`, this gives its best evidence so far."""
    import GPy

    # With no cap on its sweeps, GPy's EP can go on for ever at one of the optimiser's trials.
    X, y, parts = _gpy_parts(data, lengthscale, variance, ep_mode="nested", max_iters=100)

    def work():
        values, deadline = [], time.perf_counter() + seconds

        class Watched(GPy.core.GP):
            def parameters_changed(self):
                if time.perf_counter() > deadline:
                    raise TimeoutError
                super().parameters_changed()
                values.append(float(self.log_likelihood()))

        kernel, likelihood, method = parts()
        try:
            Watched(X, y, kernel, likelihood, inference_method=method).optimize()
        except (TimeoutError, np.linalg.LinAlgError):
            return {"log_evidence": max(values), "finished": False}
        return {"log_evidence": values[-1], "finished": True}

    return work


def sklearn_laplace(data, lengthscale, variance):
    from sklearn.gaussian_process import GaussianProcessClassifier, kernels

    X, y = classification(data)

    def work():
        GaussianProcessClassifier(variance * kernels.RBF(lengthscale), optimizer=None).fit(X, y)
        return {}

    return work
