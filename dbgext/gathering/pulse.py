"""The cheap poll: whether a few ranks still communicate. Their sidecars know, so the ranks do next to nothing."""

from collections.abc import Iterable
from typing import NamedTuple

from dbgext.gathering.asking import Asker, no_answer
from dbgext.protocol import handlers
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.replies import Answer

_SAMPLED = 4
_LONGEST_UNEXAMINED_S = 10.0  # Only a verdict can tell a longer pause from a hang at another place.


class Beat(NamedTuple):
    pid: int | None
    state: str
    issued: int | None  # None where the process cannot say.
    idle: float
    usual_pause: float  # The longest one that has happened twice, within a limit.
    checks_numerics: bool = False

    @property
    def is_well(self) -> bool:
        return self.state == "running"


class Pulse:
    """A hang soon stalls every rank, so a few can stand for all."""

    def __init__(self, ask: Asker) -> None:
        self._ask = ask
        self._sample = [0]

    def take(self, also: Iterable[int] = ()) -> dict[int, Beat]:
        wanted, self._sample = sorted({*self._sample, *also}), [0]  # If this fails, the job may have shrunk.
        replies = self._ask.whole(handlers.STATUS({"last": 1}), wanted)
        if not any("issued" in answer.body["status"] for answer in replies.answers):
            replies = self._ask.whole(handlers.STATUS({"last": 1}), None)
        if {answer.body["status"]["state"] for answer in replies.answers} == {"unreachable"}:  # Only black boxes speak.
            raise no_answer(replies)
        beats = {answer.rank: _beat(answer) for answer in replies.answers}
        alive = sorted(rank for rank, beat in beats.items() if beat.issued is not None)
        spread = {(replies.world_size - 1) * step // (_SAMPLED - 1) for step in range(_SAMPLED)}
        self._sample = sorted({*spread, *alive[:1]}) if replies.world_size else alive[:1] or [0]
        return {rank: beat for rank, beat in beats.items() if not alive or rank in (*wanted, alive[0])}


def _beat(answer: Answer[LookReply]) -> Beat:
    status = answer.body["status"]
    pauses = sorted(pause["seconds"] for pause in status.get("pauses", []))
    state = "raised" if status.get("exception") and status["state"] == "running" else status["state"]
    usual = min(pauses[-2], _LONGEST_UNEXAMINED_S) if pauses[1:] else 0.0
    return Beat(answer.pid, state, status.get("issued"), status.get("idle", 0.0), usual, status.get("numerics", False))
