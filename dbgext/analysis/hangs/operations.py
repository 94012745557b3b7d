"""Step 2, across ranks: the waits for one operation come together, and it waits for whoever has not got to it."""

from dataclasses import dataclass, field
from functools import cached_property

from dbgext.analysis.hangs import outside
from dbgext.analysis.hangs.facts import Facts, Strength
from dbgext.analysis.hangs.waits import Kind, Wait, unrecorded_wait
from dbgext.tables.calls import PARTIAL_OPS
from dbgext.tables.rows import CreationRow, EntryRow, TransferCountRow, rows

_Link = tuple[int, str, str, int]  # Rank, group, op and peer.


@dataclass(eq=False)
class Operation:
    kind: Kind
    waits: list[Wait] = field(default_factory=list)
    missing: set[int] = field(default_factory=set)  # Have not issued it, or cannot be seen.
    behind: set[int] = field(default_factory=set)  # Have issued it, behind something else.
    completed: set[int] = field(default_factory=set)
    needs_only_one: bool = False  # Of the missing: it is a receive from any rank, or its other end is not known.
    other_end: EntryRow | None = None  # Of a transfer.

    @property
    def entry(self) -> EntryRow:
        """Of a collective or a transfer."""
        return self.waits[0].entry

    @property
    def creation(self) -> CreationRow:
        item = self.waits[0].item
        assert isinstance(item, CreationRow)
        return item

    @property
    def is_on_device(self) -> bool:
        return self.waits[0].is_stream

    @property
    def is_queued(self) -> bool:
        """No rank's stream has got to it."""
        return all(wait.is_queued for wait in self.waits)

    @cached_property
    def awaited(self) -> set[int]:
        return self.missing | self.behind

    @cached_property
    def waiters(self) -> list[int]:
        return sorted({wait.rank for wait in self.waits})

    @cached_property
    def age(self) -> float:
        return max(wait.age for wait in self.waits)

    @cached_property
    def strength(self) -> Strength:
        return max(wait.strength for wait in self.waits)

    @cached_property
    def left_behind(self) -> list[int]:
        """The ranks that are still in it, though a peer's completion shows that they have all that it takes."""
        if not self.completed or self.missing:
            return []
        is_partial = self.kind == "transfer" or self.entry.op in PARTIAL_OPS
        return [] if is_partial and (self.behind or not self.is_on_device) else self.waiters


def find_operations(facts: Facts, waits: dict[int, list[Wait]]) -> list[Operation]:
    recorded = _Matcher(facts, waits).operations()
    known = recorded + _outside(facts, recorded)
    operations = known + _unrecorded(facts, known)
    is_explained = any(
        each.strength > Strength.LOOSE and (each.awaited or each.kind != "outside") for each in operations
    )
    stalled = [] if is_explained else outside.stall(facts)
    return [*operations, Operation("outside", stalled)] if stalled else operations


def _outside(facts: Facts, recorded: list[Operation]) -> list[Operation]:
    """A thread that polls a handle waits for that, whatever its loop looks like."""
    if not facts.outside:
        return []
    on_record = {w.rank for op in recorded for w in op.waits if not w.is_stream and w.strength > Strength.LOOSE}
    return [
        Operation("outside", waits, missing, needs_only_one=is_guess)
        for waits, missing, is_guess in outside.waits_for_peers(facts, facts.outside.keys() - on_record)
    ]


def _unrecorded(facts: Facts, recorded: list[Operation]) -> list[Operation]:
    """Ranks that seem to wait, for nothing on record, wait for someone among the rest. NCCL's counts may say whom."""
    on_record = {wait.rank for operation in recorded for wait in operation.waits if not wait.is_queued}
    needs = {rank: facts.unrecorded_need(rank) for rank in facts.look.rank.keys() - on_record}
    needs_of_waiters = {rank: need for rank, need in needs.items() if need is not None}
    counted = _by_launches(facts, set(needs_of_waiters))
    # A rank that others wait for is judged as a root.
    placed = {rank for operation in recorded + counted for rank in (*operation.awaited, *operation.waiters)}
    left = {rank: need for rank, need in needs_of_waiters.items() if rank not in placed}
    if not left:
        return counted
    surest = max(left.values())
    waiters = sorted(rank for rank, need in left.items() if need == surest)
    rest = facts.look.rank.keys() - waiters
    waits = [unrecorded_wait(facts, rank, surest) for rank in waiters]
    return [
        *counted,
        Operation("unrecorded", waits, rest, needs_only_one=facts.look.count(rest) > 1 or surest == Strength.LOOSE),
    ]


