"""Step 4: how long a fault has stood, and how long it may before the job counts as hung.

    0 ──────── usual ──────── limit ────────►
       healthy       unknown         hung

`usual` comes from the job's history at the same place. `limit` is somewhat more, or longer while the awaited rank
visibly gets on. Neither reaches the job's timeout.
"""

import math
from dataclasses import dataclass, replace

from dbgext.analysis import phases
from dbgext.analysis.hangs.doubts import fell_silent_meanwhile
from dbgext.analysis.hangs.faults import Fault
from dbgext.analysis.hangs.graph import LONG_PHASE_S, WaitGraph
from dbgext.analysis.hangs.operations import Operation
from dbgext.protocol.messages.looks import Pause
from dbgext.protocol.places import Frame, own_frame
from dbgext.tables.look import Look

FLOOR_S = 2.0  # Below this, the scheduler's jitter looks the same.
FIRST_COLLECTIVES = 3  # Up to here, a job has no history.
_PROOF_S = 0.3  # A proven conflict need only outlast the look, whose answers are not simultaneous.
_RESOLUTION_S = 1.0  # Of the heartbeats that measure pauses.
_MARGIN = 1.5  # Over a precedent.
_IMPORT_S = 60.0
_STALL_S = 30.0  # No timeout ends a wait outside torch, and what should end it may be outside the job.
_FILE_STALL_S = 5.0  # A rank whose files have not grown for this long no longer gets on with them.
_DEFAULT_TIMEOUT_S = 600.0
_NEAR_TIMEOUT = 0.75  # Of it. The rest is the time in which someone can still look at the job.
_NEAR_TIMEOUT_WITH_PRECEDENT = 0.95  # A job that has survived such waits must not be reported at each.
_WITNESSES = 8


@dataclass(frozen=True)
class Allowance:
    usual: float = 0.0  # A wait up to this long has a precedent.
    limit: float = FLOOR_S
    work: str = ""  # What the awaited rank gets on with: importing, compiling, files, or its helpers'.
    is_cut_short: bool = False  # By the timeout.


@dataclass(eq=False)
class Standstill:
    fault: Fault
    stood: float
    allowance: Allowance

    @property
    def is_ripe(self) -> bool:
        return self.stood >= self.allowance.limit


def measure(graph: WaitGraph, fault: Fault) -> Standstill:
    stood = _stood(graph, fault)
    return Standstill(fault, stood, _before_timeout(graph.look, fault, stood, _allowance(graph, fault)))


def _stood(graph: WaitGraph, fault: Fault) -> float:
    operations, idle = fault.operations, graph.facts.idle
    if fault.cause == "deadlock":
        on_cycle = {rank for operation in operations for rank in operation.awaited}
        return min(wait.age for operation in operations for wait in operation.waits if wait.rank in on_cycle)
    if fault.cause in ("mismatch", "device"):
        return min(operation.age for operation in operations[: 1 if fault.cause == "mismatch" else None])
    if not (awaited := fault.culprits | fault.suspects):
        # An operation can only be slow to complete from when its last rank came.
        return max(min(wait.age for wait in operation.waits) for operation in operations)
    # Ranks that still communicate are not stuck, however long others have waited for them.
    waited = max(operation.age + _outlasted(graph.look, operation, awaited) for operation in operations)
    stood = min(waited, max(idle[rank] for rank in awaited))
    # Nor are ranks that take turns with a lock, as long as it changes hands.
    stood = min([stood, *(each.age for each in operations if graph.is_for_a_lock(each))])
    silences = (graph.look.rank[rank].silent for rank in awaited if fell_silent_meanwhile(graph, rank))
    return min([stood, *(silence for silence in silences if silence < FLOOR_S)])  # It may speak in the next look.


def _outlasted(look: Look, operation: Operation, awaited: set[int]) -> float:
    """Ranks write their black boxes at different times. One that was not withdrawn was still true at the last."""
    oldest = look.rank[max(operation.waits[:_WITNESSES], key=lambda wait: wait.age).rank]
    kept = oldest.kept
    if not kept or kept["occasion"] != "stall" or kept["has_moved"] or kept["was_overdue"]:
        return 0.0
    return max([0.0, *(row.time - oldest.time for rank in awaited if (row := look.rank[rank]).kept)])


def _allowance(graph: WaitGraph, fault: Fault) -> Allowance:
    look, first = graph.look, fault.operations[0]
    if fault.cause in ("mismatch", "deadlock") and fault.is_proven:
        sides = fault.disagreement.sides if fault.disagreement else []
        # A rank that is only late may yet break a tie.
        is_open_tie = bool(sides and first.missing) and all(side.is_odd for side in sides)
        return Allowance() if is_open_tie else Allowance(limit=_PROOF_S + look.span)
    if fault.cause in ("exited", "stopped") or fault.is_clean_up:
        return Allowance()
    if fault.is_proven:  # It is paused.
        return Allowance(limit=0)
    if fault.cause in ("absent", "gil_held", "startup") and fault.culprits:
        return _for_absence(graph, min(fault.culprits), first.waiters)
    if fault.cause == "deadlock" and _may_be_ended_by_helpers(look, fault):
        return Allowance(limit=LONG_PHASE_S, work="helpers")
    if fault.is_stall:
        allowance = _after(_precedent_of_wait(look, first))
        return replace(allowance, limit=max(allowance.limit, _STALL_S))
    # What the awaited ranks do is not known, so the history of those that wait stands in.
    for_waiters = _after(_precedent_of_wait(look, first))
    unseen = sorted(fault.suspects | fault.culprits if first.missing else ())[:_WITNESSES]
    return max([for_waiters, *(_for_absence(graph, rank, first.waiters) for rank in unseen)], key=lambda a: a.limit)


