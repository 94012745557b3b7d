"""Words for memory that grows and steps that slow down. Neither changes a verdict's state."""

import math
from statistics import median

from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding
from dbgext.analysis.numerics.leaks import Leak, find_leaks
from dbgext.analysis.numerics.slowing import Slowing, find_slowing
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import byte_size, duration
from dbgext.tables.history import Histories

_DAY_S = 86400


def trend_findings(histories: Histories, has_ended: bool) -> list[Finding]:
    leaks = find_leaks(histories)
    by_kind = ([leak for leak in leaks if leak.is_on_gpu == on_gpu] for on_gpu in (True, False))
    findings = [_explain_leaks(alike, has_ended) for alike in by_kind if alike]
    if slowed := find_slowing(histories):
        findings.append(_explain_slowing(slowed, len(histories.of)))
    return findings


def _explain_leaks(leaks: list[Leak], has_ended: bool) -> Finding:
    leaks = sorted(leaks, key=lambda leak: -leak.rate)
    ranks, fastest = sorted(leak.rank for leak in leaks), leaks[0]
    what, whose = ("GPU memory", "GPU") if fastest.is_on_gpu else ("memory", "host")
    grows = "grew" if has_ended else "grows"
    summary = f"the {what} of {name_ranks(ranks)} {grows} by {'up to ' * (len(leaks) > 1)}{_pace(fastest)}"
    if not has_ended and (lefts := [leak.seconds_left for leak in leaks if math.isfinite(leak.seconds_left)]):
        when = f"{min(lefts) / _DAY_S:,.0f} days" if min(lefts) > 3 * _DAY_S else duration(min(lefts))
        summary += f", so the {whose} runs out in about {when}"
    evidence = [
        f"rank {leak.rank} is at {byte_size(leak.size)}, after {duration(leak.span)} or more at {_pace(leak)}"
        for leak in leaks[:MOST_EXAMPLES]
    ]
    remedy = "Look for a list or dict that gains an item at each step, such as a loss kept without `.item()`."
    return Finding(summary, "memory_growth", ranks, evidence, remedy, "%dist_history")


def _pace(leak: Leak) -> str:
    per_step = f" ({byte_size(leak.per_step)} a step)" if math.isfinite(leak.per_step) else ""
    return f"{byte_size(leak.rate * 60)} a minute{per_step}"


def _explain_slowing(slowed: list[Slowing], seen: int) -> Finding:
    before, now = median(each.before for each in slowed), median(each.now for each in slowed)
    ranks = "" if len(slowed) > seen / 2 else f" on {name_ranks(each.rank for each in slowed)}"
    jump = slowed[0].jumped_at
    how = f"at about step {jump:,}" if jump is not None else f"bit by bit, over {slowed[0].last_step + 1:,} steps"
    summary = f"the step time{ranks} has grown from {duration(before)} to {duration(now)}, {how}"
    remedy = (
        "Look for work that grows with the run, such as a metric over all past steps."
        if jump is None
        else "Look at what changed then: the data, a schedule, or another job on the same hosts."
    )
    return Finding(summary, "slowing", remedy=remedy, next_step="%dist_sample", step=jump)
