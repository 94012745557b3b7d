"""How each rank ended, by the first sign of it. What follows that sign is mostly the launcher's doing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from dbgext.protocol.places import Stack
from dbgext.tables.error_kinds import ErrorKind, kind_of_chain
from dbgext.tables.look import Look
from dbgext.tables.rows import RankRow
from dbgext.tables.signals import Signal

_FROM_OUTSIDE = {Signal[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "USR1", "USR2", "TERM", "XCPU")}
_AS_SHELLS_TELL = (130, 143)
_LONGEST_GRACE_S = 600.0  # Between a scheduler's SIGTERM and its SIGKILL.
_STUCK_IN_EXIT_S = 5.0


class Way(Enum):
    FINISHED = "it came to its end"
    RAISED = "of its own exception, or by exiting with an error"
    OUT_OF_MEMORY = "of an allocation that failed, or by the kernel's OOM killer"
    KILLED = "of a crash, or by SIGKILL"
    MISMATCHED = "of an error that says that the ranks disagree"
    TIMED_OUT = "it waited for others until its timeout"
    LOST_PEER = "of a connection that closed"
    TERMINATED = "by a signal that asks a process to end"
    ABRUPT = "without shutting down, and its status could not be read"
    VANISHED = "with its sidecar, so nothing tells how"
    UNSEEN = "it is not known to have ended"


_WAY_BY_KIND: dict[ErrorKind, Way] = {
    "own": Way.RAISED,
    "out_of_memory": Way.OUT_OF_MEMORY,
    "mismatch": Way.MISMATCHED,
    "timeout": Way.TIMED_OUT,
    "lost_peer": Way.LOST_PEER,
    "outside": Way.TERMINATED,
}


@dataclass(frozen=True)
class End:
    row: RankRow
    way: Way
    time: float = math.inf  # Of its first sign.
    error: str = ""
    stack: Stack = ()  # Where it raised, crashed or called sys.exit.
    signal: int | None = None

    @property
    def rank(self) -> int:
        return self.row.rank

    @property
    def gone(self) -> float:
        return math.inf if math.isnan(self.row.exit_time) else self.row.exit_time

    @property
    def has_left_in_order(self) -> bool:
        """It had come to its end, even if the launcher cut its exit short."""
        was_leaving = not self.error and not math.isnan(self.row.signs.farewell)
        return self.way == Way.FINISHED or (self.way == Way.TERMINATED and was_leaving)


def ends_of(look: Look, deadlines: Mapping[int, float]) -> list[End]:
    """`deadlines` has, for ranks that waited past their timeout, when that was. NCCL's watchdog raises nothing."""
    ends = []
    for row in look.rank.values():
        end, deadline = _end(row, look), deadlines.get(row.rank, math.inf)
        is_overdue = deadline < end.time and end.way not in (Way.FINISHED, Way.TIMED_OUT)
        ends.append(End(row, Way.TIMED_OUT, deadline) if is_overdue else end)
    return ends


def _end(row: RankRow, look: Look) -> End:
    signs = row.signs
    told = [end for end in (_by_exception(row, look), _by_crash(row), _by_sigterm(row)) if end]
    if row.exit_status == 0:  # Many jobs answer a signal with a checkpoint and a clean exit.
        told = [end for end in told if end.way == Way.TERMINATED and not end.time > signs.farewell]
    if told:
        return min(told, key=lambda end: end.time)
    if row.exit_status:
        return _by_status(row, row.exit_status)
    if row.exit_status == 0 or _has_shut_down(row):
        return End(row, Way.FINISHED, _first_known(signs.farewell, row.exit_time))
    if row.state != "exited":
        return End(row, Way.UNSEEN)
    if math.isnan(row.exit_time):
        return End(row, Way.VANISHED)
    return End(row, Way.OUT_OF_MEMORY if signs.oom_kill else Way.ABRUPT, row.exit_time)


def _by_exception(row: RankRow, look: Look) -> End | None:
    signs = row.signs
    origin = signs.origin[0] if signs.origin else None
    if row.exception:
        way = _WAY_BY_KIND[kind_of_chain(row.exception, origin)]
        if signs.oom_kill and "killed by signal: Killed" in row.exception:  # Of one of its DataLoader's workers.
            way = Way.OUT_OF_MEMORY
        return End(row, way, row.exception_time, row.exception, row.exception_stack)
    if not (call := signs.exit_call):
        return None
    blocks = (block for frame in call.stack for block in look.blocks.get((frame.file, frame.line), []))
    is_in_signal_handler = any(kind == "signal" for kind, _, _ in blocks)
    if call.text == "SystemExit: 0" and not is_in_signal_handler:
        return None
    way = Way.TERMINATED if is_in_signal_handler else _WAY_BY_KIND[kind_of_chain(call.text, origin)]
    return End(row, Way.TERMINATED if row.exit_status in _AS_SHELLS_TELL else way, call.time, call.text, call.stack)


def _by_crash(row: RankRow) -> End | None:
    crash = row.signs.crash
    return End(row, Way.KILLED, crash.time, stack=crash.stack, signal=crash.signal) if crash else None


def _by_sigterm(row: RankRow) -> End | None:
    """A scheduler signals every process. A job that lives on for long has got over it."""
    signs = row.signs
    is_recent = _first_known(row.exit_time, signs.last_heard) - signs.signalled < _LONGEST_GRACE_S
    return End(row, Way.TERMINATED, signs.signalled, signal=Signal.SIGTERM) if is_recent else None


def _by_status(row: RankRow, status: int) -> End:
    if status in _AS_SHELLS_TELL:
        return End(row, Way.TERMINATED, row.exit_time, signal=status - 128)
    if status > 0:
        return End(row, Way.RAISED, _first_known(row.signs.farewell, row.exit_time))
    if -status in _FROM_OUTSIDE:
        return End(row, Way.TERMINATED, row.exit_time, signal=-status)
    is_for_memory = -status == Signal.SIGKILL and row.signs.oom_kill
    return End(row, Way.OUT_OF_MEMORY if is_for_memory else Way.KILLED, row.exit_time, signal=-status)


def _has_shut_down(row: RankRow) -> bool:
    """For a rank whose status nobody could read. Without a black box, only a farewell leaves a record."""
    signs = row.signs
    if not signs.has_box:
        return row.state == "exited" and row.has_record and row.kept is None  # That would be the watcher's look.
    is_stuck = math.isnan(row.exit_time) and signs.last_heard - signs.farewell > _STUCK_IN_EXIT_S
    return not math.isnan(signs.farewell) and not is_stuck


def _first_known(*times: float) -> float:
    return next((time for time in times if not math.isnan(time)), math.inf)
