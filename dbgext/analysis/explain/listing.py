"""Which operations `collectives` lists: those at which the job stands, and a few that led up to them.

They come from the verdict's own wait graph. A ring of thousands of entries has room for no more.
"""

from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import NamedTuple

import pandas as pd

from dbgext.analysis.differences import alignment
from dbgext.analysis.differences.alignment import Side
from dbgext.analysis.hangs.assessment import Assessment
from dbgext.analysis.hangs.operations import Operation
from dbgext.protocol.collector import without_collector
from dbgext.protocol.places import Frame
from dbgext.tables.calls import PARTIAL_OPS
from dbgext.tables.look import POSITION, Look
from dbgext.tables.rows import EntryRow, GroupRow, rows

_WIDTH = 12  # Completed operations fill a list up to this.
_MOST_OF_A_KIND = 24  # For each reason to be listed.
_MOST_INTERLEAVED = 8
_MOST_TRANSFERS_READ = 2000


class _Collective(NamedTuple):
    group: str
    seq: int


class _Transfers(NamedTuple):
    """One rank's pending sends, or receives, that would read the same."""

    rank: int
    group: str
    call: str
    site: Frame | None


_Key = _Collective | _Transfers


@dataclass
class Position:
    group: str
    seq: int | None  # None for a send or receive.
    sides: list[Side]
    missing: list[int]  # The ranks that owe it.
    count: int = 1  # Of alike transfers.

    @property
    def pending(self) -> list[int]:
        return [rank for side in self.sides for rank in side.pending]


class Tally(NamedTuple):
    recorded: int
    shown: int
    pending_left_out: int


@dataclass
class Listing:
    positions: list[Position]
    first: Position | None  # The disagreement, or else the pending operation, that says most.
    collectives: Tally
    transfers: Tally


@without_collector
def listing(look: Look) -> Listing:
    return _Lister(look).listing()


