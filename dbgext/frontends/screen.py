"""The dashboard outside a notebook: the verdict and the ranks, redrawn in place."""

import contextlib
import shutil
import sys
import time

from dbgext.frontends.verbs import Verbs
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.text import printable
from dbgext.results.verdict import Verdict

# For views that someone looks at, which diagnose sooner and more often than the watcher does.
PATIENCE_S = 2.0
ROUTINE_S = 10.0
_ENTER, _LEAVE, _CLEAR = "\x1b[?1049h", "\x1b[?1049l", "\x1b[H\x1b[J"


def rest_after(began: float, interval: float) -> float:
    """A large job is slow to ask, and is then left alone for three times as long."""
    return max(interval, 3 * (time.monotonic() - began))


def show(job: Verbs, timeout: float, interval: float) -> Verdict | None:
    """Until Ctrl-C, or once where the output is no terminal. The last verdict is the result."""
    if not sys.stdout.isatty():
        print(f"{job.ranks(timeout=timeout)}\n")
        return job.diagnose(timeout=timeout)
    monitor = job.monitor(timeout, PATIENCE_S, ROUTINE_S)
    monitor.look_in(0)
    print(_ENTER, end="")
    try:
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                began = time.monotonic()
                monitor.poll()
                restarted = "The job has restarted. " * bool(monitor.restarts)
                parts = [f"{job.name} at {time.strftime('%H:%M:%S')}. {restarted}Ctrl-C ends this.", monitor.summary]
                with contextlib.suppress(DbgextError):
                    parts.append(repr(job.ranks(timeout=monitor.timeout)))
                lines = printable("\n\n".join(parts)).splitlines()[: shutil.get_terminal_size().lines - 4]
                print(_CLEAR + "\n".join(lines), flush=True)
                time.sleep(rest_after(began, interval))
    finally:
        print(_LEAVE, end="", flush=True)
    return monitor.verdict
