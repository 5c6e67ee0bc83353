"""How a run ended."""

import enum
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Int


class Code(enum.IntEnum):
    CONVERGED = 0
    COMPLETED = 1
    NOT_CONVERGED = 2
    IMPROPER = 3
    NOT_FINITE = 4
    INACCURATE = 5
    IMPOSSIBLE = 6
    UNRESOLVED = 7
    FIT_NOT_CONVERGED = 8
    INVALID_INPUT = 9

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


class Status(eqx.Module):
    """The end of a run, or of each run in a batch. It prints as its name, and compares with one.

    The names are "converged" and "completed", and for a failed run "not converged", "improper",
    "not finite", "inaccurate", "impossible", "unresolved", "invalid input" and
    "fit not converged".

    Attributes:
        code: the number behind the name.
        site: the index of the site most to blame for a failure.
    """

    code: Int[Array, "*batch"]
    site: Int[Array, "*batch"]

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        """Whether the run did not fail."""
        return self.code <= Code.COMPLETED

    @property
    def name(self) -> Any:
        """A string, or for a batch an array of strings."""
        names = np.array([code.label for code in Code])[np.asarray(self.code)]
        return names if names.ndim else str(names)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Status):
            return self.code == other.code
        codes = {code.label: int(code) for code in Code}
        return self.code == codes.get(other, -1) if isinstance(other, str) else NotImplemented

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else jnp.logical_not(equal)

    def __repr__(self) -> str:
        return "<traced>" if isinstance(self.code, Tracer) else str(self.name)
