"""A rank's memory over time, in bounded space, and how much its host has left."""

import os
import time

from dbgext.protocol import procfs
from dbgext.protocol.messages.history import MemoryRow

_MOST_ROWS = 256
_FIRST_WIDTH_S = 0.5
_PAGE = os.sysconf("SC_PAGE_SIZE")
# For each version of cgroups: where it is mounted, and its files of the limit and the use.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def resident(pid: int) -> tuple[int, int] | None:
    """In bytes: all, and the part that no file backs. A dataset that is mapped fills the rest, and is no leak."""
    fields = procfs.read_text(f"/proc/{pid}/statm").split()
    return (int(fields[1]) * _PAGE, (int(fields[1]) - int(fields[2])) * _PAGE) if fields and fields[1] != "0" else None


class MemorySeries:
    """Each row stands for a stretch of time, and keeps its least values: only a leak raises those."""

    def __init__(self) -> None:
        self.rows: list[MemoryRow] = []
        self._width = _FIRST_WIDTH_S

    def add(self, whole: int, private: int, on_device: int | None, work: int) -> None:
        row = (round(time.time(), 3), whole, private, on_device, work)
        if self.rows and row[0] - self.rows[-1][0] < self._width:
            self.rows[-1] = _merged(self.rows[-1], row)
            return
        self.rows.append(row)
        if len(self.rows) > _MOST_ROWS:
            self._width *= 2
            self.rows = [*map(_merged, self.rows[:-1:2], self.rows[1::2]), row]


def _merged(first: MemoryRow, second: MemoryRow) -> MemoryRow:
    on_device = min((each for each in (first[3], second[3]) if each is not None), default=None)
    return first[0], second[1], min(first[2], second[2]), on_device, second[4]


def host_room(pid: int) -> int | None:
    available = _field(procfs.read_text("/proc/meminfo"), "MemAvailable:")
    return min([*_cgroup_rooms(pid), *([available * 1024] if available else [])], default=None)


def _cgroup_rooms(pid: int) -> list[int]:
    """Of the rank's cgroup and those above it. The kernel frees cached files before it kills."""
    rooms = []
    for line in procfs.read_text(f"/proc/{pid}/cgroup").splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_file, use_file = _CGROUPS[controller]
        steps = path.rstrip("/").split("/")
        for folder in (mount + "/".join(steps[:depth]) for depth in range(1, len(steps) + 1)):
            limit, use = (procfs.read_text(f"{folder}/{name}") for name in (limit_file, use_file))
            if limit.isdecimal() and use.isdecimal():
                details = procfs.read_text(f"{folder}/memory.stat")
                cached = _field(details, "inactive_file") + _field(details, "active_file")
                rooms.append(max(int(limit) - int(use) + cached, 0))
    return rooms


def _field(text: str, name: str) -> int:
    return next((int(words[1]) for words in map(str.split, text.splitlines()) if words[:1] == [name]), 0)
