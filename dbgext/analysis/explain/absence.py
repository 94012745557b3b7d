"""A rank that the others wait for, in the user's words."""

from dbgext.analysis import phases
from dbgext.analysis.differences.alignment import describe_call
from dbgext.analysis.explain.activity import activity, describe_operation
from dbgext.analysis.explain.errors import FIX_THE_EXCEPTION
from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding, helper_name
from dbgext.analysis.explain.outside import about_the_other_end
from dbgext.analysis.hangs.faults import Fault
from dbgext.analysis.hangs.graph import WaitGraph
from dbgext.analysis.hangs.helpers import stuck_helpers
from dbgext.analysis.hangs.waits import is_polling
from dbgext.analysis.phases import locate, quote
from dbgext.protocol.places import own_frame
from dbgext.protocol.text import duration
from dbgext.tables.look import Look
from dbgext.tables.rows import EntryRow, rows

REMEDIES = {
    "startup": "Every rank must reach init_process_group. Find what keeps that rank from it.",
    "gil_held": "Give the native call a timeout, or have it release the GIL.",
    "stopped": "Resume it with `kill -CONT`, and find what stopped it: a debugger, a terminal, or the scheduler.",
    "exited": "That rank's log and its host's `dmesg` would show why it ended.",
    "unreachable": "Check that rank's host and its log: it may have died, frozen, or lost the network.",
    "device": "Its GPU runs something that does not end: a kernel, or a collective that no recorder shows.",
    "absent": "Find why that call does not return. If it is meant to take this long, raise the group's timeout.",
}
_STOP_TOGETHER = (
    "All ranks must run the same collectives to the end. Agree on when to stop, with an all_reduce or Join."
)


def _who_waits(graph: WaitGraph, culprits: list[int]) -> str:
    look = graph.look
    doing = activity(look, culprits)
    behind = graph.ranks_behind(set(culprits))
    if not behind:
        return f"{look.name(culprits)} wait for each other, and {doing}"
    is_everyone = len(behind) + len(culprits) == len(look.rank) and look.count(behind) > 1
    waiting = "all other ranks wait" if is_everyone else f"{look.name(behind)} {look.verb(behind, 'waits', 'wait')}"
    return f"{waiting} for {look.name(culprits)}, which {doing}"


def explain_absence(graph: WaitGraph, fault: Fault) -> Finding:
    look, culprits = graph.look, sorted(fault.culprits)
    first, row = culprits[0], look.rank[culprits[0]]
    finding = Finding(_who_waits(graph, culprits))
    finding.remedy = REMEDIES.get(fault.cause or "", "")
    for rank in culprits[:MOST_EXAMPLES]:
        operation = max(graph.waiting_for([rank]), key=lambda op: (op.strength, look.count(op.waiters)))
        lacks = f"has not matched rank {operation.waiters[0]}'s" if operation.kind == "transfer" else "has not come to"
        if operation.kind == "outside":
            waiters = f"{look.name(operation.waiters)} {activity(look, operation.waiters)}"
            finding.evidence += [waiters, *about_the_other_end(graph, operation)]
        else:
            finding.evidence.append(f"rank {rank} {lacks} {describe_operation(look, operation)}")
    finding.evidence += _where_others_stand(graph, fault)
    if frame := own_frame(look.stack_of(first)):
        during = f" in {phase}," if (phase := phases.phase(look.stack_of(first))) else ""
        finding.evidence.append(
            f"rank {first} {'raised' if row.exception and row.state != 'running' else 'is'}{during} at {quote(frame)}"
        )
    elif row.place and row.state in ("gil_held", "stopped"):
        ago = duration(row.silent)
        finding.evidence.append(f"its last heartbeat, {ago} ago, was at {locate(row.place)}. It may have gone on since")
    elif last := _last_call(look, first):
        site = own_frame(last.stack)
        finding.evidence.append(f"its last call was {describe_call(last)}" + (f" at {quote(site)}" if site else ""))
    if row.state == "missing" and not look.is_live and not look.groups["members_known"].any():
        finding.evidence.append(f"this takes the job to have {len(look.rank)} ranks: gloo's dumps do not say")
    finding.evidence += _satisfied_receive(graph, first)
    helpers = stuck_helpers(look, first)
    for helper in helpers[:MOST_EXAMPLES]:
        finding.evidence.append(f"its {helper_name(helper)} is at {quote(own_frame(helper.stack))}")
    if helpers:
        kind = "child process" if helpers[0].child else "thread"
        finding.summary += f", while its {kind} is at {locate(own_frame(helpers[0].stack))}"
        finding.next_step = f"%dist_stacks --ranks {first} {'--children' if helpers[0].child else '--all-threads'}"
    if row.exception or (first in look.errors and not look.errors[first].is_caught):
        finding.remedy = FIX_THE_EXCEPTION
    elif _satisfied_receive(graph, first):
        finding.remedy = (
            "On gloo, is_completed() of a transfer stays false until wait() is called. Call wait() instead."
        )
    elif row.state == "exited" and row.exit_status == 0:
        finding.remedy = _STOP_TOGETHER
    elif phases.phase(look.stack_of(first)) == phases.DATA_LOADER and fault.cause == "absent":
        finding.remedy = "Find why no batch comes. With workers, DataLoader(timeout=…) turns such a hang into an error."
    elif row.state == "missing" and fault.cause == "startup":
        finding.remedy = "No process with that RANK is known. Check that it was started, and WORLD_SIZE."
    elif row.state == "dumped":
        finding.remedy = "Read that rank's log. Under `dbgext run`, its stack would show what it did instead."
    if row.state in ("gil_held", "stopped"):
        finding.next_step = f"%dist_stacks --ranks {first}" + (" --native" if row.state == "gil_held" else "")
    elif row.state not in ("running", "paused"):
        finding.next_step = "%dist_ranks" if look.is_live else "%dist_heatmap"
    return finding


def _where_others_stand(graph: WaitGraph, fault: Fault) -> list[str]:
    """A host that waits for its stream stands on a line that has nothing to do with the fault."""
    operation = fault.operations[0]
    if not operation.is_on_device and operation.kind != "unrecorded":
        return []
    look, rank = graph.look, operation.waiters[0]
    issued = own_frame(operation.entry.stack) if operation.is_on_device else None
    stands = own_frame(look.stack_of(rank))
    clauses = [f"issued it at {locate(issued)}"] if issued else []
    clauses += [f"is now at {quote(stands)}"] if stands and (not issued or stands[:3] != issued[:3]) else []
    return [f"rank {rank} {', and '.join(clauses)}"] if clauses else []


def _satisfied_receive(graph: WaitGraph, rank: int) -> list[str]:
    """Of a rank that polls a handle and waits for nobody."""
    look, row = graph.look, graph.look.rank[rank]
    if not is_polling(row) or graph.waits.get(rank):
        return []
    own = look.entries[(look.entries["rank"] == rank) & look.entries["is_transfer"] & ~look.entries["done"]]
    polled = rows(own[~own["on_device"]].head(1), EntryRow)
    return [f"it polls its {describe_call(entry)}, though that rank has done its part" for entry in polled]


def _last_call(look: Look, rank: int) -> EntryRow | None:
    return next(iter(rows(look.entries[look.entries["rank"] == rank].tail(1), EntryRow)), None)
