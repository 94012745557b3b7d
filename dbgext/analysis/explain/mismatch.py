"""A mismatch in the user's words: the odd call beside the majority's, and the remedy that fits its kind."""

from dbgext.analysis import phases
from dbgext.analysis.differences.alignment import Side, call_site, describe_call
from dbgext.analysis.differences.call_sites import Drift
from dbgext.analysis.explain import out_of_step, remedies
from dbgext.analysis.explain.activity import describe_creation, describe_operation
from dbgext.analysis.explain.findings import MOST_EXAMPLES, RUN_UNDER_DBGEXT, Finding
from dbgext.analysis.explain.remedies import Caller
from dbgext.analysis.explain.stuck import places_on_stacks
from dbgext.analysis.hangs.disagreements import Disagreement, calls_on_stacks
from dbgext.analysis.hangs.graph import WaitGraph
from dbgext.analysis.phases import locate, quote
from dbgext.protocol.messages.communication import SPLIT
from dbgext.protocol.messages.stacks import NATIVE_THREADS
from dbgext.protocol.places import own_frame
from dbgext.tables.calls import elements
from dbgext.tables.look import Look
from dbgext.tables.rows import ThreadRow, rows

_OWN_GROUP = "Two threads use one group, so their calls come in any order. Give that thread a group of its own."


def explain_mismatch(graph: WaitGraph, disagreement: Disagreement) -> Finding:
    if disagreement.about == "stacks":
        return _stacks(graph, disagreement)
    in_words = {
        "call": _call,
        "transfer": _transfer,
        "backend": _backend,
        "splits": _splits,
        "creation": _creation,
        "counts": out_of_step.explain_counts,
        "sites": _sites,
    }
    return in_words[disagreement.about](graph.look, disagreement)


def _call(look: Look, disagreement: Disagreement) -> Finding:
    odd, other, drift = disagreement.sides[0], disagreement.sides[-1], disagreement.drift
    callers = _caller(look, odd), _caller(look, other)
    at = f"#{odd.entry.seq} of group {look.group_label(odd.entry.group)}"
    story = "" if drift and drift.extra else _story(odd, other, *callers)  # Its present place is then innocent.
    finding = Finding(story or f"at {at}, {_calls(look, odd)} while {_calls(look, other)}")
    finding.remedy = remedies.for_calls(*callers, odd.aspect)
    finding.position = odd.entry.group, odd.entry.seq
    finding.evidence.append(f"first divergence: {at}, in {odd.aspect}")
    for side in disagreement.sides[:3] + disagreement.sides[3:][-1:]:
        completed, site = ", completed" * (not side.pending), f" at {quote(side.site)}" if side.site else ""
        finding.evidence.append(f"{look.name(side.ranks)}: {side.call}{completed}{site}")
    finding.evidence += out_of_step.parted(look, odd.ranks, callers[0].stack, other.ranks, callers[1].stack)
    if drift and (drift.extra or drift.sites != (odd.site, other.site)):
        finding.evidence += out_of_step.first_difference(look, drift, odd.ranks, other.ranks)
    if drift and drift.extra:
        finding.summary = f"{out_of_step.how_it_began(look, drift, odd.ranks, other.ranks)}. Now, {finding.summary}"
        finding.remedy = _for_drift(look, drift, odd.ranks, other.ranks)
    for side, thread in ((side, _side_thread(look, side)) for side in (odd, other)):
        if thread and not all(_side_thread(look, each) for each in (odd, other)):
            finding.summary += f". On rank {side.ranks[0]}, that call is from the thread {thread.thread}"
            finding.remedy = _OWN_GROUP
    if other.is_odd and disagreement.culprits.issuperset(odd.ranks + other.ranks):
        finding.summary += "; neither side is the majority"
    return finding


def _sites(look: Look, disagreement: Disagreement) -> Finding:
    finding, operation = out_of_step.explain_sites(look, disagreement), disagreement.operations[0]
    assert disagreement.drift
    finding.remedy = _for_drift(look, disagreement.drift, operation.waiters, sorted(operation.missing))
    return finding


def _for_drift(look: Look, drift: Drift, ours: list[int], theirs: list[int]) -> str:
    callers = Caller(look, ours, drift.ours.stack), Caller(look, theirs, drift.theirs.stack)
    maker, other = callers if drift.extra > 0 else callers[::-1]
    return remedies.for_paths(maker, other, tense="was") or "Every rank of the group must make that call, or none."


def _calls(look: Look, side: Side) -> str:
    at = f" ({locate(side.site)})" if side.site else ""
    return f"{look.name(side.ranks)} {look.verb(side.ranks, 'calls', 'call')} {side.call}{at}"


def _caller(look: Look, side: Side) -> Caller:
    stands_in_it = side.pending and not side.entry.on_device
    return Caller(look, side.ranks, side.entry.stack or (look.stack_of(side.ranks[0]) if stands_in_it else ()))


