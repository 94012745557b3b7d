"""Waits outside torch in the user's words: a cycle through a lock, a file or a key, and a job in which nobody moves."""

from dbgext.analysis.explain.activity import activity, describe_operation, stand_at
from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding, helper_name, verb, where
from dbgext.analysis.hangs.faults import Fault
from dbgext.analysis.hangs.graph import WaitGraph
from dbgext.analysis.hangs.helpers import stuck_helpers
from dbgext.analysis.hangs.operations import Operation
from dbgext.analysis.phases import locate
from dbgext.protocol.places import own_frame, short_place
from dbgext.protocol.ranksets import name_ranks
from dbgext.tables.look import Look

_FOR_A_STALL = {
    "pipe": "Nothing reads that pipe. Look at its reader, such as a log collector or the launcher.",
    "exit": "Python waits at exit for each thread that is no daemon. Tell that thread to stop, or pass daemon=True.",
    "lock": "End the process that holds the lock, or give this job a lock file of its own.",
    "file": "No rank is left to make or remove that file. If an earlier run left it behind, remove it.",
    "key": "No rank is left to set that key.",
}
_WHO_ENDS_IT = (
    "Only another thread or process can end that call. `%dist_stacks --all-threads --children` shows the job's."
)


def explain_cycle(graph: WaitGraph, fault: Fault) -> Finding:
    look, culprits = graph.look, sorted(fault.culprits)
    outside = next(
        each for each in fault.operations if each.kind == "outside" and not (culprits and each.needs_only_one)
    )
    others = [each for each in fault.operations if each is not outside]
    via, waiters = graph.facts.outside[outside.waiters[0]]["via"], outside.waiters
    owing = sorted(outside.awaited & fault.culprits) or others[0].waiters
    theirs = next((each for each in others if owing[0] in each.waiters), others[0])
    waiting = f"{name_ranks(waiters)} {verb(waiters, 'waits', 'wait')} for {_at(look, outside, waiters[0])}"
    instead = (
        f"{verb(owing, 'waits', 'wait')} {'for' if theirs.kind == 'outside' else 'in'} {_at(look, theirs, owing[0])}"
    )
    if not culprits:
        summary = f"{waiting}, while {name_ranks(owing)} {instead}. Nothing shows who should end the first wait"
        remedy = (
            "Find which rank, or which process outside the job, is meant to provide it. Either side may be at fault."
        )
    elif via == "lock":
        summary = f"{name_ranks(owing)} {instead}, and {verb(owing, 'holds', 'hold')} a lock: {waiting}"
        remedy = "Release the lock before that call: the ranks that want the lock cannot come to it."
    else:
        owes = f"{name_ranks(owing)} {verb(owing, 'has', 'have')} not provided it"
        summary = f"{waiting}. {owes.capitalize()}, and {instead}"
        remedy = f"Find why {name_ranks(owing)} did not write it before that call."
    finding = Finding(summary, evidence=_both_sides(look, fault.operations), remedy=remedy)
    finding.evidence += about_the_other_end(graph, outside)
    if not culprits:
        finding.where = [each for rank in (waiters[0], owing[0]) for each in where(look, rank)]
        finding.next_step = f"%dist_stacks --ranks {waiters[0]},{owing[0]} --locals"
    return finding


def _at(look: Look, operation: Operation, rank: int) -> str:
    return f"{describe_operation(look, operation)} ({locate(own_frame(look.stack_of(rank)))})"


def _both_sides(look: Look, operations: list[Operation]) -> list[str]:
    return [stand_at(look, operation.waiters) for operation in operations[: 2 * MOST_EXAMPLES]]


def about_the_other_end(graph: WaitGraph, operation: Operation) -> list[str]:
    """How it is known who should end a wait."""
    wait, awaited = graph.facts.outside[operation.waiters[0]], name_ranks(operation.awaited)
    evidence = [
        f"the file seems to be written at {short_place(w['file'], w['line'])}" for w in [wait.get("writer")] if w
    ]
    if operation.needs_only_one or not operation.awaited:
        return evidence
    if wait["via"] == "lock":
        return [f"the kernel says that {awaited} {verb(operation.awaited, 'holds', 'hold')} the lock"]
    if len(operation.awaited) + len(operation.waiters) == len(graph.look.rank):
        return [*evidence, f"only {awaited} {verb(operation.awaited, 'does', 'do')} not wait for it"]
    return [f"the keys like it that have been set point to {awaited}"]


def explain_stall(graph: WaitGraph, fault: Fault) -> Finding:
    look, operation = graph.look, fault.operations[0]
    alike: dict[object, list[int]] = {}
    for rank in operation.waiters:
        alike.setdefault((graph.facts.outside[rank]["via"], own_frame(look.stack_of(rank))), []).append(rank)
    kinds = sorted(alike.values(), key=len)[:MOST_EXAMPLES]
    first = kinds[0]
    who = "all ranks" if len(first) == len(look.rank) > 1 else name_ranks(first)
    finding = Finding(f"no rank waits for a peer, and none does any work: {who} {activity(look, first)}")
    finding.evidence = [f"{name_ranks(ranks)} {activity(look, ranks)}" for ranks in kinds[1:]]
    finding.evidence.append(stand_at(look, first))
    finding.evidence += about_the_other_end(
        graph, Operation("outside", [w for w in operation.waits if w.rank in first[:1]])
    )
    for helper in stuck_helpers(look, first[0])[:1]:
        finding.summary += f", while rank {first[0]}'s {helper_name(helper)} is at {locate(own_frame(helper.stack))}"
    if ended := sorted(look.rank.keys() - operation.waiters):
        finding.evidence.append(f"{name_ranks(ended)} {verb(ended, 'has', 'have')} exited")
    finding.remedy = _FOR_A_STALL.get(graph.facts.outside[first[0]]["via"], _WHO_ENDS_IT)
    finding.where = [each for ranks in kinds for each in where(look, ranks[0])]
    finding.next_step = "%dist_stacks --all-threads --children"
    return finding


def is_for_good(graph: WaitGraph, fault: Fault) -> bool:
    """Of a stall that has lasted. A job may rightly wait long for a server, and a thread that works may yet end."""
    waits = (graph.facts.outside[rank] for rank in fault.operations[0].waiters)
    return all(wait["via"] not in ("call", "condition") and wait["rested"] >= wait["seconds"] / 2 for wait in waits)


def local_phase(graph: WaitGraph) -> str:
    """Of a healthy job in which some ranks wait outside torch for one that works."""
    for operation in graph.operations:
        if operation.kind == "outside" and (workers := sorted(filter(graph.is_at_work, operation.awaited))):
            waiting = f"{name_ranks(operation.waiters)} {verb(operation.waiters, 'waits', 'wait')}"
            awaited, at = describe_operation(graph.look, operation), locate(own_frame(graph.look.stack_of(workers[0])))
            return f"{waiting} for {awaited}, and rank {workers[0]} is at work ({at})."
    return ""
