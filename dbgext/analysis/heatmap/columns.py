"""The few operations that tell the story: the fault's, those that ranks stand in, and the fault's neighbours.

Siblings rarely have the same sequence numbers, so they line up by their distance from the collective at which each
stands. Those that made different calls there get a column for each call.
"""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
import pandas as pd

from dbgext.analysis.differences import alignment
from dbgext.analysis.hangs.operations import Operation
from dbgext.analysis.heatmap.families import Family
from dbgext.analysis.heatmap.focus import Focus, Position, position_of
from dbgext.analysis.heatmap.grid import Column
from dbgext.arrays import Bools
from dbgext.protocol.messages.communication import SPLIT
from dbgext.protocol.ranksets import format_ranks
from dbgext.tables.calls import OTHER_END
from dbgext.tables.look import POSITION, Look

_MOST_COLUMNS = 16
_MOST_NEIGHBOURS = 6
_WEIGHT_AHEAD = 2  # What led to a fault says more than what is queued behind it.
_NAMES_BY_KIND = {"init": ("default", "init_process_group"), "unrecorded": ("unknown", "call not on record")}


class _Tier(IntEnum):
    FAULT = 0
    WAIT = 1
    NEIGHBOUR = 2


@dataclass(eq=False)
class Collectives:
    """A column with one collective of each of these groups."""

    column: Column
    family: Family
    seqs: dict[str, int]
    known: set[str]  # The groups that have a collective on record at this distance, in whichever column.


@dataclass(eq=False)
class Waits:
    """A column for operations that have no position: transfers, and the making of groups."""

    column: Column
    pending: dict[int, Operation] = field(default_factory=dict)
    awaited: dict[int, Operation] = field(default_factory=dict)  # By the rank that it waits for.


