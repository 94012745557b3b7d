"""Where ranks announce themselves: `jobs/NAME/HOST.jsonl`, a line for each start and each exit.

Only one host appends to a file, which is what makes appending safe on NFS. For a job with many hosts, readers keep
`index.json` beside those files, and read only the ones that have grown since.
"""

import contextlib
import itertools
import json
import math
import operator
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import cast

from dbgext.protocol import procfs
from dbgext.protocol.addresses import is_loopback
from dbgext.protocol.collector import without_collector
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.common import ProcessRecord
from dbgext.protocol.messages.looks import ExitNote
from dbgext.protocol.messages.network import Endpoint, NetworkView
from dbgext.protocol.secret import make_private

VERSION = 1
KEEP_ENDED_S = 7 * 86400
RENEW_S = 86400
# What else a job's folder holds.
BOXES = "boxes"
DUMPS = "dumps"  # With a suffix for each attempt.
TOLD = "told"  # Whoever makes this file tells the job's stderr of its failure.
WATCHED = "watched"  # The path of the watcher's snapshot of a hang that lasts.
_INDEX = "index.json"
_MOST_UNINDEXED = 64
_SIDECAR = "sidecar/__main__.py"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,99}")


@dataclass(slots=True)
class Process:
    """A process is (job, attempt, host, pid). Its rank is only a claim."""

    job: str
    run: str  # The scheduler's or launcher's id for the whole run, if there is one.
    launch: str  # Shared by the processes that one command started on one host.
    attempt: str  # Counts the launcher's restarts.
    host: str
    pid: int
    rank: int
    world_size: int
    script: str = ""
    launcher_pid: int | None = None  # An ancestor that took itself for a rank.
    confirmed: bool = False  # It has entered init_process_group.
    started: float = 0.0
    start_ticks: int | None = None
    pid_namespace: str = ""
    net_namespace: str = ""
    addresses: list[str] = field(default_factory=list)
    port: int = 0
    master: Endpoint = ("", 0)  # The host and port of its store.
    trouble: NetworkView | None = None  # If it cannot reach the store. We may then not reach it either.
    exit: ExitNote | None = None
    reached_at: tuple[list[str], int] | None = None  # Where this client has found it, a tunnel perhaps.
    renews_note: bool = False  # Its sidecar notes it again every RENEW_S, so an old file means that it has gone.
    box_keeper: int | None = None  # Its sidecar's pid, if that keeps a black box. The lack of one then means something.

    def __post_init__(self) -> None:
        self.master = self.master[0], self.master[1]  # JSON makes a list of it.

    @property
    def address_label(self) -> str:
        return f"{self.host}/{self.pid}"

    @property
    def is_local(self) -> bool:
        return bool(self.pid_namespace) and self.pid_namespace == procfs.namespace("pid")

    @property
    def host_key(self) -> str:
        return f"{self.host} {self.net_namespace}"

    def is_on_host_of(self, other: "Process") -> bool:
        return self.host_key == other.host_key

    def has_vanished(self) -> bool:
        """Whether the process is known to be gone, though nobody noted its exit."""
        if self.exit is not None or not self.is_local:
            return False
        is_gone = procfs.start_ticks(self.pid) != self.start_ticks
        return is_gone or (bool(self.box_keeper) and procfs.is_dying(self.pid) and not self._has_box_keeper())

    def is_being_noted(self) -> bool:
        """Whether it has just gone, and its sidecar has yet to tell how."""
        return self.has_vanished() and self._has_box_keeper()

    def _has_box_keeper(self) -> bool:
        return _SIDECAR in " ".join(procfs.command(self.box_keeper or 0))

    def may_be_alive(self) -> bool:
        return self.exit is None and not self.has_vanished()

    def is_out_of_reach(self) -> bool:
        is_elsewhere = not self.reached_at and self.net_namespace != procfs.namespace("net")
        return is_elsewhere and bool(self.net_namespace) and all(map(is_loopback, self.addresses))

    def endpoint(self) -> tuple[list[str], int]:
        """The addresses to try from here, and the port."""
        if self.reached_at:
            return self.reached_at
        if len(self.addresses) < 2:
            return self.addresses, self.port
        loopback = list(filter(is_loopback, self.addresses))
        others = [address for address in self.addresses if address not in loopback]
        is_here = self.net_namespace == procfs.namespace("net")
        return (loopback or others) if is_here else (others or loopback), self.port


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise DbgextError(f"{name!r} cannot name a job. Use up to 100 letters, digits and _.+- characters.")
    return name


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text).lstrip(".-")[:64] or "job"


