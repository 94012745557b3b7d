"""How far each rank has got in a column's operation. Where the verdict's graph has that operation, it decides."""

from functools import cached_property

import numpy as np
import pandas as pd

from dbgext.analysis.hangs.facts import Strength
from dbgext.analysis.hangs.operations import Operation
from dbgext.analysis.hangs.waits import Wait
from dbgext.analysis.heatmap.columns import Collectives, Waits
from dbgext.analysis.heatmap.families import Family
from dbgext.analysis.heatmap.focus import Focus, position_of
from dbgext.analysis.heatmap.grid import NO_SEQ, Cell, Filled, States
from dbgext.arrays import Bools, Ints
from dbgext.tables.calls import PARTIAL_OPS
from dbgext.tables.rows import EntryRow

_NO_GROUP = -1


class _Seats:
    """A family, with an item for each rank."""

    def __init__(self, focus: Focus, family: Family, index: dict[int, int], stands: dict[str, int]) -> None:
        look = focus.look
        self.keys = family.groups
        self.group = np.full(len(index), _NO_GROUP)
        self.last_seq = np.zeros(len(index), int)
        for number, key in enumerate(self.keys):
            members, last = [m for m in look.group[key].members if m in index], look.last_seq.get(key, {})
            rows = [index[member] for member in members]
            self.group[rows] = number
            self.last_seq[rows] = [last.get(member, 0) for member in members]
        self.stand = np.array([stands[key] for key in self.keys])[self.group]
        self.names = np.array([*map(look.group_name, self.keys), family.title], object)[self.group]

    def are_in(self, groups: set[str]) -> Bools:
        return np.isin(self.group, [number for number, key in enumerate(self.keys) if key in groups])

    def have_a_peer(self, among: Bools) -> Bools:
        return np.isin(self.group, self.group[among])


