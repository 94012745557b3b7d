"""The job's other processes, as far as this sidecar knows them.

Where hosts share no folder, each sidecar tells the master's of itself and of its exit, and asks it for the rest.
"""

import contextlib
import threading
import time
from dataclasses import asdict

from dbgext.protocol import addresses
from dbgext.protocol.attempts import current_processes
from dbgext.protocol.client import Client
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.handlers import KEEP, MEET
from dbgext.protocol.messages.common import ProcessRecord
from dbgext.protocol.messages.peers import MeetParams, MeetReply, RelayParams, RelayReply
from dbgext.protocol.process import Process, process_from
from dbgext.protocol.registry import Registry
from dbgext.sidecar.relay import relay

_ASK_TIMEOUT_S = 1.5
_RETRY_S = (0.3, 1, 2, 4, 8, 15, 30, 60, 120, 240)


class Peers:
    def __init__(self, me: Process, registry: Registry, client: Client, one_host: bool) -> None:
        self._me, self._registry, self._client, self._one_host = me, registry, client, one_host
        self._heard_of: dict[tuple[str, str, int], Process] = {}
        self._hub: Process | None = None

    def known(self) -> list[Process]:
        noted: list[Process] = []
        with contextlib.suppress(DbgextError):
            noted = self._registry.processes(self._me.job)
        return current_processes([*self._heard_of.copy().values(), *noted, self._me])

    def all(self) -> list[Process]:
        known = self.known()
        return self.known() if self._hub and len(known) < self._me.world_size and self._tell(self._hub, True) else known

    def relay(self, order: RelayParams) -> RelayReply:
        return relay(self._client, self._find, order)

    def _find(self, ranks: set[int], hosts: list[str] | None) -> list[Process]:
        """Reading the named hosts' files is enough, where they share our folder."""
        found: list[Process] = []
        if hosts is not None:
            with contextlib.suppress(DbgextError):
                found = self._registry.processes_on(self._me.job, hosts)
        if not ranks <= {process.rank for process in found}:
            found = [process for process in self.all() if hosts is None or process.host in hosts]
        return [process for process in found if process.rank in ranks]

    def meet(self, params: MeetParams) -> MeetReply:
        """Take note of some of the job's processes, and name the rest if asked."""
        self._note(params.get("processes", []))
        listed = (self.all() if params.get("may_ask") else self.known()) if params.get("wants_all") else []
        return {"processes": [asdict(process) for process in listed]}

    def raise_alarm(self, timeout: float) -> None:
        """Have this host's other sidecars keep a look, before the launcher ends their ranks."""
        me = self._me
        with contextlib.suppress(DbgextError):
            here = self._registry.processes_on(me.job, [me.host])
            self._client.ask([each for each in here if each.pid != me.pid and each.may_be_alive()], KEEP({}), timeout)

    def announce(self) -> None:
        if not self._one_host:
            threading.Thread(target=self._find_hub, daemon=True).start()

    def announce_change(self) -> None:
        """To the master's sidecar, and to a sibling in case that one goes too."""
        if not self._one_host and not self._registry.is_shared(self._me.job):
            others = [p for p in self.known() if p.may_be_alive() and p.address_label != self._me.address_label]
            siblings = [process for process in others if not process.is_on_host_of(self._me)][:1]
            for peer in filter(None, [self._hub, *siblings]):
                self._tell(peer)

    def _find_hub(self) -> None:
        for pause in _RETRY_S:
            time.sleep(pause)
            if self._registry.is_shared(self._me.job):
                return
            host = self._me.master[0]
            found = addresses.resolve([host], _ASK_TIMEOUT_S)[host] if host else []
            # The master's host has its ranks on the first ports, unless another job came first.
            for ports in (addresses.PORTS[:2], addresses.PORTS[2:]) if found else ():
                there, _ = self._client.identify([(found, port) for port in ports], _ASK_TIMEOUT_S)
                if hubs := [process for process in there if process.job == self._me.job]:
                    self._hub = min(hubs, key=lambda process: process.port)
                    if self._tell(self._hub):
                        return

    def _tell(self, peer: Process, wants_all: bool = False) -> bool:
        if peer.address_label == self._me.address_label:
            return True
        params: MeetParams = {"processes": [asdict(self._me)], "wants_all": wants_all}
        answers = self._client.ask([peer], MEET(params), _ASK_TIMEOUT_S).answers
        for answer in answers:
            self._note(answer.body["processes"])
        return bool(answers)

    def _note(self, records: list[ProcessRecord]) -> None:
        for process in map(process_from, records):
            if process.job == self._me.job:
                self._heard_of[process.launch, process.host, process.pid] = process
