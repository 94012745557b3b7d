"""A mismatch in the user's words: the odd call beside the majority's, and the remedy that fits its kind."""

from dbgext.analysis import phases
from dbgext.analysis.differences.alignment import Side, call_site, describe_call
from dbgext.analysis.explain.activity import describe_creation, describe_operation
from dbgext.analysis.explain.findings import MOST_EXAMPLES, RUN_UNDER_DBGEXT, Finding, verb
from dbgext.analysis.explain.stuck import places_on_stacks
from dbgext.analysis.hangs.disagreements import Disagreement, calls_on_stacks
from dbgext.analysis.hangs.graph import WaitGraph
from dbgext.analysis.phases import locate, quote
from dbgext.protocol.messages.communication import SPLIT
from dbgext.protocol.places import Frame, Stack, own_frame
from dbgext.protocol.ranksets import name_ranks
from dbgext.tables.calls import elements
from dbgext.tables.look import Look
from dbgext.tables.rows import (
    EntryRow,
    rows,
)

_JOIN = (
    "The ranks have different numbers of batches. Give them the same number (drop_last=True), "
    "or wrap the loop in torch.distributed.algorithms.Join."
)
_BY_ASPECT = {
    "size": "Pad or cut the tensor to the same number of elements on every rank.",
    "dtype": "Cast the tensor to the same dtype on every rank.",
    "root": "Pass the same global rank as src or dst on every rank.",
    "op": "Make every rank of the group take the same branch here.",
}


def explain_mismatch(graph: WaitGraph, disagreement: Disagreement) -> Finding:
    if disagreement.about == "stacks":
        return _stacks(graph, disagreement)
    in_words = {"call": _call, "transfer": _transfer, "backend": _backend, "splits": _splits, "creation": _creation}
    return in_words[disagreement.about](graph.look, disagreement)


def _call(look: Look, disagreement: Disagreement) -> Finding:
    odd, other = disagreement.sides[0], disagreement.sides[-1]
    entry = odd.entry
    at = f"#{entry.seq} of group {look.group_label(entry.group)}"
    story, remedy = _story(look, odd, other)
    summary = story or f"at {at}, {_calls(odd)} while {_calls(other)}"
    if other.is_odd:
        summary += "; neither side is the majority"
    evidence = [f"first divergence: {at}, in {odd.aspect}"]
    for side in disagreement.sides[:3] + disagreement.sides[3:][-1:]:
        completed = ", completed" if not side.pending else ""
        evidence.append(
            f"{name_ranks(side.ranks)}: {side.call}{completed}" + (f" at {quote(side.site)}" if side.site else "")
        )
    evidence += _earlier_drift(look, odd, other)
    return Finding(summary, evidence=evidence, remedy=remedy, position=(entry.group, entry.seq))


def _calls(side: Side) -> str:
    at = f" ({locate(side.site)})" if side.site else ""
    return f"{name_ranks(side.ranks)} {verb(side.ranks, 'calls', 'call')} {side.call}{at}"


def _stack(look: Look, side: Side) -> Stack:
    return side.entry.stack or (look.stack_of(side.ranks[0]) if side.pending and not side.entry.on_device else ())


def _times_called_before(look: Look, side: Side, site: Frame | None) -> int:
    entries = look.entries
    earlier = entries[(entries["rank"] == side.ranks[0]) & (entries.index < side.entry.id)]
    return sum(own_frame(stack) == site for stack in earlier["stack"]) if site else -1


