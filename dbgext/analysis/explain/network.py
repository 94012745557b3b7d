"""Why ranks cannot find or reach each other: their settings, the way to the store, and the ways between hosts."""

from collections.abc import Iterable

from dbgext.analysis.explain.findings import Finding, verb
from dbgext.analysis.hangs.network import Network, gloo_address, refused_on_loopback
from dbgext.protocol.addresses import is_loopback, join_host_port
from dbgext.protocol.ranksets import name_ranks
from dbgext.tables.look import Look
from dbgext.tables.rows import (
    ProbeRow,
    ProcessRow,
    StuckRow,
    rows,
)

_HOW = {
    "refused": "the connection is refused",
    "dropped": "its packets are dropped",
    "unreachable": "there is no route",
    "unresolved": "the name is not resolved",
    "silent": "the store does not answer",
}
_SETTINGS = {"world_size": "WORLD_SIZE", "port": "MASTER_PORT", "master": "MASTER_ADDR", "backend": "the backend"}
_MOST_LISTED = 6


def network_findings(look: Look, network: Network) -> list[Finding]:
    """The first kind of reason that fits: each would also bring about the signs of the later ones."""
    if any(process.init == "in" for process in network.all):
        for reason in (_settings, _claims):
            if findings := list(reason(network)):
                return findings
    return list(_loopback(look, network)) or list(_way_to_store(network)) or list(_cut_hosts(look, network))


def _listed(items: Iterable[str]) -> str:
    every = list(dict.fromkeys(items))
    return ", ".join(every[:_MOST_LISTED]) + (
        f" and {len(every) - _MOST_LISTED} more" if len(every) > _MOST_LISTED else ""
    )


def _by_host(processes: list[ProcessRow]) -> str:
    hosts: dict[str, list[int]] = {}
    for process in processes:
        hosts.setdefault(process.host, []).append(process.rank)
    return _listed(f"{name_ranks(ranks)} on {host}" for host, ranks in hosts.items()) or "none"


def _settings(network: Network) -> Iterable[Finding]:
    for column, name in _SETTINGS.items():
        sides: dict[object, list[ProcessRow]] = {}
        for process in network.all:
            if (value := getattr(process, column)) and process.init != "before":
                sides.setdefault(value, []).append(process)
        ordered = sorted(sides.items(), key=lambda side: len(side[1]))
        if len(ordered) < 2:
            continue
        is_tie = len(ordered[-1][1]) == len(ordered[-2][1])
        odd = [process for _, some in (ordered if is_tie else ordered[:-1]) for process in some]
        if column == "master":  # Two names for one host are fine.
            odd = [process for process in odd if process.store != "ok"]
            if not odd or not any(process.store == "ok" for process in ordered[-1][1] + ordered[-2][1] * is_tie):
                continue
        values = [f"{value} on {name_ranks(process.rank for process in some)}" for value, some in ordered]
        yield Finding(
            f"{name} differs: it is {_listed(values[:-1])}, and {values[-1]}",
            "startup",
            sorted({process.rank for process in odd}),
            [f"{name} is {value}: {_by_host(some)}" for value, some in ordered[:_MOST_LISTED]],
            f"Give every rank the same {name.removeprefix('the ')}.",
            "%dist_env",
        )


def _claims(network: Network) -> Iterable[Finding]:
    claims: dict[int, list[ProcessRow]] = {}
    for process in network.all:
        claims.setdefault(process.rank, []).append(process)
    world_size = max(process.world_size for process in network.all)
    twice = sorted(rank for rank, processes in claims.items() if len(processes) > 1)
    beyond = sorted(rank for rank in claims if rank >= world_size > 0)
    if odd := twice or beyond:
        unused = set(range(world_size)) - claims.keys()
        how = "used more than once" if twice else f"not below WORLD_SIZE {world_size}"
        yield Finding(
            f"RANK {_listed(map(str, odd))} is {how}" + (f", and no process is {name_ranks(unused)}" if unused else ""),
            "startup",
            odd,
            [
                f"RANK={process.rank}: pid {process.pid} on {process.host}"
                for rank in odd[:3]
                for process in claims[rank][:4]
            ],
            "Give each process its own RANK, from 0 to WORLD_SIZE - 1. Under torchrun, check --node-rank.",
            "%dist_ranks",
        )


def _way_to_store(network: Network) -> Iterable[Finding]:
    if not any(process.hosts_store or process.store == "ok" for process in network.all):
        return  # Nobody serves the store yet, and the wait graph says who should.
    cut_off = [p for p in network.all if p.init == "in" and p.store in _HOW and not p.has_store]
    if not cut_off:
        return
    first, ranks = cut_off[0], sorted({process.rank for process in cut_off})
    joined = [process for process in network.all if process.has_store]
    evidence = [f"joined, {len(joined)} of {first.world_size}: {_by_host(joined)}"]
    alike: dict[tuple[str, str], list[ProcessRow]] = {}
    for process in cut_off:
        alike.setdefault((process.store, ", ".join(process.master_addresses)), []).append(process)
    for (how, resolved), some in alike.items():
        at = f" ({first.master} is {resolved} there)" if resolved not in ("", first.master) else ""
        evidence.append(f"not joined: {_by_host(some)}: {_HOW[how]}{at}")
    remedy = {
        "unresolved": "Set MASTER_ADDR to an address, or to a name that every host resolves.",
        "refused": f"Check that MASTER_ADDR is the master on every host, and that port {first.port} is open.",
    }.get(first.store, f"Open port {first.port} on the master, or set MASTER_ADDR to an address that all hosts reach.")
    working = network.working("store")
    tried = set(working["from_host"])
    if len(working) and all(process.host in tried for process in cut_off):
        good = working.drop_duplicates("address")
        evidence.append(
            "all hosts reach the store at "
            + _listed(f"{row.address} ({row.interface})" for row in rows(good, ProbeRow))
        )
        by_name = "" if first.store == "unresolved" else f", or to the master's name on {good['interface'].iloc[0]}"
        remedy = f"Set MASTER_ADDR={good['address'].iloc[0]}{by_name}."
    where = join_host_port(first.master, first.port)
    hows = " or ".join(dict.fromkeys(_HOW[how] for how, _ in alike))
    summary = f"{name_ranks(ranks)} on {_listed(p.host for p in cut_off)} cannot reach the store at {where}: {hows}"
    yield Finding(summary, "startup", ranks, evidence, remedy, "%dist_net")


