"""Waits outside torch in the user's words: a cycle through a lock, a file or a key, and a job in which nobody moves."""

from dbgext.analysis.explain.activity import activity, describe_operation, stand_at
from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding, helper_name, where
from dbgext.analysis.hangs.faults import Fault
from dbgext.analysis.hangs.graph import WaitGraph
from dbgext.analysis.hangs.helpers import stuck_helpers
from dbgext.analysis.hangs.operations import Operation
from dbgext.analysis.phases import locate
from dbgext.protocol.places import own_frame, short_place
from dbgext.tables.look import Look

_FOR_A_STALL = {
    "pipe": "Nothing reads that pipe. Look at its reader, such as a log collector or the launcher.",
    "exit": "Python waits at exit for each thread that is no daemon. Tell that thread to stop, or pass daemon=True.",
    "lock": "No rank will release that lock. Find why its holder keeps it, or use a lock file of this job's own.",
    "file": "No rank is left to make or remove that file. If an earlier run left it behind, remove it.",
    "key": "No rank is left to set that key.",
}
_WHO_ENDS_IT = "Only another thread or process can end that call. Find which, and what that one waits for."
_EITHER_SIDE = "Find which rank, or which process outside the job, is meant to provide it. Either side may be at fault."
_MAY_COME_FROM_OUTSIDE = ("call", "condition", "file")


def explain_cycle(graph: WaitGraph, fault: Fault) -> Finding:
    look = graph.look
    outside = min((each for each in fault.operations if each.kind == "outside"), key=lambda each: each.needs_only_one)
    others = [each for each in fault.operations if each is not outside]
    waiters, owing = outside.waiters, sorted(outside.awaited & fault.culprits) or others[0].waiters
    theirs = next((each for each in others if owing[0] in each.waiters), others[0])
    waiting = f"{look.name(waiters)} {_wait_in(look, outside, waiters)}"
    who, instead = look.name(owing), _wait_in(look, theirs, owing)
    if not fault.culprits:
        finding = Finding(f"{waiting}, while {who} {instead}. Nothing shows who should end the first wait")
        finding.remedy = _EITHER_SIDE
        finding.where = [each for rank in (waiters[0], owing[0]) for each in where(look, rank)]
        finding.next_step = f"%dist_stacks --ranks {waiters[0]},{owing[0]} --locals"
    elif graph.is_for_a_lock(outside):
        finding = Finding(f"{who} {instead}, and {look.verb(owing, 'holds', 'hold')} a lock: {waiting}")
        finding.remedy = "Release the lock before that call: the ranks that want the lock cannot come to it."
    else:
        owes = f"{who.capitalize()} {look.verb(owing, 'has', 'have')} not provided it"
        finding = Finding(f"{waiting}. {owes}, and {instead}")
        finding.remedy = f"Find why {who} did not write it before that call."
    finding.evidence = [stand_at(look, each.waiters) for each in fault.operations[: 2 * MOST_EXAMPLES]]
    finding.evidence += about_the_other_end(graph, outside)
    return finding


def _wait_in(look: Look, operation: Operation, ranks: list[int]) -> str:
    waits = f"{look.verb(ranks, 'waits', 'wait')} {'for' if operation.kind == 'outside' else 'in'}"
    return f"{waits} {describe_operation(look, operation)} ({locate(own_frame(look.stack_of(ranks[0])))})"


def about_the_other_end(graph: WaitGraph, operation: Operation) -> list[str]:
    """How it is known who should end a wait."""
    look = graph.look
    evidence, awaited = _where_it_is_written(graph, operation.waiters[0]), look.name(operation.awaited)
    if operation.needs_only_one:
        return evidence
    if len(operation.awaited) + len(operation.waiters) == len(graph.look.rank) and not _is_held(graph, operation):
        return [*evidence, f"only {awaited} {look.verb(operation.awaited, 'does', 'do')} not wait for it"]
    if graph.is_for_a_lock(operation):
        return [f"the kernel says that {awaited} {look.verb(operation.awaited, 'holds', 'hold')} the lock"]
    return [f"the keys like it that have been set point to {awaited}"]


def _is_held(graph: WaitGraph, operation: Operation) -> bool:
    """Of a lock. One that is only a file's existence is unknown to the kernel."""
    holder = graph.look.main_thread.get(min(operation.awaited))
    return graph.is_for_a_lock(operation) and bool(holder and holder.locks)


def _where_it_is_written(graph: WaitGraph, rank: int) -> list[str]:
    writer = graph.facts.outside[rank].get("writer")
    return [f"the file seems to be written at {short_place(writer['file'], writer['line'])}"] if writer else []


def explain_stall(graph: WaitGraph, fault: Fault) -> Finding:
    look, operation = graph.look, fault.operations[0]
    alike: dict[object, list[int]] = {}
    for rank in operation.waiters:
        alike.setdefault((graph.facts.outside[rank]["via"], own_frame(look.stack_of(rank))), []).append(rank)
    kinds = sorted(alike.values(), key=look.count)[:MOST_EXAMPLES]
    first = kinds[0]
    who = "all ranks" if look.count(first) == look.size > 1 else look.name(first)
    finding = Finding(f"no rank waits for a peer, and none does any work: {who} {activity(look, first)}")
    finding.evidence = [f"{look.name(ranks)} {activity(look, ranks)}" for ranks in kinds[1:]]
    finding.evidence.append(stand_at(look, first))
    finding.evidence += _where_it_is_written(graph, first[0])
    for helper in stuck_helpers(look, first[0])[:1]:
        finding.summary += f", while rank {first[0]}'s {helper_name(helper)} is at {locate(own_frame(helper.stack))}"
    if ended := sorted(look.rank.keys() - operation.waiters):
        finding.evidence.append(f"{look.name(ended)} {look.verb(ended, 'has', 'have')} exited")
    finding.remedy = _FOR_A_STALL.get(graph.facts.outside[first[0]]["via"], _WHO_ENDS_IT)
    finding.where = [each for ranks in kinds for each in where(look, ranks[0])]
    finding.next_step = "%dist_stacks --all-threads --children"
    return finding


def is_for_good(graph: WaitGraph, fault: Fault) -> bool:
    """Of a stall that has lasted. A job may rightly wait long for a server or a file, and a busy thread may end."""
    waits = (graph.facts.outside[rank] for rank in fault.operations[0].waiters)
    return all(wait["via"] not in _MAY_COME_FROM_OUTSIDE and wait["rested"] >= wait["seconds"] / 2 for wait in waits)


def local_phase(graph: WaitGraph) -> str:
    """Of a healthy job in which some ranks wait outside torch for one that works."""
    look = graph.look
    for operation in graph.operations:
        if operation.kind == "outside" and (workers := sorted(filter(graph.is_at_work, operation.awaited))):
            waiting = f"{look.name(operation.waiters)} {look.verb(operation.waiters, 'waits', 'wait')}"
            awaited, at = describe_operation(look, operation), locate(own_frame(look.stack_of(workers[0])))
            return f"{waiting} for {awaited}, and rank {workers[0]} is at work ({at})."
    return ""
