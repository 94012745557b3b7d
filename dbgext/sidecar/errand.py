"""Work that may never end, such as a call into a broken driver, kept off the threads that must answer."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

Outcome = TypeVar("Outcome")


class Errand(Generic[Outcome]):
    """One run of the work, on a thread of its own. Its owner starts no other while this one is under way."""

    def __init__(self, work: Callable[[], Outcome]) -> None:
        self._began = time.monotonic()
        self._outcome: Outcome | None = None
        self._ended = threading.Event()
        threading.Thread(target=self._run, args=[work], daemon=True).start()

    def age(self) -> float:
        return time.monotonic() - self._began

    def has_ended(self) -> bool:
        return self._ended.is_set()

    def outcome(self, patience: float = 0.0) -> Outcome | None:
        """None if it failed, or is still under way `patience` seconds after it began. So a stuck one costs no wait."""
        self._ended.wait(max(patience - self.age(), 0))
        return self._outcome

    def _run(self, work: Callable[[], Outcome]) -> None:
        with contextlib.suppress(Exception):  # Evidence that cannot be had is no failure of the rank.
            self._outcome = work()
        self._ended.set()
