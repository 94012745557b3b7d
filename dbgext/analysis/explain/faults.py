"""A fault as a finding, with the lines to look at and the outlook."""

import itertools
import math
from functools import cache

from dbgext.analysis.differences.alignment import call_site
from dbgext.analysis.explain import errors, outside, stuck
from dbgext.analysis.explain.absence import explain_absence
from dbgext.analysis.explain.findings import MOST_PLACES, Finding, pdb_step, where
from dbgext.analysis.explain.mismatch import explain_mismatch
from dbgext.analysis.explain.out_of_step import lines_of_drift
from dbgext.analysis.hangs.faults import Fault
from dbgext.analysis.hangs.graph import WaitGraph
from dbgext.protocol.places import Frame
from dbgext.protocol.text import duration
from dbgext.tables.rows import EntryRow

_MOST_CANDIDATES = 64


def explain(graph: WaitGraph, fault: Fault) -> Finding:
    look, culprits = graph.look, sorted(fault.culprits)
    finding = _in_words(graph, fault)
    finding.cause = fault.cause
    finding.culprits, finding.suspects = look.all_of(culprits).tolist(), look.all_of(fault.suspects).tolist()
    lines = cache(lambda rank: where(look, rank, *_began_at(fault, rank), _issued_at(graph, fault, rank)))
    for rank in finding.culprits[:MOST_PLACES]:
        finding.where += [{**line, "rank": rank} for line in lines(look.stand_in(rank))]
    if not fault.is_clean_up:
        finding.evidence += errors.handled(look)
    collectives = [operation.entry for operation in fault.operations if operation.kind == "collective"]
    finding.position = finding.position or ((collectives[0].group, collectives[0].seq) if collectives else None)
    if not finding.next_step:
        can_debug = culprits and _can_have_a_console(graph, culprits[0])
        finding.next_step = pdb_step(_to_debug(graph, fault)) if can_debug else "%dist_collectives"
    if culprits and look.rank[culprits[0]].attached:
        finding.next_step = f"%dist_stacks --ranks {culprits[0]} --children"
    return finding


def _can_have_a_console(graph: WaitGraph, rank: int) -> bool:
    return graph.look.rank[rank].state in ("running", "paused")


def _to_debug(graph: WaitGraph, fault: Fault) -> list[int]:
    """The culprit, and to compare it with, a rank that waits for it. In a deadlock, that is another culprit."""
    culprit = min(fault.culprits)
    disputed = fault.operations if fault.cause == "mismatch" else []
    operations = [*disputed, *graph.waiting_for([culprit]), *fault.operations]
    waiters = (rank for operation in operations for rank in operation.waiters if rank != culprit)
    candidates = [rank for rank in itertools.islice(waiters, _MOST_CANDIDATES) if _can_have_a_console(graph, rank)]
    return [culprit, *sorted(candidates, key=fault.culprits.__contains__)[:1]]


def _in_words(graph: WaitGraph, fault: Fault) -> Finding:
    look = graph.look
    if fault.is_clean_up:
        return errors.explain_clean_up(graph, fault)
    if fault.is_stall:
        return outside.explain_stall(graph, fault)
    if fault.cause == "deadlock" and any(operation.kind == "outside" for operation in fault.operations):
        return outside.explain_cycle(graph, fault)
    if fault.disagreement:
        return explain_mismatch(graph, fault.disagreement)
    if fault.cause is None:
        return stuck.explain_unclear(graph, fault)
    if fault.cause == "deadlock":
        return stuck.explain_deadlock(graph, fault)
    if fault.cause == "device" and not fault.is_by_elimination:
        return stuck.explain_device(look, fault)
    return explain_absence(graph, fault) if fault.culprits else stuck.explain_transport(look, fault)


def _began_at(fault: Fault, rank: int) -> list[Frame | None]:
    """The lines at which a culprit fell out of step, before its calls ceased to fit."""
    disagreement = fault.disagreement
    if not disagreement or not disagreement.drift:
        return []
    ours = disagreement.sides[0].ranks if disagreement.sides else disagreement.operations[0].waiters
    return lines_of_drift(disagreement.drift, rank in ours) if rank in ours or len(disagreement.sides) < 3 else []


def _issued_at(graph: WaitGraph, fault: Fault, rank: int) -> Frame | None:
    """The line of a culprit's own part in the fault. One that is absent has none."""
    if fault.cause not in ("mismatch", "deadlock", "device"):
        return None
    waits, disagreement = graph.waits.get(rank, []), fault.disagreement
    # What is queued behind a cycle is part of it too, but did not make it.
    waits = [wait for wait in waits if not wait.is_queued] if fault.cause == "deadlock" else waits
    # A rank that skipped making a group has issued something else in its place.
    if not (disagreement and disagreement.about == "creation"):
        waits = [wait for wait in waits if graph.operation_of[wait] in fault.operations]
    own = [wait.item for wait in waits if isinstance(wait.item, EntryRow)]
    own.sort(key=lambda entry: entry.id)
    if disagreement:  # It may have completed its part, and the first divergence may lie before what is pending.
        own = [entry for entry in disagreement.entries if entry.rank == rank] or own
        for side in (side for side in disagreement.sides if rank in side.ranks):
            own = [entry for entry in own if entry.seq == side.entry.seq] or [side.entry]
    return call_site(graph.look, own[0]) if own else None


def time_left(graph: WaitGraph) -> str:
    """When the first timeout strikes, as a clause, if that is known."""
    ranks = graph.look.rank
    left = [wait.timeout - (ranks[wait.rank].time - wait.since) for op in graph.operations for wait in op.waits]
    soonest = min((seconds for seconds in left if not math.isnan(seconds)), default=None)
    if soonest is None:
        return ""
    return f"times out in {duration(soonest)}" if soonest > 0 else "is past its timeout"


def _may_be_ended_from_outside(fault: Fault) -> bool:
    return any(operation.kind == "outside" and operation.needs_only_one for operation in fault.operations)


def outlook(graph: WaitGraph, faults: list[Fault]) -> str:
    """Whether the job can recover by itself, and how long it has."""
    look = graph.look
    if not look.is_live:
        return ""
    timeout = time_left(graph)
    culprits = {rank for fault in faults for rank in fault.culprits}
    is_final = any(
        (fault.cause in ("mismatch", "deadlock", "exited") and not _may_be_ended_from_outside(fault))
        or fault.is_clean_up
        or (fault.is_proven and fault.cause != "paused")
        for fault in faults
    )
    if is_final:
        return "The job cannot recover by itself" + (f": it {timeout}." if timeout else ".")
    moves = f"{look.name(culprits)} {look.verb(culprits, 'moves', 'move')} on" if culprits else "the wait ends"
    return f"The job recovers if {moves}" + (f"; otherwise it {timeout}." if timeout else ".")
