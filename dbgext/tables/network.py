"""The network and the set-up of each process."""

from typing import NamedTuple

import pandas as pd

from dbgext.protocol.messages.network import EnvReply, NetworkReply, NetworkView
from dbgext.protocol.replies import Answer, Replies
from dbgext.tables.rows import ProbeRow, ProcessRow, StuckRow


class NetworkTables(NamedTuple):
    processes: pd.DataFrame
    probes: pd.DataFrame
    stuck: pd.DataFrame


def network_tables(replies: Replies[NetworkReply]) -> NetworkTables:
    views = _by_host([(answer, seen) for answer in replies.answers if (seen := answer.body.get("network"))])
    by_pid = {(view.rank, view.pid): view.host for view in views}
    owners = {address: (view.host, name) for view in views for name, address in view.body["interfaces"] if name != "lo"}
    probes, stuck = [], []
    for view in views:
        for probe in view.body.get("probes", []):
            owner, interface = owners.get(probe["address"], (f"host of rank {probe['rank']}", ""))
            to_host = by_pid.get((probe["rank"], probe["pid"]), owner)
            probes.append(ProbeRow(view.host, to_host, probe["to"], probe["address"], interface, probe["result"]))
        for each in view.body["stuck"]:
            address, port = each["remote"]
            to_host = owners.get(address, (address, ""))[0]
            stuck.append(
                StuckRow(view.rank, view.host, to_host, address, port, each["state"], each["unsent"], each["retries"])
            )
    return NetworkTables(
        pd.DataFrame(list(map(_process, views)), columns=ProcessRow._fields, dtype=object),
        pd.DataFrame(sorted(probes), columns=ProbeRow._fields),
        pd.DataFrame(stuck, columns=StuckRow._fields),
    )


def _by_host(seen: list[tuple[Answer[NetworkReply], NetworkView]]) -> list[Answer[NetworkView]]:
    """Containers may share a host name, and then their addresses tell them apart."""
    addresses = [next((address for name, address in view["interfaces"] if name != "lo"), "") for _, view in seen]
    namesakes: dict[str, set[str]] = {}
    for (answer, _), address in zip(seen, addresses, strict=True):
        namesakes.setdefault(answer.host, set()).add(address)
    return [
        Answer(a.rank, a.host if len(namesakes[a.host]) == 1 else f"{a.host} ({address})", a.pid, view)
        for (a, view), address in zip(seen, addresses, strict=True)
    ]


def _process(answer: Answer[NetworkView]) -> ProcessRow:
    seen = answer.body
    return ProcessRow(
        answer.rank,
        answer.pid,
        answer.host,
        world_size=seen["world_size"],
        backend=seen["backend"],
        init=seen["init"],
        master=seen["master"][0],
        port=seen["master"][1],
        master_addresses=seen["master_addresses"],
        store=seen["store"],
        hosts_store=seen["hosts_store"],
        has_store=seen["has_store"],
        own_name_addresses=seen["own_name_addresses"],
        interfaces=seen["interfaces"],
        chosen=seen["chosen"],
        variables=seen["variables"],
    )


def setup_table(replies: Replies[EnvReply]) -> pd.DataFrame:
    rows = [(a.rank, a.host, name, value) for a in replies.answers for name, value in a.body["env"].items()]
    return pd.DataFrame(rows, columns=["rank", "host", "name", "value"])