class Cells:
    """Its arrays have an item for each rank of the job."""

    def __init__(self, focus: Focus, entries: pd.DataFrame, stands: dict[str, int]) -> None:
        self._focus, self._entries, self._stands = focus, entries, stands
        look = focus.look
        self.ranks: Ints = np.array(sorted(look.rank))
        self.index = {rank: row for row, rank in enumerate(self.ranks.tolist())}
        self._like = np.array([self.index.get(look.rank[rank].like, row) for rank, row in self.index.items()])
        self._has_record = np.array([look.rank[rank].has_record for rank in self.index])
        self._is_outdated = np.isin(self.ranks, list(focus.graph.facts.outdated))
        self._is_accused = np.isin(self.ranks, list(focus.accused))
        # A dump may be of the active entries alone. Then a completed one has not been lost.
        self._keeps_completed = np.isin(self.ranks, look.entries.loc[look.entries["done"], "rank"].unique())
        self._operations = {position_of(each): each for each in focus.held if each.kind == "collective"}
        self._seats: dict[Family, _Seats] = {}

    def fill(self, column: Collectives | Waits) -> Filled:
        return self._fill_collectives(column) if isinstance(column, Collectives) else self._fill_waits(column)

    def entries_of(self, column: Collectives) -> pd.DataFrame:
        near = self._entries[self._entries["seq"].isin(set(column.seqs.values()))]
        return near[near["seq"] == near["group"].astype(object).map(column.seqs)]

    def _fill_collectives(self, column: Collectives) -> Filled:
        if column.family not in self._seats:
            self._seats[column.family] = _Seats(self._focus, column.family, self.index, self._stands)
        seats, entries = self._seats[column.family], self.entries_of(column)
        seqs = seats.stand + (column.column.distance or 0)
        takes_part = seats.are_in(set(column.seqs))
        # A group whose ranks gave only digests has few entries. It made the call that their kind made.
        takes_part |= takes_part[self._like] & (seats.group != _NO_GROUP) & ~seats.are_in(column.known)

        states = self._without_entries(seats, seqs, entries)
        rows = self._rows(entries["rank"].tolist())
        states[rows] = self._with_entries(entries)
        is_told = np.isin(np.arange(len(states)), rows) | (seats.last_seq < seqs)
        is_copied = ~is_told & self._has_record & takes_part[self._like] & (states[self._like] != Cell.MISSING)
        states = np.where(is_copied, states[self._like], states)
        states[~takes_part] = Cell.NO_PART

        at_fault = np.zeros(len(states), bool)
        for operation in filter(None, map(self._operations.get, column.seqs.items())):
            self._mark_missing(states, operation.missing)
            at_fault[self._rows(list(operation.awaited & self._focus.accused))] = True
            self._mark_faulty(states, at_fault, operation)
        has_completed = np.isin(states, (Cell.COMPLETED, Cell.OVERWRITTEN))
        is_left_behind = np.isin(states, (Cell.ISSUED, Cell.STARTED)) & seats.have_a_peer(has_completed)
        is_odd = np.isin(states, (Cell.MISSING, Cell.MISMATCHED)) | is_left_behind
        at_fault |= self._is_accused & is_odd & bool(self._focus.faults)
        lags = None
        if "lag" in entries:
            lags = np.full(len(states), np.nan)
            lags[rows] = entries["lag"]
        names = np.where(takes_part, seats.names, column.family.title)
        return Filled(states, at_fault, names, np.where(takes_part, seqs, column.column.seq or NO_SEQ), lags)

    def _without_entries(self, seats: _Seats, seqs: Ints, entries: pd.DataFrame) -> States:
        """By the ranks' counters alone."""
        has_issued = seats.last_seq >= seqs
        needs_all = ~entries["op"].isin(PARTIAL_OPS)
        is_completed = seats.are_in(set(entries.loc[entries["done"] & needs_all, "group"]))
        cannot_end = seats.have_a_peer(~has_issued & self._has_record) & ~is_completed & bool(needs_all.all())
        may_have_come_since = is_completed | self._is_outdated | self._focus.is_moving
        by_condition = {
            Cell.SILENT: ~self._has_record,
            Cell.UNRECORDED: np.where(has_issued, cannot_end, may_have_come_since),
            Cell.MISSING: ~has_issued,
            Cell.OVERWRITTEN: self._keeps_completed,
        }
        return np.select(list(by_condition.values()), list(by_condition), int(Cell.COMPLETED)).astype(np.int8)

    def _with_entries(self, entries: pd.DataFrame) -> States:
        has_started = (entries["is_timed"] & entries["started"]) | entries.index.isin(self._entered_by_hosts)
        by_condition = {Cell.MISMATCHED: entries["odd"], Cell.COMPLETED: entries["done"], Cell.STARTED: has_started}
        return np.select(list(by_condition.values()), list(by_condition), int(Cell.ISSUED)).astype(np.int8)

    @cached_property
    def _entered_by_hosts(self) -> list[int]:
        waits = (wait for each in self._operations.values() if not each.is_on_device for wait in each.waits)
        return [wait.entry.id for wait in waits if _has_started(wait)]

    def _fill_waits(self, column: Waits) -> Filled:
        states = np.full(len(self.ranks), Cell.NO_PART, np.int8)
        at_fault = np.zeros(len(states), bool)
        states[self._rows(list(column.awaited))] = Cell.ISSUED
        for operation in dict.fromkeys(column.pending.values()):
            for wait in operation.waits:
                states[self.index[wait.rank]] = Cell.STARTED if _has_started(wait) else Cell.ISSUED
            self._mark_faulty(states, at_fault, operation)
        self._mark_missing(states, {rank for rank, operation in column.awaited.items() if rank in operation.missing})
        at_fault |= self._is_accused & np.isin(self.ranks, list(column.awaited))
        groups = np.full(len(states), column.column.group, object)
        for rank, operation in (column.pending | column.awaited).items():
            if operation.kind == "transfer" and rank in self.index:
                groups[self.index[rank]] = self._focus.look.group_name(operation.entry.group)
        return Filled(states, at_fault, groups, np.full(len(states), NO_SEQ))

    def _mark_missing(self, states: States, ranks: set[int]) -> None:
        rows = self._rows(list(ranks))
        seen = np.where(self._is_outdated[rows], Cell.UNRECORDED, Cell.MISSING)
        states[rows] = np.where(self._has_record[rows], seen, Cell.SILENT)

    def _mark_faulty(self, states: States, at_fault: Bools, operation: Operation) -> None:
        """The accused ranks' own part in an operation of the fault."""
        focus = self._focus
        if operation not in focus.faulty:
            return
        waiters = focus.accused.intersection(operation.waiters)
        at_fault[self._rows(list(waiters))] = True
        if operation in self._disputed_unseen:
            states[self._rows(list(waiters & focus.culprits))] = Cell.MISMATCHED

    @cached_property
    def _disputed_unseen(self) -> set[Operation]:
        """Mismatches that the calls of one position do not show, as those of splits or of transfers."""
        found = (fault.disagreement for fault in self._focus.faults if fault.disagreement)
        return {operation for each in found if each.about != "call" for operation in each.operations}

    def _rows(self, ranks: list[int]) -> Ints:
        return np.array([self.index[rank] for rank in ranks if rank in self.index], int)


def _has_started(wait: Wait) -> bool:
    """A host has started what it waits in. Of a device, only timing tells."""
    if wait.is_stream and isinstance(wait.item, EntryRow):
        return wait.item.is_timed and wait.item.started
    return wait.strength > Strength.LOOSE