def _interface_remedy(network: Network, variable: str, unless: set[str]) -> str:
    good = [name for name in dict.fromkeys(network.working("sidecar")["interface"]) if name and name not in unless]
    if good:
        return f"Set {variable}={good[0]}: all hosts reach each other there."
    if not (network.probes["to"] == "sidecar").any():  # A host whose ranks have exited cannot be probed.
        names = [{name for name, _ in process.interfaces} - {"lo", *unless} for process in network.all]
        shared = _listed(sorted(set.intersection(*names)))
        return f"Set {variable} to the interface that connects the hosts{f' (all have {shared})' if shared else ''}."
    return f"Open the ports between these hosts, or set {variable} to an interface that connects them."


def _loopback(look: Look, network: Network) -> Iterable[Finding]:
    """Of two ranks, gloo has the one with the higher address connect, so on 10.x.x.x a loopback host can work.

    Listening there is therefore no fault until a rank of another host has tried it.
    """
    odd, refused = network.on_loopback(), refused_on_loopback(look)
    tried = {each.rank: each.address for each in rows(network.stuck, StuckRow) if is_loopback(each.address)} | refused
    odd_hosts = {process.host for process in odd}
    callers = [p for p in network.all if p.rank in tried and odd_hosts - {p.host} and (p.chosen or p.rank in refused)]
    if not callers:
        return
    hosts = list(dict.fromkeys(process.host for process in odd))
    remedy = _interface_remedy(network, "GLOO_SOCKET_IFNAME", set())
    if chosen := odd[0].variables.get("GLOO_SOCKET_IFNAME"):
        why = f"GLOO_SOCKET_IFNAME is {chosen} on {_listed(hosts)}"
    else:
        remedy += " Or give each host's name its network address in /etc/hosts."
        if odd[0].own_name_addresses:
            names = f"the host {verb(hosts, 'name', 'names')} {_listed(hosts)} {verb(hosts, 'resolves', 'resolve')}"
            why = f"{names} to loopback on {verb(hosts, 'its own node', 'their own nodes')}"
        else:
            why = f"{_listed(hosts)} cannot resolve {verb(hosts, 'its own name', 'their own names')}"
    outcome = "raised" if callers[0].rank in refused else "stuck"
    yield Finding(
        f"{why}, so gloo listens on {gloo_address(odd[0])}, which no other host can reach",
        "transport" if all(process.init == "after" for process in network.all) else "startup",
        sorted({process.rank for process in odd}),
        [
            f"on loopback: {_by_host(odd)}",
            f"sent to {tried[callers[0].rank]} for a peer on another host, and {outcome}: {_by_host(callers)}",
        ],
        remedy,
        "%dist_net",
    )


def _cut_hosts(look: Look, network: Network) -> Iterable[Finding]:
    if not (cuts := network.cuts()):
        return
    interfaces = {network.interface_of(to_host, address) for (_, to_host), address in cuts.items()}
    pairs = _listed(" and ".join(sorted(pair)) for pair in cuts)
    evidence = [
        f"{start} cannot reach {end} at {address} ({network.interface_of(end, address)})"
        for (start, end), address in cuts.items()
    ][:_MOST_LISTED]
    evidence += [
        f"rank {each.rank} has a stuck connection to {join_host_port(each.address, each.port)}"
        for each in rows(network.stuck.head(3), StuckRow)
    ]
    in_wrapper = [
        rank for rank in look.rank if any(f.function == "_create_process_group_wrapper" for f in look.stack_of(rank))
    ]
    on_device = any(name in str(process.backend) for process in network.all for name in ("nccl", "xccl"))
    variable = "NCCL_SOCKET_IFNAME" if on_device and not in_wrapper else "GLOO_SOCKET_IFNAME"
    remedy = _interface_remedy(network, variable, interfaces)
    chosen = _listed(sorted(interfaces))
    summary = f"the code agrees, but {pairs} cannot reach each other on {chosen}, the interface that was chosen"
    if in_wrapper:
        summary = (
            f"TORCH_DISTRIBUTED_DEBUG=DETAIL adds a gloo group for its checks, which chose {chosen}, "
            f"where {pairs} cannot reach each other"
        )
        remedy += " NCCL_SOCKET_IFNAME does not apply to that group. Or unset TORCH_DISTRIBUTED_DEBUG."
    cause = "startup" if any(process.init == "in" for process in network.all) else "transport"
    yield Finding(summary, cause, [], evidence, remedy, "%dist_net")
