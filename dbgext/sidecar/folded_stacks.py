"""Reads what `py-spy record --format raw --threads` writes."""

import re
from collections import defaultdict

from dbgext.protocol.messages.measurements import SampledStack, SampleReply
from dbgext.protocol.messages.stacks import StackFrame
from dbgext.protocol.places import Owner, is_pythons_own, owner_of
from dbgext.sidecar.pyspy import as_stack_frame, is_agent_thread

_THREAD = re.compile(r"thread \((\w+)\):? ?(.*)")
_FRAME = re.compile(r"(.*?) \((.*?)(?::(\d+))?\)")


def read_samples(folded: str, pid: int) -> SampleReply:
    """Each distinct frame of the job's threads once, and each stack as indices of frames, outermost first."""
    numbers: dict[str, int] = {}
    stacks: list[SampledStack] = []
    for (ident, name), counted in _by_thread(folded).items():
        is_main = ident == str(pid) or name == "MainThread"
        seen = {label for labels, _ in counted for label in labels}
        if is_main or _is_the_jobs(name, [_describe(label) for label in seen]):
            stacks += [
                {
                    "thread": name or f"native-{ident}",
                    "main": is_main,
                    "frames": [numbers.setdefault(label, len(numbers)) for label in labels],
                    "count": count,
                }
                for labels, count in counted
            ]
    return {"frames": [_describe(label) for label in numbers], "stacks": stacks}


def _by_thread(folded: str) -> dict[tuple[str, str], list[tuple[list[str], int]]]:
    """For each id and name, the labels of each stack's frames and how often it was seen."""
    found = defaultdict(list)
    for line in folded.splitlines():
        text, _, count = line.rpartition(" ")
        head, *labels = text.split(";")
        if (thread := _THREAD.fullmatch(head)) and count.isdecimal():
            found[thread[1], thread[2]].append((labels, int(count)))
    return found


def _is_the_jobs(name: str, seen: list[StackFrame]) -> bool:
    """Judged by all of a thread's samples: py-spy does not pause the rank, so any one may lack its outer frames."""
    if is_agent_thread(seen):
        return False
    files = [frame["file"] for frame in seen]
    return bool(name) or any(not is_pythons_own(file) and owner_of(file) != Owner.DBGEXT for file in files)


def _describe(label: str) -> StackFrame:
    match = _FRAME.fullmatch(label)
    function, file, line = match.groups("0") if match else (label, "", "0")
    return as_stack_frame(function, file, int(line))
