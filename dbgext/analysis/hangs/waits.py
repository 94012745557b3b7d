"""What each rank waits for. The recorder says what is pending; the stack says whether the rank is held up by it."""

import functools
import math
from dataclasses import dataclass, field
from enum import Enum, IntEnum

import pandas as pd

from dbgext.protocol.places import Owner, owner_of
from dbgext.tables.look import Look
from dbgext.tables.rows import (
    CreationRow,
    EntryRow,
    RankRow,
    ThreadRow,
    rows,
)

_POLL_S = 5.0


class Strength(IntEnum):
    LOOSE = 0  # Pending, and the rank may or may not need it now.
    LIKELY = 1  # The first thing that the rank's host or device needs.
    CERTAIN = 2  # A thread is inside the wait.


class Doing(Enum):
    AWAITING = "inside Work.wait"
    IN_TORCH = "asleep in torch, which waits from C++ in backward, in DDP and in compiled code"
    UNCLEAR = "asleep on a lock or a future"
    ELSEWHERE = "computing, or waiting for something that is no collective"
    UNSEEN = "no stack"


@dataclass(eq=False, slots=True)
class Wait:
    rank: int
    kind: str  # collective, transfer, creation or init
    item: EntryRow | CreationRow | RankRow
    strength: Strength
    since: float  # On the rank's clock.
    age: float  # Infinite in dumps.
    timeout: float
    is_queued: bool = False  # Behind an earlier operation on the same device.

    @property
    def entry(self) -> EntryRow:
        """Of a collective or a transfer."""
        assert isinstance(self.item, EntryRow)
        return self.item


@dataclass
class Waits:
    by_rank: dict[int, list[Wait]] = field(default_factory=dict)
    idle: dict[int, float] = field(default_factory=dict)  # Seconds since the training code last communicated.
    blind: set[int] = field(default_factory=set)  # Inside torch.distributed, for something that is not on record.


def doing(thread: ThreadRow | None) -> Doing:
    if thread is None:
        return Doing.UNSEEN
    if thread.awaits_handle:
        return Doing.AWAITING
    return _doing_in(thread.stack[-1].file, thread.kernel_wait)


@functools.lru_cache(maxsize=1024)
def _doing_in(file: str, kernel_wait: str) -> Doing:
    if "futex" not in kernel_wait and kernel_wait != "unknown":
        return Doing.ELSEWHERE
    if owner_of(file) < Owner.RUNTIME:
        return Doing.UNCLEAR
    return Doing.IN_TORCH if "torch" in file and "/utils/data/" not in file else Doing.ELSEWHERE


def find_waits(look: Look) -> Waits:
    side_groups = _side_groups(look)
    pending = look.entries[~look.entries["done"] & ~look.entries["group"].isin(side_groups)]
    # Of a rank's operations in one queue, the first holds up the rest, and a blocking call is the last.
    queues = pending.groupby(["rank", "group", "is_transfer", "peer", pending["op"].where(pending["is_transfer"], "")])
    is_first = queues.cumcount() == 0
    is_last = (queues.cumcount(ascending=False) == 0) & (pending["backend"] == "gloo")
    firsts = set(pending.index[is_first].tolist())
    entries: dict[int, list[EntryRow]] = {}
    for entry in rows(pending[is_first | is_last | (pending["waiter"] != 0)], EntryRow):
        entries.setdefault(entry.rank, []).append(entry)
    creations = {row.rank: row for row in rows(look.creations[~look.creations["done"]], CreationRow)}
    side_threads: dict[int, list[ThreadRow]] = {}
    for thread in rows(look.threads[look.threads["awaits_handle"] & ~look.threads["main"]], ThreadRow):
        side_threads.setdefault(thread.rank, []).append(thread)

    found = Waits(idle=_idle_times(look, side_groups))
    for rank, row in look.rank.items():
        if row.state == "exited" or row.paused or not row.has_record:
            continue
        if row.init == "in":
            waits = [_wait(row, "init", row, Strength.CERTAIN, row.init_started, row.init_timeout)]
        elif creation := creations.get(rank):
            waits = [_wait(row, "creation", creation, Strength.CERTAIN, creation.started, creation.timeout)]
        else:
            waits = _operation_waits(
                look, row, entries.get(rank, []), firsts, side_threads.get(rank, []), found.idle[rank]
            )
        if waits:
            found.by_rank[rank] = waits
        elif is_in_distributed(look.main_thread.get(rank)):
            found.blind.add(rank)
    return found


def is_in_distributed(thread: ThreadRow | None) -> bool:
    if thread is None:
        return False
    top = thread.stack[-1]
    is_leaving = any(frame.function == "destroy_process_group" for frame in thread.stack)
    return bool(thread.awaits_handle or (top.file.endswith("distributed_c10d.py") and not is_leaving))


def _wait(
    rank: RankRow, kind: str, item: EntryRow | CreationRow | RankRow, strength: Strength, since: float, timeout: float
) -> Wait:
    age = rank.time - since
    return Wait(rank.rank, kind, item, strength, since, math.inf if math.isnan(age) else age, timeout)


