"""How long a wait may last before it is a hang, judged by the job's own history."""

from dataclasses import dataclass

from dbgext.analysis.phases import below_own_frame
from dbgext.protocol.messages.looks import Pause
from dbgext.protocol.places import Frame, Stack, own_frame
from dbgext.tables.look import Look
from dbgext.tables.rows import (
    RankRow,
)

FLOOR_S = 2.0  # Below this, the scheduler's jitter looks the same.
PROOF_S = 0.3  # A proven conflict need only outlast the look, whose answers are not simultaneous.
_GRACE_S = 60.0  # For work that happens once and has no history.
_RESOLUTION_S = 1.0  # Of the heartbeats that measure pauses.


@dataclass(frozen=True)
class Allowance:
    usual: float = 0.0  # A wait up to this long has a precedent.
    limit: float = FLOOR_S
    reason: str = ""  # What the rank does that is known to take long, once.


def for_absence(look: Look, rank: int, waiters: list[int]) -> Allowance:
    """How long others may wait for this rank."""
    row, stack = look.rank[rank], look.stack_of(rank)
    frame = own_frame(stack)
    usual = max(
        [0.0, *(pause["seconds"] for pause in row.pauses if _was_here(pause, frame, row.state)), _recurring(row)]
    )
    # Ranks that have just finished a long phase do not end it at the same instant.
    just_ended = (pause["seconds"] / 2 for waiter in waiters[:8] for pause in _recent(look.rank[waiter]))
    allowance = _allow(max([usual, *just_ended]))
    if (reason := _one_time_work(stack)) and allowance.limit < _GRACE_S:
        return Allowance(allowance.usual, _GRACE_S, reason)
    return allowance


def for_operation(look: Look, ranks: list[int]) -> Allowance:
    """How long an operation may take that all its ranks have entered."""
    pauses = [
        pause["seconds"]
        for rank in ranks[:8]
        for pause in look.rank[rank].pauses
        if _was_here(pause, own_frame(look.stack_of(rank)), "running")
    ]
    return _allow(max([0.0, *pauses, *(_recurring(look.rank[rank]) for rank in ranks[:8])]))


def _allow(precedent: float) -> Allowance:
    if precedent < _RESOLUTION_S * 0.9:
        return Allowance()
    return Allowance(precedent + _RESOLUTION_S, 1.5 * precedent + _RESOLUTION_S + 0.5)


def _was_here(pause: Pause, frame: Frame | None, state: str) -> bool:
    if state == "gil_held" and not pause["places"]:
        return True  # No heartbeat got through then either.
    return frame is not None and any(
        (file, function) == (frame.file, frame.function) and (line == frame.line or _is_a_phase(pause, function))
        for file, function, line in pause["places"]
    )


def _is_a_phase(pause: Pause, function: str) -> bool:
    """A pause that went through several lines of a function speaks for all of that function."""
    return function != "<module>" and sum(place[1] == function for place in pause["places"]) > 1


def _recurring(rank: RankRow) -> float:
    """The longest pause that has happened twice."""
    lengths = sorted((pause["seconds"] for pause in rank.pauses), reverse=True)
    return float(lengths[1]) if len(lengths) > 1 else 0.0


def _recent(rank: RankRow) -> list[Pause]:
    """The pause that ended with the rank's present operation, if any."""
    return [pause for pause in rank.pauses if pause["ended_at"] == rank.issued]


def _one_time_work(stack: Stack) -> str:
    if any(each.file.startswith("<frozen importlib") for each in below_own_frame(stack)):
        return "importing"
    compiling = ("_dynamo/convert_frame.py", "_inductor/compile_fx.py")
    return "compiling" if any(each.file.endswith(compiling) for each in stack) else ""
