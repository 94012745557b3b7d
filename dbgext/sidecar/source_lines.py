"""Source lines for frames, and the blocks around them, since the notebook may not share the job's files."""

import contextlib
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

from dbgext.protocol.messages.stacks import StackFrame
from dbgext.protocol.places import Owner, owner_of
from dbgext.sidecar.outline import Outline, outline_of

_WAIT_S = 0.5
_MAX_FILE_BYTES = 4 * 1024 * 1024
_MAX_OUTLINED_BYTES = 400 * 1024
_readers = threading.BoundedSemaphore(8)


@dataclass
class _Sources:
    lines: dict[tuple[str, int], str] = field(default_factory=dict)
    outlines: dict[str, Outline] = field(default_factory=dict)


def add_source_lines(frames: Iterable[StackFrame], pid: int, outlined: Iterable[str] = ()) -> None:
    """Give each frame that is not the runtime's its `code`. A dead network mount costs half a second, not the reply.

    Parsing takes far longer than reading. So `blocks` are for the user's files, those that sleep, and the `outlined`.
    """
    wanted = [frame for frame in frames if owner_of(frame["file"]) < Owner.RUNTIME]
    sources = _Sources()
    if wanted and _readers.acquire(blocking=False):
        places = {(frame["file"], frame["line"]) for frame in wanted}
        reader = threading.Thread(target=_read, args=(places, set(outlined), pid, sources), daemon=True)
        reader.start()
        reader.join(_WAIT_S)
    for frame in wanted:
        frame["code"] = sources.lines.get((frame["file"], frame["line"]), "")
        if outline := sources.outlines.get(frame["file"]):
            frame["blocks"] = outline.blocks(frame["line"])
            frame["writes_files"] = outline.writes_files
            if poll := outline.poll(frame["line"]):
                frame["poll"] = poll


def _read(places: set[tuple[str, int]], outlined: set[str], pid: int, sources: _Sources) -> None:
    try:
        paths = {file: os.path.join(f"/proc/{pid}/cwd", file) for file, _ in places}
        for file, path in paths.items():
            with contextlib.suppress(OSError, ValueError):
                if os.path.isfile(path) and os.path.getsize(path) <= _MAX_FILE_BYTES:
                    with open(path, encoding="utf-8-sig", errors="replace") as source:
                        for number, text in enumerate(source, 1):
                            if (file, number) in places:
                                sources.lines[file, number] = text.strip()[:200]
        sleeping = [file for (file, _), code in sources.lines.items() if "sleep(" in code]
        own = [file for file, _ in sources.lines if owner_of(file) == Owner.USER]
        # Those that decide a verdict come first, in case the time runs out.
        for file in dict.fromkeys([*sleeping, *outlined.intersection(paths), *own]):
            with contextlib.suppress(OSError, ValueError, SyntaxError, RecursionError):
                if (status := os.stat(paths[file])).st_size <= _MAX_OUTLINED_BYTES:
                    sources.outlines[file] = outline_of(paths[file], status.st_mtime)
    finally:
        _readers.release()
