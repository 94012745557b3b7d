"""What a black box has in place of a look that the rank did not live to give."""

import contextlib
import os
from typing import cast

from dbgext.protocol import recorder
from dbgext.protocol.messages.communication import Communication
from dbgext.protocol.messages.looks import Status
from dbgext.protocol.messages.stacks import RankStacks, StackFrame, ThreadStack
from dbgext.protocol.pickles import load_plain
from dbgext.sidecar.rank import Rank
from dbgext.sidecar.source_lines import add_source_lines

_MOST_DUMP_BYTES = 32 * 1024 * 1024


def last_status(rank: Rank) -> Status:
    beat = rank.history.last_beat
    return {
        "state": "running",
        "time": rank.history.heard,
        "issued": beat["issued"],
        "place": beat["place"],
        "cuda": beat.get("cuda", False),
    }


def last_stack(rank: Rank) -> RankStacks:
    """The user's line and the innermost one, at the last heartbeat."""
    beat = rank.history.last_beat
    places = [beat["place"], None if beat.get("innermost") == beat["place"] else beat.get("innermost")]
    frames: list[StackFrame] = [
        {"function": function, "file": file, "line": line} for file, function, line in filter(None, places)
    ]
    add_source_lines(frames, rank.process.pid)
    return {**one_thread(frames), "source": "heartbeat"}


def one_thread(frames: list[StackFrame]) -> RankStacks:
    thread: ThreadStack = {"name": "MainThread", "id": 0, "main": True, "frames": frames}
    return {"threads": [thread], "source": "agent", "notes": []}


def has_dumped(rank: Rank, path: str) -> bool:
    """An older file is of another run."""
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime > rank.process.started
    return False


def read_dump(path: str, entries: int) -> Communication | None:
    """torch's own, which it writes without the GIL if it must."""
    with contextlib.suppress(Exception), open(path, "rb") as file:  # It may be half written.
        dump = cast(recorder.TorchDump, load_plain(file.read(_MOST_DUMP_BYTES)))
        return {"recorders": [recorder.compact(dump, entries)]}
    return None
