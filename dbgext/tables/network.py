"""The network and the set-up of each process."""

import pandas as pd

from dbgext.protocol.replies import Answer, Replies

_PROCESS_COLUMNS = [
    *("rank", "pid", "host", "world_size", "backend", "init", "master", "port", "master_addresses", "store"),
    *("hosts_store", "has_store", "own_name_addresses", "interfaces", "chosen", "variables"),
]
_PROBE_COLUMNS = ["from_host", "to_host", "to", "address", "interface", "result"]
_STUCK_COLUMNS = ["rank", "from_host", "to_host", "address", "port", "state", "unsent", "retries"]


def network_tables(replies: Replies) -> dict[str, pd.DataFrame]:
    answers = [answer for answer in replies.answers if answer.body.get("network")]
    hosts = _host_labels(answers)
    by_pid = {(answer.rank, answer.pid): hosts[id(answer)] for answer in answers}
    owners = {
        address: (hosts[id(a)], name)
        for a in answers
        for name, address in a.body["network"]["interfaces"]
        if name != "lo"
    }
    processes, probes, stuck = [], [], []
    for answer in answers:
        seen, host = answer.body["network"], hosts[id(answer)]
        master, port = seen["master"]
        processes.append(seen | {"rank": answer.rank, "pid": answer.pid, "host": host, "master": master, "port": port})
        for probe in seen.get("probes", []):
            owner, interface = owners.get(probe["address"], (f"host of rank {probe['rank']}", ""))
            to_host = by_pid.get((probe["rank"], probe["pid"]), owner)
            probes.append((host, to_host, probe["to"], probe["address"], interface, probe["result"]))
        for each in seen["stuck"]:
            to_host = owners.get(each["remote"][0], (each["remote"][0],))[0]
            stuck.append((answer.rank, host, to_host, *each["remote"], each["state"], each["unsent"], each["retries"]))
    return {
        "processes": pd.DataFrame(processes, columns=_PROCESS_COLUMNS, dtype=object),
        "probes": pd.DataFrame(probes, columns=_PROBE_COLUMNS).sort_values(_PROBE_COLUMNS, ignore_index=True),
        "stuck": pd.DataFrame(stuck, columns=_STUCK_COLUMNS),
    }


def _host_labels(answers: list[Answer]) -> dict[int, str]:
    """Containers may share a host name, and then their addresses tell them apart."""
    first = {
        id(a): next((address for name, address in a.body["network"]["interfaces"] if name != "lo"), "") for a in answers
    }
    namesakes: dict[str, set[str]] = {}
    for answer in answers:
        namesakes.setdefault(answer.host, set()).add(first[id(answer)])
    return {id(a): a.host if len(namesakes[a.host]) == 1 else f"{a.host} ({first[id(a)]})" for a in answers}


def setup_table(replies: Replies) -> pd.DataFrame:
    rows = [(a.rank, a.host, name, value) for a in replies.answers for name, value in a.body.get("env", {}).items()]
    return pd.DataFrame(rows, columns=["rank", "host", "name", "value"])
