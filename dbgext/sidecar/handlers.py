"""The named handlers, each served at `POST /handler/NAME`."""

import math
import time
from collections.abc import Callable
from functools import partial

from dbgext.protocol.errors import DbgextError, RefusedError
from dbgext.protocol.replies import Json
from dbgext.sidecar.agent_link import PATIENCE_S
from dbgext.sidecar.digests import Digests
from dbgext.sidecar.holds import Holder
from dbgext.sidecar.measurements import Measurements
from dbgext.sidecar.network import Network
from dbgext.sidecar.peers import Peers
from dbgext.sidecar.rank import Rank

_DEFAULT_TIMEOUT_S = 10.0


class Handlers:
    def __init__(self, rank: Rank, holder: Holder, peers: Peers, network: Network, read_only: bool) -> None:
        self._rank, self._holder, self._read_only = rank, holder, read_only
        self._by_name: dict[str, Callable[[Json], object]] = {
            "": lambda _: sorted(filter(None, self._by_name)),
            "ping": lambda _: {},
            "status": partial(self._look, ()),
            "stacks": partial(self._look, ("stacks",)),
            "collectives": partial(self._look, ("communication",)),
            "look": partial(self._look, ("stacks", "communication")),
            "env": lambda params: {"env": rank.setup(params["timeout"])},
            "network": lambda params: {
                "network": rank.network(network.describe(rank.process.rank in params.get("probers", [])))
            },
            "store": network.read_store,
            "meet": peers.meet,
            "relay": peers.relay,
            **Digests(rank, self._look).handlers(),
            "call": self._call_by_name,
            **Measurements(rank).handlers(),
            "hold": partial(self._forward, "hold"),
            "eval": partial(self._run_code, "eval"),
            "pdb_open": self._open_console,
            "pdb_poll": lambda params: self._run_code("pdb_poll", params) | holder.describe(),
            **{
                name: partial(self._run_code, name)
                for name in ("pdb_send", "pdb_complete", "pdb_interrupt", "pdb_close")
            },
        }

    def call(self, name: str, params: Json) -> object:
        if name not in self._by_name:
            raise RefusedError(f"it has no handler {name!r}. Its dbgext may be older than this one", 404)
        return self._by_name[name]({"timeout": _DEFAULT_TIMEOUT_S, **params})

    def _call_by_name(self, params: Json) -> Json:
        if params["name"] in self._by_name:
            return {"value": self.call(params["name"], params["arguments"] | {"timeout": params["timeout"]})}
        return self._forward("call", params, patience=math.inf)

    def _look(self, parts: tuple[str, ...], params: Json) -> Json:
        """The state of the process always; each other part, or why it is missing."""
        if params.get("locals"):
            self._require_write_access("locals")
        deadline = time.monotonic() + params["timeout"]
        body: Json = {"problems": {}}
        for part in parts:
            try:
                timeout = deadline - time.monotonic()
                if part == "stacks":
                    flags = (bool(params.get(name)) for name in ("native", "locals", "children"))
                    body[part] = self._rank.stacks(timeout, *flags)
                else:
                    body[part] = self._rank.communication(timeout, params.get("last"), bool(params.get("raw")))
            except DbgextError as error:
                body["problems"][part] = str(error)
        self._rank.refresh(deadline - time.monotonic())
        return body | {"status": self._rank.status()}

    def _forward(self, handler: str, params: Json, patience: float = PATIENCE_S) -> Json:
        return self._rank.ask(handler, params | {"rank": self._rank.process.rank}, params["timeout"], patience)[0]

    def _run_code(self, handler: str, params: Json) -> Json:
        self._require_write_access(handler.partition("_")[0])
        return self._forward(handler, params, patience=math.inf if handler == "eval" else PATIENCE_S)

    def _open_console(self, params: Json) -> Json:
        self._require_write_access("pdb")
        self._rank.ask("beat", {}, params["timeout"])  # No hold for a rank that cannot have a console.
        return self._run_code("pdb_open", params | {"peers_are_safe": self._holder.hold()})

    def _require_write_access(self, what: str) -> None:
        if self._read_only:
            raise RefusedError(f"the job runs with --read-only, which refuses {what}. Start it without that flag", 403)