class Registry:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._jobs = folder / "jobs"

    def folder_of(self, job: str) -> Path:
        return self._jobs / job

    def note(self, process: Process) -> None:
        make_private(self.folder)
        self._jobs.mkdir(mode=0o700, exist_ok=True)
        (self._jobs / process.job).mkdir(mode=0o700, exist_ok=True)
        path = self._jobs / process.job / f"{safe_name(process.host)}.jsonl"
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            # The leading newline keeps a line that a full disk cut short from spoiling this one.
            os.write(descriptor, f"\n{json.dumps({'version': VERSION, **asdict(process)})}".encode())
        finally:
            os.close(descriptor)

    def names(self) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self._jobs) if _NAME.fullmatch(name))
        except OSError:
            return []

    @without_collector
    def processes(self, job: str, as_of: float = math.inf) -> list[Process]:
        """`as_of` leaves out those that started later, as after a restart."""
        folder = self._jobs / job
        sizes = {}
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            sizes = {entry.name: entry.stat().st_size for entry in entries if entry.name.endswith(".jsonl")}
        if len(sizes) > _MOST_UNINDEXED:
            notes = _indexed_notes(folder, sizes)
        else:
            notes = [note for name in sizes for note in _notes(folder / name)]
        return current_processes(note for note in notes if note.started <= as_of)

    def processes_on(self, job: str, hosts: Iterable[str]) -> list[Process]:
        paths = {self._jobs / job / f"{safe_name(host)}.jsonl" for host in hosts}
        return current_processes(note for path in paths for note in _notes(path))

    def is_shared(self, job: str) -> bool:
        """Whether another host writes here too."""
        with contextlib.suppress(OSError), os.scandir(self._jobs / job) as entries:
            return len(list(itertools.islice((each for each in entries if each.name.endswith(".jsonl")), 2))) > 1
        return False

    def untouched_for(self, job: str) -> float:
        """Seconds since any host last wrote of the job."""
        files = self._jobs.joinpath(job).glob("*.jsonl")
        return time.time() - max((file.stat().st_mtime for file in files), default=time.time())

    def forget(self, job: str) -> None:
        folder = self._jobs / job
        for file in [*folder.glob("*.jsonl"), *folder.glob(f"{_INDEX}*"), folder / TOLD, folder / WATCHED]:
            file.unlink(missing_ok=True)
        for inner in [*folder.glob(BOXES), *folder.glob(f"{DUMPS}-*")]:
            shutil.rmtree(inner)
        folder.rmdir()


_FIELDS = [each.name for each in fields(Process)]
_row = operator.attrgetter(*_FIELDS)


def _notes(path: Path) -> Iterable[Process]:
    return filter(None, map(_parse, procfs.read_text(str(path)).splitlines()))


def _indexed_notes(folder: Path, sizes: dict[str, int]) -> list[Process]:
    """The index is only a cache: a missing, stale or damaged one costs time and nothing else."""
    known: dict[str, list[Process]] = {}
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
        index = json.loads((folder / _INDEX).read_bytes())
        if (index["version"], index["fields"]) == (VERSION, _FIELDS):
            fresh = ((name, rows) for name, (size, rows) in index["files"].items() if sizes.get(name) == size)
            known = {name: [Process(*row) for row in rows] for name, rows in fresh}
    if grown := sizes.keys() - known.keys():
        known |= {name: _latest_notes(_notes(folder / name)) for name in grown}
        files = {name: (sizes[name], list(map(_row, notes))) for name, notes in known.items()}
        draft = folder / f"{_INDEX}.{os.urandom(8).hex()}"
        with contextlib.suppress(OSError):
            try:
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                    file.write(json.dumps({"version": VERSION, "fields": _FIELDS, "files": files}))
                draft.replace(folder / _INDEX)
            finally:
                draft.unlink(missing_ok=True)
    return [note for notes in known.values() for note in notes]