def _side_thread(look: Look, side: Side) -> ThreadRow | None:
    """The thread that made a call, if the job started it beside the one that trains. Autograd's only continues that."""
    threads, entry = look.threads, side.entry
    is_it = (threads["rank"] == look.rank[entry.rank].like) & (threads["thread_id"] == entry.thread_id)
    others = rows(threads[is_it & ~threads["main"] & ~threads["child"]], ThreadRow)
    return next((thread for thread in others if not thread.thread.startswith(NATIVE_THREADS)), None)


def _story(odd: Side, other: Side, odd_caller: Caller, other_caller: Caller) -> str:
    """A sentence in terms of the training loop, where the stacks allow one."""
    if odd_caller.phase == other_caller.phase:
        return ""
    return f"{_stands(odd, odd_caller, other_caller)} while {_stands(other, other_caller, odd_caller)}"


def _stands(side: Side, caller: Caller, other: Caller) -> str:
    at = f" ({locate(side.site)})" if side.site else ""
    look = caller.look
    if other.is_training and remedies.has_left_the_loop(caller, other) and caller.phase != phases.JOIN:
        has = look.verb(side.ranks, "has", "have")
        return f"{look.name(side.ranks)} {has} left the loop for {caller.phase or side.entry.op}{at}"
    return f"{caller.are()} in {caller.phase or side.entry.op}{at}"


def _transfer(look: Look, disagreement: Disagreement) -> Finding:
    ends = [
        (f"rank {entry.rank} calls {describe_call(entry)}", call_site(look, entry)) for entry in disagreement.entries
    ]
    return Finding(
        " while ".join(f"{call} ({locate(site)})" for call, site in ends),
        evidence=[f"{call} at {quote(site)}" for call, site in ends],
        remedy="A send and its receive need the same number of elements and the same dtype. Send the shape first.",
    )


def _backend(look: Look, disagreement: Disagreement) -> Finding:
    odd, other = disagreement.sides
    odd_call, other_call = (f"{_calls(look, side)} on {look.group[side.entry.group].backend}" for side in (odd, other))
    return Finding(
        f"in group {look.group_label(odd.entry.group)}, {odd_call} while {other_call}",
        evidence=[f"{look.name(side.ranks)}: {side.call} at {quote(side.site)}" for side in (odd, other)],
        remedy="The tensor's device picks the back end. Put it on the same kind of device on every rank.",
    )


def _splits(look: Look, disagreement: Disagreement) -> Finding:
    name = describe_operation(look, disagreement.operations[0])
    site = own_frame(disagreement.entries[0].stack)
    clauses = [
        f"rank {each.sender} sends {each.sent:,} elements to rank {each.receiver}, which expects {each.expected:,}"
        for each in disagreement.misfits[:MOST_EXAMPLES]
    ]
    if not clauses:
        sent = sum(elements(entry.input_sizes) for entry in disagreement.entries)
        expected = sum(elements(entry.output_sizes) for entry in disagreement.entries)
        clauses = [f"the ranks send {sent:,} elements in all and expect {expected:,}, and no record shows their splits"]
    return Finding(
        f"the splits of {name} do not fit: {clauses[0]}" + (f" ({locate(site)})" if site else ""),
        evidence=clauses[1:] + ([f"issued at {quote(site)}"] if site else []),
        remedy="Each rank's output splits must be its peers' input splits for it. Exchange the counts first.",
    )


def _creation(look: Look, disagreement: Disagreement) -> Finding:
    operation = disagreement.operations[0]
    name = operation.creation.name if operation.kind == "creation" else ""
    function = "split_group" if name.startswith(SPLIT) else "new_group"
    sides = sorted(disagreement.creators.items(), key=lambda side: look.count(side[1]))
    clauses, evidence = [], []
    for members, ranks in sides:
        frame = own_frame(look.stack_of(ranks[0]))
        did = f"skipped {function}" if members is None else f"called {describe_creation(name, members)}"
        clauses.append(f"{look.name(ranks)} {did}")
        evidence.append(f"{clauses[-1]}, and {look.verb(ranks, 'is', 'are')} at {quote(frame)}")
    frame = own_frame(look.stack_of(sides[0][1][0]))
    is_tie = look.count(sides[0][1]) == look.count(sides[-1][1])
    return Finding(
        f"{clauses[0]} (now at {locate(frame)}) while {clauses[-1]}"
        + ("; neither side is the majority" if is_tie else ""),
        evidence=evidence[:6],
        remedy=f"Every rank must call {function} for every group, in the same order, even for one that it is not in.",
    )


def _stacks(graph: WaitGraph, disagreement: Disagreement) -> Finding:
    waiters = disagreement.operations[0].waiters
    ((call, place), odd), ((usual, _), _) = calls_on_stacks(graph.facts, waiters).items()
    return Finding(
        f"rank {odd[0]} is in {call} ({place}) while all others are in {usual}",
        evidence=places_on_stacks(graph, waiters),
        remedy=RUN_UNDER_DBGEXT,
    )
