"""The handlers for jobs that are too large to send detail from every rank."""

from collections import deque
from collections.abc import Callable

from dbgext.protocol import digests
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.replies import Json
from dbgext.sidecar.rank import Rank

Look = Callable[[tuple[str, ...], Json], Json]


class Digests:
    def __init__(self, rank: Rank, look: Look) -> None:
        self._rank, self._look = rank, look
        self._stacks: deque[tuple[str, Json]] = deque(maxlen=4)  # A running rank is elsewhere when it is asked again.

    def handlers(self) -> dict[str, Callable[[Json], object]]:
        return {"digest": self._digest, "detail": self._detail, "lateness": self._lateness}

    def _digest(self, params: Json) -> Json:
        if params["of"] == "stacks":
            self._stacks.append((params["survey"], body := self._look(("stacks",), params)))
            return {"facts": digests.of_stacks(body)}
        status = self._look((), params)["status"]
        if status["state"] == "running" and status["idle"] < digests.MOVING_S:
            return {"facts": [digests.MOVING]}
        return {"facts": self._detail(params)["own_facts"]}

    def _detail(self, params: Json) -> Json:
        """The stacks that a digest was made of; or a new look, whose facts show whether the rank has moved since."""
        if params["of"] != "stacks":
            body = self._look(("stacks", "communication"), params)
            return body | {"own_facts": digests.of_look(self._rank.process.rank, body)}
        if kept := dict(self._stacks.copy()).get(params["survey"]):
            return kept
        raise DbgextError("it no longer has the stacks that it summarised. Try again")

    def _lateness(self, params: Json) -> Json:
        communication = self._rank.communication(params["timeout"], None, False)
        return {"facts": [], "lateness": digests.lateness(communication, params["references"])}
