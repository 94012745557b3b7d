"""The only lines that dbgext adds to a job's log."""

import contextlib
import os

_warned = False


def notice(text: str) -> None:
    # Not sys.stderr: torch buffers it during an excepthook, and a console captures it.
    with contextlib.suppress(OSError):
        os.write(2, f"dbgext: {text}\n".encode(errors="replace"))


def warn_once(problem: object) -> None:
    global _warned
    if not _warned:
        _warned = True
        notice(f"this rank cannot be fully debugged, and the job goes on. {problem}")
