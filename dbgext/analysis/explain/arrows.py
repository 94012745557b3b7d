"""The wait graph small enough to read: alike ranks share a box, and alike operations an arrow."""

from collections.abc import Collection
from dataclasses import dataclass

from dbgext.analysis.explain.activity import describe_operation
from dbgext.analysis.hangs.facts import Strength
from dbgext.analysis.hangs.graph import WaitGraph
from dbgext.analysis.hangs.operations import Operation
from dbgext.protocol.ranksets import SortedRanks
from dbgext.tables.look import Look

_MOST_ARROWS = 10
_MOST_KEPT_APART = 4  # Culprits that share no arrow.
_Drawn = dict[Operation, tuple[list[int], set[int], int]]  # Waiters, awaited ranks and depth.


@dataclass(frozen=True)
class Arrow:
    waiters: SortedRanks
    awaited: SortedRanks  # Empty if the operation lacks nobody.
    label: str
    depth: int  # How many waits lie between the awaited ranks and a culprit.


def arrows(graph: WaitGraph, culprits: set[int], ends: set[int]) -> list[Arrow]:
    """For each rank that is held up, its shortest way towards a culprit or another end of the graph."""
    held = [op for op in graph.operations if op in graph.held]
    drawn: _Drawn = {}
    reached = culprits | ends
    # The ways to a culprit come first. In a large job, silent hosts would otherwise take all the room.
    _follow(graph, culprits, culprits, reached, drawn)
    to_culprits = set(drawn)
    _follow(graph, ends, set(), reached, drawn)
    to_suspects = drawn.keys() - to_culprits
    for operation in held:  # Those that lack nobody: a mismatch, or a stuck transport.
        waiters = [w.rank for w in operation.waits if w.rank not in reached and w.strength > Strength.LOOSE]
        if waiters and operation not in drawn:
            drawn[operation] = waiters, operation.awaited or culprits & _partakers(graph, operation), 0

    look = graph.look
    has_many = _real_count(look, drawn) > min(_MOST_ARROWS, len(drawn))
    merged: dict[object, list[Operation]] = {}
    for operation, (_, awaited, depth) in drawn.items():
        blamed = frozenset(awaited & culprits if len(culprits) <= _MOST_KEPT_APART else ())
        is_many = has_many and operation.kind in ("collective", "transfer")
        key = (depth, operation.entry.op, look.group_name(operation.entry.group)) if is_many else operation
        merged.setdefault((key, blamed, operation in to_suspects), []).append(operation)
    found = []
    for first, *rest in merged.values():
        more = _real_count(look, [first, *rest]) - 1
        label = describe_operation(look, first).removesuffix(", …") + (f", and {more:,} like it" if more else "")
        all_waiters = {rank for operation in (first, *rest) for rank in drawn[operation][0]}
        awaited = {rank for operation in (first, *rest) for rank in drawn[operation][1]}
        found.append(
            (first in to_suspects, Arrow(look.all_of(all_waiters), look.all_of(awaited), label, drawn[first][2]))
        )
    return [arrow for _, arrow in sorted(found, key=lambda each: (each[0], each[1].depth, each[1].waiters))]


def _follow(graph: WaitGraph, frontier: set[int], culprits: set[int], reached: set[int], drawn: _Drawn) -> None:
    """Adds to `drawn` and `reached` all that waits for the frontier. Culprits may wait for each other."""
    disputed = [each for each in graph.operations if each in graph.disputed and not each.awaited]
    depth = 0
    while frontier:
        newly: set[int] = set()
        for operation in graph.waiting_for(frontier):
            new = (w for w in operation.waits if w.rank not in reached or (w.rank in culprits and depth == 0))
            waiters = [
                w.rank for w in new if w.rank not in newly and not w.is_queued and w.strength == graph.strength(w.rank)
            ]
            if waiters and operation not in drawn and operation.awaited:
                drawn[operation] = waiters, operation.awaited & frontier, depth
                newly |= set(waiters)
        for operation in disputed if depth == 0 else ():
            waiters = [w.rank for w in operation.waits if w.strength > Strength.LOOSE]
            waiters = [rank for rank in waiters if rank not in reached and rank not in newly]
            if waiters and operation not in drawn and (blamed := culprits & _partakers(graph, operation)):
                drawn[operation] = waiters, blamed, depth
                newly |= set(waiters)
        frontier, depth = newly - reached, depth + 1
        reached |= newly


def _real_count(look: Look, operations: Collection[Operation]) -> int:
    """In a folded look, one operation stands for those of a family, or of a class."""
    transfers = [each.entry for each in operations if each.kind == "transfer"]
    links = {(each.rank, each.op, each.named_peer, each.seq, each.id * (not look.crowd)) for each in transfers}
    others = (each for each in operations if each.kind != "transfer")
    siblings = sum(look.siblings(each.entry.group) if each.kind == "collective" else 1 for each in others)
    return siblings + look.count([rank for rank, *_ in links])


def _partakers(graph: WaitGraph, operation: Operation) -> set[int]:
    """A rank that disputes a collective may have made its call from another thread, and not wait in it."""
    is_disputed = operation.kind == "collective" and operation in graph.disputed
    return set(graph.look.group[operation.entry.group].members if is_disputed else operation.waiters)
