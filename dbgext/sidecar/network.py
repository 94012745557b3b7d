"""The network as the rank sees it. Probes go to the job's store and to its other sidecars, and nowhere else."""

import socket
import threading
from collections.abc import Callable
from dataclasses import replace

from dbgext.protocol import addresses, store
from dbgext.protocol.client import Client
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.network import HostView, Probe, StoreParams, StoreReply
from dbgext.protocol.process import Process
from dbgext.sidecar.listening import interface_addresses
from dbgext.sidecar.peers import Peers
from dbgext.sidecar.sockets import tcp_sockets

PROBE_TIMEOUT_S = 0.8
MOST_PROBED_HOSTS = 64
_MOST_STUCK = 64


class Network:
    def __init__(self, me: Process, peers: Peers, client: Client) -> None:
        self._me, self._peers, self._client = me, peers, client

    def describe_host(self) -> HostView:
        """What can be told with no probe, even after the rank has gone."""
        host, port = self._me.master
        own_name = socket.gethostname()
        names = addresses.resolve(filter(None, [host, own_name]), PROBE_TIMEOUT_S)
        own = tcp_sockets(self._me.pid)
        listening = [each["local"] for each in own if each["state"] == "listening"]
        return {
            "store": "none",
            "master": (host, port),
            "master_addresses": names.get(host, []),
            "own_name_addresses": names[own_name],
            "interfaces": interface_addresses(),
            "hosts_store": any(each[1] == port for each in listening),
            "has_store": any(each["state"] == "established" and each["remote"][1] == port for each in own),
            # A backend listens on the one address that it chose.
            "chosen": [address for address, at in listening if at != port and address not in ("0.0.0.0", "::")],
            "stuck": [each for each in own if each["state"] == "connecting" or each["retries"] > 1][:_MOST_STUCK],
        }

    def describe(self, with_probes: bool) -> HostView:
        found, (host, port) = self.describe_host(), self._me.master
        tasks = [lambda: found.update({"store": store.probe(found["master_addresses"], port, PROBE_TIMEOUT_S)})] * bool(
            host
        )
        if with_probes:
            tasks += self._probes(found.setdefault("probes", []))
        _run_at_once(tasks)
        return found

    def _probes(self, results: list[Probe]) -> list[Callable[[], None]]:
        alive = [peer for peer in self._peers.all() if peer.may_be_alive()]
        by_host = {peer.host_key: peer for peer in reversed(alive) if not peer.is_on_host_of(self._me)}
        # In a large job, each host takes the master's and those after its own.
        ordered = sorted(by_host.values(), key=lambda peer: (peer.rank != 0, peer.rank < self._me.rank, peer.rank))
        targets = [
            replace(peer, addresses=[address], reached_at=None)
            for peer in ordered[:MOST_PROBED_HOSTS]
            for address in peer.addresses
            if not addresses.is_loopback(address)
        ]

        def ping_all() -> None:
            for target, how in zip(targets, self._client.reach(targets, PROBE_TIMEOUT_S), strict=True):
                results.append(
                    {
                        "rank": target.rank,
                        "pid": target.pid,
                        "address": target.addresses[0],
                        "to": "sidecar",
                        "result": how,
                    }
                )

        def ask_store(master: Process, address: str) -> Callable[[], None]:
            def ask() -> None:
                how = store.probe([address], master.master[1], PROBE_TIMEOUT_S)
                results.append({"rank": 0, "pid": master.pid, "address": address, "to": "store", "result": how})

            return ask

        masters = [peer for peer in alive if peer.rank == 0 and peer.master[1]][:1]
        outward = [(master, a) for master in masters for a in master.addresses if not addresses.is_loopback(a)]
        return [ping_all, *(ask_store(*each) for each in outward)]

    def read_store(self, params: StoreParams) -> StoreReply:
        host, port = self._me.master
        if not host:
            raise DbgextError("its job has no TCP store, or has not named it yet")
        found = addresses.resolve([host], params["timeout"] / 2)[host]
        try:
            return store.read_all(found, port, params["timeout"] / 2, params)
        except store.StoreError as error:
            if error.how == "foreign" and store.probe(found, port, PROBE_TIMEOUT_S) == "ok":
                raise DbgextError(
                    "its store cannot list keys, which needs torch 2.10. `net` shows who reaches it"
                ) from None
            how = error.how if found else "name not resolved"
            raise DbgextError(
                f"it cannot read the store at {addresses.join_host_port(host, port)} ({how}). `net` tells more"
            ) from None


def _run_at_once(tasks: list[Callable[[], None]]) -> None:
    threads = [threading.Thread(target=task, daemon=True) for task in tasks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
