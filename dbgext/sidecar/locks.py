"""File locks, as the kernel names them. Only /proc is read, never the files."""

import re
import time
from typing import NamedTuple

from dbgext.protocol import procfs
from dbgext.protocol.places import is_same_file
from dbgext.sidecar.files import open_files

_MOST_LOCKS = 32
# 2: -> FLOCK  ADVISORY  WRITE 7615 fe:00:2162715 0 EOF
_LOCK = re.compile(r"^\d+: +(->)? *(?:FLOCK|POSIX|OFDLCK) +\w+ +(\w+) +(-?\d+) +\w+:\w+:(\d+)", re.MULTILINE)


class _Lock(NamedTuple):
    is_awaited: bool
    is_exclusive: bool
    pid: int
    inode: str


class Wanted(NamedTuple):
    paths: list[str]
    holder: int | None  # A process of this host.


class HeldLocks:
    """A lock that passes from rank to rank is no hang, so it counts since when each is held."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def forget(self) -> None:
        self._since = {}

    def sample(self, pid: int) -> dict[str, float]:
        """By path, at least for how long."""
        now = time.monotonic()
        # An open file description's lock has no pid, and /proc/locks is one read where the files are thousands.
        may_hold = any(lock.pid in (pid, -1) and not lock.is_awaited for lock in _locks())
        held = [file.path for file in open_files(pid) if "\nlock:" in file.info] if may_hold else []
        self._since = since = {path: self._since.get(path, now) for path in held[:_MOST_LOCKS]}
        return {path: now - began for path, began in since.items()}


def wanted(pid: int) -> Wanted:
    """The file that a process tries to lock. If its holder is on another host, it may be any that it has open."""
    locks, files = _locks(), list(open_files(pid))
    awaited = {lock.inode for lock in locks if lock.is_awaited and lock.pid == pid}
    holders = {
        lock.inode: lock.pid
        for lock in locks
        # The kernel does not know of a process that polls.
        if not lock.is_awaited and (lock.inode in awaited if awaited else lock.is_exclusive and lock.pid != pid)
    }
    for file in files:
        inode = re.search(r"^ino:\s*(\d+)", file.info, re.MULTILINE)
        if inode and inode[1] in holders:
            return Wanted([file.path], holders[inode[1]])
    return Wanted(list(dict.fromkeys(file.path for file in files if "\nlock:" not in file.info))[-_MOST_LOCKS:], None)


def named(path: str) -> Wanted:
    """The lock on a file that the process does not keep open."""
    for pid in list({lock.pid for lock in _locks() if not lock.is_awaited and lock.pid > 0})[: 8 * _MOST_LOCKS]:
        for file in open_files(pid):
            if "\nlock:" in file.info and is_same_file(file.path, path):
                return Wanted([file.path], pid)
    return Wanted([path], None)


def _locks() -> list[_Lock]:
    found = _LOCK.findall(procfs.read_text("/proc/locks"))
    return [_Lock(bool(arrow), mode == "WRITE", int(pid), inode) for arrow, mode, pid, inode in found]
