"""A fault in the user's words."""

import math

from dbgext.analysis import phases
from dbgext.analysis.differences.alignment import call_site, describe_call
from dbgext.analysis.endings.exceptions import raised_in_communication
from dbgext.analysis.explain.findings import Finding, stuck_helpers, verb, where
from dbgext.analysis.explain.mismatch import explain_mismatch
from dbgext.analysis.hangs.faults import Fault
from dbgext.analysis.hangs.wait_graph import Operation, WaitGraph
from dbgext.analysis.phases import locate, quote
from dbgext.protocol.places import Frame, own_frame
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.text import duration, one_line
from dbgext.tables.look import Look
from dbgext.tables.rows import EntryRow, rows

_MOST_PLACES = 256
_MOST_EXAMPLES = 4


def describe_operation(look: Look, operation: Operation) -> str:
    if operation.kind == "init":
        return "init_process_group"
    if operation.kind == "creation":
        return f"new_group([{format_ranks(operation.creation.members, most=4)}])"
    item = operation.entry
    if operation.kind == "transfer":
        return f"{describe_call(item)} in group {look.group_name(item.group)}"
    ops = "/".join(dict.fromkeys(wait.entry.op for wait in operation.waits)).replace("?", "collective")
    return f"{ops} #{item.seq} in group {look.group_label(item.group)}"


def explain(graph: WaitGraph, fault: Fault) -> Finding:
    look, culprits = graph.look, sorted(fault.culprits)
    if fault.cause == "mismatch":
        finding = explain_mismatch(look, fault)
    elif fault.cause is None:
        finding = _unexplained(look, fault)
    elif fault.cause == "deadlock":
        finding = _deadlock(look, fault)
    elif fault.cause == "device":
        finding = _device(look, fault)
    elif not culprits:
        finding = _transport(look, fault)
    else:
        finding = _absence(graph, fault)
    finding.cause, finding.culprits = fault.cause, culprits
    finding.where = [
        each for rank in culprits[:_MOST_PLACES] for each in where(look, rank, _pending_site(graph, fault, rank))
    ]
    collectives = [operation.entry for operation in fault.operations if operation.kind == "collective"]
    finding.position = finding.position or ((collectives[0].group, collectives[0].seq) if collectives else None)
    if not finding.next_step:
        is_debuggable = culprits and look.rank[culprits[0]].state in ("running", "paused")
        finding.next_step = f"%dist_pdb --rank {culprits[0]}" if is_debuggable else "%dist_collectives"
    return finding


def _pending_site(graph: WaitGraph, fault: Fault, rank: int) -> Frame | None:
    """Where a dump shows a rank to be. One with nothing pending is somewhere after its last call, so nowhere known."""
    entries = [wait.entry for wait in graph.waits.by_rank.get(rank, []) if wait.kind in ("collective", "transfer")]
    entries += [side.entry for side in fault.sides if rank in side.ranks]
    return own_frame(entries[0].stack) if entries and fault.cause in ("mismatch", "deadlock", "device") else None


def activity(look: Look, ranks: list[int]) -> str:
    """What ranks do instead of communicating: `is blocked in queue.get (train.py:19)`."""
    row, stack, is_ = look.rank[ranks[0]], look.stack_of(ranks[0]), verb(ranks, "is", "are")
    frame = own_frame(stack) or row.place
    at = f" ({locate(frame)})" if frame else ""
    if row.exception:
        ending = f"{is_} held for a post-mortem" if row.paused else "exited"
        return f"raised {one_line(row.exception, 160)}{at} and {ending}"
    if row.paused:
        return f"{is_} paused {'at a breakpoint' if row.paused == 'breakpoint' else 'in a console'}{at}"
    if row.state == "exited":
        status = row.exit_status
        how = (
            "" if not isinstance(status, int) else f" with status {status}" if status >= 0 else f" on signal {-status}"
        )
        return f"{verb(ranks, 'has', 'have')} exited{how}"
    by_state = {
        "exiting": f"{is_} exiting{at}",
        "stopped": f"{is_} stopped by a signal{at}",
        "gil_held": f"{verb(ranks, 'holds', 'hold')} the GIL in native code{at}",
        "unreachable": f"{verb(ranks, 'does', 'do')} not answer",
        "moving": f"still {verb(ranks, 'communicates', 'communicate')}, and gave no detail",
        "not_asked": f"{verb(ranks, 'was', 'were')} not asked",
        "missing": f"{verb(ranks, 'has', 'have')} not registered" if look.is_live else "left no readable dump",
        "dumped": "stopped issuing work",
    }
    if row.state in by_state:
        return by_state[row.state]
    thread = look.main_thread.get(ranks[0])
    inside = (
        phases.phase(phases.below_own_frame(stack))
        or phases.callee(stack)
        or (frame and frame.code and f"`{one_line(frame.code, 60)}`")
    )
    state = "blocked" if thread and thread.kernel_wait else "busy"
    return f"{is_} {state} {f'in {inside}' if inside else 'elsewhere'}{at}"


