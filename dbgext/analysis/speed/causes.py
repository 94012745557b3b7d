"""What a straggler's extra time goes to, beyond its line: an activity, a thread that competes, or one it awaits."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Literal

import pandas as pd

from dbgext.analysis.phases import DATA_LOADER, below_own_frame, is_compiling, phase
from dbgext.analysis.speed.hot_lines import MIN_EXCESS, HotLine, hot_lines, is_waiting
from dbgext.analysis.stances import called_on
from dbgext.protocol.places import Frame, Stack, is_in_torch, is_pythons_own, own_frame
from dbgext.tables.measurements import WatchedRow
from dbgext.tables.rows import ThreadRow

COMPILING = "compiling"
_PERIODIC = ("torch.save", "a distributed checkpoint", "saving a checkpoint", "evaluating")
# A heartbeat has only the innermost frame, which is seldom in the compiler's entry.
_INSIDE_COMPILER = ("torch._dynamo", "torch._inductor", "torch._subclasses", "torch.fx")
_COMPILED_CODE = ("torch._dynamo.eval_frame", "torch._inductor.runtime", "torch._inductor.output_code")
_WAITING_MODULES = ("threading", "queue", "selectors", "connection", "synchronize", "popen_fork", "subprocess")
_BUSY = 0.25  # Of a core, beyond what the peers' other threads use.
_CONTENDED = 0.2
_WORKING = 0.25  # Of a helper's time, beyond what the peers' helpers spend on that line.


@dataclass(frozen=True, eq=False)
class TimeSpent:
    """Of some stragglers and some of their peers."""

    lines: pd.DataFrame  # The training thread's shares of time on the user's lines.
    stacks: list[WatchedRow] = field(default_factory=list)
    children: list[ThreadRow] = field(default_factory=list)  # At one moment.


@dataclass(frozen=True)
class Helper:
    role: Literal["holds_gil", "busy", "awaited"]
    name: str  # Such as `thread prefetch`.
    frame: Frame
    share: float | None = None  # Of a core if it competes, and of its time if it is awaited.
    usual: float = 0.0  # On the peers.


@dataclass(frozen=True)
class Cause:
    rank: int
    line: HotLine
    activity: str | None
    helper: Helper | None
    awaits_child: bool

    @property
    def stands_out(self) -> bool:
        return self.line.excess >= MIN_EXCESS

    @property
    def is_periodic(self) -> bool:
        """Work that a job does every so many steps."""
        return self.activity in _PERIODIC

    @property
    def is_helpers(self) -> bool:
        """A thread that is merely busy is the cause only for want of another."""
        return self.helper is not None and (self.helper.role != "busy" or not self.stands_out)


def find_causes(spent: TimeSpent, slow: list[int], lost: float) -> list[Cause]:
    """For each straggler that was watched. The others lose the share `lost` of their time."""
    lines = spent.lines[spent.lines["file"] != ""]
    is_peer = ~spent.lines["rank"].isin(slow)
    peers = set(spent.lines.loc[is_peer, "rank"])
    seen = sorted(set(lines["rank"]) - peers) if peers else []
    return [_cause(spent, rank, peers, lost) for rank in seen]


def _cause(spent: TimeSpent, rank: int, peers: set[int], lost: float) -> Cause:
    lines = hot_lines(spent.lines[spent.lines["rank"].isin([rank, *peers])], [rank])
    # Work and waiting can share a line, as they do in backward. Then no line stands out.
    line = lines[0] if lines[0].excess >= MIN_EXCESS else max(lines, key=lambda line: line.share)
    there = _stacks_at(spent, rank, line.frame)
    awaits_child = _mostly(there, _awaits_child)
    helper = None
    if awaits_child:
        helper = _awaited_child(spent.children, rank, _mostly(there, lambda stack: phase(stack) == DATA_LOADER))
    elif _mostly(there, _is_parked):
        helper = _awaited_thread(spent.stacks, rank, peers)
    helper = helper or _rival(spent.stacks, rank, peers, line, lost)
    return Cause(rank, line, _activity(there), helper, awaits_child)


def _stacks_at(spent: TimeSpent, rank: int, line: Frame) -> list[tuple[Stack, float]]:
    """With their shares. A watch that is shorter than a step can miss the line, and then the heartbeats serve."""
    rows = (row for row in spent.stacks if row.rank == rank and row.main)
    watched = [(row.stack, row.share) for row in rows if own_frame(row.stack) == line]
    beats = spent.lines[(spent.lines["rank"] == rank) & (spent.lines["file"] == line.file)]
    beats = beats[(beats["line"] == line.line) & beats["stood_in"].notna()]
    from_beats: list[tuple[Stack, float]] = [
        ((line, inner), share) for inner, share in zip(beats["stood_in"], beats["share"], strict=True)
    ]
    # A line can both work and wait for peers, and a short watch may have seen only the wait.
    return watched if from_beats == [] or not all(is_waiting(stack) for stack, _ in watched) else from_beats


def _mostly(stacks: list[tuple[Stack, float]], test: Callable[[Stack], bool]) -> bool:
    return 2 * sum(share for stack, share in stacks if test(stack)) > sum(share for _, share in stacks)


def _activity(stacks: list[tuple[Stack, float]]) -> str | None:
    shares: dict[str | None, float] = defaultdict(float)
    for stack, share in stacks:
        shares[COMPILING if _compiles(stack) else phase(stack)] += share
    if shares and shares.get(COMPILING, 0.0) >= sum(shares.values()) / 4:
        return COMPILING  # The compiler calls much that does not look like it.
    return max(shares, key=shares.__getitem__, default=None)


def _compiles(stack: Stack) -> bool:
    file = stack[-1].file
    is_inside = is_in_torch(file, *_INSIDE_COMPILER) and not is_in_torch(file, *_COMPILED_CODE)
    return is_compiling(stack) or (len(stack) == 2 and is_inside)


def _is_parked(stack: Stack) -> bool:
    """In a wait that only another thread or process can end."""
    file = stack[-1].file
    is_in_wait = is_pythons_own(file) and PurePosixPath(file).stem in _WAITING_MODULES
    return is_in_wait or bool(called_on(stack[-1]) & {"get", "acquire"} and "sleep" not in called_on(stack[-1]))


def _awaits_child(stack: Stack) -> bool:
    inner = below_own_frame(stack)
    if not inner or not _is_parked(stack):
        return False
    is_on_pipe = PurePosixPath(inner[-1].file).stem not in ("threading", "queue")
    is_of_pool = any("/multiprocessing/" in frame.file for frame in inner)
    return is_on_pipe or is_of_pool or phase(inner) == DATA_LOADER


def _awaited_child(children: list[ThreadRow], rank: int, of_loader: bool) -> Helper | None:
    """A loader's worker in the user's code is at work. Another child is if the peers' children stand elsewhere."""
    working = [(each, own_frame(each.stack)) for each in children if each.main and not _is_parked(each.stack)]
    usual = {frame for child, frame in working if child.rank != rank}
    found = [
        (child, frame)
        for child, frame in working
        if frame and child.rank == rank
        if (phase(child.stack) == DATA_LOADER if of_loader else frame not in usual)
    ]
    if not found:
        return None
    frames = [frame for _, frame in found]
    child, frame = max(found, key=lambda each: frames.count(each[1]))
    return Helper("awaited", f"{'DataLoader worker' if of_loader else 'child'} (pid {child.pid})", frame)


