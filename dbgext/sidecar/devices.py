"""The handler `devices`. It asks the driver and NCCL, so it answers while the rank holds the GIL or is stopped."""

import threading
from functools import partial

from dbgext.protocol import channel, handlers
from dbgext.protocol.messages.channel import Beat
from dbgext.protocol.messages.devices import Communicator, DevicesParams, DevicesReply, Gpu, GpuUse
from dbgext.sidecar import ras
from dbgext.sidecar.errand import Errand, Outcome
from dbgext.sidecar.listening import interface_addresses
from dbgext.sidecar.nvml import Nvml
from dbgext.sidecar.rank import Rank
from dbgext.sidecar.routes import Routes

_PATIENCE_S = 0.4
_AGENT_TIMEOUT_S = 5.0
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_BEFORE_GROUPS_S = 1.0
_LONGEST_PAUSE_S = 60.0
_OLDEST_ANSWER_S = 10.0


class DeviceReader:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._lock = threading.Lock()
        self._use: GpuUse = {"uuid": None, "ras_address": None}
        self._nvml: Nvml | None = None
        self._learning: Errand[None] | None = None
        self._learned_at: int | None = None  # The rank's `issued` then.
        self._pause = _FIRST_PAUSE_S
        self._opening: Errand[None] | None = None
        self._reading: Errand[Gpu] | None = None
        self._query: Errand[list[Communicator]] | None = None
        self._previous_query: Errand[list[Communicator]] | None = None

    def add_to(self, routes: Routes) -> None:
        routes.add(handlers.DEVICES, self._describe)

    def note(self, beat: Beat) -> None:
        """Learn the rank's GPU while the agent can tell. A job settles on one early, so we ask ever more rarely."""
        is_up_to_date = beat["issued"] == self._learned_at and self._use["uuid"]
        if is_up_to_date or not beat.get("cuda"):
            return
        if self._learning and (not self._learning.has_ended() or self._learning.age() < self._pause):
            return
        longest = _LONGEST_PAUSE_S if beat["issued"] else _LONGEST_PAUSE_BEFORE_GROUPS_S
        self._pause = min(2 * self._pause, longest)
        self._learning = Errand(partial(self._learn, beat["issued"]))

    def _learn(self, issued: int) -> None:
        self._use = self._rank.ask(channel.GPU_USE({}), _AGENT_TIMEOUT_S)[0]
        self._learned_at = issued
        uuid = self._use["uuid"]
        if uuid and not self._own_nvml() and not _is_under_way(self._opening):
            self._opening = Errand(partial(self._open, uuid))

    def _open(self, uuid: str) -> None:
        """Now, and not at the first request: Xid errors reach only those who listen already."""
        self._nvml = Nvml(uuid)

    def _own_nvml(self) -> Nvml | None:
        """Not that of a GPU which the rank has since turned out not to use."""
        nvml = self._nvml
        return nvml if nvml and nvml.uuid == self._use["uuid"] else None

    def _describe(self, params: DevicesParams) -> DevicesReply:
        patience = min(_PATIENCE_S, params["timeout"])
        is_reader = self._rank.process.rank in params.get("ras_readers", [])
        with self._lock:
            reading = self._start_reading()
            query = self._start_query() if is_reader else None
        return {
            "gpu": self._gpu(reading, patience) if reading else None,
            "communicators": self._communicators(query, patience) if query else [],
            "addresses": [address for name, address in interface_addresses() if name != "lo"],
        }

    def _start_reading(self) -> Errand[Gpu] | None:
        if not (nvml := self._own_nvml()):
            return None
        if not _is_under_way(self._reading):
            self._reading = Errand(nvml.read)
        return self._reading

    def _start_query(self) -> Errand[list[Communicator]] | None:
        if not (address := self._use["ras_address"]):
            return None
        if not _is_under_way(self._query):
            process = self._rank.process
            self._previous_query = self._query
            self._query = Errand(partial(ras.read, address, process.pid, process.world_size))
        return self._query

    def _gpu(self, reading: Errand[Gpu], patience: float) -> Gpu | None:
        if gpu := reading.outcome(patience):
            return gpu
        nvml = self._own_nvml()
        remembered = nvml.remembered() if nvml else None
        return remembered if remembered and remembered["xids"] else None

    def _communicators(self, query: Errand[list[Communicator]], patience: float) -> list[Communicator]:
        """A silent peer keeps NCCL's answer for over a second. It serves the next request, if nothing has moved."""
        if (answer := query.outcome(patience)) is not None:
            return answer
        late = self._previous_query
        if late and not query.has_ended() and late.age() < min(_OLDEST_ANSWER_S, self._rank.history.idle_for()):
            return late.outcome() or []
        return []


def _is_under_way(errand: Errand[Outcome] | None) -> bool:
    return errand is not None and not errand.has_ended()
