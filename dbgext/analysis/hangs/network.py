"""Which hosts cannot talk the way that the job does."""

import re
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from dbgext.protocol.addresses import is_loopback
from dbgext.tables.look import Look
from dbgext.tables.rows import (
    ProbeRow,
    ProcessRow,
    RankRow,
    StuckRow,
    rows,
)

_GLOO_PEER = re.compile(r"gloo.*connect.*(?:remote=|connect )\[([^\]]+)\]", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Network:
    processes: pd.DataFrame
    probes: pd.DataFrame
    stuck: pd.DataFrame

    @cached_property
    def all(self) -> list[ProcessRow]:
        return sorted(
            rows(self.processes, ProcessRow), key=lambda process: process.rank
        )  # Not in the order of their answers.

    @cached_property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(process.host for process in self.all))

    def interface_of(self, host: str, address: str) -> str:
        own = next(process.interfaces for process in self.all if process.host == host)
        return next((name for name, each in own if each == address), "lo" if is_loopback(address) else "?")

    def on_loopback(self) -> list[ProcessRow]:
        return [process for process in self.all if is_loopback(gloo_address(process))]

    def cuts(self) -> dict[tuple[str, str], str]:
        """For pairs of hosts that cannot talk the way that the job does, the address that fails."""
        chosen = {(process.host, address) for process in self.all for address in process.chosen}
        failed = rows(self.probes[(self.probes["to"] == "sidecar") & (self.probes["result"] != "ok")], ProbeRow)
        # A firewall may close only the sidecars' ports. Then no address of that host would answer.
        answers = {
            (probe.from_host, probe.to_host)
            for probe in rows(self.probes[self.probes["result"] == "ok"], ProbeRow)
            if probe.to == "sidecar"
        }
        found = {
            (p.from_host, p.to_host): p.address
            for p in failed
            if (p.to_host, p.address) in chosen and (p.from_host, p.to_host) in answers
        }
        store_ports = {process.port for process in self.all}
        own = (
            each for each in rows(self.stuck, StuckRow) if each.to_host in self.hosts and each.port not in store_ports
        )
        return found | {(each.from_host, each.to_host): each.address for each in own}

    def working(self, to: str) -> pd.DataFrame:
        """The probes of the interfaces, or for the store the addresses, that every host that tried has reached."""
        probes = self.probes[self.probes["to"] == to]
        is_ok = (probes["result"] == "ok").groupby(probes["address" if to == "store" else "interface"]).transform("all")
        return probes[is_ok.astype(bool)]


def refused_on_loopback(look: Look) -> dict[int, str]:
    """The ranks that raised because gloo sent them to a loopback address for a peer, and that address."""
    raised = rows(look.ranks[look.ranks["exception"].notna()], RankRow)
    matches = {row.rank: _GLOO_PEER.search(row.exception or "") for row in raised}
    return {rank: match[1] for rank, match in matches.items() if match and is_loopback(match[1])}


def gloo_address(process: ProcessRow) -> str:
    """Where gloo listens. For a rank that has exited, where it will have listened."""
    if process.init != "exited":
        return process.chosen[-1] if process.chosen else ""
    if name := process.variables.get("GLOO_SOCKET_IFNAME"):
        return next((address for each, address in process.interfaces if each == name.partition(",")[0]), "")
    return next(iter(process.own_name_addresses), "127.0.0.1")
