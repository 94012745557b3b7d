"""Whether a rank that does not communicate gets on with a file, as it does with a checkpoint.

Only /proc is read, never the files: a dead network mount cannot block it.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from dbgext.protocol import procfs
from dbgext.protocol.messages.looks import FileWork

_STEP_BYTES = 32 * 1024  # Within _STEP_S. A log grows far more slowly.
_STEP_S = 5.0
_MOST_DESCRIPTORS = 2048
_LARGEST_FILE = 1 << 50
_OUTPUT = ("1", "2")
_NO_FILES = ("/proc/", "/sys/", "/dev/", "/memfd:")


class FileWatch:
    """Each pause is measured by itself."""

    def __init__(self) -> None:
        self._pause: _Pause | None = None

    def forget(self) -> None:
        self._pause = None

    def sample(self, pid: int, issued: int) -> None:
        if self._pause and self._pause.issued == issued:
            self._pause.advance(pid)
        else:
            self._pause = _Pause(pid, issued)

    def work(self) -> FileWork | None:
        pause = self._pause
        if pause is None or pause.stepped is None:
            return None
        return {"path": pause.path, "size": pause.size, "ago": time.monotonic() - pause.stepped}


class _Pause:
    def __init__(self, pid: int, issued: int) -> None:
        self.issued = issued
        self.path, self.size = "", 0
        self.stepped: float | None = None
        self._reached, self._output = _positions(pid)
        self._written = _bytes_written(pid)
        self._step_began, self._step_size = time.monotonic(), 0

    def advance(self, pid: int) -> None:
        positions, output = _positions(pid)
        # Only new ground counts: a loop that reads one file again and again gets nowhere.
        gains = {path: gain for path, at in positions.items() if (gain := at - self._reached.get(path, 0)) > 0}
        self._reached |= {path: positions[path] for path in gains}
        # A file that was opened and closed between two samples shows only in the kernel's sum.
        written = _bytes_written(pid)
        unseen = written - self._written - max(output - self._output, 0)
        self._written, self._output = written, output
        self._add(max(sum(gains.values()), unseen), max(gains, key=gains.__getitem__, default=""))

    def _add(self, size: int, path: str) -> None:
        now = time.monotonic()
        if now - self._step_began > _STEP_S:
            self._step_began, self._step_size = now, 0
        self._step_size += size
        if self._step_size >= _STEP_BYTES:
            self.path, self.stepped = path or self.path, now
            self.size += self._step_size
            self._step_began, self._step_size = now, 0


class OpenFile(NamedTuple):
    descriptor: str
    path: str
    info: str  # The text of its fdinfo.


def open_files(pid: int) -> Iterator[OpenFile]:
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd")[:_MOST_DESCRIPTORS]:
            with contextlib.suppress(OSError):
                if _is_file(path := os.readlink(f"/proc/{pid}/fd/{descriptor}")):
                    yield OpenFile(descriptor, path, procfs.read_text(f"/proc/{pid}/fdinfo/{descriptor}"))


def _positions(pid: int) -> tuple[dict[str, int], int]:
    """How far the process is in each of its open files, and apart from them in its stdout and stderr."""
    by_descriptor = {file.descriptor: (file.path, _position(file)) for file in open_files(pid)}
    output = dict(by_descriptor[each] for each in _OUTPUT if each in by_descriptor)
    return {path: at for path, at in by_descriptor.values() if path not in output}, sum(output.values())


def _position(file: OpenFile) -> int:
    """That of a folder is a hash, which says nothing of work. Not every folder is opened as one."""
    position = _number("pos", file.info)
    is_folder = _number("flags", file.info, base=8) & os.O_DIRECTORY or position > _LARGEST_FILE
    return 0 if is_folder else position


def _is_file(target: str) -> bool:
    return target.startswith("/dev/shm/") or (target.startswith("/") and not target.startswith(_NO_FILES))


def _bytes_written(pid: int) -> int:
    return _number("write_bytes", procfs.read_text(f"/proc/{pid}/io"))


def _number(name: str, text: str, base: int = 10) -> int:
    found = re.search(rf"^{name}:\s*(\d+)", text, re.MULTILINE)
    return int(found[1], base) if found else 0
