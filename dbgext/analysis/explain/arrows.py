"""The wait graph small enough to read: alike ranks share a box, and alike operations an arrow."""

from dataclasses import dataclass

from dbgext.analysis.explain.activity import describe_operation
from dbgext.analysis.hangs.facts import Strength
from dbgext.analysis.hangs.graph import WaitGraph
from dbgext.analysis.hangs.operations import Operation

_MOST_ARROWS = 10


@dataclass(frozen=True)
class Arrow:
    waiters: tuple[int, ...]
    awaited: tuple[int, ...]  # Empty if the operation lacks nobody.
    label: str
    depth: int  # How many waits lie between the awaited ranks and a culprit.


def arrows(graph: WaitGraph, culprits: set[int], ends: set[int]) -> list[Arrow]:
    """For each rank that is held up, its shortest way towards a culprit or another end of the graph."""
    held = [op for op in graph.operations if op in graph.held]
    drawn: dict[Operation, tuple[list[int], set[int], int]] = {}
    reached, frontier, depth = set(culprits | ends), culprits | ends, 0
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
        frontier, depth = newly - reached, depth + 1
        reached |= newly
    for operation in held:  # Those that lack nobody: a mismatch, or a stuck transport.
        waiters = [w.rank for w in operation.waits if w.rank not in reached and w.strength > Strength.LOOSE]
        if waiters and operation not in drawn:
            drawn[operation] = waiters, operation.awaited or culprits & _partakers(graph, operation), 0

    merged: dict[object, list[Operation]] = {}
    for operation, (_, _, depth) in drawn.items():
        is_many = len(drawn) > _MOST_ARROWS and operation.kind in ("collective", "transfer")
        key = (depth, operation.entry.op, graph.look.group_name(operation.entry.group)) if is_many else operation
        merged.setdefault(key, []).append(operation)
    found = []
    for first, *rest in merged.values():
        label = describe_operation(graph.look, first) + (f", and {len(rest)} like it" if rest else "")
        all_waiters = {rank for operation in (first, *rest) for rank in drawn[operation][0]}
        awaited = {rank for operation in (first, *rest) for rank in drawn[operation][1]}
        found.append(Arrow(tuple(sorted(all_waiters)), tuple(sorted(awaited)), label, drawn[first][2]))
    return sorted(found, key=lambda arrow: (arrow.depth, arrow.waiters))


def _partakers(graph: WaitGraph, operation: Operation) -> set[int]:
    """A rank that disputes a collective may have made its call from another thread, and not wait in it."""
    is_disputed = operation.kind == "collective" and operation in graph.disputed
    return set(graph.look.group[operation.entry.group].members if is_disputed else operation.waiters)
