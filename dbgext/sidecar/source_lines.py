"""Source lines for frames, since the notebook may not share the job's files."""

import contextlib
import os
import threading
from collections.abc import Iterable

from dbgext.protocol.messages.stacks import StackFrame
from dbgext.protocol.places import Owner, owner_of

_WAIT_S = 0.5
_MAX_FILE_BYTES = 4 * 1024 * 1024
_readers = threading.BoundedSemaphore(8)


def add_source_lines(frames: Iterable[StackFrame], pid: int) -> None:
    """Give each frame that is not the runtime's its `code`. A dead network mount costs half a second, not the reply."""
    wanted = [frame for frame in frames if owner_of(frame["file"]) < Owner.RUNTIME]
    lines: dict[tuple[str, int], str] = {}
    if wanted and _readers.acquire(blocking=False):
        places = {(frame["file"], frame["line"]) for frame in wanted}
        reader = threading.Thread(target=_read, args=(places, pid, lines), daemon=True)
        reader.start()
        reader.join(_WAIT_S)
    for frame in wanted:
        frame["code"] = lines.get((frame["file"], frame["line"]), "")


def _read(places: set[tuple[str, int]], pid: int, lines: dict[tuple[str, int], str]) -> None:
    try:
        for file in {file for file, _ in places}:
            path = os.path.join(f"/proc/{pid}/cwd", file)
            with contextlib.suppress(OSError, ValueError):
                if os.path.isfile(path) and os.path.getsize(path) <= _MAX_FILE_BYTES:
                    with open(path, encoding="utf-8-sig", errors="replace") as source:
                        for number, text in enumerate(source, 1):
                            if (file, number) in places:
                                lines[file, number] = text.strip()[:200]
    finally:
        _readers.release()
