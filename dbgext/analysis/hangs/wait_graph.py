"""The wait graph: a rank points to the operations that it waits in, and an operation to the ranks that hold it up.

With operations as nodes, a collective of n ranks takes n edges, not n squared.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from dbgext.analysis.hangs.waits import Strength, Wait, Waits
from dbgext.tables.look import Look
from dbgext.tables.rows import (
    CreationRow,
    EntryRow,
    TransferCountRow,
    rows,
)

_PEELED_LAYERS = 12
# One rank can complete these without all the others.
PARTIAL_OPS = (
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "all_to_all",
    "broadcast_oop",
    "reduce_oop",
    "coalesced",
    "?",
)


@dataclass(eq=False)
class Operation:
    kind: str
    waits: list[Wait] = field(default_factory=list)
    missing: set[int] = field(default_factory=set)  # Have not issued it, or cannot be seen.
    behind: set[int] = field(default_factory=set)  # Have issued it, behind something else.
    completed: set[int] = field(default_factory=set)
    needs_only_one: bool = False  # A receive from any rank.

    @property
    def entry(self) -> EntryRow:
        """Of a collective or a transfer."""
        return self.waits[0].entry

    @property
    def creation(self) -> CreationRow:
        item = self.waits[0].item
        assert isinstance(item, CreationRow)
        return item

    @property
    def is_on_device(self) -> bool:
        item = self.waits[0].item
        return isinstance(item, EntryRow) and item.backend != "gloo"

    @cached_property
    def awaited(self) -> set[int]:
        return self.missing | self.behind

    @cached_property
    def waiters(self) -> list[int]:
        return sorted({wait.rank for wait in self.waits})

    @cached_property
    def age(self) -> float:
        return max(wait.age for wait in self.waits)

    @cached_property
    def strength(self) -> Strength:
        return max(wait.strength for wait in self.waits)


Node = int | Operation


class WaitGraph:
    def __init__(self, look: Look, waits: Waits) -> None:
        self.look, self.waits = look, waits
        self._began: dict[Operation, float] = {}
        self.operations = _Matcher(look, waits).operations()
        # Plain lists: a networkx graph of 100,000 ranks takes longer to build than to search.
        self.successors: defaultdict[Node, list[Node]] = defaultdict(list)
        self.predecessors: defaultdict[Node, list[Node]] = defaultdict(list)
        for operation in self.operations:
            self.predecessors[operation], self.successors[operation] = [*operation.waiters], [*operation.awaited]
            for rank in operation.waiters:
                self.successors[rank].append(operation)
            for rank in operation.awaited:
                self.predecessors[rank].append(operation)

    def seen_in(self, look: Look) -> WaitGraph:
        """The same graph, for the same look with more threads. They explain a wait, and change none."""
        graph = copy.copy(self)
        graph.look = look
        return graph

    def strength(self, rank: int) -> Strength:
        return max([Strength.LOOSE, *[wait.strength for wait in self.waits.by_rank.get(rank, ())]])

    def blocking(self) -> set[Node]:
        """All that some rank is really held up by. On a device, anything pending will be needed or time out."""
        return self.reach(
            operation for operation in self.operations if operation.strength > Strength.LOOSE or operation.is_on_device
        )

    def reach(self, starts: Iterable[Node], backwards: bool = False) -> set[Node]:
        neighbours = self.predecessors if backwards else self.successors
        found = frontier = {start for start in starts if start in self.successors or start in self.predecessors}
        while frontier:
            frontier = {end for node in frontier for end in neighbours.get(node, ())} - found
            found |= frontier
        return found

    def waiting_for(self, ranks: Iterable[int]) -> list[Operation]:
        """The operations that these ranks hold up directly, the oldest and surest first."""
        found = {op for rank in ranks for op in self.predecessors.get(rank, ()) if isinstance(op, Operation)}
        return sorted(found, key=lambda op: (op.strength == Strength.LOOSE, -op.age, self.began(op), op.waiters))

    def cycles(self, nodes: Iterable[Node], at_least: Strength) -> list[set[Node]]:
        """The strongly connected parts among these nodes, counting only waits that are this strong."""
        chosen = set(nodes)
        for _ in range(_PEELED_LAYERS):  # What nothing points to is on no cycle. Mostly, that leaves nothing.
            chosen -= {node for node in chosen if chosen.isdisjoint(self.predecessors.get(node, ()))}
        if not chosen:
            return []
        import networkx as nx  # It takes a tenth of a second.

        strong: nx.DiGraph[Node] = nx.DiGraph()
        for operation in (node for node in chosen if isinstance(node, Operation)):
            waits = (wait for wait in operation.waits if wait.rank in chosen and wait.strength >= at_least)
            strong.add_edges_from((wait.rank, operation) for wait in waits)
            strong.add_edges_from((operation, rank) for rank in operation.awaited & chosen)
        return [part for part in nx.strongly_connected_components(strong) if len(part) > 1]

    def began(self, operation: Operation) -> float:
        """When the first rank entered it, on the client's clock."""
        if operation not in self._began:
            times = [wait.since - self.look.rank[wait.rank].clock_offset for wait in operation.waits]
            self._began[operation] = min((time for time in times if not math.isnan(time)), default=math.inf)
        return self._began[operation]