class _Lister:
    def __init__(self, look: Look) -> None:
        self._look, self._assessment = look, Assessment(look)
        self._conflicts = alignment.conflicts(look)
        self._table = alignment.positions(look, self._conflicts)
        self._transfers = look.entries[look.entries["is_transfer"]]
        self._pending_transfers = self._transfers[~self._transfers["done"]]
        self._faults = [standstill.fault for standstill in self._assessment.standstills]
        self._blamed = {rank for fault in self._faults for rank in fault.culprits | fault.suspects}
        self._operations: dict[_Key, Operation] = {}
        for operation in filter(_is_recorded, self._assessment.graph.operations):
            self._operations.setdefault(self._key(operation.entry), operation)

    def listing(self) -> Listing:
        at_fault = _first_few([*self._disputed(), *self._at_fault()])
        behind = [*_first_few(self._transfers_of_the_blamed()), *_first_few(self._waited_in())]
        needed = list(dict.fromkeys([*at_fault, *behind, *_first_few(self._other_pending_transfers())]))
        lead_up = self._lead_up(at_fault, needed)
        keys = list(dict.fromkeys([*lead_up, *needed]))
        collectives = [key for key in keys if isinstance(key, _Collective)]
        transfers = [key for key in keys if isinstance(key, _Transfers)]
        found = self._collectives(collectives) | self._alike_transfers(transfers)
        positions = [found[key] for key in keys]
        telling = (found[key] for key in [*needed, *lead_up] if found[key].pending or found[key].sides[0].is_odd)
        return Listing(positions, next(telling, None), *self._tallies(positions))

    def _key(self, entry: EntryRow) -> _Key:
        if not entry.is_transfer:
            return _Collective(entry.group, entry.seq)
        site = alignment.call_site(self._look, entry)
        return _Transfers(entry.rank, entry.group, alignment.describe_call(entry), site)

    def _disputed(self) -> list[_Key]:
        """Where a stuck group's disagreement began, and the first of all, which the ranks may have got over."""
        disagreements = [fault.disagreement for fault in self._faults if fault.disagreement]
        began = [self._key(side.entry) for each in disagreements for side in each.sides]
        return [*began, *_collectives_in(self._table[self._table["conflicted"]].head(1))]

    def _at_fault(self) -> list[_Key]:
        """What each fault holds up directly, taken in turns, so that none crowds out another."""
        in_turns = chain.from_iterable(zip_longest(*(fault.operations[:_MOST_OF_A_KIND] for fault in self._faults)))
        return [self._key(operation.entry) for operation in in_turns if operation and _is_recorded(operation)]

    def _transfers_of_the_blamed(self) -> list[_Key]:
        pending = self._pending_transfers
        own, awaited = pending[pending["rank"].isin(self._blamed)], pending[pending["peer"].isin(self._blamed)]
        return self._keys_of(pd.concat([own, awaited]))

    def _waited_in(self) -> list[_Key]:
        """Where each rank stands, without all that is queued behind that."""
        graph = self._assessment.graph
        reached = [item for item in self._operations.items() if not item[1].is_queued]
        reached.sort(key=lambda item: (-item[1].strength, item[1].waiters[0], graph.began(item[1])))
        # The graph leaves out what only paused or exited ranks have pending.
        return [key for key, _ in reached] or _collectives_in(self._table[self._table["pending"]].head(1))

    def _other_pending_transfers(self) -> list[_Key]:
        """Where no fault says which of them matter."""
        return [] if self._faults else self._keys_of(self._pending_transfers)

    def _keys_of(self, transfers: pd.DataFrame) -> list[_Key]:
        return [self._key(entry) for entry in rows(transfers.head(_MOST_TRANSFERS_READ), EntryRow)]

    def _lead_up(self, at_fault: list[_Key], needed: list[_Key]) -> list[_Key]:
        """In the order of time, the collectives around the first at fault, as far as there is room."""
        focus = next((key for key in [*at_fault, *needed] if isinstance(key, _Collective)), None)
        table = self._of_one_rank(focus)
        keys = _collectives_in(table)
        centre = keys.index(focus) if focus in keys else alignment.first_trouble(table)
        by_distance = sorted(range(len(keys)), key=lambda index: abs(index - centre))
        room = max(_WIDTH - len(needed), 0)
        fillers = [keys[index] for index in by_distance if keys[index] not in needed][:room]
        return [key for key in keys if key in fillers or key in needed] if fillers else []

    def _of_one_rank(self, focus: _Collective | None) -> pd.DataFrame:
        """Among many groups, the positions of one rank that has a part in the trouble."""
        look, table = self._look, self._table
        if table["group"].nunique() <= _MOST_INTERLEAVED:
            return table
        group = focus.group if focus else table["group"].iloc[alignment.first_trouble(table)]
        members = look.group[group].members
        rank = min(self._blamed.intersection(members) or members)
        own = [key for key in table["group"].unique() if rank in look.group[key].members]
        return table[table["group"].isin(own)]

    def _collectives(self, keys: list[_Collective]) -> dict[_Key, Position]:
        look = self._look
        entries = look.collectives.assign(odd=alignment.is_outvoted(look.collectives, self._conflicts))
        wanted = entries[pd.MultiIndex.from_frame(entries[POSITION]).isin(keys)] if keys else entries.head(0)
        at = dict(iter(wanted.groupby(POSITION)))
        found: dict[_Key, Position] = {}
        for key in keys:
            sides = alignment.sides(look, at[key])
            _add_alike(look, sides, look.group[key.group], key.seq)
            self._add_completed(key, sides)
            found[key] = Position(key.group, key.seq, sides, self._owing(key, sides))
        return found

    def _add_completed(self, key: _Collective, sides: list[Side]) -> None:
        """A dump of the active entries has only a counter for those that have completed."""
        if operation := self._operations.get(key):
            sides[-1].ranks += sorted(operation.completed.difference(*(side.ranks for side in sides)))

    def _owing(self, key: _Collective, sides: list[Side]) -> list[int]:
        """The members that are seen not to have issued it."""
        look = self._look
        if any(len(side.pending) < len(side.ranks) and side.entry.op not in PARTIAL_OPS for side in sides):
            return []  # One rank has completed it, so all have come, whatever an older record says.
        last, issuers = look.last_seq.get(key.group, {}), {rank for side in sides for rank in side.ranks}
        behind = (member for member in look.group[key.group].members if last.get(member, 0) < key.seq)
        return [member for member in behind if member not in issuers and self._is_seen(member)]

    def _is_seen(self, rank: int) -> bool:
        return self._look.rank[rank].has_record and rank not in self._assessment.facts.outdated

    def _alike_transfers(self, keys: list[_Transfers]) -> dict[_Key, Position]:
        pending = self._pending_transfers
        alike: dict[_Key, list[EntryRow]] = {}
        for entry in rows(pending[pending["rank"].isin({key.rank for key in keys})], EntryRow):
            alike.setdefault(self._key(entry), []).append(entry)
        found: dict[_Key, Position] = {}
        for key in keys:
            last = alike[key][-1]
            side = Side([key.rank], [key.rank], key.call, key.site, is_odd=False, aspect="", entry=last)
            found[key] = Position(key.group, None, [side], self._owing_other_end(key, last), len(alike[key]))
        return found

    def _owing_other_end(self, key: _Transfers, entry: EntryRow) -> list[int]:
        operation = self._operations.get(key)
        if operation is None or operation.needs_only_one or self._may_have_been_served(entry):
            return []
        return sorted(filter(self._is_seen, operation.missing))

    def _may_have_been_served(self, entry: EntryRow) -> bool:
        """A handle on the host stays pending until its owner waits for it, long after the peer has done its part."""
        counts = self._look.transfer_counts
        is_of_peer = (counts["rank"] == entry.peer) & (counts["group"] == entry.group) & (counts["op"] != entry.op)
        posted = counts.loc[is_of_peer & counts["peer"].isin([entry.rank, -1]), "posted"].sum()
        return bool(0 < entry.seq <= posted)

    def _tallies(self, positions: list[Position]) -> tuple[Tally, Tally]:
        shown = {_Collective(position.group, position.seq) for position in positions if position.seq is not None}
        pending = set(_collectives_in(self._table[self._table["pending"]]))
        transfers = sum(position.count for position in positions if position.seq is None)
        return (
            Tally(len(self._table), len(shown), len(pending - shown)),
            Tally(len(self._transfers), transfers, len(self._pending_transfers) - transfers),
        )


def _is_recorded(operation: Operation) -> bool:
    return operation.kind in ("collective", "transfer")


def _first_few(keys: list[_Key]) -> list[_Key]:
    return list(dict.fromkeys(keys))[:_MOST_OF_A_KIND]


def _collectives_in(table: pd.DataFrame) -> list[_Key]:
    return list(map(_Collective, table["group"].tolist(), table["seq"].tolist()))


def _add_alike(look: Look, here: list[Side], group: GroupRow, seq: int) -> None:
    """A rank that gave only a digest made the call that its kind made, in this group or in one like it."""
    side_of = {rank: side for side in here for rank in side.ranks}
    entries = look.collectives[look.collectives["seq"] == seq]
    entries = entries[entries["group"].isin(look.groups.loc[look.groups["desc"] == group.desc, "group"])]
    is_done = dict(zip(entries["rank"].tolist(), entries["done"].tolist(), strict=True))
    for member in group.members:
        if member not in side_of and member != (like := look.rank[member].like) and like in is_done:
            side = side_of.get(like, here[-1])
            side.ranks.append(member)
            side.pending += [member] * (not is_done[like])
