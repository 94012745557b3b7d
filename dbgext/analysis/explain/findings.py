"""A finding: what is wrong in one sentence, the evidence, and what to do."""

from collections.abc import Sized
from dataclasses import dataclass, field
from typing import TypedDict

from dbgext.analysis.hangs.helpers import stuck_helpers
from dbgext.protocol.places import Frame, own_frame
from dbgext.protocol.ranksets import format_ranks
from dbgext.tables.look import Look
from dbgext.tables.rows import ThreadRow

MOST_PLACES = 256  # Ranks whose lines are listed.
MOST_EXAMPLES = 4
TIMING = "`dbgext run --gpu-timing` (TORCH_NCCL_ENABLE_TIMING=1)"
RUN_UNDER_DBGEXT = "Under `dbgext run`, the collectives of each rank would settle it."
MOST_LINES = 3  # For one rank.


class Where(TypedDict):
    rank: int
    file: str
    line: int
    function: str


class FindingRecord(TypedDict):
    """A finding as programs get it."""

    summary: str
    cause: str | None
    culprits: list[int]
    suspects: list[int]
    evidence: list[str]
    remedy: str
    next_step: str
    where: list[Where]
    step: int | None


@dataclass
class Finding:
    summary: str  # A clause, in lower case: the verdict puts the state before it.
    cause: str | None = None
    culprits: list[int] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    remedy: str = ""
    next_step: str = ""
    where: list[Where] = field(default_factory=list)
    position: tuple[str, int] | None = None  # The collective to centre a heatmap on.
    suspects: list[int] = field(default_factory=list)
    step: int | None = None

    @property
    def is_divergence(self) -> bool:
        return self.cause in ("nonfinite", "drift")

    @property
    def is_advice(self) -> bool:
        """It leaves the verdict's state, cause and culprits as they are."""
        return self.cause in ("memory_growth", "slowing", "same_data")

    def as_json(self) -> FindingRecord:
        return {
            "summary": sentence(self.summary),
            "cause": self.cause,
            "culprits": list(map(int, self.culprits)),
            "suspects": list(map(int, self.suspects)),
            "evidence": list(self.evidence),
            "remedy": self.remedy,
            "next_step": self.next_step,
            "where": [each.copy() for each in self.where],
            "step": self.step,
        }


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}{'' if clause.endswith('.') else '.'}"


def verb(ranks: Sized, singular: str, plural: str) -> str:
    return singular if len(ranks) == 1 else plural


def place(rank: int, frame: Frame) -> Where:
    return {"rank": int(rank), "file": frame.file, "line": int(frame.line), "function": frame.function}


def present_frame(look: Look, rank: int) -> Frame | None:
    """The user's line at which a rank stands. A heartbeat tells that only while heartbeats get through."""
    row = look.rank[rank]
    latest = (row.place,) if row.place and row.state in ("running", "paused") else ()
    return own_frame(look.stack_of(rank)) or own_frame(latest)


def helper_name(helper: ThreadRow) -> str:
    return f"child process {helper.pid}" if helper.child else f"thread {helper.thread}"


def where(look: Look, rank: int, *causes: Frame | None) -> list[Where]:
    """The most useful first: a fatal exception, the lines of its fault, its stuck helpers, and where it stands."""
    fatal, caught = [], []
    named, rank = rank, look.stand_in(rank)
    if (error := look.errors.get(rank)) and not error.is_caught:
        fatal = [own_frame(error.stack), own_frame(error.origin[1] if error.origin else ())]
    elif error and len(look.errors) < len(look.rank):
        caught = [own_frame(error.stack)]
    helpers = list(dict.fromkeys(own_frame(helper.stack) for helper in stuck_helpers(look, rank)))[: MOST_LINES - 1]
    frames = [*fatal, *causes, *helpers, present_frame(look, rank), *caught]
    distinct = {(frame.file, frame.line): frame for frame in frames if frame}
    return [place(named, frame) for frame in distinct.values()][:MOST_LINES]


def pdb_step(ranks: list[int]) -> str:
    return f"%dist_pdb --rank{'s' * (len(ranks) > 1)} {format_ranks(ranks)}"
