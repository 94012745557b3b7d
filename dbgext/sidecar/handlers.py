"""The handlers that look at the rank or run code in it, and the list of all that a sidecar serves."""

import contextlib
import math
import time
from functools import partial
from typing import cast

from dbgext.protocol import channel, handlers
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import Code, RankError
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.messages.code import CallParams, OpenParams, PollParams, PollReply, ValueReply
from dbgext.protocol.messages.common import Empty, Params
from dbgext.protocol.messages.comparing import CompareParams, CompareReply, Pace
from dbgext.protocol.messages.fetching import PartParams
from dbgext.protocol.messages.history import HistoryParams, HistoryReply
from dbgext.protocol.messages.looks import LookParams, LookReply, Part, Problems
from dbgext.protocol.messages.network import NetworkParams, NetworkReply
from dbgext.protocol.replies import WithBytes
from dbgext.sidecar.agent_link import PATIENCE_S
from dbgext.sidecar.digests import Digests
from dbgext.sidecar.holds import Holder
from dbgext.sidecar.measurements import Measurements
from dbgext.sidecar.network import Network
from dbgext.sidecar.peers import Peers
from dbgext.sidecar.rank import Rank
from dbgext.sidecar.routes import Routes

_STILL_S = 1.0
_REFRESH_S = 0.2  # Without a fresh heartbeat, only the last half second is missing.


