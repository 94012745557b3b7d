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
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from dbgext.protocol import procfs
from dbgext.protocol.attempts import current_processes, latest_notes
from dbgext.protocol.collector import without_collector
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.process import FIELDS, Process, process_from
from dbgext.protocol.secret import make_private

VERSION = 1
KEEP_ENDED_S = 7 * 86400
RENEW_S = 86400
# What else a job's folder holds.
BOXES = "boxes"
DUMPS = "dumps"  # With a suffix for each attempt.
LOST = "lost"  # An empty file, which a full disk still takes: a box could not be written.
TOLD = "told"  # Whoever makes this file tells the job's stderr of its failure.
WATCHED = "watched"  # The path of the watcher's snapshot of a hang that lasts.
_INDEX = "index.json"
_MOST_UNINDEXED = 64
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,99}")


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
        for file in [
            *folder.glob("*.jsonl"),
            *folder.glob(f"{_INDEX}*"),
            *(folder / name for name in (LOST, TOLD, WATCHED)),
        ]:
            file.unlink(missing_ok=True)
        for inner in [*folder.glob(BOXES), *folder.glob(f"{DUMPS}-*")]:
            shutil.rmtree(inner)
        folder.rmdir()


_row = operator.attrgetter(*FIELDS)


def _notes(path: Path) -> Iterable[Process]:
    return filter(None, map(_parse, procfs.read_text(str(path)).splitlines()))


def _indexed_notes(folder: Path, sizes: dict[str, int]) -> list[Process]:
    """The index is only a cache: a missing, stale or damaged one costs time and nothing else."""
    known: dict[str, list[Process]] = {}
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
        index = json.loads((folder / _INDEX).read_bytes())
        if (index["version"], index["fields"]) == (VERSION, FIELDS):
            fresh = ((name, rows) for name, (size, rows) in index["files"].items() if sizes.get(name) == size)
            known = {name: [Process(*row) for row in rows] for name, rows in fresh}
    if grown := sizes.keys() - known.keys():
        known |= {name: latest_notes(_notes(folder / name)) for name in grown}
        files = {name: (sizes[name], list(map(_row, notes))) for name, notes in known.items()}
        draft = folder / f"{_INDEX}.{os.urandom(8).hex()}"
        with contextlib.suppress(OSError):
            try:
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                    file.write(json.dumps({"version": VERSION, "fields": FIELDS, "files": files}))
                draft.replace(folder / _INDEX)
            finally:
                draft.unlink(missing_ok=True)
    return [note for notes in known.values() for note in notes]


def _parse(line: str) -> Process | None:
    try:
        record = json.loads(line)
        if record["version"] > VERSION:
            raise DbgextError(f"The job {record['job']!r} runs a newer dbgext. Upgrade dbgext here.")
        return process_from(record)
    except (ValueError, TypeError, LookupError):
        return None  # Being written, or damaged.
