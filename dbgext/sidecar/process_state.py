"""What the kernel says of the rank."""

import contextlib
import fcntl
import os
import select
import struct
import time

from dbgext.protocol import procfs
from dbgext.protocol.process import Process

_PIDFD_GET_INFO = 0xC040FF0B  # Linux 6.15 and later.
_PIDFD_INFO_EXIT = 8
_HELPER_PROGRAMS = (".resource_tracker", "compile_worker", "sidecar/__main__.py")


def is_stopped(pid: int) -> bool:
    return procfs.stat_fields(pid)[:1] == ["T"]


def cpu_seconds(pid: int) -> float:
    fields = procfs.stat_fields(pid)
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK") if fields else 0.0


def wakings(pid: int) -> int:
    """How often the main thread has been switched out, which it cannot be without having run."""
    lines = procfs.read_text(f"/proc/{pid}/status").splitlines()
    return sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)


def uses_gpu(pid: int) -> bool:
    """From outside: it runs NCCL's watchdog, or has mapped a GPU."""
    with contextlib.suppress(OSError):
        names = (procfs.read_text(f"/proc/{pid}/task/{thread}/comm") for thread in os.listdir(f"/proc/{pid}/task"))
        return any(name.startswith("pt_nccl") for name in names) or "/dev/nvidia" in procfs.read_text(
            f"/proc/{pid}/maps"
        )
    return False


def oom_kills() -> int:
    """How many processes of this host the kernel has killed for lack of memory, in any cgroup."""
    count = procfs.read_text("/proc/vmstat").partition("\noom_kill ")[2].split(maxsplit=1)[:1]
    return int(count[0]) if count else 0


def kernel_wait(pid: int, thread: int) -> str:
    """The kernel function that a thread sleeps in, such as `futex_wait`, or `unknown`; empty if it runs."""
    task = f"/proc/{pid}/task/{thread}"
    is_running = procfs.read_text(f"{task}/stat").rpartition(")")[2].split()[:1] == ["R"]
    return "" if is_running else procfs.read_text(f"{task}/wchan").strip("0") or "unknown"


def descendants(pid: int, most: int = 64) -> list[int]:
    is_listed = os.path.exists(f"/proc/{pid}/task/{pid}/children")  # Not every kernel is built with these lists.
    by_parent = None if is_listed else _all_by_parent()
    found = [pid]
    for parent in found:
        children = _listed_children(parent) if by_parent is None else by_parent.get(parent, [])
        found += sorted(child for child in children if procfs.start_ticks(child) is not None)
    return found[1 : most + 1]


def _listed_children(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        lists = (procfs.read_text(f"/proc/{pid}/task/{thread}/children") for thread in os.listdir(f"/proc/{pid}/task"))
        return [int(child) for listed in lists for child in listed.split()]
    return []


def _all_by_parent() -> dict[int, list[int]]:
    by_parent: dict[int, list[int]] = {}
    for candidate in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        if fields := procfs.stat_fields(candidate):
            by_parent.setdefault(int(fields[1]), []).append(candidate)
    return by_parent


def own_children(pid: int) -> list[int]:
    """Its descendants, without those that Python, torch and we keep at hand."""
    commands = {child: " ".join(procfs.command(child)) for child in descendants(pid)}
    ours = set(descendants(os.getpid()))
    return [c for c, command in commands.items() if c not in ours and not any(p in command for p in _HELPER_PROGRAMS)]


class ExitWatch:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._pidfd: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(process.pid)

    def wait(self) -> int | None:
        """Wait for the rank's end. Its status, negative for a signal, is not always readable: we are no parent."""
        if self._pidfd is not None and self._is_alive():
            select.select([self._pidfd], [], [])
        while self._is_alive():
            time.sleep(0.2)
        fields = procfs.stat_fields(self._process.pid)
        if fields[:1] == ["Z"] and len(fields) > 49:
            return os.waitstatus_to_exitcode(int(fields[49]))
        if self._pidfd is not None:
            with contextlib.suppress(OSError):
                info = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
                mask, status = struct.unpack("Q52xi", info)
                return os.waitstatus_to_exitcode(status) if mask & _PIDFD_INFO_EXIT else None
        return None

    def _is_alive(self) -> bool:
        return procfs.start_ticks(self._process.pid) == self._process.start_ticks is not None
