"""Which correlations between the weights `q` keeps."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Diagonal:
    """None."""


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Those between columns that have the same label. Labels run from 0 without a gap."""

    labels: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class LowRank:
    """For `Linear(structure=)`: a diagonal plus a matrix of rank `rank`."""

    rank: int


Form = Diagonal | Blocks | LowRank
