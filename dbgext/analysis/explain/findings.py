"""A finding: what is wrong in one sentence, the evidence, and what to do."""

from collections.abc import Sized
from dataclasses import dataclass, field
from typing import TypedDict

from dbgext.analysis.hangs.waits import Doing, doing
from dbgext.protocol.places import Frame, Owner, own_frame, owner_of
from dbgext.tables.look import Look
from dbgext.tables.rows import (
    ThreadRow,
    rows,
)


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
    evidence: list[str]
    remedy: str
    next_step: str
    where: list[Where]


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

    def as_json(self) -> FindingRecord:
        return {
            "summary": sentence(self.summary),
            "cause": self.cause,
            "culprits": list(map(int, self.culprits)),
            "evidence": list(self.evidence),
            "remedy": self.remedy,
            "next_step": self.next_step,
            "where": [each.copy() for each in self.where],
        }


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}{'' if clause.endswith('.') else '.'}"


def verb(ranks: Sized, singular: str, plural: str) -> str:
    return singular if len(ranks) == 1 else plural


def place(rank: int, frame: Frame) -> Where:
    return {"rank": int(rank), "file": frame.file, "line": int(frame.line), "function": frame.function}


def stuck_helpers(look: Look, rank: int) -> list[ThreadRow]:
    """The children and threads that a blocked main thread may be waiting for: those inside the user's code."""
    main = look.main_thread.get(rank)
    if main is None or look.rank[rank].exception or doing(main) in (Doing.AWAITING, Doing.IN_TORCH):
        return []
    others = look.threads[(look.threads["rank"] == rank) & (look.threads["child"] | ~look.threads["main"])]
    busy = [thread for thread in rows(others, ThreadRow) if own_frame(thread.stack)]
    if look.rank[rank].state == "gil_held":
        return [thread for thread in busy if thread.holds_gil and not thread.child]
    in_library = owner_of(main.stack[-1].file) == Owner.RUNTIME
    children = [thread for thread in busy if thread.child and thread.main and in_library]
    # A thread that wakes now and then needs the GIL, so any main thread is on a futex for a moment.
    is_on_lock = ("futex" in main.kernel_wait or main.kernel_wait == "unknown") and "sleep(" not in main.stack[-1].code
    threads = [thread for thread in busy if not thread.child and is_on_lock]
    return children + ([thread for thread in threads if thread.related] or threads)


def where(look: Look, rank: int, fallback: Frame | None = None) -> list[Where]:
    frame = (
        own_frame(look.stack_of(rank))
        or fallback
        or (look.rank[rank].place if look.rank[rank].state != "exited" else None)
    )
    frames = [frame, *(own_frame(helper.stack) for helper in stuck_helpers(look, rank))]
    return [place(rank, each) for each in dict.fromkeys(frames) if each]