_REMEDIES = {
    "startup": "Every rank must reach init_process_group. Move the work that only some ranks do to after it.",
    "gil_held": "Give the native call a timeout, or have it release the GIL.",
    "stopped": "Resume it with `kill -CONT`, and find what stopped it: a debugger, a terminal, or the scheduler.",
    "exited": "All ranks must run the same collectives to the end. Agree on when to stop, with an all_reduce or Join.",
    "unreachable": "Check that rank's host and its log: it may have died, frozen, or lost the network.",
    "absent": "Find why that call does not return. If it is meant to take this long, raise the group's timeout.",
}


def _who_waits(graph: WaitGraph, culprits: list[int]) -> str:
    doing = activity(graph.look, culprits)
    behind = {node for node in graph.reach(culprits, backwards=True) if isinstance(node, int)} - set(culprits)
    if not behind:
        return f"{name_ranks(culprits)} wait for each other, and {doing}"
    is_everyone = len(behind) + len(culprits) == len(graph.look.rank) and len(behind) > 1
    waiting = "all other ranks wait" if is_everyone else f"{name_ranks(behind)} {verb(behind, 'waits', 'wait')}"
    return f"{waiting} for {name_ranks(culprits)}, which {doing}"


def _absence(graph: WaitGraph, fault: Fault) -> Finding:
    look, culprits = graph.look, sorted(fault.culprits)
    first, row = culprits[0], look.rank[culprits[0]]
    finding = Finding(_who_waits(graph, culprits))
    finding.remedy = _REMEDIES.get(fault.cause or "", "")
    for rank in culprits[:_MOST_EXAMPLES]:
        operation = max(graph.waiting_for([rank]), key=lambda op: (op.strength, len(op.waiters)))
        lacks = f"has not matched rank {operation.waiters[0]}'s" if operation.kind == "transfer" else "has not come to"
        finding.evidence.append(f"rank {rank} {lacks} {describe_operation(look, operation)}")
    if frame := own_frame(look.stack_of(first)):
        during = f" in {phase}," if (phase := phases.phase(look.stack_of(first))) else ""
        finding.evidence.append(f"rank {first} {'raised' if row.exception else 'is'}{during} at {quote(frame)}")
    elif last := _last_call(look, first):
        site = own_frame(last.stack)
        finding.evidence.append(f"its last call was {describe_call(last)}" + (f" at {quote(site)}" if site else ""))
    if row.state == "missing" and not look.is_live and not look.groups["members_known"].any():
        finding.evidence.append(f"this takes the job to have {len(look.rank)} ranks: gloo's dumps do not say")
    helpers = stuck_helpers(look, first)
    for helper in helpers[:_MOST_EXAMPLES]:
        who = f"child process {helper.pid}" if helper.child else f"thread {helper.thread}"
        finding.evidence.append(f"its {who} is at {quote(own_frame(helper.stack))}")
    if helpers:
        kind = "child process" if helpers[0].child else "thread"
        finding.summary += f", while its {kind} is at {locate(own_frame(helpers[0].stack))}"
        finding.next_step = f"%dist_stacks --ranks {first} {'--children' if helpers[0].child else '--all-threads'}"
    if row.exception:
        finding.remedy = "Fix the exception: the other ranks only wait for the rank that raised it."
    elif phases.phase(look.stack_of(first)) == phases.DATA_LOADER and fault.cause == "absent":
        finding.remedy = "Find the sample that does not load. DataLoader(timeout=…) turns such a hang into an error."
    elif row.state == "missing" and fault.cause == "startup":
        finding.remedy = "No process with that RANK is known. Check that it was started, and WORLD_SIZE."
    elif row.state == "dumped":
        finding.remedy = "Read that rank's log. Under `dbgext run`, its stack would show what it did instead."
    if row.state in ("gil_held", "stopped"):
        finding.next_step = f"%dist_stacks --ranks {first}" + (" --native" if row.state == "gil_held" else "")
    elif row.state not in ("running", "paused"):
        finding.next_step = "%dist_ranks" if look.is_live else "%dist_heatmap"
    return finding


def _last_call(look: Look, rank: int) -> EntryRow | None:
    return next(iter(rows(look.entries[look.entries["rank"] == rank].tail(1), EntryRow)), None)


def _deadlock(look: Look, fault: Fault) -> Finding:
    kinds = {operation.kind for operation in fault.operations}
    evidence = []
    for operation in fault.operations[: 2 * _MOST_EXAMPLES]:
        wait = next(wait for wait in operation.waits if wait.rank in fault.culprits)
        site = own_frame(look.stack_of(wait.rank)) or (
            call_site(look, wait.item) if isinstance(wait.item, EntryRow) else None
        )
        waiters = [rank for rank in operation.waiters if rank in fault.culprits]
        where_text = f" at {quote(site)}" if site else ""
        evidence.append(
            f"{name_ranks(waiters)} {verb(waiters, 'is', 'are')} in {describe_operation(look, operation)}{where_text}"
        )
    if kinds == {"transfer"}:
        how, remedy = "in sends and receives", "Pair each recv with a send in the same order, or use batch_isend_irecv."
    elif "transfer" in kinds:
        how, remedy = (
            "across a transfer and a collective",
            "One side skips or adds a send or recv before the collective.",
        )
    else:
        how, remedy = "in different groups", "Issue the collectives of these groups in the same order on every rank."
    places = dict.fromkeys(
        locate(frame) for rank in sorted(fault.culprits)[:3] if (frame := own_frame(look.stack_of(rank)))
    )
    at = f" ({', '.join(places)})" if places else ""
    return Finding(f"{name_ranks(fault.culprits)} wait for each other {how}{at}", evidence=evidence, remedy=remedy)


