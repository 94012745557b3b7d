"""Step 3: one graph. An actor points to what it waits for, and an operation to the actors that hold it up.

With operations as nodes, a collective of n ranks takes n edges, not n squared.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Set

from dbgext.analysis.hangs.disagreements import find_disagreements
from dbgext.analysis.hangs.facts import STILL_S, Facts, Strength
from dbgext.analysis.hangs.operations import Operation, find_operations
from dbgext.analysis.hangs.waits import Actor, Wait
from dbgext.tables.look import Look

Node = Actor | Operation
LONG_PHASE_S = 60.0  # How long work excuses a wait outside torch.


class WaitGraph:
    def __init__(self, facts: Facts, waits: dict[int, list[Wait]]) -> None:
        self.facts, self.look = facts, facts.look
        self.operations = find_operations(facts, waits)
        self.disagreements = find_disagreements(facts, [op for op in self.operations if _is_due(op, self.look)])
        self.disputed = {operation for each in self.disagreements for operation in each.operations}
        # Plain dicts: a networkx graph of 100,000 ranks takes longer to build than to search.
        self.successors: defaultdict[Node, dict[Node, Strength]] = defaultdict(dict)
        self.predecessors: defaultdict[Node, list[Node]] = defaultdict(list)
        self.waits: defaultdict[int, list[Wait]] = defaultdict(list)
        self.operation_of: dict[Wait, Operation] = {}
        self._began: dict[Operation, float] = {}
        self._stuck_streams = {rank for op in self.operations if op not in self.disputed for rank in op.left_behind}
        for operation in self.operations:
            self._add(operation)
        for rank, own in self.waits.items():
            if any(wait.is_stream for wait in own) and not any(_holds_thread(wait) for wait in own):
                self._link(Actor(rank), Actor(rank, is_stream=True), facts.need_of_stream(rank))
        self.needed = [operation for operation in self.operations if self._is_needed(operation)]
        self.held = self.reach(self.needed)

    def _add(self, operation: Operation) -> None:
        self.successors[operation] = {}
        for wait in operation.waits:
            self.waits[wait.rank].append(wait)
            self.operation_of[wait] = operation
        # A stream that does not end what its peers have completed waits for nobody.
        for wait in operation.waits if self._may_hold(operation) else ():
            if not wait.is_queued and not (wait.is_stream and wait.rank in self._stuck_streams):
                self._link(Actor(wait.rank, wait.is_stream), operation, wait.strength)
        if operation.left_behind and operation not in self.disputed:
            for rank in operation.left_behind:
                self._link(operation, Actor(rank, is_stream=True), Strength.LIKELY)
            return
        for rank in operation.missing:
            self._link(operation, Actor(rank), Strength.LIKELY if operation.needs_only_one else Strength.CERTAIN)
        for rank in operation.behind:
            self._link(operation, Actor(rank, operation.is_on_device), Strength.CERTAIN)

    def _link(self, start: Node, end: Node, strength: Strength) -> None:
        self.successors[start][end] = strength
        self.predecessors[end].append(start)

    def _may_hold(self, operation: Operation) -> bool:
        """One that may not even be needed holds nobody if it lacks nobody, or only ranks that get on."""
        if operation.strength > Strength.LOOSE or operation in self.disputed or operation.left_behind:
            return True
        return any(self.facts.idle[rank] >= STILL_S for rank in operation.awaited)

    def _is_needed(self, operation: Operation) -> bool:
        """Ranks that wait outside torch for one that works are in a local phase with it, as when they take turns."""
        is_phase = operation.kind == "outside" and operation.age < LONG_PHASE_S and self.waits_for_work(operation)
        return _is_due(operation, self.look) and not is_phase

    def waits_for_work(self, operation: Operation) -> bool:
        return any(map(self.is_at_work, operation.awaited))

    def is_for_a_lock(self, operation: Operation) -> bool:
        return operation.kind == "outside" and self.facts.outside[operation.waiters[0]]["via"] == "lock"

    def is_at_work(self, rank: int) -> bool:
        is_free = self.strength(rank) == Strength.LOOSE and self.facts.blocked_for(rank) < STILL_S
        is_alive = self.look.rank[rank].state in ("running", "moving", "gil_held")
        return is_free and is_alive and not self.facts.sleeps_for_ever(rank)

    def seen_in(self, look: Look) -> "WaitGraph":
        """The same graph, for the same look with more threads. They explain a wait, and change none."""
        graph = copy.copy(self)
        graph.look = look
        return graph

    def strength(self, rank: int) -> Strength:
        """Of a rank's surest wait."""
        return max([Strength.LOOSE, *[wait.strength for wait in self.waits.get(rank, ())]])

    def reach(self, starts: Iterable[Node], backwards: bool = False, short_of: Set[Node] = frozenset()) -> set[Node]:
        neighbours = self.predecessors if backwards else self.successors
        found = frontier = set(starts) - short_of
        while frontier:
            frontier = {end for node in frontier for end in neighbours.get(node, ())} - found - short_of
            found |= frontier
        return found

    def ranks_behind(self, ranks: set[int]) -> set[int]:
        """Those that wait for these, directly or through others."""
        return {node.rank for node in self.reach(actors_of(ranks), backwards=True) if isinstance(node, Actor)} - ranks

    def waiting_for(self, ranks: Iterable[int]) -> list[Operation]:
        """The operations that these ranks hold up directly, the oldest and surest first."""
        before = (node for actor in actors_of(ranks) for node in self.predecessors.get(actor, ()))
        found = {node for node in before if isinstance(node, Operation)}
        return sorted(found, key=lambda op: (op.strength == Strength.LOOSE, -op.age, self.began(op), op.waiters))

    def cycles(self, nodes: Iterable[Node], at_least: Strength) -> list[set[Node]]:
        """The strongly connected parts among these nodes, counting only waits that are this strong."""
        chosen = set(nodes)
        pointers = Counter(end for start in chosen for end in self.successors.get(start, ()))
        free = [node for node in chosen if node not in pointers]
        for node in free:  # What nothing points to is on no cycle. Mostly, that leaves nothing.
            chosen.remove(node)
            for end in self.successors.get(node, ()):
                pointers[end] -= 1
                if not pointers[end] and end in chosen:
                    free.append(end)
        if not chosen:
            return []
        import networkx as nx  # It takes a tenth of a second.

        strong: nx.DiGraph[Node] = nx.DiGraph()
        for start in chosen:
            ends = self.successors.get(start, {}).items()
            strong.add_edges_from((start, end) for end, strength in ends if end in chosen and strength >= at_least)
        return [part for part in nx.strongly_connected_components(strong) if len(part) > 1]

    def began(self, operation: Operation) -> float:
        """When the first rank entered it, on the client's clock."""
        if operation not in self._began:
            times = [wait.since - self.look.rank[wait.rank].clock_offset for wait in operation.waits]
            self._began[operation] = min((time for time in times if not math.isnan(time)), default=math.inf)
        return self._began[operation]


def actors_of(ranks: Iterable[int]) -> set[Node]:
    return {Actor(rank, is_stream) for rank in ranks for is_stream in (False, True)}


def _holds_thread(wait: Wait) -> bool:
    """A thread that is seen inside one wait is in no other."""
    return wait.kind == "outside" or (not wait.is_stream and wait.strength == Strength.CERTAIN)


def _is_due(operation: Operation, look: Look) -> bool:
    """On a device, all that is pending will be needed or time out. Only receives are posted long before."""
    is_queued_work = operation.is_on_device and (operation.entry.op != "recv" or not look.is_live)
    return operation.strength > Strength.LOOSE or is_queued_work or operation.kind == "unrecorded"
