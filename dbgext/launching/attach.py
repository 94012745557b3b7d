"""`dbgext attach`: sidecars beside ranks that already run. Nothing enters the ranks. Standard library only."""

import os
from dataclasses import asdict

from dbgext.agent import settings
from dbgext.agent.identity import Identity
from dbgext.agent.link import spawn_sidecar
from dbgext.protocol import channel, procfs
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.process import Process
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.registry import Registry
from dbgext.protocol.secret import state_folder
from dbgext.sidecar.pyspy import PySpy

_START_TIMEOUT_S = 20.0


def attach(pids: list[int], name: str | None, bind: str | None) -> str:
    """Returns what was done, in words."""
    settings.given[settings.BIND] = bind or ""
    registry = Registry(state_folder())
    watched = {p.pid for job in registry.names() for p in registry.processes(job) if p.is_local and p.may_be_alive()}
    found = _given(list(dict.fromkeys(pids))) if pids else _search()
    if not found:
        raise DbgextError("No process of yours on this host has RANK set and torch loaded. Give the ranks' pids.")
    if not (found := [identity for identity in found if identity.pid not in watched]):
        return "These ranks have their sidecars already. `dbgext jobs` lists them."
    if name and not pids and len({identity.process("").job for identity in found}) > 1:
        listed = ", ".join(f"{identity.pid} ({identity.program})" for identity in found[:16])
        raise DbgextError(f"Ranks of several jobs run here, and --name names one. Give its pids: {listed}.")
    try:
        PySpy(found[0].sidecar_options()["py_spy"]).threads(found[0].pid, _START_TIMEOUT_S)
    except DbgextError as error:
        raise DbgextError(f"Cannot read the stacks of pid {found[0].pid}: {error}.") from None

    jobs: dict[str, list[int]] = {}
    for identity in found:
        process = identity.process(name or "")
        _start_sidecar(identity, process)
        jobs.setdefault(process.job, []).append(process.rank)
    return "\n".join(
        f"Attached to {name_ranks(ranks)}. Next: dbgext diagnose --job {job}" for job, ranks in jobs.items()
    )


def _start_sidecar(identity: Identity, process: Process) -> None:
    with spawn_sidecar(
        {**identity.sidecar_options(), "process": asdict(process), "attached": True, "image": None, "handed": {}}
    ) as connection:
        connection.settimeout(_START_TIMEOUT_S)
        try:
            failed = channel.FAILED.found_in(channel.receive(connection)[0])
        except (EOFError, OSError):
            failed = {"problem": "Its sidecar did not start."}
    if failed:
        raise DbgextError(f"Cannot attach to pid {process.pid}. {failed['problem']}")


def _identify(pid: int) -> Identity | None:
    environ, fields = procfs.environ(pid), procfs.stat_fields(pid)
    if not fields or procfs.start_ticks(pid) is None:
        return None
    rank, world_size = settings.rank_from(environ) or (-1, 0)
    return Identity(environ, pid, int(fields[1]), settings.program(procfs.command(pid)), rank, world_size)


def _given(pids: list[int]) -> list[Identity]:
    found = []
    for pid in pids:
        if not (identity := _identify(pid)):
            raise DbgextError(f"There is no process {pid}. Leave the pids out, and attach finds the ranks itself.")
        if identity.program in settings.LAUNCHERS:
            raise DbgextError(f"Process {pid} is a launcher. Give its ranks' pids, or none.")
        found.append(identity)
    if any(identity.rank < 0 for identity in found):  # Under mp.spawn, only the order can tell.
        for rank, identity in enumerate(found):
            identity.rank, identity.world_size = rank, len(found)
    return found


def _search() -> list[Identity]:
    candidates: dict[int, Identity] = {}
    for pid in (int(entry) for entry in os.listdir("/proc") if entry.isdecimal()):
        try:
            is_ours = os.stat(f"/proc/{pid}").st_uid == os.geteuid()
            is_here = is_ours and procfs.namespace("net").endswith(os.readlink(f"/proc/{pid}/ns/net"))
        except OSError:
            continue
        identity = _identify(pid) if is_here else None
        is_rank = identity and identity.rank >= 0 and identity.program not in settings.LAUNCHERS
        if identity and is_rank and "libtorch" in procfs.read_text(f"/proc/{pid}/maps"):
            candidates[pid] = identity
    # A DataLoader worker has its rank's variables.
    ranks = [
        c for c in candidates.values() if c.parent_pid not in candidates or candidates[c.parent_pid].rank != c.rank
    ]
    return sorted(ranks, key=lambda identity: identity.rank)
