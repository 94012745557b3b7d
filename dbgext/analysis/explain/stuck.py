"""Faults in which every rank is in an operation, in the user's words: cycles, devices, the network, and the unclear."""

from dbgext.analysis.differences.alignment import call_site
from dbgext.analysis.endings.exceptions import raised_in_communication
from dbgext.analysis.explain.activity import activity, describe_operation
from dbgext.analysis.explain.findings import MOST_EXAMPLES, MOST_PLACES, RUN_UNDER_DBGEXT, TIMING, Finding
from dbgext.analysis.explain.out_of_step import tally
from dbgext.analysis.explain.outside import about_the_other_end
from dbgext.analysis.hangs.disagreements import calls_on_stacks
from dbgext.analysis.hangs.faults import Fault
from dbgext.analysis.hangs.graph import WaitGraph
from dbgext.analysis.hangs.operations import Operation
from dbgext.analysis.hangs.pipelines import find_shortfalls
from dbgext.analysis.hangs.waits import Wait
from dbgext.analysis.phases import locate, quote
from dbgext.protocol.places import Frame, own_frame
from dbgext.tables.look import Look
from dbgext.tables.rows import EntryRow

CHECK_DEVICES = "Check the device and the links of those ranks: dmesg for Xid errors, nvidia-smi, NCCL_DEBUG=WARN."
_CHECK_NETWORK = "look at the network: firewalls, and the interface in GLOO_ or NCCL_SOCKET_IFNAME."


def explain_deadlock(graph: WaitGraph, fault: Fault) -> Finding:
    look, evidence = graph.look, []
    sites: dict[int, Frame | None] = {}
    on_cycle = {rank for operation in fault.operations for rank in operation.awaited}
    on_cycle &= {rank for operation in fault.operations for rank in operation.waiters}
    for operation in fault.operations[: 2 * MOST_EXAMPLES]:
        waits = [wait for wait in operation.waits if wait.rank in on_cycle and not wait.is_queued]
        waiters, site = [wait.rank for wait in waits], _site(look, waits[0])
        sites.setdefault(waiters[0], site)
        at = f" at {quote(site)}" if site else ""
        evidence.append(
            f"{look.name(waiters)} {look.verb(waiters, 'is', 'are')} in {describe_operation(look, operation)}{at}"
        )
    evidence += map(tally, find_shortfalls(graph.facts, fault.operations)[:MOST_EXAMPLES])
    kinds = {operation.kind for operation in fault.operations}
    if kinds == {"transfer"}:
        how, remedy = (
            "in sends and receives",
            "Each recv needs its send, in the same order on both ranks. One is left out, or two are swapped.",
        )
    elif "transfer" in kinds:
        how = "across a transfer and a collective"
        remedy = (
            "The transfer and the collective must come in the same order on both ranks, and neither may be left out."
        )
    else:
        how, remedy = "in different groups", "Every rank must issue the same collectives of these groups, in one order."
    places = dict.fromkeys(locate(sites[rank]) for rank in sorted(sites)[:3] if sites[rank])
    at = f" ({', '.join(places)})" if places else ""
    summary = f"{look.name(fault.culprits)} wait for each other {how}{at}"
    if (majority := on_cycle - fault.culprits) and kinds == {"collective"} and len(fault.operations) == 2:
        summary = f"{look.name(fault.culprits)} and {look.name(majority)} wait for each other {how}{at}"
        summary += ". The larger side agrees on which comes next"
    return Finding(summary, evidence=evidence, remedy=remedy)


def _site(look: Look, wait: Wait) -> Frame | None:
    issued = call_site(look, wait.item) if isinstance(wait.item, EntryRow) else None
    return issued or own_frame(look.stack_of(wait.rank))


def explain_device(look: Look, fault: Fault) -> Finding:
    culprits, first = fault.culprits, fault.operations[0]
    evidence = [_progress_of(look, operation) for operation in fault.operations[: 2 * MOST_EXAMPLES]]
    if first.left_behind:
        is_, its = look.verb(culprits, "is", "are"), look.verb(culprits, "its", "their")
        summary = f"{look.name(culprits)} {is_} still in an operation that {its} peers have completed"
        on_host = "Check the network of those ranks, and what no recorder shows, such as the reduce op."
        remedy = CHECK_DEVICES if first.is_on_device else on_host
    else:
        device = look.verb(culprits, "the device of {} has", "the devices of {} have").format(look.name(culprits))
        summary = f"{device} not started {describe_operation(look, first)}, which the host issued and the peers wait in"
        remedy = f"A kernel that was launched before that line does not end, or the GPU has failed. {CHECK_DEVICES}"
    return Finding(summary, evidence=evidence, remedy=remedy, next_step="%dist_heatmap")


def _progress_of(look: Look, operation: Operation) -> str:
    name = describe_operation(look, operation)
    if operation.left_behind:
        return f"{name} is pending on {look.name(operation.waiters)} and complete on {look.name(operation.completed)}"
    started = [wait.rank for wait in operation.waits if not wait.is_queued]
    site = own_frame(operation.entry.stack)
    at = f", issued at {quote(site)}" if site else ""
    on_peers = f"has started on {look.name(started)} and " if started else ""
    return f"{name} {on_peers}is still queued on {look.name(operation.behind)}{at}"


