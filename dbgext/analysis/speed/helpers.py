"""The other thread or child behind a straggler: one that its training waits for, or one that competes with it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from dbgext.analysis.phases import DATA_LOADER, below_own_frame, phase
from dbgext.analysis.speed.hot_lines import HotLine
from dbgext.analysis.stances import called_on
from dbgext.protocol.places import Frame, Stack, is_pythons_own, own_frame
from dbgext.tables.measurements import WatchedRow
from dbgext.tables.rows import ThreadRow

_WAITING_MODULES = ("threading", "queue", "selectors", "connection", "synchronize", "popen_fork", "subprocess")
_FOR_PROCESSES = ("/multiprocessing/", "/concurrent/futures/", "/subprocess.py")
_POOLS = ("/multiprocessing/pool.py", "/concurrent/futures/process.py")
_BUSY = 0.25  # Of a core, beyond what the peers' other threads use.
_CONTENDED = 0.15  # Of the time, that a thread waits to run, beyond what it does on the peers.
_PROLONGED = 1.5  # A wait for the GIL makes any line somewhat longer.
_IN_STEP = 0.6  # Of the training thread's wakings.
_WORKING = 0.15  # Of a helper's time, beyond what the peers' helpers spend on that line.


@dataclass(frozen=True)
class Helper:
    role: Literal["holds_gil", "busy", "awaited"]
    name: str  # Such as `thread prefetch`.
    frame: Frame
    share: float | None = None  # Of a core if it competes, and of its time if it is awaited.
    usual: float = 0.0  # On the peers.


def is_parked(stack: Stack) -> bool:
    """In a wait that only another thread or process can end. A native one shows only by its line."""
    top = stack[-1]
    if is_pythons_own(top.file):
        return PurePosixPath(top.file).stem in _WAITING_MODULES
    called = called_on(top)
    return "sleep" not in called and bool(called & {"get", "put", "acquire"} or top.code.startswith("with "))


def may_await_child(stack: Stack) -> bool:
    inner = below_own_frame(stack)
    is_of_processes = any(part in frame.file for frame in inner for part in _FOR_PROCESSES)
    return is_of_processes or phase(inner) == DATA_LOADER


def awaited_child(children: list[ThreadRow], rank: int, of_loader: bool) -> Helper | None:
    """A worker in the user's code is at work. Another child may be idle, so it must be the only one that differs."""
    places = [(each, own_frame(each.stack)) for each in children if each.main and not is_parked(each.stack)]
    own = [(child, frame) for child, frame in places if frame and child.rank == rank]
    if of_loader:
        found = [(child, frame) for child, frame in own if phase(child.stack) == DATA_LOADER]
    elif not (found := [(child, frame) for child, frame in own if _is_in_pool(child.stack)]):
        usual = {frame for child, frame in places if child.rank != rank}
        found = [(child, frame) for child, frame in own if frame not in usual]
        found = found if len({frame for _, frame in found}) == 1 else []
    if not found:
        return None
    frames = [frame for _, frame in found]
    child, frame = max(found, key=lambda each: frames.count(each[1]))
    return Helper("awaited", f"{'DataLoader worker' if of_loader else 'child'} (pid {child.pid})", frame)


def _is_in_pool(stack: Stack) -> bool:
    return any(frame.file.endswith(_POOLS) for frame in stack)


def awaited_thread(stacks: list[WatchedRow], rank: int, peers: set[int], line: Frame) -> Helper | None:
    """It works where its like on the peers rests, and the training thread wakes from this line when it has run."""
    working = [row for row in stacks if not row.main and own_frame(row.stack) and not is_parked(row.stack)]
    own = [row for row in working if row.rank == rank]
    usual = _by_line((row for row in working if row.rank in peers), lambda row: row.share / len(peers))
    shares = _by_line(own, lambda row: row.share)
    rows_at = {
        frame: [row for row in own if _line_of(row) == frame]
        for frame, share in shares.items()
        if share - usual.get(frame, 0.0) >= _WORKING
    }
    main = [row for row in stacks if row.rank == rank and row.main and own_frame(row.stack) == line]
    if wakings := max((row.wakes_main.count(line) for row in main), default=0):
        rows_at = {frame: rows for frame, rows in rows_at.items() if _wakes(rows, line) >= _IN_STEP * wakings}
    elif not any(is_pythons_own(row.stack[-1].file) for row in main):
        return None  # No wait has ended, and none is sure to be one.
    frame = max(rows_at, key=shares.__getitem__, default=None)
    threads = {frame: {row.thread for row in rows} for frame, rows in rows_at.items()}
    # Of two that fit, either may be idle.
    if frame is None or any(threads[frame].isdisjoint(others) for others in threads.values()):
        return None
    name = max(rows_at[frame], key=lambda row: row.share).thread
    return Helper("awaited", f"thread {name}", frame, min(shares[frame], 1.0), min(usual.get(frame, 0.0), 1.0))


def _wakes(rows: list[WatchedRow], line: Frame) -> int:
    """Summed, since the threads of a pool take turns."""
    return sum({row.thread: row.wakes_main.count(line) for row in rows}.values())


def rival(stacks: list[WatchedRow], rank: int, peers: set[int], line: HotLine, lost: float) -> Helper | None:
    """Another thread that runs far more than any of the peers' does."""
    own = [row for row in stacks if row.rank == rank and not row.main]
    cpu = sum(row.cpu for row in own)
    of_peers = [row for row in stacks if row.rank in peers]
    usual = sum(row.cpu for row in of_peers if not row.main) / len(peers)
    if not of_peers or cpu - usual < _BUSY / 2 or cpu < 3 * usual:
        return None
    by_line = _by_line(own, lambda row: row.cpu)
    frame = max(by_line, key=by_line.__getitem__)
    row = max((row for row in own if _line_of(row) == frame), key=lambda row: row.cpu)
    # A line that sleeps or computes for about as long as the others lose needs no rival to explain it.
    ran = sum(each.cpu for each in stacks if each.rank == rank and each.main and own_frame(each.stack) == line.frame)
    is_long = line.excess >= max(lost / 2, _CONTENDED) and line.share >= _PROLONGED * line.usual
    is_own_doing = is_long and ("sleep" in called_on(line.frame) or ran >= line.share / 4)
    holds_gil = row.gil_share - min(each.gil_share for each in of_peers) >= _CONTENDED and not is_own_doing
    if not holds_gil and cpu - usual < _BUSY:
        return None
    return Helper("holds_gil" if holds_gil else "busy", f"thread {row.thread}", frame, cpu, usual)


def _by_line(rows: Iterable[WatchedRow], weight: Callable[[WatchedRow], float]) -> dict[Frame, float]:
    sums: dict[Frame, float] = defaultdict(float)
    for row in rows:
        sums[_line_of(row)] += weight(row)
    return sums


def _line_of(row: WatchedRow) -> Frame:
    return own_frame(row.stack) or row.stack[-1]
