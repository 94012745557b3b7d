"""What py-spy, torch's debug server and NCCL's RAS print of a running job."""

import re
from collections.abc import Iterator
from itertools import pairwise

from dbgext.protocol.log_lines import Process
from dbgext.sources import stack_text
from dbgext.sources.periodic_stacks import RANK_HEADING

MOST_BYTES = 32 << 20
_SPY_HEADING = re.compile(r"Process (\d{1,9}): ")
_OF_STACKS = re.compile(rb"\nPython v\d\.\d|=== Rank \d{1,7}: ")
_OF_RAS = re.compile(rb'\nCommunicators\.\.\. |"communicators": ?\[')


def is_report(beginning: bytes) -> bool:
    return bool(_OF_STACKS.search(beginning) or _OF_RAS.search(beginning))


def processes_in(lines: list[str]) -> list[Process]:
    """Of several dumps of one process, the last."""
    latest = {(each.rank, each.pid): each for each in _sections(lines)}
    return list(latest.values())


def _sections(lines: list[str]) -> Iterator[Process]:
    starts = [index for index, line in enumerate(lines) if _SPY_HEADING.match(line) or RANK_HEADING.match(line)]
    for start, end in pairwise([*starts, len(lines)]):
        heading, text = lines[start], "\n".join(lines[start + 1 : end])
        if ranked := RANK_HEADING.match(heading):
            threads = stack_text.from_faulthandler(text) or stack_text.from_py_spy(text)
            yield Process(start + 1, heading, int(ranked[1]), None, threads)
        elif (spied := _SPY_HEADING.match(heading)) and (threads := stack_text.from_py_spy(text)):
            yield Process(start + 1, heading, None, int(spied[1]), threads, '(idle): "MainThread"' in text)
