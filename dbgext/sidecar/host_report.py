"""How this host's ranks ended, as plain facts. It stands in for the verdict where only the rank side is installed."""

import contextlib
import math
import signal
import time

from dbgext.protocol import black_box
from dbgext.protocol.messages.stacks import StackFrame
from dbgext.protocol.places import innermost_own, short_place
from dbgext.protocol.process import Process
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.registry import Registry
from dbgext.protocol.text import one_line

_PATIENCE_S = 3.0  # For the launcher to end the other ranks.
_POLL_S = 0.1
_MOST_LINES = 4


def lines(registry: Registry, me: Process) -> list[str]:
    """One for each way of ending, in the order of time."""
    deadline = time.monotonic() + _PATIENCE_S
    here = registry.processes_on(me.job, [me.host])
    while any(each.exit is None for each in here) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        latest = {each.pid: each for each in registry.processes_on(me.job, [me.host])}
        here = [latest[each.pid] for each in here if each.pid in latest] or [me]  # Not those of a restart.
    ends = []
    for process in here:
        with contextlib.suppress(OSError, EOFError, ValueError, LookupError):
            ends.append((*_end(black_box.read(black_box.path_of(registry, process))), process.rank))
    alike: dict[str, list[int]] = {}
    for _, how, rank in sorted(ends):
        alike.setdefault(how, []).append(rank)
    return [f"{name_ranks(sorted(ranks))}: {how}" for how, ranks in list(alike.items())[:_MOST_LINES]]


def _end(box: black_box.Box) -> tuple[float, str]:
    """When the first sign of it came, and what it was."""
    ending = box["ending"]
    status = ending.get("status")
    if status != 0 and (raised := box["exception"] or ending.get("exit_call")):
        return raised["time"], f"raised {one_line(raised['text'], 160)}{_at(raised['frames'])}"
    if "time" not in ending:
        how = "still running"
    elif status is None:
        how = "ended"
    else:
        how = (
            f"exited with status {status}"
            if status >= 0
            else f"ended by signal {-status} ({signal.strsignal(-status)})"
        )
    if (crash := ending.get("crash")) and crash["frames"]:
        how += _at(crash["frames"])
    elif box["kept"]["occasion"] == "stall" and "stacks" in box["look"]:
        how += "".join(f", after a stall{_at(each['frames'])}" for each in box["look"]["stacks"]["threads"][:1])
    return ending.get("time", math.inf), how


def _at(frames: list[StackFrame]) -> str:
    index = innermost_own([frame["file"] for frame in frames])
    return "" if index is None else f" ({one_line(short_place(frames[index]['file'], frames[index]['line']))})"