def _may_be_ended_by_helpers(look: Look, fault: Fault) -> bool:
    """It may be another thread or a child that has the lock, or will write the file or the key."""
    owing = (rank for operation in fault.operations if operation.kind == "outside" for rank in operation.awaited)
    return any(look.main_thread[rank].is_helped for rank in owing if rank in look.main_thread)


def _for_absence(graph: WaitGraph, rank: int, waiters: list[int]) -> Allowance:
    look = graph.look
    allowance = _after(max(_precedent_here(look, rank), _shared_phase(look, waiters, graph.facts.idle[rank]) / 2))
    files, stack = look.rank[rank].file_work, look.stack_of(rank)
    if phases.is_compiling(stack):
        return replace(allowance, limit=math.inf, work="compiling")
    if phases.is_importing(stack):
        return replace(allowance, limit=max(allowance.limit, _IMPORT_S), work="importing")
    if files and files["ago"] < _FILE_STALL_S:
        return replace(allowance, limit=math.inf, work="files")
    return allowance


def _after(precedent: float) -> Allowance:
    if precedent < _RESOLUTION_S * 0.9:
        return Allowance()
    return Allowance(precedent + _RESOLUTION_S, _MARGIN * (precedent + _RESOLUTION_S))


def _before_timeout(look: Look, fault: Fault, stood: float, allowance: Allowance) -> Allowance:
    if allowance.limit <= FLOOR_S:
        return allowance
    near = _NEAR_TIMEOUT_WITH_PRECEDENT if allowance.usual > stood else _NEAR_TIMEOUT
    lefts = (
        near * (wait.timeout if wait.timeout > 0 else _DEFAULT_TIMEOUT_S) - (look.rank[wait.rank].time - wait.since)
        for operation in fault.operations[:_WITNESSES]
        for wait in operation.waits[:_WITNESSES]
    )
    left = min((seconds for seconds in lefts if not math.isnan(seconds)), default=near * _DEFAULT_TIMEOUT_S - stood)
    limit = max(stood + left if math.isfinite(stood) else 0.0, FLOOR_S)
    if limit >= allowance.limit:
        return allowance
    return replace(allowance, usual=min(allowance.usual, limit), limit=limit, is_cut_short=True)


def _precedent_here(look: Look, rank: int) -> float:
    """The longest earlier pause of a rank at the place where it is now."""
    row = look.rank[rank]
    # A rank that works its way through much code is seldom at a line that was sampled before, but it has just been.
    passed = row.recent_places if len(row.recent_places) > 2 else ()
    here = [frame for frame in (own_frame(look.stack_of(rank)), *passed) if frame]
    is_silent = row.state == "gil_held"  # Then no heartbeat got through to tell a place, either.
    alike = (p for p in row.pauses if (is_silent and not p["places"]) or any(_was_at(p, frame) for frame in here))
    return max((pause["seconds"] for pause in alike), default=0.0)


def _was_at(pause: Pause, frame: Frame) -> bool:
    lines = {line for file, function, line in pause["places"] if (file, function) == (frame.file, frame.function)}
    # A pause that went through several lines of a function speaks for those between them.
    return frame.line in lines or (
        frame.function != "<module>" and len(lines) > 1 and min(lines) < frame.line < max(lines)
    )


def _shared_phase(look: Look, waiters: list[int], idle: float) -> float:
    """A long phase that the waiters have just ended, and that a rank so long idle may still be in."""
    rows = (look.rank[waiter] for waiter in waiters[:_WITNESSES])
    lengths = (pause["seconds"] for row in rows for pause in row.pauses if pause["ended_at"] == row.issued)
    return max((seconds for seconds in lengths if seconds <= idle + _RESOLUTION_S), default=0.0)


def _precedent_of_wait(look: Look, operation: Operation) -> float:
    on_hosts = max(_precedent_here(look, rank) for rank in operation.waiters[:_WITNESSES])
    if not operation.is_on_device:
        return on_hosts
    # A host that is far ahead never pauses, but its device takes as long between two operations as it did before.
    entry, own = operation.entry, look.entries[look.entries["rank"] == operation.entry.rank]
    took = own["finished"] - own[["created"]].assign(previous=own["finished"].cummax().ffill().shift()).max(axis=1)
    is_alike = (own["group"] == entry.group) & (own["op"] == entry.op) & own["stack"].map(entry.stack.__eq__)
    longest = took[is_alike].dropna().nlargest(2)  # The longest may be the wait for a rank that started late.
    return max(on_hosts, float(longest.iloc[1]) if len(longest) > 1 else 0.0)
