"""Which correlations between the weights `q` keeps."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Diagonal:
    """None."""


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Those between columns that have the same label. Labels run from 0 without a gap."""

    labels: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class LowRank:
    """For `Linear(structure=)`: the covariance of `q` is a diagonal plus a matrix of rank `rank`.

    `q` keeps the correlations along the directions that the design informs most. Rank 0 is
    `"diagonal"`, and the rank of the design or more is `"full"`. A round of messages costs
    (N + D)·rank² plus the design's entries, and each of those costs `rank` once.

    >>> X, y = [[1.0, 0.9, 1.1], [-1.0, -1.2, -0.8], [0.5, 0.4, 0.6]], [1, 0, 1]
    >>> post = ep.infer(ep.Linear(X, structure=ep.LowRank(1)), ep.factors.Probit(y))
    >>> print(post.covariance[0, 1] < 0)
    True
    """

    rank: int

    def __post_init__(self) -> None:
        rank = np.asarray(self.rank)
        if rank.ndim or rank.dtype.kind not in "iuf" or not (0 <= rank < np.inf and rank % 1 == 0):
            raise ValueError(f"LowRank: rank must be a whole number from 0, but is {self.rank!r}")
        object.__setattr__(self, "rank", int(rank))


Form = Diagonal | Blocks | LowRank
