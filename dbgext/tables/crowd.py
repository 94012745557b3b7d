"""The real ranks and groups behind a folded look, in which one row stands for many."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dbgext.arrays import Ints
from dbgext.arrays.packed import as_sorted
from dbgext.protocol.ranksets import SortedRanks, sorted_ranks


@dataclass(frozen=True, eq=False)
class Crowd:
    stand_ins: Ints  # For each rank, the lowest of its class. Only that has rows.
    hosts: Sequence[str | None]  # By rank.
    pids: Sequence[int | None]
    members: dict[str, tuple[int, ...]]  # By a family's key, those of its first group.
    siblings: dict[str, int]  # By a family's key, how many groups it has.

    @cached_property
    def sizes(self) -> dict[int, int]:
        """By stand-in."""
        counts = np.bincount(self.stand_ins)
        return dict(zip(np.flatnonzero(counts).tolist(), counts[counts > 0].tolist(), strict=True))

    def all_of(self, stand_ins: Collection[int]) -> SortedRanks:
        if all(self.sizes[rank] == 1 for rank in stand_ins):
            return sorted_ranks(stand_ins)
        is_wanted = np.zeros(len(self.stand_ins), bool)
        is_wanted[list(stand_ins)] = True
        return as_sorted(np.flatnonzero(is_wanted[self.stand_ins]))
