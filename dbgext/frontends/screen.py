"""The dashboard outside a notebook: the verdict and the ranks, redrawn in place."""

import contextlib
import sys
import time

from rich.console import Console, Group
from rich.live import Live

from dbgext.frontends.verbs import Verbs
from dbgext.gathering.monitor import Monitor
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.results.verdict import Verdict
from dbgext.views import terminal
from dbgext.views.progress_bar import is_redrawn

# For views that someone looks at, which diagnose sooner and more often than the watcher does.
PATIENCE_S = 2.0
ROUTINE_S = 10.0


def rest_after(took: float, interval: float) -> float:
    """A large job is slow to ask, and is then left alone for three times as long."""
    return max(interval, 3 * took)


def show(job: Verbs, timeout: float, interval: float) -> Verdict | None:
    """Until Ctrl-C, or once where the output is no terminal. The last verdict is the result."""
    if not sys.stdout.isatty():
        if (ranks := job.ranks(timeout=timeout)).is_interrupted:
            raise Interruption
        print(f"{ranks}\n")
        return job.diagnose(timeout=timeout)
    monitor = job.monitor(timeout, PATIENCE_S, ROUTINE_S)
    monitor.look_in(0)
    is_redrawn.set()
    try:
        screen = Live(console=Console(force_jupyter=False), screen=True, auto_refresh=False)
        with contextlib.suppress(KeyboardInterrupt), screen:
            while True:
                began = time.monotonic()
                monitor.poll()
                screen.update(_page(job, monitor), refresh=True)
                time.sleep(rest_after(time.monotonic() - began, interval))
    finally:
        is_redrawn.clear()
    return monitor.verdict


def _page(job: Verbs, monitor: Monitor) -> Group:
    restarted = "The job has restarted. " * bool(monitor.restarts)
    title = terminal.styled(f"{job.name} at {time.strftime('%H:%M:%S')}. {restarted}Ctrl-C ends this.", terminal.ASIDE)
    top = terminal.group([title, terminal.styled(monitor.summary, terminal.STYLE_BY_STATE.get(monitor.state, ""))])
    with contextlib.suppress(DbgextError):
        if (ranks := job.ranks(timeout=monitor.timeout)).is_interrupted:
            raise Interruption
        return Group(top, "", ranks)
    return top
