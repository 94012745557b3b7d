"""Ranks that made different calls at one place of a group."""

import re
from collections.abc import Callable
from dataclasses import replace

from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding
from dbgext.analysis.logs.facts import Earliest, Facts, Trouble, ranks_of
from dbgext.analysis.logs.words import RELAUNCH, Quoter, at_line, grouped, places, plain, who
from dbgext.protocol.places import Stack, is_in_torch
from dbgext.tables.logs.events import DEFAULT_GROUP, StoodBy
from dbgext.tables.signals import Signal

_OWN_CALL = re.compile(
    r"is running collective: CollectiveFingerPrint\((?:SequenceNumber=\d+,? ?)?OpType=(\w+)(.{0,200})"
)
_SHAPE = re.compile(r", TensorShape=(\[[\d, ]*\]), TensorDtypes=(\w+)")
_SAME_SIZE_ON_ALL = {"ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE"}
_BETWEEN_TWO = {"SEND", "RECV", "COALESCED", "send", "recv", "isend", "irecv", "batch_isend_irecv"}
_SAME_MODEL = "Build the same model on every rank. If a rank has 0 parameters by that count, suspect the links instead."
_REMEDY = "All ranks of a group must make the same calls, in the same order, on tensors of the same size and dtype."


def reported_mismatch(facts: Facts, quoter: Quoter) -> Finding | None:
    """torch's own check gives each rank's call. gloo only aborts, on whichever rank got too many bytes."""
    timed_out = Earliest(each.at for each in facts.of_kind("timeout"))  # DDP compares garbage after one.
    if not (reports := [each for each in facts.of_kind("mismatch") if not timed_out.precedes(each.at)]):
        return None
    if len(sides := grouped(reports, _checked_call)) > 1 and all(map(_checked_call, reports)):
        return _between(sides, _checked_call, quoter, unheard=len(facts.ranks) - len(ranks_of(reports)))
    reports = _with_its_rank(reports, facts)
    peers = facts.of_kind("lost_peer", "timeout")
    lines = sorted(grouped((each for each in [*reports, *peers] if each.frame), lambda each: each.frame), key=len)
    is_of_ddp = any(word in reports[0].text for word in ("DDP expects", "same param"))
    about = "the model that DDP wraps" if is_of_ddp else "a collective or the size of its tensor"
    return Finding(
        f"the ranks disagreed on {about}{_at_lines(lines)}, and the log does not show which are right",
        "mismatch",
        evidence=quoter.troubles(reports, "noticed it") + quoter.troubles(peers, "then failed"),
        remedy=_SAME_MODEL if is_of_ddp else _REMEDY,
        next_step=RELAUNCH,
        where=places(alike[0] for alike in lines),
        suspects=sorted(facts.ranks),
    )


def _with_its_rank(reports: list[Trouble], facts: Facts) -> list[Trouble]:
    """gloo aborts in a thread of its own, with no tag. The launcher names the rank, and faulthandler its call."""
    aborted = ranks_of(death for death in facts.deaths if death.code == -Signal.SIGABRT)
    if len(reports) > 1 or reports[0].stack or len(aborted) > 1:
        return reports
    stacks = (each.stack for each in facts.all(StoodBy) if reports[0].at.precedes(each.at))
    stack = next(filter(_call_in, stacks), ())
    rank = aborted[0] if aborted and reports[0].rank is None else reports[0].rank
    return [replace(reports[0], rank=rank, stack=stack)]


def _at_lines(lines: list[list[Trouble]]) -> str:
    if len(lines) < 2:
        return at_line(lines[0][0].stack) if lines else ""
    return f": {' against '.join(f'{who(alike)}{at_line(alike[0].stack)}' for alike in (lines[0], lines[-1]))}"


def mismatch_in_timeouts(waits: list[Trouble], facts: Facts, quoter: Quoter) -> Finding | None:
    """NCCL's timeouts say which call of which group. gloo's have only a stack, so the group is a guess."""
    unheard = len(facts.ranks) - len(ranks_of(waits))
    timed = [each for each in waits if each.timeout and each.timeout.op not in _BETWEEN_TWO and _group(each)]
    for alike in grouped(timed, lambda each: (_group(each), each.timeout and each.timeout.number)):
        if len(sides := grouped(alike, _timed_call)) > 1:
            return _between(sides, _timed_call, quoter, unheard)
    calls = set(map(_called, waits))
    if unheard or any(each.timeout for each in waits) or len(calls) < 2 or calls & {"", *_BETWEEN_TWO}:
        return None
    return _between(grouped(waits, _called), _called, quoter, unheard=None)


def _group(trouble: Trouble) -> str:
    """Where torch names none, a rank that has its own number in it is taken to be in the default group."""
    is_in_place = trouble.timeout is not None and trouble.timeout.group_rank == trouble.rank
    return trouble.group or DEFAULT_GROUP * is_in_place


def _timed_call(trouble: Trouble) -> str:
    if not (timeout := trouble.timeout):
        return ""
    has_size = timeout.op in _SAME_SIZE_ON_ALL and timeout.elements is not None
    return f"{timeout.op} #{timeout.number}" + (f" of {timeout.elements:,} elements" if has_size else "")


def _checked_call(trouble: Trouble) -> str:
    if not (call := _OWN_CALL.search(trouble.text)):
        return ""
    shape = _SHAPE.match(call[2])
    return f"{call[1]} of {shape[2]} {shape[1]}" if shape else call[1]


def _called(trouble: Trouble) -> str:
    return _call_in(trouble.stack)


def _call_in(stack: Stack) -> str:
    calls = (frame.function for frame in stack if is_in_torch(frame.file, "torch.distributed.distributed_c10d"))
    return next(calls, "")


def _between(
    sides: list[list[Trouble]], call: Callable[[Trouble], str], quoter: Quoter, unheard: int | None
) -> Finding:
    """The smaller side is blamed, and a tie names both, unless the ranks that are unheard could tip the scale."""
    sides = sorted(sides, key=len)
    is_tie = len(sides[-1]) == len(sides[-2])
    is_proven = unheard is not None and (not unheard or len(sides[-1]) > len(sides[-2]) + unheard)
    blamed = ranks_of(each for side in (sides if is_tie else sides[:-1]) for each in side)
    odd, usual = (
        f"{who(side)} called {plain(call(side[0]))}{at_line(side[0].stack)}" for side in (sides[0], sides[-1])
    )
    lines = [next((each for each in side if each.frame), side[0]) for side in sides]
    return Finding(
        f"{odd}, where {usual}",
        "mismatch",
        blamed if is_proven else [],
        [line for side in sides[:MOST_EXAMPLES] for line in quoter.troubles(side, f"called {plain(call(side[0]))}")],
        _REMEDY,
        RELAUNCH,
        places(lines),
        suspects=[] if is_proven else blamed,
    )
