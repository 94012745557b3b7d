"""What a straggler's extra time goes to, for each rank: its line, its activity, and any helper behind it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd

from dbgext.analysis.phases import DATA_LOADER, is_compiling, phase
from dbgext.analysis.speed import helpers
from dbgext.analysis.speed.helpers import Helper
from dbgext.analysis.speed.hot_lines import MIN_EXCESS, HotLine, hot_lines, is_waiting
from dbgext.protocol.places import Frame, Stack, is_in_torch, own_frame
from dbgext.tables.measurements import WatchedRow
from dbgext.tables.rows import ThreadRow

COMPILING = "compiling"
_PERIODIC = ("torch.save", "a distributed checkpoint", "saving a checkpoint", "evaluating")
# A heartbeat has only the innermost frame, which is seldom in the compiler's entry.
_INSIDE_COMPILER = ("torch._dynamo", "torch._inductor", "torch._subclasses", "torch.fx")
_COMPILED_CODE = ("torch._dynamo.eval_frame", "torch._inductor.runtime", "torch._inductor.output_code")


@dataclass(frozen=True, eq=False)
class TimeSpent:
    """Of some stragglers and some of their peers."""

    lines: pd.DataFrame  # The training thread's shares of time on the user's lines.
    stacks: list[WatchedRow] = field(default_factory=list)
    children: list[ThreadRow] = field(default_factory=list)  # At one moment.


@dataclass(frozen=True)
class Cause:
    rank: int
    line: HotLine
    activity: str | None
    helper: Helper | None
    may_await_child: bool

    @property
    def stands_out(self) -> bool:
        return self.line.excess >= MIN_EXCESS

    @property
    def is_periodic(self) -> bool:
        """Work that a job does every so many steps."""
        return (self.activity or "").endswith(_PERIODIC)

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
    is_parked = _mostly(there, helpers.is_parked)
    helper = helpers.awaited_thread(spent.stacks, rank, peers, line.frame) if is_parked else None
    awaits_child = is_parked and helper is None and _mostly(there, helpers.may_await_child)
    if awaits_child:
        helper = helpers.awaited_child(spent.children, rank, _mostly(there, lambda stack: phase(stack) == DATA_LOADER))
    helper = helper or helpers.rival(spent.stacks, rank, peers, line, lost)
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
