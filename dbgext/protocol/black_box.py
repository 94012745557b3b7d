"""The files in which sidecars keep what a verdict needs once the job has gone.

Each is gzipped JSON, `jobs/NAME/boxes/HOST/RANK-PID.json.gz`. One sidecar writes it, and replaces it as a whole.
"""

import contextlib
import gzip
import json
import os
from pathlib import Path
from typing import TypedDict

from dbgext.protocol.messages.history import HistoryReply
from dbgext.protocol.messages.looks import Ending, KeptLook, LookReply, Raised
from dbgext.protocol.process import Process
from dbgext.protocol.redaction import REDACTED
from dbgext.protocol.registry import BOXES, Registry, safe_name

VERSION = 1
MOST_BYTES = 4 * 1024 * 1024  # Of JSON. It packs to a tenth or less.
_MOST_PER_RANK = 3  # A launcher may take itself for a rank, and a restart must not wipe what is still being read.


class _Box(TypedDict):
    version: int
    started: float  # Of the process, whose pid may be used again.
    time: float
    look: LookReply
    kept: KeptLook
    exception: Raised | None
    ending: Ending


class Box(_Box, total=False):
    history: HistoryReply


def path_of(registry: Registry, process: Process) -> Path:
    return registry.folder_of(process.job) / BOXES / safe_name(process.host) / f"{process.rank}-{process.pid}.json.gz"


def encode(box: Box, secrets: list[str]) -> bytes:
    """What would make it too large is left out: the side threads first, then the collectives, then the stacks."""
    look = box["look"].copy()
    text = json.dumps(box)
    if len(text) > MOST_BYTES and "stacks" in look:
        look["stacks"] = {**look["stacks"], "threads": [each for each in look["stacks"]["threads"] if each["main"]]}
        text = json.dumps({**box, "look": look})
    if len(text) > MOST_BYTES:
        look["communication"] = None
        text = json.dumps({**box, "look": look})
    if len(text) > MOST_BYTES:
        text = json.dumps({**box, "look": {"status": look["status"]}})
    for secret in secrets:
        text = text.replace(json.dumps(secret)[1:-1], REDACTED)
    return gzip.compress(text.encode(), compresslevel=4)


def read(path: Path) -> Box:
    """Unchecked, as the sidecars of one job may trust each other."""
    with gzip.open(path) as file:
        box: Box = json.loads(file.read(2 * MOST_BYTES))
    return box


def write(path: Path, content: bytes) -> None:
    """Raises OSError, and then leaves the earlier box as it was."""
    for folder in (path.parent.parent, path.parent):  # Not the job's own: one that has been deleted stays so.
        folder.mkdir(mode=0o700, exist_ok=True)
    draft = path.with_suffix(".draft")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _drop_predecessors(path)


def _drop_predecessors(path: Path) -> None:
    rank = path.name.partition("-")[0]
    with contextlib.suppress(OSError):
        newest_first = sorted(path.parent.glob(f"{rank}-*"), key=lambda each: -each.stat().st_mtime)
        for older in newest_first[_MOST_PER_RANK:]:
            older.unlink()
