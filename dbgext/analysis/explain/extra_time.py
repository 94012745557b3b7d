"""Where a straggler's extra time goes, in words: the line, the activity, and the thread or child behind it."""

import pandas as pd

from dbgext.analysis.explain.findings import Finding, place
from dbgext.analysis.phases import locate, quote
from dbgext.analysis.speed.causes import COMPILING, Cause, TimeSpent, find_causes
from dbgext.analysis.speed.helpers import Helper
from dbgext.analysis.speed.hot_lines import MIN_EXCESS, HotLine, hot_lines
from dbgext.analysis.speed.stragglers import Straggler
from dbgext.protocol.places import Frame
from dbgext.protocol.ranksets import name_ranks

_MOST_LINES = 3


def locate_extra_time(finding: Finding, straggler: Straggler, spent: TimeSpent) -> None:
    if not (causes := find_causes(spent, straggler.ranks, straggler.share)):
        return
    first, seen = causes[0], [cause.rank for cause in causes]
    lines = hot_lines(spent.lines, seen)
    extra = [line for line in lines[:_MOST_LINES] if line.excess >= max(MIN_EXCESS, lines[0].excess / 3)]
    finding.summary += f". {_summary(first)}"
    finding.evidence += [_of_helper(cause.rank, cause.helper) for cause in causes[:_MOST_LINES] if cause.helper]
    finding.evidence += [_of_line(line, seen) for line in extra or [first.line]]
    finding.evidence += garbage_collection(spent.lines[spent.lines["rank"].isin(seen)])
    by_rank = {cause.rank: cause for cause in causes}
    finding.where = [place(rank, frame) for rank in straggler.ranks for frame in _frames(by_rank.get(rank, first))]
    finding.remedy, finding.next_step = _advice(first, straggler)


def garbage_collection(lines: pd.DataFrame) -> list[str]:
    collecting = lines[(lines["file"] == "") & (lines["share"] >= MIN_EXCESS)]
    if collecting.empty:
        return []
    ranks = name_ranks(collecting["rank"])
    return [f"garbage collection took {collecting['share'].mean():.0%} of the time on {ranks} just now"]


def _summary(cause: Cause) -> str:
    if cause.helper and cause.is_helpers:
        helper = cause.helper
        at = f"{helper.frame.function} ({locate(helper.frame)})"
        return {
            "holds_gil": f"Its {helper.name} competes for the GIL, in {at}",
            "busy": f"No line of its training stands out, but its {helper.name} is busy in {at}",
            "awaited": f"It waits for its {helper.name}, which is in {at}",
        }[helper.role]
    time = "The extra time" if cause.stands_out else "Most of the time"
    if cause.activity == COMPILING:
        return f"It compiles again and again, in {cause.line.name}"
    return f"{time} goes to {cause.line.name}" + (f", in {cause.activity}" if cause.activity else "")


def _frames(cause: Cause) -> list[Frame]:
    """The line of a thread that lacks the GIL is innocent."""
    if not (cause.helper and cause.is_helpers):
        return [cause.line.frame]
    return [cause.helper.frame] if cause.helper.role == "holds_gil" else [cause.helper.frame, cause.line.frame]


def _of_line(line: HotLine, ranks: list[int]) -> str:
    return (
        f"{line.share:.0%} of the time on {name_ranks(ranks)}, and {line.usual:.0%} on others, at {quote(line.frame)}"
    )


def _of_helper(rank: int, helper: Helper) -> str:
    whose, at = f"rank {rank}'s {helper.name}", quote(helper.frame)
    if helper.share is None:
        return f"{whose} was seen at {at}"
    if helper.role == "awaited":
        return f"{whose} spends {helper.share:.0%} of its time, and the others' threads {helper.usual:.0%}, at {at}"
    return f"{whose} uses {helper.share:.0%} of a core, and the others' side threads {helper.usual:.0%}, at {at}"


def _advice(cause: Cause, straggler: Straggler) -> tuple[str, str]:
    """A remedy where the cause was seen, and else what would decide. Then the next step."""
    role = cause.helper.role if cause.helper and cause.is_helpers else None
    stacks = f"%dist_stacks --ranks {cause.rank}"
    if role == "holds_gil":
        return "Move that thread's work to another process, or have it do less.", "%dist_sample"
    if role == "busy":
        return "Whether that thread is the cause is not known. A run without it would decide.", "%dist_sample"
    if role == "awaited":
        return "Make that line faster, or have more workers share its work.", f"{stacks} --children"
    if cause.activity == COMPILING:
        remedy = (
            "TORCH_LOGS=recompiles logs why it compiles again. If that is a size that changes, "
            "compile with dynamic shapes (`dynamic=True`), or pad the inputs to a few sizes."
        )
        return remedy, "TORCH_LOGS=recompiles, in the job's environment"
    if cause.may_await_child:
        return "It waits for a worker, but none was seen at work. Their stacks would show more.", f"{stacks} --children"
    if straggler.stage:
        return "If that work belongs there, split the stages so that each has about as much.", "%dist_profile"
    remedy = "Whether it has more to do there, or does the same more slowly, is not known. A profile would decide."
    return remedy, "%dist_profile"