def explain_transport(look: Look, fault: Fault) -> Finding:
    first = fault.operations[0]
    evidence = [f"{look.name(op.waiters)} in {describe_operation(look, op)}" for op in fault.operations[:MOST_EXAMPLES]]
    summary = f"nobody is missing from {describe_operation(look, first)}, yet it does not complete"
    remedy = f"The code agrees, so {_CHECK_NETWORK}"
    if first.is_on_device and not all(wait.entry.started for wait in first.waits):
        summary += ". A device or the network may be at fault"
        remedy = (
            f"No record shows whether each device has started it. {TIMING} would decide. Till then, {_CHECK_NETWORK}"
        )
    if first.kind == "collective" and first.entry.op == "all_to_all" and not first.entry.sends:
        remedy += " An all_to_all whose split sizes do not fit looks the same."
    return Finding(summary, evidence=evidence, remedy=remedy, next_step="%dist_stacks --native" if look.is_live else "")


def explain_unclear(graph: WaitGraph, fault: Fault) -> Finding:
    look, operation, suspects = graph.look, fault.operations[0], sorted(fault.suspects)
    if operation.kind == "unrecorded":
        return _unrecorded(graph, operation, suspects)
    waits = look.verb(operation.waiters, "waits", "wait")
    waiting = f"{look.name(operation.waiters)} {waits} in {describe_operation(look, operation)}"
    if operation.kind == "outside":
        polling = f"{look.name(operation.waiters)} {activity(look, operation.waiters)}"
        return Finding(
            f"{polling}, which {look.name(suspects)} may yet provide",
            evidence=[*why_unclear(look, suspects), *about_the_other_end(graph, operation)],
            remedy="Whether one of those is meant to provide it, and still gets on with that, would settle it.",
            next_step="%dist_stacks",
        )
    if not suspects:
        lacking = "roots" if operation.completed else "members of a group"
        return Finding(
            f"{waiting}, and nothing shows for whom",
            remedy=f"gloo's dumps do not hold the {lacking}, nor sends and receives. "
            "A run under `dbgext run` would settle it.",
        )
    needed = "An answer from" if look.is_live else "A current dump or the log of"
    is_seen = all(look.rank[rank].has_record and look.rank[rank].state == "running" for rank in suspects)
    return Finding(
        f"{waiting}, and {look.name(suspects)} may be the reason or may only be waiting too",
        evidence=why_unclear(look, suspects),
        remedy=f"{'The native stacks of' if is_seen else needed} {look.name(suspects)} would settle it.",
        next_step="%dist_stacks --native" if is_seen else "%dist_ranks",
    )


def _unrecorded(graph: WaitGraph, operation: Operation, suspects: list[int]) -> Finding:
    look, waiters = graph.look, operation.waiters
    summary = f"{look.name(waiters)} {activity(look, waiters)}, and no record shows for whom or what"
    if suspects:
        summary += f". {look.name(suspects).capitalize()} may be the reason"
    if look.rank[waiters[0]].attached:
        remedy = RUN_UNDER_DBGEXT
    elif not look.rank[waiters[0]].has_record:
        remedy = "Their recorders cannot be read. NCCL's RAS port, from NCCL 2.24, would settle it."
    elif graph.facts.uses_gpus:
        remedy = (
            "It may be a long kernel; or NCCL's set-up, a replayed graph or a direct call of NCCL, "
            "which no recorder has. NCCL_DEBUG=INFO shows the set-up."
        )
    else:
        remedy = "The FlightRecorder would settle it: do not set TORCH_FR_BUFFER_SIZE to 0."
    evidence = [*places_on_stacks(graph, waiters), *why_unclear(look, suspects)]
    return Finding(summary, evidence=evidence, remedy=remedy, next_step="%dist_stacks")


def places_on_stacks(graph: WaitGraph, ranks: list[int]) -> list[str]:
    calls = calls_on_stacks(graph.facts, [rank for rank in ranks[:MOST_PLACES] if graph.look.stack_of(rank)])
    lines = [f"{graph.look.name(alike)} in {call} at {place}" for (call, place), alike in calls.items()]
    return lines[: 2 * MOST_EXAMPLES]


def why_unclear(look: Look, suspects: list[int]) -> list[str]:
    alike: dict[str, list[int]] = {}
    for rank in suspects if look.crowd else suspects[:MOST_PLACES]:
        row = look.rank[rank]
        victim = ", which a peer's fault causes" if raised_in_communication(row.exception_stack, row.exception) else ""
        stale = "its dump may be older than the others', or lack what it waits for"
        alike.setdefault(stale if row.state == "dumped" else f"it {activity(look, [rank])}{victim}", []).append(rank)
    return [f"{look.name(ranks)}: {why}" for why, ranks in alike.items()][: 2 * MOST_EXAMPLES]
