"""The beats by which a page knows that a view is live. `static/freshness.js` judges them, and their absence.

They come from a thread of their own, so that a job which is slow to ask does not look like a kernel that has died.
They hold spans of time and no dates, since the browser's clock may differ from the kernel's.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator

from dbgext.views.page_messages import Beat, Halt

GRACE_S = 30.0  # The least by which a refresh must be late to be overdue.
_BEAT_S = 2.0
_SLOWER = 3  # A refresh may take this many times as long as the slowest so far.


class Heartbeat:
    """`why_halted` says why the view's data is not being renewed, if it knows of a reason.

    A refresh is allowed `slowest` seconds, until one has taken longer.
    """

    def __init__(self, send: Callable[[Beat], None], why_halted: Callable[[], Halt | None], slowest: float) -> None:
        self._send, self._why_halted = send, why_halted
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._renewed, self._has_data = time.monotonic(), False
        self._slowest, self._rest = slowest, 0.0

    def renew(self, took: float = 0.0, rest: float = 0.0) -> None:
        """The view has new data, which `took` seconds to get. It asks again after `rest` seconds."""
        self._renewed, self._has_data = time.monotonic(), True
        self._slowest, self._rest = max(self._slowest, took), rest

    def beat(self) -> None:
        with self._lock:
            beat = Beat(
                number=next(self._numbers),
                has_data=self._has_data,
                age=time.monotonic() - self._renewed,
                overdue_at=self._rest + max(GRACE_S, _SLOWER * self._slowest),
                halt=self._why_halted(),
            )
            self._send(beat)

    @contextlib.contextmanager
    def beating(self) -> Iterator[None]:
        """A last beat at its end tells the page why there are no more."""
        is_over = threading.Event()

        def keep_beating() -> None:
            while not is_over.wait(_BEAT_S):
                self.beat()

        threading.Thread(target=keep_beating, name="dbgext-heartbeat", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
            self.beat()
