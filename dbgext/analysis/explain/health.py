"""A verdict on a job that does not stand still. `healthy` says what shows that, and claims no more."""

from dataclasses import replace

from dbgext.analysis.differences import alignment
from dbgext.analysis.explain.activity import activity
from dbgext.analysis.explain.findings import MOST_EXAMPLES, RUN_UNDER_DBGEXT, TIMING, Finding
from dbgext.analysis.explain.judgement import Judgement
from dbgext.analysis.explain.outside import local_phase
from dbgext.analysis.explain.slowness import explain_straggler, now_and_then
from dbgext.analysis.hangs.assessment import Assessment
from dbgext.analysis.hangs.pace import FLOOR_S
from dbgext.analysis.phases import locate, quote
from dbgext.analysis.speed.causes import TimeSpent
from dbgext.analysis.speed.stragglers import Straggler, has_laggard, is_lag_measured
from dbgext.protocol.places import own_frame
from dbgext.protocol.text import duration
from dbgext.tables.look import Look


def not_stuck(assessment: Assessment, look: Look, straggler: Straggler | None, spent: TimeSpent | None) -> Judgement:
    idle = min(assessment.facts.idle.values())
    unseen = [rank for rank in look.rank if not _is_seen(look, rank)]
    notes = _harmless_mismatch(look)
    if unseen:
        note = Finding(f"{look.name(unseen)} {activity(look, unseen)}", next_step="%dist_ranks")
        notes.insert(0, note)
        if idle > FLOOR_S or look.ranks["attached"].any():
            note.remedy = (
                f"Whether {look.name(unseen)} {look.verb(unseen, 'waits', 'wait')} for another would settle it."
            )
            seen = (
                "no wait is sure to be a hang yet" if assessment.standstills else "no rank that can be seen is waiting"
            )
            return Judgement("unknown", f"UNKNOWN: {seen}, but {note.summary}.", notes)
    if assessment.standstills and assessment.facts.only_stacks_show_progress:
        waiters = assessment.standstills[0].fault.operations[0].waiters
        clause = f"{look.name(waiters)} {activity(look, waiters)}, and may or may not be getting on"
        finding = Finding(clause, remedy=RUN_UNDER_DBGEXT)
        return Judgement("unknown", f"UNKNOWN: {clause}.", [finding])
    if not look.is_live:
        return _nothing_pending(look, notes)
    if straggler:
        finding = explain_straggler(look, straggler, spent)
        if not straggler.is_occasional:
            return Judgement("slow", f"SLOW: {finding.summary}.", [finding, *notes])
        notes.append(replace(finding, cause=None, culprits=[], where=[]))
    waiting = _excused_wait(assessment) or local_phase(assessment.graph)
    summary = waiting or _local_work(look, idle) or _moving(look, unseen, bool(straggler))
    summary += f" {now_and_then(straggler)}" if straggler else ""
    return Judgement("healthy", f"HEALTHY: {summary}{_what_is_not_measured(look)}", notes)


def _is_seen(look: Look, rank: int) -> bool:
    row = look.rank[rank]
    shows_stack = row.attached and row.state == "running" and rank in look.main_thread
    return (row.has_record or row.state == "moving" or shows_stack) and not row.exception


def _excused_wait(assessment: Assessment) -> str:
    for standstill in assessment.standstills:
        operation = standstill.fault.operations[0]
        if FLOOR_S / 2 <= operation.age < float("inf"):
            look = assessment.look
            awaited = f" for {look.name(operation.awaited)}" if operation.awaited else ""
            why = "earlier pauses were as long" if standstill.allowance.usual > operation.age else "the job still moves"
            has = look.verb(operation.waiters, "has", "have")
            return f"{look.name(operation.waiters)} {has} waited {duration(operation.age)}{awaited}, but {why}."
    return ""


def _local_work(look: Look, idle: float) -> str:
    if look.ranks["attached"].any():
        return "no rank stays waiting for another."
    if idle <= FLOOR_S:
        return ""
    frame = own_frame(look.stack_of(min(look.rank)))
    at = f" Rank {min(look.rank)} is at {locate(frame)}." if frame else ""
    return f"no rank has communicated for {duration(idle)}, but none is waiting for another.{at}"


def _moving(look: Look, unseen: list[int], has_note: bool) -> str:
    if unseen:
        return "the job moves."
    is_even = not has_note and is_lag_measured(look) and not has_laggard(look)
    return f"all {look.size:,} ranks move{', and none holds up the others' if is_even else ''}."


def _what_is_not_measured(look: Look) -> str:
    on_device = look.entries[look.entries["on_device"]]
    if on_device.empty or on_device["is_timed"].any():
        return ""
    return f" Whether a device or the network lags is not measured: {TIMING} would decide."


def _nothing_pending(look: Look, notes: list[Finding]) -> Judgement:
    if look.progress["last_seq"].max() > 0 or not look.entries.empty:
        has_host_entries = not look.entries["on_device"].all()
        blind = " gloo does not record sends, receives and new_group." if has_host_entries else ""
        return Judgement(
            "healthy", f"HEALTHY: nothing is pending in the dumps of {len(look.rank)} ranks.{blind}", notes
        )
    finding = Finding("the dumps are empty", remedy="Dumps written with TORCH_FR_BUFFER_SIZE above 0 would settle it.")
    return Judgement("unknown", f"UNKNOWN: {finding.summary}.", [finding])


def _harmless_mismatch(look: Look) -> list[Finding]:
    conflicts = alignment.conflicts(look)
    if conflicts.empty:
        return []
    group, seq = conflicts.sort_values("created").iloc[0][["group", "seq"]]
    sides = alignment.sides(look, conflicts[(conflicts["group"] == group) & (conflicts["seq"] == seq)])
    return [
        Finding(
            f"the ranks disagreed at #{seq} of group {look.group_label(group)} and went on, "
            "so its result may be garbage",
            evidence=[f"{look.name(side.ranks)}: {side.call} at {quote(side.site)}" for side in sides[:MOST_EXAMPLES]],
            next_step="%dist_collectives",
            position=(group, seq),
        )
    ]