def _device(look: Look, fault: Fault) -> Finding:
    evidence = [
        f"{describe_operation(look, operation)} is pending on {name_ranks(operation.waiters)} "
        f"and complete on {name_ranks(operation.completed)}"
        for operation in fault.operations[: 2 * _MOST_EXAMPLES]
    ]
    summary = (
        f"{name_ranks(fault.culprits)} {verb(fault.culprits, 'is', 'are')} still in an operation "
        f"that {verb(fault.culprits, 'its', 'their')} peers have completed"
    )
    remedy = "Check the device and the links of those ranks: dmesg for Xid errors, nvidia-smi, NCCL_DEBUG=WARN."
    if fault.operations[0].entry.backend == "gloo":
        remedy = "Check the network of those ranks, and what no recorder shows, such as the reduce op."
    return Finding(summary, evidence=evidence, remedy=remedy, next_step="%dist_heatmap")


def _transport(look: Look, fault: Fault) -> Finding:
    first = fault.operations[0]
    evidence = [
        f"{name_ranks(op.waiters)} in {describe_operation(look, op)}" for op in fault.operations[:_MOST_EXAMPLES]
    ]
    remedy = "The code agrees, so look at the network: firewalls, and the interface in GLOO_ or NCCL_SOCKET_IFNAME."
    if first.kind == "collective" and first.entry.op == "all_to_all":
        remedy += " An all_to_all whose split sizes do not fit looks the same."
    summary = f"nobody is missing from {describe_operation(look, first)}, yet it does not complete"
    return Finding(summary, evidence=evidence, remedy=remedy, next_step="%dist_stacks --native" if look.is_live else "")


def _unexplained(look: Look, fault: Fault) -> Finding:
    suspects = sorted(fault.suspects)
    if not fault.operations:
        return Finding(
            f"{name_ranks(suspects)} {activity(look, suspects)}, waiting for something that is not on record",
            remedy="The FlightRecorder would settle it: do not set TORCH_FR_BUFFER_SIZE to 0. "
            "A device group's first collective is recorded only once all its ranks have come.",
            next_step="%dist_stacks",
        )
    operation = fault.operations[0]
    waits = verb(operation.waiters, "waits", "wait")
    waiting = f"{name_ranks(operation.waiters)} {waits} in {describe_operation(look, operation)}"
    if not suspects:
        lacking = "roots" if operation.completed else "members of a group"
        return Finding(
            f"{waiting}, and nothing shows for whom",
            remedy=f"gloo's dumps do not hold the {lacking}, nor sends and receives. "
            "A run under `dbgext run` would settle it.",
        )
    needed = "An answer from" if look.is_live else "A current dump or the log of"
    alike: dict[str, list[int]] = {}
    for rank in suspects[:_MOST_PLACES]:
        alike.setdefault(_why_unclear(look, rank), []).append(rank)
    return Finding(
        f"{waiting}, and {name_ranks(suspects)} may be the reason or may only be waiting too",
        evidence=[f"{name_ranks(ranks)}: {why}" for why, ranks in alike.items()][: 2 * _MOST_EXAMPLES],
        remedy=f"{needed} {name_ranks(suspects)} would settle it.",
        next_step="%dist_ranks",
    )


def _why_unclear(look: Look, rank: int) -> str:
    row = look.rank[rank]
    if row.state == "dumped":
        return "its dump may be older than the others', or lack what it waits for"
    victim = ", which a peer's fault causes" if raised_in_communication(row.exception_stack, row.exception) else ""
    return f"it {activity(look, [rank])}{victim}"


def outlook(graph: WaitGraph, faults: list[Fault]) -> str:
    """Whether the job can recover by itself, and when the first timeout strikes."""
    look = graph.look
    if not look.is_live:
        return ""
    left = [wait.timeout - (look.rank[wait.rank].time - wait.since) for op in graph.operations for wait in op.waits]
    soonest = min((seconds for seconds in left if not math.isnan(seconds)), default=math.nan)
    timeout = (
        "" if math.isnan(soonest) else f"times out in {duration(soonest)}" if soonest > 0 else "is past its timeout"
    )
    culprits = {rank for fault in faults for rank in fault.culprits}
    is_final = any(
        fault.cause in ("mismatch", "deadlock", "exited") or (fault.is_proven and fault.cause != "paused")
        for fault in faults
    )
    if is_final:
        return "The job cannot recover by itself" + (f": it {timeout}." if timeout else ".")
    moves = f"{name_ranks(culprits)} {verb(culprits, 'moves', 'move')} on" if culprits else "the wait ends"
    return f"The job recovers if {moves}" + (f"; otherwise it {timeout}." if timeout else ".")