def _story(look: Look, odd: Side, other: Side) -> tuple[str, str]:
    """A sentence in terms of the training loop where the stacks allow one, and the remedy."""
    odd_phase, other_phase = phases.phase(_stack(look, odd)), phases.phase(_stack(look, other))
    who, is_, has = name_ranks(odd.ranks), verb(odd.ranks, "is", "are"), verb(odd.ranks, "has", "have")
    others = name_ranks(other.ranks)
    here = f"{who} {is_} in {odd_phase or odd.entry.op} ({locate(odd.site)})"
    there = f"{others} {verb(other.ranks, 'is', 'are')} in {other_phase or other.entry.op} ({locate(other.site)})"
    odd_before, other_before = (_times_called_before(look, side, side.site) for side in (odd, other))

    if phases.DDP_CONSTRUCTOR in (odd_phase, other_phase):
        story = f"{here} while {there}" if odd_phase != other_phase else ""
        return (
            story,
            "Build the same model on every rank: DDP needs the same parameters and buffers, in the same order.",
        )
    is_training = (
        (odd_phase or "").endswith(("backward", "forward")),
        (other_phase or "").endswith(("backward", "forward")),
    )
    if is_training[0] and odd_before > 0 and other_before == 0 and not other_phase:
        left = f"{others} {verb(other.ranks, 'has', 'have')} left the loop for {other.entry.op} ({locate(other.site)})"
        return f"{here} while {left}", _JOIN
    # A guarded line can make several calls, of which the first happen to fit the others'.
    is_odd_line = odd_before == 0 or _times_called_before(look, other, odd.site) == 0
    if is_training[1] and other_before > 0 and is_odd_line and not odd_phase:
        remedy = f"If that call is behind a rank guard, move it out. If it follows the loop: t{_JOIN[1:]}"
        return f"{who} {has} turned to {odd.entry.op} ({locate(odd.site)}) while {there}", remedy
    if any(is_training):
        if phases.uses_fsdp(_stack(look, odd) + _stack(look, other)):
            remedy = "FSDP communicates for each module: every rank must run the same modules, forward and backward."
        else:
            remedy = (
                "Every rank must run forward and backward at each step, so skip a batch on all ranks or on none. "
                "If some ranks leave parameters unused, pass find_unused_parameters=True to DDP."
            )
        return f"{here} while {there}" if odd_phase != other_phase else "", remedy
    if odd.site != other.site and odd_before == 0 and other_before > 0:
        return "", "Only some ranks make this call. Move it out of the rank guard, so that all of the group make it."
    if odd.site != other.site and odd_before > 0:
        return (
            "",
            "The ranks are out of step: one skipped or added a collective, by a branch, a `continue` or an `except`.",
        )
    return "", _BY_ASPECT[odd.aspect]


def _earlier_drift(look: Look, odd: Side, other: Side) -> list[str]:
    """Calls from different lines are legal, but before a mismatch they hint at where the ranks fell out of step."""
    entries = look.collectives
    before = entries[(entries["group"] == odd.entry.group) & (entries["seq"] < odd.entry.seq)]
    odd_sites, other_sites = (
        {entry.seq: own_frame(entry.stack) for entry in rows(before[before["rank"] == side.ranks[0]], EntryRow)}
        for side in (odd, other)
    )
    seq = odd.entry.seq
    while (mine := odd_sites.get(seq - 1)) and (theirs := other_sites.get(seq - 1)) and mine != theirs:
        seq -= 1
    if seq == odd.entry.seq:
        return []
    lines = f"{locate(odd_sites[seq])} and {locate(other_sites[seq])}"
    return [f"their calls have come from different lines since #{seq}: {lines}"]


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
    odd_call, other_call = (f"{_calls(side)} on {look.group[side.entry.group].backend}" for side in (odd, other))
    return Finding(
        f"in group {look.group_label(odd.entry.group)}, {odd_call} while {other_call}",
        evidence=[f"{name_ranks(side.ranks)}: {side.call} at {quote(side.site)}" for side in (odd, other)],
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
    sides = sorted(disagreement.creators.items(), key=lambda side: len(side[1]))
    clauses, evidence = [], []
    for members, ranks in sides:
        frame = own_frame(look.stack_of(ranks[0]))
        did = f"skipped {function}" if members is None else f"called {describe_creation(name, members)}"
        clauses.append(f"{name_ranks(ranks)} {did}")
        evidence.append(f"{clauses[-1]}, and {verb(ranks, 'is', 'are')} at {quote(frame)}")
    frame = own_frame(look.stack_of(sides[0][1][0]))
    is_tie = len(sides[0][1]) == len(sides[-1][1])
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