def process_from(record: ProcessRecord) -> Process:
    """Fields that a later dbgext has added are passed over."""
    make = cast(Callable[..., Process], Process)
    return make(**{name: record[name] for name in _FIELDS if name in record and name != "reached_at"})


def current_processes(notes: Iterable[Process]) -> list[Process]:
    """From notes in the order of their making, the latest run and attempt, exited ranks too, in rank order."""
    return sorted(_current(_latest_notes(notes)), key=lambda process: (process.rank, process.started))


def _latest_notes(notes: Iterable[Process]) -> list[Process]:
    latest: dict[tuple[str, str, int], Process] = {}
    for process in notes:
        known = latest.setdefault(key := (process.launch, process.host, process.pid), process)
        if (process.started, bool(process.exit), process.confirmed) >= (
            known.started,
            bool(known.exit),
            known.confirmed,
        ):
            latest[key] = process
    return list(latest.values())


def _parse(line: str) -> Process | None:
    try:
        record = json.loads(line)
        if record["version"] > VERSION:
            raise DbgextError(f"The job {record['job']!r} runs a newer dbgext. Upgrade dbgext here.")
        return process_from(record)
    except (ValueError, TypeError, LookupError):
        return None  # Being written, or damaged.


def _current(processes: list[Process]) -> list[Process]:
    launchers = {(process.launch, process.launcher_pid) for process in processes}
    claimed = {(process.launch, process.rank) for process in processes if process.launcher_pid}
    # An ancestor is a rank too if it keeps a rank of its own, as Lightning's first process does.
    ranks = sorted(
        (
            p
            for p in processes
            if p.confirmed or (p.launch, p.pid) not in launchers or (p.launch, p.rank) not in claimed
        ),
        key=lambda process: process.started,
    )
    if not ranks:
        return []
    # Hosts count restarts separately, so attempts compare only within a launch.
    attempts = {process.launch: process.attempt for process in ranks}
    ranks = [process for process in ranks if process.attempt == attempts[process.launch]]
    newest = ([process for process in ranks if process.may_be_alive()] or ranks)[-1]
    ranks = _since_last_whole_start([process for process in ranks if process.run == newest.run])
    newest = ([process for process in ranks if process.may_be_alive()] or ranks)[-1]
    ranks = [process for process in ranks if process.rank < newest.world_size or process.may_be_alive()]

    # A name is reused. What ended before any of the present processes began is from an earlier run.
    latest_claims = {process.rank: process for process in ranks}
    ranks = [process for process in ranks if process is latest_claims[process.rank] or process.may_be_alive()]
    present = [process for process in ranks if process.may_be_alive()] or [newest]
    launches, began = {process.launch for process in present}, present[0].started
    return [
        process
        for process in ranks
        if process.launch in launches or (process.exit["time"] if process.exit else process.started) >= began
    ]


def _since_last_whole_start(by_start: list[Process]) -> list[Process]:
    """Without the processes from before the last start in which every rank came.

    A scheduler kills the sidecars too, so a killed run notes no exits, and from another host it looks alive for ever.
    `survivors.py` settles a start that is not whole.
    """
    whole_from = present_from = 0
    claimed: set[int] = set()
    for index, process in enumerate(by_start):
        claimed.add(process.rank)
        if len(claimed) >= process.world_size > 0 and claimed.issuperset(range(process.world_size)):
            whole_from, present_from, claimed = present_from, index + 1, set()
    return [process for process in by_start[:whole_from] if process.is_local] + by_start[whole_from:]
