"""Whether a browser page still shows something. The kernel asks, since hidden tabs throttle their own timers."""

import time
from collections.abc import Callable

from dbgext.views.main_shell import is_on_main_shell, main_shell

PAGE_LEASE_S = 20.0  # Long enough for a reload.


class PageLease:
    def __init__(self, ping: Callable[[], None], every: float) -> None:
        self._ping, self._every = ping, every
        self._main_shell = main_shell()
        self._pinged = time.monotonic()
        self._unanswered_since: float | None = None
        self._waits_for_cells = True

    def renew(self) -> None:
        """A page has spoken. One that does so on a subshell can answer while a cell runs, and so must."""
        self._unanswered_since = None
        self._waits_for_cells = is_on_main_shell()

    def holds(self) -> bool:
        """Pings the page too, when that is due."""
        now = time.monotonic()
        if self._waits_for_cells and self._main_shell.is_busy:  # The page's answers may be queued behind the cell.
            self._unanswered_since = None
            return True
        if (since := self._unanswered_since) and now - since > PAGE_LEASE_S:
            return False
        if now - self._pinged > self._every:
            self._pinged, self._unanswered_since = now, since or now
            self._ping()
        return True