def _awaited_thread(stacks: list[WatchedRow], rank: int, peers: set[int]) -> Helper | None:
    """It works where its like on the peers rests, and the training thread wakes when it has run."""
    working = [row for row in stacks if not row.main and not _is_parked(row.stack)]
    own = [row for row in working if row.rank == rank and row.wakes_main != 0]
    usual = _by_line((row for row in working if row.rank in peers), lambda row: row.share / len(peers))
    shares = _by_line(own, lambda row: row.share)
    found = [frame for frame, share in shares.items() if share - usual.get(frame, 0.0) >= _WORKING]
    rows = [row for row in own if own_frame(row.stack) in found]
    if known := [row for row in rows if row.wakes_main > 0]:
        row = max(known, key=lambda row: (row.wakes_main, row.share))
    elif len({row.thread for row in rows}) == 1:  # No wait has ended, so only a lone candidate is sure enough.
        row = max(rows, key=lambda row: row.share)
    else:
        return None
    frame = own_frame(row.stack) or row.stack[-1]
    return Helper("awaited", f"thread {row.thread}", frame, min(shares[frame], 1.0), min(usual.get(frame, 0.0), 1.0))


def _rival(stacks: list[WatchedRow], rank: int, peers: set[int], line: HotLine, lost: float) -> Helper | None:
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
    is_own_doing = line.excess >= lost / 2 and ("sleep" in called_on(line.frame) or ran >= line.share / 4)
    holds_gil = row.gil_share >= _CONTENDED and not is_own_doing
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