class _Matcher:
    """Finds, for each wait, who else has come to the same operation."""

    def __init__(self, look: Look, waits: Waits) -> None:
        self._look = look
        self._waits = [wait for own in waits.by_rank.values() for wait in own]
        self._queued = {wait.entry.id for wait in self._waits if wait.is_queued}
        self._pending = look.entries[~look.entries["done"]]

    def operations(self) -> list[Operation]:
        by_key: dict[tuple[object, ...], Operation] = {}
        for wait in self._waits:
            if (key := _key(wait)) not in by_key:
                by_key[key] = Operation(wait.kind)
            by_key[key].waits.append(wait)
        for operation in by_key.values():
            getattr(self, f"_match_{operation.kind}")(operation)
        return [operation for operation in by_key.values() if not _is_only_queued(operation)]

    @cached_property
    def _pending_collectives(self) -> dict[str, dict[int, dict[int, int]]]:
        """By group, rank and sequence number, the entry's index."""
        found: dict[str, dict[int, dict[int, int]]] = {}
        table = self._pending[~self._pending["is_transfer"]]
        for index, group, rank, seq in zip(
            table.index, table["group"], table["rank"].tolist(), table["seq"].tolist(), strict=True
        ):
            found.setdefault(group, {}).setdefault(rank, {})[seq] = index
        return found

    def _match_collective(self, operation: Operation) -> None:
        group, seq = operation.entry.group, operation.entry.seq
        last, pending = self._look.last_seq.get(group, {}), self._pending_collectives[group]
        waiters = set(operation.waiters)
        for member in self._look.group[group].members:
            own = pending.get(member, {})
            if last.get(member, 0) < seq and seq not in own:
                operation.missing.add(member)
            elif own.get(seq) in self._queued or (own and min(own) < seq and member not in waiters):
                operation.behind.add(member)
            elif seq not in own:
                operation.completed.add(member)
            elif self._look.rank[member].state == "exited":
                operation.missing.add(member)
        if operation.completed and operation.entry.op not in PARTIAL_OPS:  # Then all have come, those unseen too.
            operation.missing = {member for member in operation.missing if self._look.rank[member].has_record}
        if operation.missing and not operation.completed and all(wait.is_queued for wait in operation.waits):
            operation.behind -= waiters  # None of them has got to it, so they do not wait for each other here.

    @cached_property
    def _pending_transfers(self) -> dict[tuple[int, str, str, int], list[EntryRow]]:
        found: dict[tuple[int, str, str, int], list[EntryRow]] = {}
        for entry in rows(self._pending[self._pending["is_transfer"]], EntryRow):
            found.setdefault((entry.rank, entry.group, entry.op, entry.peer), []).append(entry)
        return found

    @cached_property
    def _transfer_counts(self) -> dict[tuple[int, str, str, int], int]:
        return {
            (row.rank, row.group, row.op, row.peer): row.posted
            for row in rows(self._look.transfer_counts, TransferCountRow)
        }

    def _match_transfer(self, operation: Operation) -> None:
        entry = operation.entry
        if entry.peer < 0:
            operation.missing = set(self._look.group[entry.group].members) - {entry.rank}
            operation.needs_only_one = len(operation.missing) > 1
            return
        other_end = entry.peer, entry.group, "send" if entry.op == "recv" else "recv", entry.rank
        posted, count = self._pending_transfers.get(other_end, []), self._transfer_counts.get(other_end)
        # A gloo handle stays pending until its owner waits for it, though it may have been served long ago.
        is_next = not entry.seq or not count or count >= entry.seq
        match = next((other for other in posted if other.tag == entry.tag), None) if is_next else None
        if match is None or self._look.rank[entry.peer].state == "exited":
            has_completed = entry.backend != "gloo" and entry.seq and count and count >= entry.seq
            (operation.completed if has_completed else operation.missing).add(entry.peer)
        elif match.id in self._queued:
            operation.behind.add(entry.peer)

    @cached_property
    def _creations(self) -> dict[str, list[CreationRow]]:
        found: dict[str, list[CreationRow]] = {}
        for creation in rows(self._look.creations, CreationRow):
            found.setdefault(creation.name, []).append(creation)
        return found

    def _match_creation(self, operation: Operation) -> None:
        creation = operation.creation
        namesakes = self._creations[creation.name]
        arrived = {
            row.rank
            for row in namesakes
            if row.members is creation.members and self._look.rank[row.rank].state != "exited"
        }
        operation.missing = set(creation.members) - arrived

    def _match_init(self, operation: Operation) -> None:
        operation.missing = {
            rank for rank, row in self._look.rank.items() if row.init not in ("in", "after") or row.state == "exited"
        }


def _is_only_queued(operation: Operation) -> bool:
    """All have issued it alike, each behind something else. It holds nobody up, and a large job has thousands."""
    if operation.missing or operation.completed or not all(wait.is_queued for wait in operation.waits):
        return False
    items = [wait.entry for wait in operation.waits]
    contents = {(item.size, item.dtype, item.root) for item in items if item.size >= 0}
    return operation.kind == "collective" and len({item.op for item in items}) == 1 and len(contents) <= 1


def _key(wait: Wait) -> tuple[object, ...]:
    if wait.kind == "collective":
        return wait.kind, wait.entry.group, wait.entry.seq
    if isinstance(wait.item, CreationRow):
        return wait.kind, wait.item.name, id(wait.item.members)
    return wait.kind, wait.entry.id if wait.kind == "transfer" else None
