"""Progress of a long request, in a notebook or a terminal."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from dbgext.protocol.fanout import Progress
from dbgext.views.surroundings import in_kernel

_QUIET_S = 0.7
_REFRESH_S = 0.2


@contextlib.contextmanager
def showing_progress(noun: str) -> Iterator[Progress]:
    """Nothing for a quick call, and nothing left behind by a long one."""
    due = time.monotonic() + _QUIET_S
    handle: Any = None
    has_shown = False

    def show(text: str) -> None:
        nonlocal handle
        if in_kernel():
            from IPython.display import display

            if handle is None:
                handle = display({"text/plain": text}, raw=True, display_id=True)
            else:
                handle.update({"text/plain": text} if text else {}, raw=True)
        elif sys.stderr.isatty():
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    def progress(done: int, total: int) -> None:
        nonlocal due, has_shown
        # A background thread's progress would land in whichever cell runs.
        if time.monotonic() >= due and not threading.current_thread().name.startswith("dbgext-"):
            due, has_shown = time.monotonic() + _REFRESH_S, True
            show(f"{done:,} of {total:,} {noun}… Interrupt to see what has come.")

    try:
        yield progress
    finally:
        if has_shown:
            show("")
