"""The handlers for jobs that are too large to send detail from every rank."""

from collections import deque
from collections.abc import Callable

from dbgext.protocol import digests, handlers
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.looks import LookParams, LookReply, Part
from dbgext.protocol.messages.peers import DigestParams, DigestReply, LatenessParams
from dbgext.sidecar.rank import Rank
from dbgext.sidecar.routes import Routes

Look = Callable[[tuple[Part, ...], LookParams], LookReply]


class Digests:
    def __init__(self, rank: Rank, look: Look) -> None:
        self._rank, self._look = rank, look
        self._stacks: deque[tuple[str, LookReply]] = deque(
            maxlen=4
        )  # A running rank is elsewhere when it is asked again.

    def add_to(self, routes: Routes) -> None:
        routes.add(handlers.DIGEST, self._digest)
        routes.add(handlers.DETAIL, self._detail)
        routes.add(handlers.LATENESS, self._lateness)

    def _digest(self, params: DigestParams) -> DigestReply:
        if params["of"] == "stacks":
            self._stacks.append((params["survey"], body := self._look(("stacks",), params)))
            return {"facts": digests.of_stacks(body)}
        status = self._look((), params)["status"]
        is_moving = status["state"] == "running" and status["idle"] < digests.MOVING_S
        facts = [digests.MOVING] if is_moving else self._detail(params)["own_facts"]
        return {"facts": facts + self._rank.timeline.facts()}

    def _detail(self, params: DigestParams) -> LookReply:
        """The stacks that a digest was made of; or a new look, whose facts show whether the rank has moved since."""
        if params["of"] != "stacks":
            body = self._look(("stacks", "communication"), params)
            return {**body, "own_facts": digests.of_look(self._rank.process.rank, body)}
        if kept := dict(self._stacks.copy()).get(params["survey"]):
            return kept
        raise DbgextError("it no longer has the stacks that it summarised. Try again")

    def _lateness(self, params: LatenessParams) -> DigestReply:
        communication = self._rank.communication(params["timeout"], {})
        return {"facts": [], "lateness": digests.lateness(communication, params["references"])}
