"""Step 3: the faults are where the graph ends.

| End                                  | Cause                                                |
|--------------------------------------|------------------------------------------------------|
| A clean-up after an exception        | `mismatch` if its call is disputed, or else `absent` |
| A disputed operation                 | `mismatch`                                           |
| A stream that waits for nothing      | `device`                                             |
| A cycle                              | `deadlock`                                           |
| A thread that waits for no peer      | `absent`, `startup`, or the state of its process     |
| An operation that waits for nobody   | `transport`, or none if it is outside torch          |
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from dbgext.analysis.hangs import doubts
from dbgext.analysis.hangs.disagreements import Disagreement
from dbgext.analysis.hangs.doubts import Doubt
from dbgext.analysis.hangs.facts import Strength
from dbgext.analysis.hangs.graph import Node, WaitGraph, actors_of
from dbgext.analysis.hangs.operations import Operation
from dbgext.analysis.hangs.waits import Actor
from dbgext.protocol.places import Stack
from dbgext.tables.look import Look

_CAUSE_BY_STATE = {"exited": "exited", "exiting": "exited", "stopped": "stopped", "gil_held": "gil_held"}


@dataclass(eq=False)
class Fault:
    """A place where the job stands still. With a cause of None, the evidence does not say whose fault it is."""

    cause: str | None
    culprits: set[int]
    operations: list[Operation]  # Those that it holds up directly.
    suspects: set[int] = field(default_factory=set)
    is_proven: bool = False  # It cannot mend itself, so no history can excuse it.
    is_by_elimination: bool = False  # Its culprits may be waiting too, so it stands only if no other fault does.
    disagreement: Disagreement | None = None
    is_clean_up: bool = False  # Its culprits have raised, and wait on their way out.

    @property
    def is_final(self) -> bool:
        """Once it has lasted, it is no long step."""
        is_outside_cycle = self.cause == "deadlock" and any(each.kind == "outside" for each in self.operations)
        return self.is_proven or self.is_clean_up or (is_outside_cycle and bool(self.culprits))

    @property
    def is_stall(self) -> bool:
        """No rank waits for a peer, and none moves."""
        return self.operations[0].kind == "outside" and not self.operations[0].awaited


def find_faults(graph: WaitGraph) -> list[Fault]:
    clean_ups = _clean_ups(graph)
    # Whoever a clean-up waits for has no reason to come.
    futile = {operation for fault in clean_ups for operation in fault.operations}
    mismatches = [fault for fault in _mismatches(graph) if futile.isdisjoint(fault.operations)]
    # A mismatch is the reason for whatever else its culprits do.
    explained = graph.disputed | actors_of(rank for fault in mismatches for rank in fault.culprits)
    # Of calls that are out of step, no rank is missing: the others have made theirs.
    futile |= {op for each in graph.disagreements if each.about in ("counts", "sites") for op in each.operations}
    ends = futile | actors_of(rank for fault in clean_ups for rank in fault.culprits)
    open_nodes = (graph.reach(graph.needed, short_of=ends) if ends else graph.held) - explained
    explained |= ends
    awaited = {node for node in open_nodes if isinstance(node, Actor) and _is_awaited(graph, node)}
    roots = {actor for actor in awaited if not graph.successors.get(actor)}
    free = {actor for actor in awaited - roots if not actor.is_stream and _may_be_free(graph, actor)}
    deadlocks, freed = _untie(graph, open_nodes, free)
    roots |= freed

    devices = _devices(graph, {actor.rank for actor in roots if actor.is_stream})
    explained |= actors_of(rank for fault in devices + deadlocks for rank in fault.culprits)
    threads = {actor.rank for actor in roots if not actor.is_stream and actor not in explained}
    undecided = {actor.rank for actor in free - roots if actor not in explained and _is_needed(graph, actor)}
    faults = [*clean_ups, *mismatches, *devices, *deadlocks, *_absences(graph, threads, undecided, explained)]
    faults += _stuck_operations(graph, [op for op in graph.operations if op in open_nodes], explained)
    return faults or _unexplained(graph)


def _clean_ups(graph: WaitGraph) -> list[Fault]:
    """An exception that nothing will catch is the fault, whatever the rank waits for on its way out."""
    alike: dict[Stack, dict[int, list[Operation]]] = {}
    for rank, error in graph.facts.own_errors.items():
        waits = [wait for wait in graph.waits.get(rank, []) if wait.strength > Strength.LOOSE or wait.is_queued]
        if waits and not error.is_caught:
            alike.setdefault(error.stack, {})[rank] = [graph.operation_of[wait] for wait in waits]
    conflicting = {operation for each in graph.disagreements if each.is_proven for operation in each.operations}
    faults = []
    for by_rank in alike.values():
        operations = list(dict.fromkeys(operation for own in by_rank.values() for operation in own))
        is_disputed = not conflicting.isdisjoint(operations)
        cause = "mismatch" if is_disputed else "absent"
        faults.append(Fault(cause, set(by_rank), operations, is_proven=is_disputed, is_clean_up=True))
    return faults


def _untie(graph: WaitGraph, nodes: set[Node], free: set[Actor]) -> tuple[list[Fault], set[Actor]]:
    """The deadlocks, and the `free` threads that close a knot: they do not need what is pending, so they are roots."""
    deadlocks: list[Fault] = []
    roots: set[Actor] = set()
    for knot in graph.cycles(nodes, Strength.LOOSE):
        # Any way out of a knot may be its reason. Then only cycles of certain waits stand by themselves.
        is_closed = all(knot.issuperset(graph.successors[node]) for node in knot)
        if certain := graph.cycles(knot, Strength.CERTAIN):
            deadlocks += [_deadlock(graph, cycle, is_proven=True) for cycle in certain]
        elif is_closed and free & knot:
            roots |= {actor for actor in free if actor in knot}
        elif is_closed:
            deadlocks += [_deadlock(graph, cycle, is_proven=False) for cycle in graph.cycles(knot, Strength.LIKELY)]
    return deadlocks, roots


def _is_awaited(graph: WaitGraph, actor: Actor) -> bool:
    """By an operation. A stream that only its own thread waits for holds up no other rank."""
    return any(isinstance(node, Operation) for node in graph.predecessors[actor])


def _is_needed(graph: WaitGraph, actor: Actor) -> bool:
    return any(isinstance(node, Operation) and node.strength > Strength.LOOSE for node in graph.predecessors[actor])


def _may_be_free(graph: WaitGraph, actor: Actor) -> bool:
    """It has something pending, and seems to be blocked in something else."""
    return max(graph.successors[actor].values()) == Strength.LOOSE


def _mismatches(graph: WaitGraph) -> list[Fault]:
    faults: list[Fault] = []
    blamed: set[int] = set()
    for each in graph.disagreements:
        # One wrong call of new_group puts its rank out of step in all later ones.
        if each.about != "creation" or not each.culprits <= blamed:
            faults.append(
                Fault("mismatch", each.culprits, each.operations, each.suspects, each.is_proven, disagreement=each)
            )
        blamed |= each.culprits
    return faults


def _deadlock(graph: WaitGraph, cycle: set[Node], is_proven: bool) -> Fault:
    operations = sorted((node for node in cycle if isinstance(node, Operation)), key=lambda op: op.waiters)
    ranks = {node.rank for node in cycle if isinstance(node, Actor)}
    outside = [operation for operation in operations if operation.kind == "outside"]
    # Those that wait for a lock, a file or a key are victims of the rank that has it or owes it, if that is known.
    owing = {rank for operation in outside if not operation.needs_only_one for rank in operation.awaited & ranks}
    if outside and not owing:
        return Fault("deadlock", set(), operations, suspects=ranks)
    return Fault("deadlock", owing or _outvoted(graph.look, operations, ranks), operations, is_proven=is_proven)


def _outvoted(look: Look, operations: list[Operation], ranks: set[int]) -> set[int]:
    """Where one set of ranks is split between two collectives, the larger part agrees on which comes next."""
    entered = [each for each in operations if not each.is_queued]
    if len(entered) != 2 or any(each.kind != "collective" for each in entered):
        return ranks
    sides = ({wait.rank for wait in each.waits if not wait.is_queued} & ranks for each in entered)
    few, many = sorted(sides, key=look.count)
    is_split = all(each.awaited | set(each.waiters) >= ranks for each in entered) and few | many == ranks
    return few if is_split and look.count(few) < look.count(many) and few.isdisjoint(many) else ranks


def _devices(graph: WaitGraph, ranks: set[int]) -> list[Fault]:
    """One fault for all, shown by the first operation that each holds up."""
    firsts = (min(_held_by_stream(graph, rank), key=graph.began) for rank in sorted(ranks))
    return [Fault("device", ranks, list(dict.fromkeys(firsts)))] if ranks else []


def _held_by_stream(graph: WaitGraph, rank: int) -> list[Operation]:
    operations = [node for node in graph.predecessors[Actor(rank, is_stream=True)] if isinstance(node, Operation)]
    return [operation for operation in operations if operation.left_behind] or operations


def _absences(graph: WaitGraph, ranks: set[int], undecided: set[int], explained: set[Node]) -> Iterator[Fault]:
    """A fault for each root that is seen to wait for no peer. The others are suspects, unless nothing else is left."""
    doubt = {rank: doubts.about(graph, rank) for rank in sorted(ranks)}
    seen = [rank for rank, each in doubt.items() if each == Doubt.NONE]
    training = set(filter(graph.facts.is_training, seen))
    yield from (_absence(graph, {rank}) for rank in seen if rank not in training)
    if training:
        yield _absence(graph, training)
    unseen = ranks.difference(seen)
    eligible = {rank for rank in unseen if doubt[rank] == Doubt.UNSEEN}
    for unit in doubts.sole_explanations(graph, unseen, eligible, explained | actors_of(seen)):
        fault = _absence(graph, unit)
        fault.is_by_elimination, fault.is_proven = True, False
        yield fault
        unseen = unseen - unit
    if suspects := unseen | undecided:
        yield Fault(None, set(), graph.waiting_for(suspects), suspects)


def _absence(graph: WaitGraph, ranks: set[int]) -> Fault:
    row, operations = graph.look.rank[min(ranks)], graph.waiting_for(ranks)
    cause = _cause_of_absence(graph, row.rank, operations[0])
    return Fault(cause, ranks, operations, is_proven=bool(row.paused) or row.state == "exited")


def _cause_of_absence(graph: WaitGraph, rank: int, operation: Operation) -> str:
    look = graph.look
    row, thread = look.rank[rank], look.training_thread.get(rank)
    if row.paused:
        return "absent" if row.paused == "exception" else "paused"
    if row.state in _CAUSE_BY_STATE:
        return _CAUSE_BY_STATE[row.state]
    if row.attached and thread and thread.holds_gil and thread.kernel_wait:
        return "gil_held"  # It sleeps with the GIL, and has no agent whose silence would show that.
    is_in_init = any(frame.function == "init_process_group" for frame in look.stack_of(operation.waiters[0]))
    if row.state != "unreachable" and (operation.kind == "init" or is_in_init):
        return "startup"
    if not row.has_record and thread is None:
        return "unreachable"
    return "device" if graph.facts.waits_for_device(rank) else "absent"


def _stuck_operations(graph: WaitGraph, operations: list[Operation], explained: set[Node]) -> list[Fault]:
    """Operations that nobody holds up, and that do not end all the same."""
    ends = [operation for operation in operations if not graph.successors[operation]]
    blocked = (op for op in graph.operations if op in graph.held and (graph.successors[op] or op in explained))
    held_elsewhere = {rank for operation in blocked for rank in operation.waiters} if ends else set()
    by_cause: dict[str | None, list[Operation]] = {}
    for operation in ends:
        # A device may not have started what its host has issued, if the rank is held up anywhere else.
        ranks = operation.waiters + ([operation.entry.peer] if operation.kind == "transfer" else [])
        if operation.strength == Strength.CERTAIN or held_elsewhere.isdisjoint(ranks):
            by_cause.setdefault(_cause_of_stuck(graph, operation), []).append(operation)
    return [Fault(cause, set(), stuck) for cause, stuck in by_cause.items()]


def _cause_of_stuck(graph: WaitGraph, operation: Operation) -> str | None:
    if operation.kind in ("init", "outside"):
        return "startup" if operation.kind == "init" else None
    knows_members = operation.kind != "collective" or graph.look.group[operation.entry.group].members_known
    # Without roots, a broadcast that only some have completed may as well be a mismatch.
    return "transport" if knows_members and not operation.completed and operation.kind != "unrecorded" else None


def _unexplained(graph: WaitGraph) -> list[Fault]:
    """Where presumed waits lead to no end, the job still does not count as healthy."""
    needed = [operation for operation in graph.needed if operation.strength > Strength.LOOSE]
    return [Fault(None, set(), needed, needed[0].awaited)] if needed else []
