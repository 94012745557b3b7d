"""From a target, as the user writes it, to a source."""

import glob
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dbgext.protocol import addresses
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.process import Process
from dbgext.protocol.registry import Registry
from dbgext.protocol.secret import state_folder
from dbgext.protocol.survivors import ping_launches
from dbgext.sources import remote
from dbgext.sources.base import Source
from dbgext.sources.black_boxes import last_sign_of
from dbgext.sources.checking import checking_client
from dbgext.sources.file_kinds import Kind, kind_of_named
from dbgext.sources.files import FileSource
from dbgext.sources.inventory import STDIN
from dbgext.sources.live import LiveSource
from dbgext.sources.snapshot import SnapshotSource

Target = str | os.PathLike[str] | Sequence[str] | None

_PING_TIMEOUT_S = 2.0
_PINGED_HOSTS = 8
_HOW_TO_START = "Start one with `dbgext run -- torchrun …`, or try `dbgext demo`."


class NoLiveJobError(DbgextError):
    def __init__(self, message: str, last: str | None) -> None:
        super().__init__(message)
        self.last = last  # The name of the job that ended last.


@dataclass
class Listing:
    name: str
    processes: list[Process]
    state: str  # live, unreachable or ended

    @property
    def started(self) -> float:
        return min(process.started for process in self.processes)


def list_jobs() -> list[Listing]:
    """This user's jobs, the newest first."""
    registry = Registry(state_folder())
    jobs = {name: processes for name in registry.names() if (processes := registry.processes(name))}
    listings = [Listing(name, processes, _state(registry, processes)) for name, processes in jobs.items()]
    return sorted(listings, key=lambda listing: -listing.started)


def _state(registry: Registry, processes: list[Process]) -> str:
    alive = [process for process in processes if process.may_be_alive()]
    if not alive or any(process.is_local for process in alive):
        return "live" if alive else "ended"
    # A scheduler kills the sidecars too, and then nobody notes the exit.
    newest_by_host = {process.host: process for process in sorted(alive, key=lambda process: process.started)}
    sample = sorted(newest_by_host.values(), key=lambda process: -process.started)[:_PINGED_HOSTS]
    launches = ping_launches(checking_client(registry), sample, _PING_TIMEOUT_S)
    return "live" if launches.answering or launches.locked else "unreachable"


def open_target(target: Target, timeout: float, via: str | None = None) -> Source:
    registry = Registry(state_folder())
    if via is not None:
        return remote.open_via(via, target, registry, timeout)
    if target is None or target == "":
        return LiveSource.from_registry(registry, _only_job(list_jobs(), registry))
    if not isinstance(target, (str, os.PathLike)):
        return remote.open_urls(list(target) if isinstance(target, Iterable) else [], registry, timeout)
    text = os.path.expanduser(os.fspath(target)).strip()
    is_job = isinstance(target, str) and text in registry.names()
    is_path = os.path.exists(text) or bool(
        glob.has_magic(text) and "//" not in text and glob.glob(text, recursive=True)
    )
    # A job and a folder may share a name: a live job wins, and an ended one does not.
    if is_job and (not is_path or any(process.may_be_alive() for process in registry.processes(text))):
        return LiveSource.from_registry(registry, text)
    if is_path or text == STDIN:
        is_snapshot = os.path.isfile(text) and kind_of_named(Path(text)) == Kind.SNAPSHOT
        return SnapshotSource(text) if is_snapshot else FileSource(text)
    if "://" in text:
        return remote.open_address(*remote.split_url(text), True, registry, timeout)
    if endpoint := addresses.split_host_port(text):
        return remote.open_address(*endpoint, False, registry, timeout)
    listings = list_jobs()
    live = [listing for listing in listings if listing.state == "live"]
    by_script = [listing for listing in listings if listing.name.rpartition("-")[0] == text.removesuffix(".py")]
    if any(listing.state == "live" for listing in by_script):
        return LiveSource.from_registry(registry, _only_job(by_script, registry))
    name, _, hosts = text.rpartition("@")
    if source := remote.open_hosts(addresses.expand_hosts(hosts), name or None, registry, timeout):
        return source
    if by_script:  # Not opened: a script that waits for its job to start would get the one before.
        raise DbgextError(f"No job of {text!r} is live. For the last one, give --job {by_script[0].name}.")
    known = f"Live jobs: {', '.join(listing.name for listing in live)}." if live else f"No job is live. {_HOW_TO_START}"
    raise DbgextError(f"{text!r} names no job and no files, and does not resolve as a host. {known}")


def _only_job(listings: list[Listing], registry: Registry) -> str:
    live = [listing.name for listing in listings if listing.state == "live"]
    if len(live) == 1:
        return live[0]
    if live:
        raise DbgextError(
            f"Several jobs are live: {', '.join(live)}. Choose one with --job NAME or %dist_connect NAME."
        )
    if not listings:
        raise NoLiveJobError(f"No live job in {registry.folder}. {_HOW_TO_START}", None)
    last = max(listings, key=lambda listing: last_sign_of(registry, listing.processes))
    is_gone = "does not answer" if last.state == "unreachable" else "has ended"
    hint = f"The last one, {last.name}, {is_gone}: `dbgext diagnose --job {last.name}` says why."
    raise NoLiveJobError(f"No live job in {registry.folder}. {hint} {_HOW_TO_START}", last.name)
