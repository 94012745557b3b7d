"""Whether a browser page still shows something. The kernel asks, since hidden tabs throttle their own timers."""

import functools
import threading
import time
from collections.abc import Callable

from IPython.core.getipython import get_ipython

PAGE_LEASE_S = 20.0  # Long enough for a reload.


@functools.cache
def _cell_is_running() -> threading.Event:
    def on_main_shell(action: Callable[[], None]) -> Callable[[], None]:
        """Messages on a subshell raise these events too."""
        return lambda: action() if threading.current_thread() is threading.main_thread() else None

    running = threading.Event()
    if shell := get_ipython():
        on_main_shell(running.set)()  # This very cell.
        shell.events.register("pre_execute", on_main_shell(running.set))
        shell.events.register("post_execute", on_main_shell(running.clear))
    return running


class PageLease:
    def __init__(self, ping: Callable[[], None], every: float) -> None:
        self._ping, self._every = ping, every
        self._busy = _cell_is_running()
        self._pinged = time.monotonic()
        self._unanswered_since: float | None = None

    def renew(self) -> None:
        self._unanswered_since = None

    def holds(self) -> bool:
        """Pings the page too, when that is due."""
        now = time.monotonic()
        if self._busy.is_set():  # The page's answers may be queued behind the cell.
            self.renew()
            return True
        if (since := self._unanswered_since) and now - since > PAGE_LEASE_S:
            return False
        if now - self._pinged > self._every:
            self._pinged, self._unanswered_since = now, since or now
            self._ping()
        return True
