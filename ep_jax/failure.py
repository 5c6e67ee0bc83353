"""The error of a failed run, and its words."""

from typing import Any

import numpy as np

from ep_jax.engine.status import Code

_ENABLE_X64 = 'enable 64-bit with jax.config.update("jax_enable_x64", True) and float64 arrays'

# For each code: the reason, and what to try.
_EXPLANATIONS = {
    Code.NOT_CONVERGED: (
        "the moments still differ by {gap:.2g} after {sweeps} sweeps, most at {site}",
        "raise max_sweeps, use the default schedule or ep.schedules.DoubleLoop(), or take a "
        "smaller step_size or power",
    ),
    Code.IMPROPER: (
        "the updates make q or the cavity of {site} improper",
        "use ep.schedules.DoubleLoop(), a power below 1 or Parallel(0.5, min_precision=0.0), and "
        "check that the kernel is positive semidefinite, that the mean is finite, and that the "
        "data do not conflict with the model",
    ),
    Code.NOT_FINITE: (
        "the tilted moments of {site} are not finite",
        "check that row's data, and that the prior gives it some probability",
    ),
    Code.INACCURATE: (
        "the integral for the tilted moments of {site} could not be done accurately",
        "check that the log density is defined (-inf where the factor is zero, never NaN), that "
        "it neither oscillates fast nor grows as fast as the prior falls, and that its formula "
        "does not cancel; with MonteCarlo, raise samples",
    ),
    Code.IMPOSSIBLE: (
        "the data of {site} are impossible: the factor is zero at every node on the cavity",
        "check that row's data; if your own log density has a very narrow support, say where with "
        "landmarks=",
    ),
    Code.UNRESOLVED: (
        "{dtype} cannot resolve the posterior at {site}: it is too narrow beside the prior's "
        "variance or its own mean",
        "centre and scale the data, allow for more noise, or check that hard constraints do not "
        "contradict one another",
    ),
    Code.INVALID_INPUT: (
        "an argument is invalid in {dtype}: {detail}",
        "correct that argument",
    ),
    Code.FIT_NOT_CONVERGED: (
        "the optimiser stopped after {fit.steps} steps with the objective at {fit.objective:.6g} "
        "and a gradient of {fit.gradient:.2g}. EP failed at {fit.failures} of the points it tried",
        "raise max_steps, start elsewhere, or hold a parameter that runs away with fixed= or "
        "log_prior=",
    ),
}


class InferenceError(RuntimeError):
    """A run failed. `posterior` holds its last valid iterate, and the reason in its `status`."""

    def __init__(self, message: str, posterior: Any = None) -> None:
        super().__init__(message)
        self.posterior = posterior


def advice(code: Code, dtype: np.dtype, fit: Any = None) -> str:
    remedy = _EXPLANATIONS[code][1]
    if dtype == np.float32:
        first = code == Code.UNRESOLVED or (code == Code.FIT_NOT_CONVERGED and fit.failures > 0)
        remedy = f"{_ENABLE_X64}; or {remedy}" if first else f"{remedy}; or {_ENABLE_X64}"
    return f"What to try: {remedy}."


def explain(code: Code, dtype: np.dtype, fit: Any, **facts: Any) -> str:
    reason = _EXPLANATIONS[code][0].format(dtype=dtype, fit=fit, **facts)
    return f"EP failed ({code.label}): {reason}. {advice(code, dtype, fit)}"
