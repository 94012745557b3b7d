"""Facts about processes on this machine. Without /proc, nothing is known and nothing raises."""

import functools
import os

_PF_EXITING = 4


def read_text(path: str) -> str:
    """Unbuffered, which takes a third of the time: a sidecar reads dozens of these each second of a pause."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""


def stat_fields(pid: int) -> list[str]:
    """The fields of /proc/PID/stat after the command's name: the state first."""
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def start_ticks(pid: int) -> int | None:
    """When a live process began, which tells it from a later one with the same pid."""
    fields = stat_fields(pid)
    return int(fields[19]) if fields and fields[0] not in "ZX" else None


def is_dying(pid: int) -> bool:
    """The kernel is taking it apart, which for a large process takes a while."""
    fields = stat_fields(pid)
    return bool(fields and int(fields[6]) & _PF_EXITING)


def image(pid: int) -> str | None:
    """Where a process's stack begins, which changes when it calls exec."""
    start = "".join(stat_fields(pid)[25:26])
    return None if start in ("", "0") else start


@functools.cache
def namespace(kind: str) -> str:
    """A name that processes share only on one running kernel, in one `pid` or `net` namespace."""
    try:
        return f"{read_text('/proc/sys/kernel/random/boot_id')}/{os.readlink(f'/proc/self/ns/{kind}')}"
    except OSError:
        return ""


def command(pid: int) -> list[str]:
    return read_text(f"/proc/{pid}/cmdline").rstrip("\0").split("\0")


def environ(pid: int) -> dict[str, str]:
    """As it was when the process started."""
    return dict(item.split("=", 1) for item in read_text(f"/proc/{pid}/environ").split("\0") if "=" in item)