def _operation_waits(
    look: Look, rank: RankRow, entries: list[EntryRow], firsts: set[int], side_threads: list[ThreadRow], idle: float
) -> list[Wait]:
    """`firsts` has the ids of the entries that are first in their queues."""

    def wait(entry: EntryRow, strength: Strength) -> Wait:
        since = entry.waited if entry.waiter else entry.created
        made = _wait(rank, "transfer" if entry.is_transfer else "collective", entry, strength, since, entry.timeout)
        if strength < Strength.CERTAIN:
            made.age = min(made.age, idle)  # A rank that goes on communicating is not held up.
        return made

    main = look.main_thread.get(rank.rank)
    state = doing(main)
    on_host = [entry for entry in entries if entry.backend == "gloo"]
    if main and state == Doing.AWAITING and (awaited := _awaited(main, on_host)):
        return [wait(entry, Strength.CERTAIN) for entry in awaited]

    candidates = [entry for entry in entries if entry.id in firsts]
    if state != Doing.UNSEEN:
        is_polling = rank.time - rank.last_poll < _POLL_S
        state = Doing.IN_TORCH if is_polling else state
        # gloo's transfers complete only inside wait(), and what another thread issued is that thread's concern.
        others = {thread.thread_id for thread in side_threads}
        candidates = [
            entry
            for entry in candidates
            if entry.backend != "gloo"
            or (state != Doing.ELSEWHERE and (is_polling or not entry.is_transfer) and entry.thread_id not in others)
        ]
        if not candidates and main and main.kernel_wait:
            # The main thread sleeps, and the last that the rank did was to enter this wait: training runs on a thread.
            newest = [wait(entry, Strength.LIKELY) for thread in side_threads for entry in _awaited(thread, on_host)]
            return [each for each in newest if rank.time - each.since <= idle + 0.1]

    holding = [entry for entry in candidates if not entry.overtaken]
    if not holding and (state in (Doing.AWAITING, Doing.IN_TORCH) or (state == Doing.UNSEEN and on_host)):
        holding = candidates
    waits = []
    for entry in candidates:
        is_head = entry in holding[:1] or (entry in holding and not entry.created > holding[0].created)
        is_held = state in (Doing.AWAITING, Doing.IN_TORCH, Doing.UNSEEN) or _names_a_wait(main)
        is_held |= entry.backend != "gloo" and (state != Doing.ELSEWHERE or not (main and main.kernel_wait))
        waits.append(wait(entry, Strength.LIKELY if is_head and is_held else Strength.LOOSE))
        waits[-1].is_queued = entry.backend != "gloo" and not is_head and not entry.overtaken
    return waits


def _names_a_wait(thread: ThreadRow | None) -> bool:
    """Whether the line that a thread sleeps in calls `wait`, as it does for a future, which has no Python frame."""
    return thread is not None and doing(thread) == Doing.UNCLEAR and "wait" in thread.stack[-1].code


def _awaited(thread: ThreadRow, entries: list[EntryRow]) -> list[EntryRow]:
    """The operations that a thread inside Work.wait is certain to need."""
    if transfers := [entry for entry in entries if entry.waiter == thread.thread_id]:
        return transfers
    own = [entry for entry in entries if not entry.is_transfer and entry.thread_id in (thread.thread_id, 0)]
    if own and thread.stack[-1].file.endswith("distributed_c10d.py"):
        return [entry for entry in own if entry.group == own[-1].group]
    return own[:1] if len({entry.group for entry in own}) == 1 else []


def _side_groups(look: Look) -> set[str]:
    """Groups that advance on a rank whose main thread is stuck: another thread drives them, like a heartbeat."""
    entries = look.entries
    blocked = {rank: thread.thread_id for rank, thread in look.main_thread.items() if thread.awaits_handle}
    main_ids = entries["rank"].map(pd.Series(blocked, dtype="Int64")).fillna(0).astype("int64")
    is_main = (main_ids != 0) & ((entries["thread_id"] == main_ids) | (entries["waiter"] == main_ids))
    stuck_since = entries[is_main & ~entries["done"]].groupby("rank")["created"].max()
    is_later = entries["created"] > entries["rank"].map(stuck_since).astype(float) + 0.2
    return set(entries.loc[is_later & entries["done"] & ~is_main & (entries["thread_id"] != 0), "group"])


def _idle_times(look: Look, side_groups: set[str]) -> dict[int, float]:
    if not look.is_live:
        return dict.fromkeys(look.rank, math.inf)
    entries = look.entries
    times = entries["finished"].fillna(entries["created"]).mask(entries["group"].isin(side_groups), -math.inf)
    parts = [times.groupby(entries["rank"]).max(), look.creations.groupby("rank")["started"].max()]
    latest = pd.concat([part.astype(float) for part in parts]).groupby(level=0).max().to_dict()
    found = {}
    for rank, row in look.rank.items():
        idle = row.time - latest[rank] if rank in latest and row.state != "exited" else row.idle
        found[rank] = math.inf if math.isnan(idle) else idle
    return found
