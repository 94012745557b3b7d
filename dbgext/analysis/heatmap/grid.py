"""What a heatmap shows, whatever draws it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import TypeAlias, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dbgext.arrays import Bools, Floats, Ints
from dbgext.protocol.places import Stack

States: TypeAlias = NDArray[np.int8]  # Of `Cell`.
Names: TypeAlias = NDArray[np.object_]
Item = TypeVar("Item", bound=np.generic)
NO_SEQ = -1


class Cell(IntEnum):
    """How far one rank has got in one operation."""

    COMPLETED = 0
    ISSUED = 1  # And not known to have started.
    MISSING = 2  # The rank owes it: a peer has issued it, and it has not.
    MISMATCHED = 3
    NO_PART = 4
    OVERWRITTEN = 5  # Completed, and its entry has left the recorder's ring.
    SILENT = 6
    STARTED = 7
    UNRECORDED = 8  # The rank's record does not reach to it.

    @property
    def state(self) -> str:
        """In the released words of `.df.state`."""
        return _WORDS[self][0]

    @property
    def stage(self) -> str:
        return _WORDS[self][1]


_WORDS = {
    Cell.COMPLETED: ("done", "completed"),
    Cell.ISSUED: ("pending", "issued"),
    Cell.MISSING: ("missing", "missing"),
    Cell.MISMATCHED: ("mismatched", "mismatched"),
    Cell.NO_PART: ("not a member", "no part"),
    Cell.OVERWRITTEN: ("lost from the ring", "completed"),
    Cell.SILENT: ("rank silent", "not seen"),
    Cell.STARTED: ("pending", "started"),
    Cell.UNRECORDED: ("lost from the ring", "not seen"),
}


@dataclass
class Column:
    group: str  # The name of one group, or of siblings.
    op: str
    seq: int | None = None  # If it is the same in all its groups.
    distance: int | None = None  # From the collective at which each group stands.
    is_fault: bool = False

    @property
    def position(self) -> str:
        if self.seq is not None:
            return f"#{self.seq}"
        return "" if self.distance is None else f"{self.distance:+}" if self.distance else "±0"

    @property
    def call(self) -> str:
        """`all_reduce #7`."""
        return f"{'collective' if self.op == '?' else self.op} {self.position}".rstrip()


@dataclass
class Filled:
    """A column's cells, with an item for each rank, or for each class of a folded look."""

    states: States
    at_fault: Bools
    groups: Names
    seqs: Ints
    lags: Floats | None = None  # In seconds.


@dataclass
class Row:
    """One rank, or in a large job all those whose cells are alike. The first of them speaks for the others."""

    rank: int
    label: str
    role: str  # culprit, suspect, or empty
    cells: list[Cell]
    at_fault: list[bool]
    lags: list[float]
    notes: list[list[str]]  # For each cell, the lines of its hover text.
    stack_title: str
    stack: Stack


@dataclass
class Grid:
    columns: list[Column]
    rows: list[Row]
    is_by_lag: bool
    ranks: Ints  # All that were asked for.
    filled: list[Filled]
    items: Ints  # For each of them, its index in `filled`.
    row_numbers: NDArray[np.int8]  # For each of them. It is -1 where no row was left for the rank.

    @property
    def worst_lag(self) -> float:
        return float(np.nanmax([1e-3, *(lag for row in self.rows for lag in row.lags)]))

    @property
    def undrawn(self) -> list[int]:
        return list(self.ranks[self.row_numbers < 0].tolist())

    def row_of(self, rank: int) -> Row | None:
        numbers = self.row_numbers[self.ranks == rank]
        return self.rows[numbers[0]] if len(numbers) and numbers[0] >= 0 else None

    def table(self) -> pd.DataFrame:
        filled = self.filled
        states = self._by_rank([each.states for each in filled], np.int8)
        seqs = self._by_rank([each.seqs for each in filled], np.int64)
        table = pd.DataFrame(
            {
                "rank": np.repeat(self.ranks, len(self.columns)),
                "group": self._by_rank([each.groups for each in filled], np.object_),
                "seq": pd.Series(seqs, dtype="Int64").mask(seqs == NO_SEQ),
                "op": np.tile(np.array([column.op for column in self.columns], object), len(self.ranks)),
                "state": np.array([cell.state for cell in Cell], object).take(states),
                "stage": np.array([cell.stage for cell in Cell], object).take(states),
                "at_fault": self._by_rank([each.at_fault for each in filled], np.bool_),
            }
        )
        lags = self._by_rank([each.lags for each in filled if each.lags is not None], np.float64)
        return table.assign(lag_ms=lags * 1000) if self.is_by_lag else table

    def _by_rank(self, columns: list[NDArray[Item]], kind: type[Item]) -> NDArray[Item]:
        return np.array([column[self.items] for column in columns], kind).T.ravel()