class Layout:
    def __init__(self, focus: Focus, families: list[Family], entries: pd.DataFrame) -> None:
        """`entries` are the collectives that may be drawn, with `odd` for those that are outvoted."""
        self._focus, self._families = focus, families
        self._family_number = {key: number for number, family in enumerate(families) for key in family.groups}
        positions = _positions(focus.look, entries)
        self.stands = self._stands(positions)
        self._positions = positions.assign(
            family=positions["group"].map(self._family_number),
            distance=positions["seq"] - positions["group"].map(self.stands),
        )

    def latest(self) -> list[Collectives]:
        return self._collectives(self._merged().sort_values("time", kind="stable").tail(_MOST_COLUMNS))

    def around_the_fault(self, with_set_up: bool) -> list[Collectives | Waits]:
        """In blocks by group, those of the fault first."""
        merged = self._merged()
        telling = merged[merged["tier"] < _Tier.NEIGHBOUR].sort_values(["tier", "time"], kind="stable")
        found: list[Collectives | Waits] = [*self._collectives(telling.head(_MOST_COLUMNS)), *self._waits(with_set_up)]
        found = sorted(found, key=lambda each: not each.column.is_fault)[:_MOST_COLUMNS]
        room = min(_MOST_NEIGHBOURS, _MOST_COLUMNS - len(found))
        found += self._collectives(self._neighbours(merged).head(room))
        blocks = list(dict.fromkeys(each.column.group for each in found))
        return sorted(found, key=lambda each: (blocks.index(each.column.group), each.column.distance or 0))

    def _stands(self, positions: pd.DataFrame) -> dict[str, int]:
        """For each group: its part in the fault, or else its first pending collective, or else its next."""
        look = self._focus.look
        stands = {key: max(look.last_seq.get(key, {}).values(), default=0) + 1 for key in self._family_number}
        if self._focus.is_moving:
            stands |= self._stands_in_motion(positions)
        else:
            stands |= _by_group(positions[positions["pending"]].groupby("group")["seq"].min())
        return stands | dict(sorted(self._focus.fault_positions, reverse=True))

    def _stands_in_motion(self, positions: pd.DataFrame) -> dict[str, int]:
        """Siblings whose records overlap are in step, and were only asked at different moments."""
        seqs = positions.groupby("group")["seq"]
        families = seqs.max().index.map(self._family_number)
        common_end = seqs.max().groupby(families).transform("min")
        is_in_step = seqs.min().groupby(families).transform("max") <= common_end
        return _by_group(common_end.where(is_in_step, seqs.max()) + 1)

    def _merged(self) -> pd.DataFrame:
        """A row for each possible column."""
        focus, positions = self._focus, self._positions
        waited = {position_of(each) for each in focus.held if each.kind == "collective" and focus.is_telling(each)}
        tier = pd.Series(int(_Tier.NEIGHBOUR), positions.index)
        tier = tier.mask(_is_among(positions, waited), int(_Tier.WAIT))
        tier = tier.mask(_is_among(positions, focus.fault_positions), int(_Tier.FAULT))
        is_drawn = (positions["distance"] < 0) | (not focus.is_moving) | bool(focus.fault_positions)
        columns = positions.assign(tier=tier)[is_drawn].groupby(["family", "distance", "op"], as_index=False)
        return columns.agg(tier=("tier", "min"), time=("time", "median"))

    def _neighbours(self, merged: pd.DataFrame) -> pd.DataFrame:
        """The nearest first. Where the fault is in no collective, they are the latest."""
        others = merged[merged["tier"] == _Tier.NEIGHBOUR]
        own = self._positions[self._positions["group"].isin({group for group, _ in self._focus.fault_positions})]
        if own.empty:
            is_queued = others["distance"] > 0
            return others.assign(is_queued=is_queued).sort_values(["is_queued", "time"], ascending=[True, False])
        others = others.merge(own[["family", "distance", "op"]].drop_duplicates())
        return others.sort_values("distance", key=lambda steps: steps.abs().mask(steps > 0, steps * _WEIGHT_AHEAD))

    def _collectives(self, chosen: pd.DataFrame) -> list[Collectives]:
        found = []
        for number, distance, op, tier in chosen[["family", "distance", "op", "tier"]].itertuples(index=False):
            here = self._positions[(self._positions["family"] == number) & (self._positions["distance"] == distance)]
            seqs = _by_group(here[here["op"] == op].set_index("group")["seq"])
            family, numbers = self._families[number], set(seqs.values())
            shared = numbers.pop() if len(numbers) == 1 else None
            column = Column(family.title, op, shared, int(distance), tier == _Tier.FAULT)
            found.append(Collectives(column, family, seqs, set(here["group"])))
        return found

    def _waits(self, with_set_up: bool) -> list[Waits]:
        focus = self._focus
        found: dict[tuple[str, str], Waits] = {}

        def column_for(operation: Operation, group: str, op: str) -> Waits:
            waits = found.setdefault((group, op), Waits(Column(group, op)))
            waits.column.is_fault |= operation in focus.faulty
            return waits

        # A rank with several in one column shows its part in the fault.
        for operation in sorted(focus.held, key=lambda each: (each in focus.faulty, each.strength)):
            if (names := self._names(operation, with_set_up)) is None:
                continue
            group, op = names
            column_for(operation, group, op).pending |= dict.fromkeys(operation.waiters, operation)
            if awaited := self._debtors(operation) | operation.behind:
                column_for(operation, group, OTHER_END.get(op, op)).awaited |= dict.fromkeys(awaited, operation)
        return [each for each in found.values() if any(map(focus.is_telling, (each.pending | each.awaited).values()))]

    def _names(self, operation: Operation, with_set_up: bool) -> tuple[str, str] | None:
        """The group and the op of its column, if it gets one of this kind."""
        if operation.kind == "transfer" and operation.entry.group in self._family_number:
            return self._families[self._family_number[operation.entry.group]].title, operation.entry.op
        if not with_set_up:
            return None
        if operation.kind == "creation":
            name, members = operation.creation.name, format_ranks(operation.creation.members, most=4)
            # Calls for the same members do not meet if the ranks count them differently, so the name is part of it.
            return f"{name} [{members}]", "split_group" if name.startswith(SPLIT) else "new_group"
        if operation.kind == "outside":
            via = self._focus.graph.facts.outside[operation.waiters[0]]["via"]
            return "none", via if operation.awaited else "blocked"
        return _NAMES_BY_KIND.get(operation.kind)

    def _debtors(self, operation: Operation) -> set[int]:
        """Any one rank of several owes nothing for certain. In a pipeline, half of all ranks owe a transfer."""
        is_vague = operation.needs_only_one or operation.kind == "transfer"
        return operation.missing & self._focus.accused if is_vague else operation.missing


def _positions(look: Look, entries: pd.DataFrame) -> pd.DataFrame:
    """Each position once, with the `op` that most ranks made there."""
    ranked = entries.assign(is_unknown=entries["op"] == "?").sort_values(["is_unknown", "odd"], kind="stable")
    usual = ranked.drop_duplicates(POSITION)[[*POSITION, "op"]]
    positions = alignment.positions(look, entries[entries["odd"]]).merge(usual)
    return positions.astype({"group": object, "op": object})


def _by_group(values: pd.Series) -> dict[str, int]:
    return dict(zip(values.index.tolist(), values.tolist(), strict=True))


def _is_among(positions: pd.DataFrame, wanted: set[Position]) -> Bools:
    return np.array([each in wanted for each in zip(positions["group"], positions["seq"].tolist(), strict=True)], bool)
