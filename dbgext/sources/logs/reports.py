"""What py-spy, torch's debug server and NCCL's RAS print of a running job."""

import re
from collections.abc import Iterator
from itertools import pairwise

from dbgext.protocol.log_lines import Process
from dbgext.sources import stack_text
from dbgext.sources.logs.sieve import decoded
from dbgext.sources.periodic_stacks import RANK_HEADING

_MOST_BYTES = 16 << 20
_BEGINS_WITHIN = 1 << 18
_BEGINNINGS = (b"\nPython v3.", b"=== Rank ", b"\nCommunicators... ", b'"communicators":')
_SPY_HEADING = re.compile(r"Process (\d{1,9}): ")
# py-spy also lists the launcher, and the workers of DataLoaders and of the compiler.
_OF_NO_RANK = ("launch_agent", "_worker_loop", "_process_worker")
_COMPILE_WORKER = "compile_worker/__main__.py"


class Collector:
    """Keeps a file's text if it begins like a report. Those are parsed whole."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._wants_more = True

    def add(self, block: bytes) -> bool:
        """Whether it wants the next."""
        if self._wants_more and (self._blocks or any(each in block[:_BEGINS_WITHIN] for each in _BEGINNINGS)):
            self._blocks.append(block)
        self._wants_more = 0 < sum(map(len, self._blocks)) < _MOST_BYTES
        return self._wants_more

    def lines(self) -> list[str]:
        return [line.rstrip() for line in decoded(b"".join(self._blocks)).removeprefix("\ufeff").split("\n")]


def processes_in(lines: list[str]) -> list[Process]:
    """Of several dumps of one process, the last."""
    latest = {(each.rank, each.pid): each for each in _sections(lines)}
    return [each for each in latest.values() if _may_be_a_rank(each)]


def _may_be_a_rank(process: Process) -> bool:
    frames = (frame for thread in process.threads if thread["main"] for frame in thread["frames"])
    return not any(frame["function"] in _OF_NO_RANK or frame["file"].endswith(_COMPILE_WORKER) for frame in frames)


def _sections(lines: list[str]) -> Iterator[Process]:
    starts = [index for index, line in enumerate(lines) if _SPY_HEADING.match(line) or RANK_HEADING.match(line)]
    for start, end in pairwise([*starts, len(lines)]):
        heading, text = lines[start], "\n".join(lines[start + 1 : end])
        if ranked := RANK_HEADING.match(heading):
            yield Process(start + 1, heading, int(ranked[1]), None, stack_text.from_faulthandler(text))
        elif (spied := _SPY_HEADING.match(heading)) and (threads := stack_text.from_py_spy(text)):
            yield Process(start + 1, heading, None, int(spied[1]), threads, '(idle): "MainThread"' in text)
