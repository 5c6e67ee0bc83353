"""What a run is given beside its problem, and what it gives back."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int, PRNGKeyArray

from ep_jax.engine.problem import Moments
from ep_jax.engine.schedule import Record, Schedule
from ep_jax.engine.status import Status
from ep_jax.factors.base import Power
from ep_jax.families import Site


class Options(NamedTuple):
    """The keywords that `infer` and `fit` share, checked and cast."""

    schedule: Schedule
    power: Power
    init: Site | None
    tol: Float[Array, ""] | None
    max_sweeps: int
    progress: bool
    key: PRNGKeyArray | None
    budget: Int[Array, ""] | None = None
    """A limit on the sweeps below `max_sweeps`, which need not be known when compiling."""


class Result(NamedTuple):
    """What a posterior keeps of a run. After a failure it is the last valid iterate."""

    moments: Moments
    log_evidence: Float[Array, ""]
    factorization: Any
    status: Status
    sweeps: Int[Array, ""]
    history: Record
    held: Int[Array, ""]
