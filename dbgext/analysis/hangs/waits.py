"""Step 2: the actors of each rank, and what they wait for.

A rank's *thread* is the one that trains. It waits in the operations that run on the host, in the making of a group,
outside torch, or for its stream. A rank's *stream* stands for its device: it waits in the first operation that the
thread has queued, and the later ones wait behind that.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dbgext.analysis.hangs.facts import Facts, Strength
from dbgext.analysis.stances import Stance, called_on
from dbgext.protocol.places import is_in_torch
from dbgext.tables.rows import CreationRow, EntryRow, RankRow, ThreadRow, rows

Kind = Literal["collective", "transfer", "creation", "init", "unrecorded", "outside"]
_POLL_S = 5.0  # A rank that polled a handle within this time is taken to wait for it.
_SIMULTANEOUS_S = 0.1
_MAY_BE_ON_A_FUTURE = (Stance.ON_LOCK, Stance.SYNCHRONISING)


class Actor(NamedTuple):
    rank: int
    is_stream: bool = False


@dataclass(eq=False, slots=True)
class Wait:
    rank: int
    kind: Kind
    item: EntryRow | CreationRow | RankRow
    strength: Strength
    since: float  # On the rank's clock.
    age: float  # For how long it has stood. Infinite in dumps.
    timeout: float = math.nan
    is_stream: bool = False
    is_queued: bool = False  # The stream has not got to it.

    @property
    def entry(self) -> EntryRow:
        """Of a collective or a transfer."""
        assert isinstance(self.item, EntryRow)
        return self.item


def find_waits(facts: Facts) -> dict[int, list[Wait]]:
    """By rank, the waits that are on record."""
    look = facts.look
    pending, firsts = _pending_entries(facts)
    creations = {row.rank: row for row in rows(look.creations[~look.creations["done"]], CreationRow)}
    side_threads: dict[int, list[ThreadRow]] = {}
    for thread in rows(look.threads[look.threads["awaits_handle"] & ~look.threads["main"]], ThreadRow):
        side_threads.setdefault(thread.rank, []).append(thread)

    found = {}
    for rank, row in look.rank.items():
        if not facts.has_current_record(row):
            continue
        entries = pending.get(rank, [])
        if row.init == "in":
            waits = [_wait(row, "init", row, Strength.CERTAIN, row.init_started, row.init_timeout)]
        elif creation := creations.get(rank):
            waits = [_wait(row, "creation", creation, Strength.CERTAIN, creation.started, creation.timeout)]
        elif on_host := [entry for entry in entries if not entry.on_device]:
            waits = _thread_waits(facts, row, on_host, firsts, side_threads.get(rank, []))
        else:
            waits = []
        if on_device := [entry for entry in entries if entry.on_device]:
            waits += _stream_waits(facts, row, on_device)
        if waits:
            found[rank] = waits
    return found


def is_polling(row: RankRow) -> bool:
    return row.time - row.last_poll < _POLL_S


def unrecorded_wait(facts: Facts, rank: int, strength: Strength) -> Wait:
    row, age = facts.look.rank[rank], facts.stood(rank)
    return Wait(rank, "unrecorded", row, strength, row.time - age if math.isfinite(age) else math.nan, age)


def _pending_entries(facts: Facts) -> tuple[dict[int, list[EntryRow]], set[int]]:
    """By rank, those that can be waited for; and the ids of those that are first in their queues."""
    pending = facts.training_entries[~facts.training_entries["done"]]
    # In one queue the first holds up the rest, and a host that blocks stands in the last.
    queues = pending.groupby(["rank", "group", "is_transfer", "peer", pending["op"].where(pending["is_transfer"], "")])
    is_first = queues.cumcount() == 0
    is_last = (queues.cumcount(ascending=False) == 0) & ~pending["on_device"]
    found: dict[int, list[EntryRow]] = {}
    for entry in rows(pending[is_first | is_last | (pending["waiter"] != 0)], EntryRow):
        found.setdefault(entry.rank, []).append(entry)
    return found, set(pending.index[is_first].tolist())


def _stream_waits(facts: Facts, row: RankRow, entries: list[EntryRow]) -> list[Wait]:
    """No record says which stream an operation is on. One that a later one has overtaken has its own."""
    need = facts.need_of_stream(row.rank)
    head = next((entry for entry in entries if not entry.overtaken), None)
    has_free_head = head is not None and (head.started or not head.is_timed)
    # A host that goes on queueing work is no sign of progress, if it is known when its device last ended any.
    moved = row.time - facts.last_completion.get(row.rank, math.nan)
    moved = facts.idle[row.rank] if math.isnan(moved) or not facts.look.is_live else moved
    waits = []
    for entry in entries:
        is_head = head is not None and not entry.overtaken and not entry.created > head.created
        is_queued = not entry.started if entry.is_timed else not (is_head or entry.overtaken)
        is_needed = not entry.overtaken or (need > Strength.LOOSE and not has_free_head)
        is_posted_early = entry.op == "recv" and need == Strength.LOOSE
        strength = Strength.LIKELY if is_needed and not is_queued and not is_posted_early else Strength.LOOSE
        wait = _entry_wait(row, entry, strength, moved)
        wait.is_stream, wait.is_queued = True, is_queued
        waits.append(wait)
    return waits


def _thread_waits(
    facts: Facts, row: RankRow, entries: list[EntryRow], firsts: set[int], side_threads: list[ThreadRow]
) -> list[Wait]:
    """In operations that run on the host."""
    thread, stance, idle = facts.look.training_thread.get(row.rank), facts.stance(row.rank), facts.idle[row.rank]
    if thread and stance == Stance.AWAITING and (awaited := _awaited(thread, entries)):
        return [_entry_wait(row, entry, Strength.CERTAIN, math.inf) for entry in awaited]
    candidates = [entry for entry in entries if entry.id in firsts]
    if thread is None:
        return _first_is_needed(row, candidates, idle)

    polls = is_polling(row)
    # A transfer completes only inside wait(), and what another thread issued is that thread's concern.
    others = {each.thread_id for each in side_threads}
    candidates = [each for each in candidates if (polls or not each.is_transfer) and each.thread_id not in others]
    # A future has no frame, so only its caller's line shows the wait.
    awaits_future = stance in _MAY_BE_ON_A_FUTURE and "wait" in called_on(thread.stack[-1])
    is_in_torch_call = stance in (Stance.AWAITING, Stance.IN_DISTRIBUTED, Stance.IN_TORCH)
    if candidates and (polls or awaits_future or is_in_torch_call):
        return _first_is_needed(row, candidates, idle)
    if candidates and stance in _MAY_BE_ON_A_FUTURE:
        return [_entry_wait(row, entry, Strength.LOOSE, idle) for entry in candidates]
    if not thread.kernel_wait:
        return []
    # It sleeps, and the last that the rank did was to enter another thread's wait: that thread trains.
    theirs = (
        _entry_wait(row, entry, Strength.LIKELY, idle) for each in side_threads for entry in _awaited(each, entries)
    )
    return [wait for wait in theirs if row.time - wait.since <= idle + _SIMULTANEOUS_S]


def _first_is_needed(row: RankRow, entries: list[EntryRow], idle: float) -> list[Wait]:
    first = next((entry for entry in entries if not entry.overtaken), entries[0])
    return [_entry_wait(row, entry, Strength.LIKELY if entry is first else Strength.LOOSE, idle) for entry in entries]


def _awaited(thread: ThreadRow, entries: list[EntryRow]) -> list[EntryRow]:
    """The operations that a thread inside Work.wait is certain to need."""
    if transfers := [entry for entry in entries if entry.waiter == thread.thread_id]:
        return transfers
    own = [entry for entry in entries if not entry.is_transfer and entry.thread_id in (thread.thread_id, 0)]
    is_blocking_call = is_in_torch(thread.stack[-1].file, "torch.distributed.distributed_c10d")
    if own and is_blocking_call:
        return [entry for entry in own if entry.group == own[-1].group]
    return own[:1] if len({entry.group for entry in own}) == 1 else []


def _entry_wait(row: RankRow, entry: EntryRow, strength: Strength, moved: float) -> Wait:
    """`moved` is the time since the actor last got on, which ends any wait that is only presumed."""
    since = entry.waited if entry.waiter else entry.created
    wait = _wait(row, "transfer" if entry.is_transfer else "collective", entry, strength, since, entry.timeout)
    wait.age = min(wait.age, moved)
    return wait


def _wait(
    row: RankRow, kind: Kind, item: EntryRow | CreationRow | RankRow, strength: Strength, since: float, timeout: float
) -> Wait:
    age = row.time - since
    return Wait(row.rank, kind, item, strength, since, math.inf if math.isnan(age) else age, timeout)
