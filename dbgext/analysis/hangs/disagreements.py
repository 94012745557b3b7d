"""Step 2: operations that can never match, because their ranks have asked for different things.

The smaller side is at fault, and a tie names both.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import pandas as pd

from dbgext.analysis import phases
from dbgext.analysis.differences import alignment
from dbgext.analysis.differences.call_sites import Drift, find_drift
from dbgext.analysis.hangs import pipelines
from dbgext.analysis.hangs.facts import Facts, Strength
from dbgext.analysis.hangs.operations import Operation
from dbgext.protocol.places import own_frame
from dbgext.tables.calls import elements
from dbgext.tables.look import Look
from dbgext.tables.rows import CreationRow, EntryRow, rows

_MOST_TRACED = 8  # Groups and links whose histories are compared.

Creators = dict[tuple[int, ...] | None, list[int]]  # Ranks by the members of the group that they made, if any.


class Misfit(NamedTuple):
    """Two ranks of an all_to_all that differ on the number of elements between them."""

    sender: int
    sent: int
    receiver: int
    expected: int


@dataclass(eq=False)
class Disagreement:
    about: Literal["call", "transfer", "backend", "splits", "creation", "counts", "sites", "stacks"]
    operations: list[Operation]
    culprits: set[int]
    suspects: set[int] = field(default_factory=set)
    is_proven: bool = True
    sides: list[alignment.Side] = field(default_factory=list)  # Of a call or a backend, the odd ones first.
    creators: Creators = field(default_factory=dict)
    entries: list[EntryRow] = field(default_factory=list)  # Of splits, or the two ends of a transfer.
    misfits: list[Misfit] = field(default_factory=list)
    shortfalls: list[pipelines.Shortfall] = field(default_factory=list)
    drift: Drift | None = None  # Of the first side against the last.


def find_disagreements(facts: Facts, operations: list[Operation]) -> list[Disagreement]:
    """Among operations that someone is held up by. Each has one explanation: the first that fits."""
    found: list[Disagreement] = []
    for finder in (_calls, _transfers, _splits, _backends, _creations, _counts, _sites, _stacks):
        disputed = {operation for each in found for operation in each.operations}
        found += finder(facts, [operation for operation in operations if operation not in disputed])
    return found


def _smaller(look: Look, sides: Iterable[Sequence[int]]) -> set[int]:
    *smaller, largest = sorted(sides, key=look.count)
    is_tie = look.count(smaller[-1]) == look.count(largest)
    return {rank for side in (*smaller, largest if is_tie else ()) for rank in side}


def _collectives(operations: list[Operation]) -> list[Operation]:
    return [operation for operation in operations if operation.kind == "collective"]


def _calls(facts: Facts, operations: list[Operation]) -> Iterator[Disagreement]:
    """In op, size, dtype or root, at one position of a group."""
    by_group = dict(iter(alignment.conflicts(facts.look).groupby("group"))) if operations else {}
    stuck: dict[str, list[Operation]] = {}
    for operation in sorted(_collectives(operations), key=lambda operation: operation.entry.seq):
        if operation.entry.group in by_group:
            stuck.setdefault(operation.entry.group, []).append(operation)
    for count, (group, own) in enumerate(stuck.items()):
        if (first := _first_divergence(by_group[group], own)) is not None:
            sides = alignment.sides(facts.look, by_group[group][by_group[group]["seq"] == first])
            culprits = {rank for side in sides if side.is_odd for rank in side.ranks}
            odd, other = sides[0].ranks[0], sides[-1].ranks[0]
            drift = find_drift(facts.look, group, odd, other, first) if count < _MOST_TRACED else None
            yield Disagreement("call", own, _tie_broken(facts, culprits, sides), sides=sides, drift=drift)


def _tie_broken(facts: Facts, culprits: set[int], sides: list[alignment.Side]) -> set[int]:
    """Where no side is the majority, one that is handling an exception is the one that has left the usual path."""
    handling = culprits & facts.own_errors.keys()
    return handling if handling and all(side.is_odd for side in sides) else culprits


def _first_divergence(conflicts: pd.DataFrame, stuck: list[Operation]) -> int | None:
    """The conflict that a stuck group comes from. One that the ranks got over in step does not count."""
    odd = {int(at["seq"].iloc[0]): frozenset(at.loc[at["odd"], "rank"]) for _, at in conflicts.groupby("seq")}
    first = next((operation.entry.seq for operation in stuck if operation.entry.seq in odd), None)
    if first is None:
        # Mismatched bytes can garble the next operation, which then nobody holds up and nobody completes.
        seq = stuck[0].entry.seq
        first = seq - 1 if seq - 1 in odd and not stuck[0].awaited else None
    if first is None:
        return None
    culprits = odd[first]
    while first - 1 in odd:
        first -= 1
    return int(min([first, *(seq for seq, ranks in odd.items() if ranks == culprits == odd[first])]))


def _transfers(facts: Facts, operations: list[Operation]) -> Iterator[Disagreement]:
    """In size or dtype, between a send and its receive. The end that is smaller may have completed."""
    met: dict[frozenset[int], Disagreement] = {}
    for operation in operations:
        if (other := operation.other_end) is None or operation.awaited or operation.strength == Strength.LOOSE:
            continue
        own = operation.entry
        if min(own.size, other.size) >= 0 and (own.size, own.dtype) != (other.size, other.dtype):
            ends = sorted((own, other), key=lambda entry: entry.op != "send")
            both = Disagreement("transfer", [], {own.rank, other.rank}, is_proven=False, entries=ends)
            met.setdefault(frozenset((own.id, other.id)), both).operations.append(operation)
    yield from met.values()


def _splits(facts: Facts, operations: list[Operation]) -> Iterator[Disagreement]:
    """In an all_to_all, on what goes from one rank to another. Without the splits, only their sums can tell."""
    look = facts.look
    exchanges = [op for op in _collectives(operations) if op.entry.op == "all_to_all" and op.strength > Strength.LOOSE]
    if not exchanges:
        return
    table = look.collectives[look.collectives["op"] == "all_to_all"]
    is_own = table["rank"].isin(look.ranks["like"])  # Not copied from others.
    by_position: dict[tuple[str, int], list[EntryRow]] = {}
    for entry in rows(table[is_own & table["seq"].isin({each.entry.seq for each in exchanges})], EntryRow):
        by_position.setdefault((entry.group, entry.seq), []).append(entry)
    for operation in exchanges:
        members = look.members_of(operation.entry.group)
        entries = by_position.get((operation.entry.group, operation.entry.seq), [])
        if misfits := _misfits(entries, members):
            yield Disagreement("splits", [operation], _common_to(misfits), entries=entries, misfits=misfits)
        elif len(entries) == len(members) and _is_unbalanced(entries):
            yield Disagreement("splits", [operation], set(), suspects=set(operation.waiters), entries=entries)


def _misfits(entries: list[EntryRow], members: tuple[int, ...]) -> list[Misfit]:
    seat = {rank: index for index, rank in enumerate(members)}
    known = [entry for entry in entries if len(entry.sends) == len(entry.receives) == len(members)]
    pairs = (
        Misfit(sender.rank, sender.sends[seat[receiver.rank]], receiver.rank, receiver.receives[seat[sender.rank]])
        for sender in known
        for receiver in known
    )
    return [pair for pair in pairs if pair.sent != pair.expected]


def _common_to(misfits: list[Misfit]) -> set[int]:
    """The ranks that have a part in every misfit, or else all that have a part in any."""
    counts = Counter(rank for misfit in misfits for rank in {misfit.sender, misfit.receiver})
    return {rank for rank, count in counts.items() if count == len(misfits)} or set(counts)


def _is_unbalanced(entries: list[EntryRow]) -> bool:
    return sum(elements(entry.input_sizes) - elements(entry.output_sizes) for entry in entries) != 0


def _backends(facts: Facts, operations: list[Operation]) -> Iterator[Disagreement]:
    """A group has a backend for each device. Tensors on different devices never meet."""
    needed = [operation for operation in _collectives(operations) if operation.strength > Strength.LOOSE]
    groups = facts.look.group
    on_device = {(groups[op.entry.group].name, op.waiters[0]): op for op in needed if op.is_on_device}
    for on_host in (operation for operation in needed if on_device and not operation.is_on_device):
        name = groups[on_host.entry.group].name
        twin = next((on_device[name, rank] for rank in on_host.missing if (name, rank) in on_device), None)
        if twin and twin.missing.issuperset(on_host.waiters) and all(_is_blocked(facts, op) for op in (on_host, twin)):
            culprits = _smaller(facts.look, [on_host.waiters, twin.waiters])
            both = sorted((on_host, twin), key=lambda op: facts.look.count(op.waiters))
            sides = [_side(facts, op, culprits) for op in both]
            yield Disagreement("backend", [on_host, twin], culprits, is_proven=False, sides=sides)


def _is_blocked(facts: Facts, operation: Operation) -> bool:
    """Whether the threads of its ranks can issue nothing more until it ends."""
    needs = (facts.need_of_stream(wait.rank) if wait.is_stream else wait.strength for wait in operation.waits)
    return all(need > Strength.LOOSE for need in needs)


def _side(facts: Facts, operation: Operation, culprits: set[int]) -> alignment.Side:
    ranks, entry = operation.waiters, operation.entry
    call, site = alignment.describe_call(entry), alignment.call_site(facts.look, entry)
    return alignment.Side(ranks, ranks, call, site, ranks[0] in culprits, "backend", entry)


def _creations(facts: Facts, operations: list[Operation]) -> Iterator[Disagreement]:
    """In their calls of new_group. Where making a group does not block, that shows at its first use."""
    look = facts.look
    for operation in operations if len(look.creations) else ():
        creators: Creators = {}
        if operation.kind == "creation":
            creators = _renumbered(look.creations, operation.creation.name, operation.creation.members, operation)
            creators = creators or _skipped(facts, operation, operations)
        elif operation.kind == "collective" and operation.entry.seq == 1 and operation.missing:
            group = look.group[operation.entry.group]
            creators = _renumbered(look.creations, group.name, look.members_of(group.group), operation)
        if creators:
            yield Disagreement("creation", [operation], _smaller(look, creators.values()), creators=creators)


def _renumbered(table: pd.DataFrame, name: str, members: tuple[int, ...], operation: Operation) -> Creators:
    """Groups are named by counting calls. If an awaited rank counts differently, where did that begin?"""
    theirs = rows(table[table["rank"].isin(operation.missing) & (table["name"] == name)], CreationRow)
    has_same = {row.rank for row in theirs if row.members == members}
    if not name.isdecimal() or all(row.rank in has_same for row in theirs):
        return {}
    by_name: dict[int, Creators] = {}
    for row in rows(table[table["name"].astype(str).str.isdecimal()], CreationRow):
        by_name.setdefault(int(row.name), {}).setdefault(row.members, []).append(row.rank)
    return next((sides for _, sides in sorted(by_name.items()) if len(sides) > 1), {})


def _skipped(facts: Facts, operation: Operation, operations: list[Operation]) -> Creators:
    """Those that made a group, and those that went on to a collective instead."""
    creation, table = operation.creation, facts.look.creations
    collectives = [op for op in _collectives(operations) if op.strength > Strength.LOOSE]
    # One that waits in a group without the creators may only be late, behind a fault there.
    is_mutual = any(
        operation.waiters[0] in op.missing and not operation.missing.isdisjoint(op.waiters) and _is_blocked(facts, op)
        for op in collectives
    )
    made = set(table.loc[table["name"] == creation.name, "rank"])
    # A rank that is no member holds the GIL while it takes part in a split, so it cannot tell of that itself.
    made |= {rank for rank in operation.missing if facts.look.rank[rank].state == "gil_held" and facts.uses_gpus}
    # A group with a number for its name is made by every rank.
    concerned = facts.look.rank.keys() if creation.name.isdecimal() else set(creation.needs)
    skipped = sorted({rank for op in collectives for rank in op.waiters} & concerned - made)
    return {creation.members: sorted(made), None: skipped} if skipped and is_mutual else {}


def _counts(facts: Facts, operations: list[Operation]) -> Iterator[Disagreement]:
    """In the number of sends and receives between two ranks."""
    found = pipelines.find_shortfalls(facts, operations)
    at_collectives = [each for each in found if each.instead.kind == "collective"]
    mutual = [each for each in found if each.instead.kind == "transfer"][: 2 * _MOST_TRACED]
    broken = [each for each in mutual if pipelines.broke_its_pattern(facts, each)]
    if shortfalls := at_collectives + broken:
        culprits = pipelines.out_of_line(facts, operations, at_collectives) | {each.entry.peer for each in broken}
        disputed = dict.fromkeys(op for each in shortfalls for op in (each.transfer, each.instead))
        yield Disagreement("counts", list(disputed), culprits, is_proven=False, shortfalls=shortfalls)


def _sites(facts: Facts, operations: list[Operation]) -> Iterator[Disagreement]:
    """In the number of calls that all fit: the waiters have made one more, and the others have passed their line."""
    look = facts.look
    lacking = [each for each in _collectives(operations) if each.missing and each.strength > Strength.LOOSE]
    for operation in sorted(lacking, key=lambda each: -each.age)[:_MOST_TRACED]:
        entry, missing = operation.entry, sorted(operation.missing)
        if operation.completed or any(look.rank[rank].state not in ("running", "dumped") for rank in missing):
            continue
        pairs = {(operation.waiters[0], missing[0]), (operation.waiters[-1], missing[-1])}
        drifts = (find_drift(look, entry.group, waiter, absent, entry.seq) for waiter, absent in sorted(pairs))
        shifts = list(itertools.takewhile(lambda drift: drift and drift.extra > 0, drifts))
        if len(shifts) == len(pairs):
            culprits = _smaller(look, [operation.waiters, missing])
            yield Disagreement("sites", [operation], culprits, is_proven=False, drift=shifts[0])


def _stacks(facts: Facts, operations: list[Operation]) -> Iterator[Disagreement]:
    """With no record at all, one rank in a collective of its own. In a barrier or a transfer it may be a bystander."""
    for operation in operations:
        if operation.kind != "unrecorded" or operation.missing or facts.uses_gpus or len(facts.look.groups):
            continue
        calls = calls_on_stacks(facts, operation.waiters)
        if len(calls) == 2:
            ((call, _), odd), ((usual, _), rest) = calls.items()
            is_bystander = "barrier" in call or any(word in call + usual for word in ("send", "recv"))
            if facts.look.count(odd) == 1 < facts.look.count(rest) and call != usual and not is_bystander:
                yield Disagreement("stacks", [operation], set(odd), is_proven=False)


def calls_on_stacks(facts: Facts, ranks: list[int]) -> dict[tuple[str, str], list[int]]:
    """Ranks by the call that they stand in and its place, the rarest first."""
    found: dict[tuple[str, str], list[int]] = {}
    for rank in ranks:
        stack = facts.look.stack_of(rank)
        call = phases.phase(stack) or phases.callee(stack) or "torch"
        found.setdefault((call, phases.locate(own_frame(stack))), []).append(rank)
    return dict(sorted(found.items(), key=lambda item: facts.look.count(item[1])))