class Handlers:
    def __init__(self, rank: Rank, holder: Holder, peers: Peers, network: Network, read_only: bool) -> None:
        self._rank, self._holder, self._network, self._read_only = rank, holder, network, read_only
        self.routes = routes = Routes()
        routes.add(handlers.PING, lambda _: {})
        routes.add(handlers.STATUS, partial(self._look, ()))
        routes.add(handlers.STACKS, partial(self._look, ("stacks",)))
        routes.add(handlers.COLLECTIVES, partial(self._look, ("communication",)))
        routes.add(handlers.LOOK, self.look)
        routes.add(handlers.ENV, lambda params: {"env": rank.setup(params["timeout"])})
        routes.add(handlers.NETWORK, self._describe_network)
        routes.add(handlers.STORE, network.read_store)
        routes.add(handlers.MEET, peers.meet)
        routes.add(handlers.RELAY, peers.relay)
        routes.add(handlers.CALL, self._call_by_name)
        routes.add(handlers.HOLD, lambda params: self._forward(handlers.HOLD(params)))
        routes.add(handlers.EVAL, lambda params: self._run_code(handlers.EVAL(params), patience=math.inf))
        routes.add(handlers.FETCH_OFFER, lambda params: self._run_code(handlers.FETCH_OFFER(params), math.inf))
        routes.add(handlers.FETCH_COPY, lambda params: self._run_code(handlers.FETCH_COPY(params), math.inf))
        routes.add(handlers.FETCH_PART, self._fetch_part)
        routes.add(handlers.FETCH_DROP, lambda params: self._run_code(handlers.FETCH_DROP(params)))
        routes.add(handlers.HISTORY, self._history)
        routes.add(handlers.PACE, self._pace)
        routes.add(handlers.COMPARE, self._compare)
        routes.add(handlers.PDB_OPEN, self._open_console)
        routes.add(handlers.PDB_POLL, self._poll_console)
        routes.add(handlers.PDB_SEND, lambda params: self._run_code(handlers.PDB_SEND(params)))
        routes.add(handlers.PDB_COMPLETE, lambda params: self._run_code(handlers.PDB_COMPLETE(params)))
        routes.add(handlers.PDB_INTERRUPT, lambda params: self._run_code(handlers.PDB_INTERRUPT(params)))
        routes.add(handlers.PDB_WALK, lambda params: self._run_code(handlers.PDB_WALK(params)))
        routes.add(handlers.PDB_CLOSE, lambda params: self._run_code(handlers.PDB_CLOSE(params)))
        Digests(rank, self._look).add_to(routes)
        Measurements(rank).add_to(routes)

    def look(self, params: LookParams) -> LookReply:
        return self._look(("stacks", "communication"), params)

    def _call_by_name(self, params: CallParams) -> ValueReply:
        """The job's own handler comes before ours of the same name, which the verbs reach by its route."""
        if params["name"] in self.routes and not self._is_the_jobs_own(params["name"], params["timeout"]):
            arguments = cast(Params, params["arguments"])
            return {"value": self.routes.call(params["name"], {**arguments, "timeout": params["timeout"]})}
        return self._forward(handlers.CALL(params), patience=math.inf)

    def _is_the_jobs_own(self, name: str, timeout: float) -> bool:
        with contextlib.suppress(DbgextError):
            return name in self._rank.ask(channel.OWN_HANDLERS({}), timeout / 2)[0]["names"]
        return name in self._rank.history.last_beat.get("handlers", [])

    def _look(self, parts: tuple[Part, ...], params: LookParams) -> LookReply:
        """The state of the process always; each other part, or why it is missing."""
        if params.get("locals"):
            self._require_write_access("locals")
        deadline = time.monotonic() + params["timeout"]
        problems: Problems = {}
        body: LookReply = {"problems": problems, "status": {"state": "running"}}
        for part in parts:
            try:
                if part == "stacks":
                    body["stacks"] = self._rank.stacks(deadline - time.monotonic(), params)
                else:
                    body["communication"] = self._rank.communication(deadline - time.monotonic(), params)
            except DbgextError as error:
                problems[part] = str(error)
        self._rank.refresh(deadline - time.monotonic())
        return {**body, "status": self._rank.status()}

    def _history(self, params: HistoryParams) -> HistoryReply:
        self._rank.refresh(min(params["timeout"], _REFRESH_S))
        self._rank.sample_memory()
        return self._rank.timeline.describe(params)

    def _pace(self, params: Params) -> Pace:
        self._require_write_access("compare")
        return self._forward(handlers.PACE(params))

    def _compare(self, params: CompareParams) -> CompareReply:
        reply = self._run_code(handlers.COMPARE(params), patience=math.inf)
        # Without steps, only standing still tells that a value was not about to change.
        is_in_motion = "entries" in reply and not reply.get("unit") and self._rank.history.idle_for() < _STILL_S
        return {**reply, "has_moved": True} if is_in_motion else reply

    def _fetch_part(self, params: PartParams) -> WithBytes:
        self._require_write_access("fetch")
        return WithBytes(*self._rank.ask(handlers.FETCH_PART(params), params["timeout"], math.inf))

    def _describe_network(self, params: NetworkParams) -> NetworkReply:
        with_probes = self._rank.process.rank in params.get("probers", [])
        return {"network": self._rank.network(self._network.describe(with_probes))}

    def _forward(self, query: Query[Reply], patience: float = PATIENCE_S) -> Reply:
        query.params["rank"] = self._rank.process.rank
        return self._rank.ask(query, query.params["timeout"], patience)[0]

    def _run_code(self, query: Query[Reply], patience: float = PATIENCE_S) -> Reply:
        self._require_write_access(query.name.partition("_")[0])
        return self._forward(query, patience)

    def _open_console(self, params: OpenParams) -> Empty:
        self._require_write_access("pdb")
        self._rank.ask(channel.BEAT({}), params["timeout"])  # No hold for a rank that cannot have a console.
        self._holder.leave_to_another(params.get("leaves_hold", False))
        return self._run_code(handlers.PDB_OPEN({**params, "peers_are_safe": self._holder.hold()}))

    def _poll_console(self, params: PollParams) -> PollReply:
        self._holder.leave_to_another(params.get("leaves_hold", False))
        return {**self._run_code(channel.POLL_CONSOLE(params)), **self._holder.describe()}

    def _require_write_access(self, what: str) -> None:
        if self._read_only:
            raise RankError(
                Code.FORBIDDEN, f"the job runs with --read-only, which refuses {what}. Start it without that flag"
            )