def _by_launches(facts: Facts, may_wait: set[int]) -> list[Operation]:
    lagging: dict[int, tuple[list[int], set[int]]] = {}
    for rank, ahead in facts.devices.behind().items():
        lagging.setdefault(id(ahead), (ahead, set()))[1].add(rank)
    return [
        Operation("unrecorded", waits, missing)
        for ahead, missing in lagging.values()
        if (waits := [unrecorded_wait(facts, rank, Strength.LIKELY) for rank in ahead if rank in may_wait])
    ]


class _Matcher:
    """Finds, for each wait on record, who else has come to the same operation."""

    def __init__(self, facts: Facts, waits: dict[int, list[Wait]]) -> None:
        self._look, self._outdated = facts.look, facts.outdated
        self._waits = [wait for own in waits.values() for wait in own]
        self._queued = {wait.entry.id for wait in self._waits if wait.is_queued}
        self._pending = facts.look.entries[~facts.look.entries["done"]]

    def operations(self) -> list[Operation]:
        by_key: dict[tuple[object, ...], Operation] = {}
        for wait in self._waits:
            if (key := _key(wait)) not in by_key:
                by_key[key] = Operation(wait.kind)
            by_key[key].waits.append(wait)
        match = {
            "collective": self._match_collective,
            "transfer": self._match_transfer,
            "creation": self._match_creation,
            "init": self._match_init,
        }
        for operation in by_key.values():
            match[operation.kind](operation)
            operation.completed -= self._outdated
        return [each for each in by_key.values() if not _is_only_queued(each) and not _is_satisfied(each)]

    def _has_exited(self, rank: int) -> bool:
        return self._look.rank[rank].state == "exited"

    def _may_still_owe(self, rank: int) -> bool:
        """A process that froze inside a collective may have served some of its peers, and not the others."""
        row = self._look.rank[rank]
        return row.has_record or row.state in ("stopped", "unreachable")

    @cached_property
    def _pending_collectives(self) -> dict[str, dict[int, dict[int, int]]]:
        """By group, rank and sequence number, the entry's id."""
        found: dict[str, dict[int, dict[int, int]]] = {}
        table = self._pending[~self._pending["is_transfer"]]
        columns = table.index, table["group"], table["rank"].tolist(), table["seq"].tolist()
        for index, group, rank, seq in zip(*columns, strict=True):
            found.setdefault(group, {}).setdefault(rank, {})[seq] = index
        return found

    def _match_collective(self, operation: Operation) -> None:
        group, seq = operation.entry.group, operation.entry.seq
        last, pending = self._look.last_seq.get(group, {}), self._pending_collectives[group]
        waiters = set(operation.waiters)
        for member in self._look.group[group].members:
            own = pending.get(member, {})
            if seq not in own and last.get(member, 0) < seq:
                operation.missing.add(member)
            elif self._has_exited(member) and (seq in own or operation.is_on_device):
                operation.missing.add(member)  # What it had queued has gone with it.
            elif own.get(seq) in self._queued or (own and min(own) < seq and member not in waiters):
                operation.behind.add(member)
            elif seq not in own:
                operation.completed.add(member)
        if operation.completed and operation.entry.op not in PARTIAL_OPS:  # Then all have come, those unseen too.
            operation.missing = {member for member in operation.missing if self._may_still_owe(member)}
        if operation.missing and not operation.completed and operation.is_queued:
            operation.behind -= waiters  # None of them has got to it, so they do not wait for each other here.

    @cached_property
    def _pending_transfers(self) -> dict[_Link, list[EntryRow]]:
        found: dict[_Link, list[EntryRow]] = {}
        for entry in rows(self._pending[self._pending["is_transfer"]], EntryRow):
            found.setdefault((entry.rank, entry.group, entry.op, entry.peer), []).append(entry)
        return found

    @cached_property
    def _transfer_counts(self) -> dict[_Link, int]:
        counts = rows(self._look.transfer_counts, TransferCountRow)
        return {(row.rank, row.group, row.op, row.peer): row.posted for row in counts}

    def _match_transfer(self, operation: Operation) -> None:
        entry = operation.entry
        if entry.peer < 0:
            operation.missing = set(self._look.group[entry.group].members) - {entry.rank}
            operation.needs_only_one = len(self._look.members_of(entry.group)) > 2
            return
        other_end = entry.peer, entry.group, "send" if entry.op == "recv" else "recv", entry.rank
        posted, count = self._pending_transfers.get(other_end, []), self._transfer_counts.get(other_end)
        # A handle on the host stays pending until its owner waits for it, though it may have been served long ago.
        has_posted = bool(entry.seq and count and count >= entry.seq)
        is_next = has_posted or not entry.seq or not count
        match = next((other for other in posted if other.tag == entry.tag), None) if is_next else None
        if self._has_exited(entry.peer):
            operation.missing.add(entry.peer)
        elif entry.on_device and has_posted and (match is None or match.seq > entry.seq):
            operation.completed.add(entry.peer)
            operation.other_end = self._completed_transfers.get((*other_end, entry.seq))
        elif match is None and has_posted and self._has_served(entry, other_end):
            operation.other_end = None if entry.tag else self._completed_transfers.get((*other_end, entry.seq))
        elif match is None:
            operation.missing.add(entry.peer)
        elif match.id in self._queued or (entry.on_device and 0 < match.seq < entry.seq):
            operation.behind.add(entry.peer)
        else:
            operation.other_end = match

    def _has_served(self, entry: EntryRow, other_end: _Link) -> bool:
        """Whether the peer has ended its side of it. With tags, only the counts of the whole link can show that."""
        ended = self._transfer_counts[other_end] - len(self._pending_transfers.get(other_end, []))
        own = self._transfer_counts.get((entry.rank, entry.group, entry.op, entry.peer), entry.seq)
        return ended >= (own if entry.tag else entry.seq)

    @cached_property
    def _completed_transfers(self) -> dict[tuple[int, str, str, int, int], EntryRow]:
        entries = self._look.entries
        done = rows(entries[entries["is_transfer"] & entries["done"]], EntryRow)
        return {(entry.rank, entry.group, entry.op, entry.peer, entry.seq): entry for entry in done}

    @cached_property
    def _creations(self) -> dict[str, list[CreationRow]]:
        found: dict[str, list[CreationRow]] = {}
        for creation in rows(self._look.creations, CreationRow):
            found.setdefault(creation.name, []).append(creation)
        return found

    def _match_creation(self, operation: Operation) -> None:
        creation = operation.creation
        namesakes = self._creations[creation.name]
        arrived = {row.rank for row in namesakes if row.needs is creation.needs and not self._has_exited(row.rank)}
        operation.missing = set(creation.needs) - arrived

    def _match_init(self, operation: Operation) -> None:
        ranks = self._look.rank.items()
        operation.missing = {rank for rank, row in ranks if row.init not in ("in", "after") or row.state == "exited"}


def _is_only_queued(operation: Operation) -> bool:
    """All have issued it alike, each behind something else. It holds nobody up, and a large job has thousands."""
    if operation.missing or operation.completed or not operation.is_queued:
        return False
    items = [wait.entry for wait in operation.waits]
    contents = {(item.size, item.dtype, item.root) for item in items if item.size >= 0}
    return len({item.op for item in items}) == 1 and len(contents) <= 1


def _is_satisfied(operation: Operation) -> bool:
    """A transfer on the host whose peer has done its part. It stays pending until its owner calls wait()."""
    if operation.kind != "transfer" or operation.is_on_device or operation.awaited:
        return False
    return operation.strength < Strength.CERTAIN


def _key(wait: Wait) -> tuple[object, ...]:
    if wait.kind == "collective":
        return wait.kind, wait.entry.group, wait.entry.seq
    if isinstance(wait.item, CreationRow):
        return wait.kind, wait.item.name, id(wait.item.needs)
    return wait.kind, wait.entry.id if wait.kind == "transfer" else None
