"""The handlers for jobs that are too large to send detail from every rank."""

from collections import deque
from collections.abc import Callable

from dbgext.protocol import digests, handlers, side_groups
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
        return {"facts": self._facts(params) + self._rank.timeline.facts()}

    def _facts(self, params: DigestParams) -> list[str]:
        """A rank that moves is spared the look, unless its main thread stands still or the client asks for it."""
        status = self._look((), params)["status"]
        if status["state"] != "running" or status["idle"] >= side_groups.MOVING_S:
            return self._detail(params)["own_facts"]
        is_asked = params.get("closely", False)
        if not is_asked and (status.get("still") or 0) < side_groups.MOVING_S:
            return [digests.MOVING]
        body = self._detail(params)
        if side_groups.is_training(body):
            return [digests.MOVING, *([digests.TRAINING] if body.get("communication") else [])]
        # With nothing pending, that other thread may be the one that trains.
        return body["own_facts"] if is_asked or side_groups.is_waiting(body) else [digests.MOVING]

    def _detail(self, params: DigestParams) -> LookReply:
        """The stacks that a digest was made of; or a new look, whose facts show whether the rank has moved since."""
        if params["of"] != "stacks":
            body = self._look(("stacks", "communication"), params)
            return {**body, "own_facts": digests.of_look(self._rank.process.rank, body, params.get("by_shape", False))}
        if kept := dict(self._stacks.copy()).get(params["survey"]):
            return kept
        raise DbgextError("it no longer has the stacks that it summarised. Try again")

    def _lateness(self, params: LatenessParams) -> DigestReply:
        communication = self._rank.communication(params["timeout"], {})
        return {"facts": [], "lateness": digests.lateness(communication, params["references"])}
