"""The files `stacks_<time>.txt` that torch's debug server writes into its `dump_dir`."""

import contextlib
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.messages.stacks import RankStacks
from dbgext.protocol.text import one_line
from dbgext.sources import stack_text

_NAME = re.compile(r"stacks_(\d{8}_\d{6})\.txt")
RANK_HEADING = re.compile(r"^=== Rank (\d{1,7}): .* ===$", re.MULTILINE)
_MAX_CHARACTERS = 256 << 20


@dataclass
class StackFile:
    time: float
    stacks: dict[int, RankStacks] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)


def is_stack_file(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name))


def read_newest(paths: Iterable[Path]) -> StackFile | None:
    """The newest that holds any stacks: the server writes on after the ranks have died.

    A rank that is missing from it gets none from an older file, since it may have moved.
    """
    for path in sorted(paths, key=lambda path: path.name, reverse=True):
        with contextlib.suppress(OSError, ValueError, OverflowError):
            found = _read(path)
            if found.stacks:
                return found
    return None


def _read(path: Path) -> StackFile:
    named = time.strptime(path.name, "stacks_%Y%m%d_%H%M%S.txt")
    # The name has no time zone, and a copy has a later mtime. The earlier of the two errs towards "stale".
    found = StackFile(min(time.mktime(named), path.stat().st_mtime))
    note = f"stacks are as of {time.strftime('%Y-%m-%d %H:%M:%S', named)}, from {path.name}"
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        _summary, *sections = RANK_HEADING.split(file.read(_MAX_CHARACTERS))
    for rank, text in zip(map(int, sections[::2]), sections[1::2], strict=True):
        if threads := stack_text.from_faulthandler(text):
            found.stacks[rank] = {"threads": threads, "source": "faulthandler", "notes": [note]}
        else:
            said = one_line(text.strip()[:400], 80) or "nothing"
            found.failures[rank] = Failure(Code.NO_RECORD, f"{path.name} has no stacks of it, but {said}")
    return found
