"""Where the wait graph ends: its roots, its cycles, and the conflicts that explain them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import pandas as pd

from dbgext.analysis.differences import alignment
from dbgext.analysis.endings.exceptions import raised_in_communication
from dbgext.analysis.hangs import pace
from dbgext.analysis.hangs.pace import Allowance
from dbgext.analysis.hangs.wait_graph import PARTIAL_OPS, Node, Operation, WaitGraph
from dbgext.analysis.hangs.waits import Strength
from dbgext.protocol.places import own_frame
from dbgext.tables.look import Look
from dbgext.tables.rows import CreationRow, rows

_MAX_UNSEEN_UNITS = 32
_HEARTBEAT_SLACK_S = 1.0  # A silence may have begun this long before the heartbeat noticed.


@dataclass(eq=False)
class Fault:
    """A place where the job stands still. With a cause of None, the evidence does not say whose fault it is."""

    cause: str | None
    culprits: set[int]
    operations: list[Operation]  # Those that it holds up directly.
    stood: float
    allowance: Allowance = field(default_factory=Allowance)
    is_proven: bool = False  # No history can excuse it.
    suspects: set[int] = field(default_factory=set)
    sides: list[alignment.Side] = field(default_factory=list)  # Of a mismatch, at its first divergence.
    creators: dict[tuple[int, ...] | None, list[int]] = field(default_factory=dict)  # Ranks by the group they made.

    @property
    def is_ripe(self) -> bool:
        return self.stood >= self.allowance.limit


class FaultFinder:
    def __init__(self, graph: WaitGraph) -> None:
        self._graph, self._look = graph, graph.look
        self._nodes = graph.blocking()
        self._operations = [operation for operation in graph.operations if operation in self._nodes]
        self._conflicts = alignment.conflicts(self._look)
        self._proof = Allowance(limit=pace.PROOF_S + self._look.span)
        self._outdated = _outdated(self._look)
        self._explained: set[Node] = set()

    def find(self) -> list[Fault]:
        """In the order of precedence, each step passing over what an earlier one explains."""
        faults: list[Fault] = []
        for step in (self._mismatches, self._creation_mismatches, self._left_behind, self._cycles, self._roots):
            for fault in step():
                faults.append(fault)
                self._explained |= fault.culprits
        faults += self._stuck_operations()
        faults += self._unseen(faults)
        faults += self._blind(faults)
        if not faults and (held := [op for op in self._operations if op.strength > Strength.LOOSE]):
            allowance = pace.for_operation(self._look, held[0].waiters)
            faults.append(Fault(None, set(), held, _youngest_wait(held), allowance, suspects=held[0].awaited))
        for fault in faults:
            if fault.suspects:  # Ranks that still communicate are not stuck, however unclear one look at them is.
                fault.stood = min(fault.stood, max(self._graph.waits.idle[rank] for rank in fault.suspects))
            for rank in filter(self._fell_silent_meanwhile, fault.culprits | fault.suspects):
                if (silent := self._look.rank[rank].silent) < pace.FLOOR_S:  # It may speak in the next look.
                    fault.stood = min(fault.stood, silent)
        return faults

    def _mismatches(self) -> Iterable[Fault]:
        by_group = dict(iter(self._conflicts.groupby("group")))
        stuck: dict[str, list[Operation]] = {}
        for operation in self._operations:
            if operation.kind == "collective" and operation.entry.group in by_group:
                stuck.setdefault(operation.entry.group, []).append(operation)
        for group, operations in stuck.items():
            operations.sort(key=lambda operation: operation.entry.seq)
            if (first := _first_divergence(by_group[group], operations)) is None:
                continue
            sides = alignment.sides(self._look, by_group[group][by_group[group]["seq"] == first])
            culprits = {rank for side in sides if side.is_odd for rank in side.ranks}
            self._explained |= set(operations)
            # A rank that is only late may yet break a tie.
            is_open = all(side.is_odd for side in sides) and operations[0].missing
            allowance = Allowance() if is_open else self._proof
            yield Fault("mismatch", culprits, operations, operations[0].age, allowance, True, sides=sides)

    def _creation_mismatches(self) -> Iterable[Fault]:
        table = self._look.creations
        if table.empty:
            return
        in_cycles = {node for cycle in self._graph.cycles(self._nodes, Strength.LIKELY) for node in cycle}
        for operation in self._operations:
            is_first_use = operation.kind == "collective" and operation.entry.seq == 1 and operation.missing
            if operation in self._explained or not (operation.kind == "creation" or is_first_use):
                continue
            group = operation.creation if operation.kind == "creation" else self._look.group[operation.entry.group]
            creators = _creation_divergence(table, group.name, group.members, operation.missing)
            if not creators and operation.kind == "creation" and operation in in_cycles:
                creators = self._skipped_creation(operation)
            if creators:
                most = max(map(len, creators.values()))
                is_tie = sum(len(ranks) == most for ranks in creators.values()) > 1
                culprits = {rank for ranks in creators.values() if is_tie or len(ranks) < most for rank in ranks}
                if not culprits <= self._explained:
                    yield Fault("mismatch", culprits, [operation], operation.age, self._proof, True, creators=creators)
                self._explained.add(operation)

    def _skipped_creation(self, operation: Operation) -> dict[tuple[int, ...] | None, list[int]]:
        """Those that made a group, and those that went on to a collective instead."""
        creation, table = operation.creation, self._look.creations
        made = set(table.loc[table["name"] == creation.name, "rank"])
        # A hashed name is a group that only its members make.
        concerned = self._look.rank if creation.name.isdecimal() else creation.members
        waits = self._graph.waits.by_rank
        skipped = [r for r in concerned if r not in made and any(w.kind == "collective" for w in waits.get(r, []))]
        # One that waits in a smaller group may only be late, behind a deadlock there.
        is_direct = any(
            operation.waiters[0] in op.missing and not operation.missing.isdisjoint(op.waiters)
            for op in self._graph.waiting_for(operation.waiters[:1])
        )
        return {creation.members: sorted(made), None: skipped} if skipped and is_direct else {}

    def _left_behind(self) -> Iterable[Fault]:
        """Ranks that are still in an operation that a peer has completed."""
        left: dict[int, Operation] = {}
        for operation in self._operations:
            if operation in self._explained or not operation.completed - self._outdated:
                continue
            item = operation.entry
            is_partial = operation.kind == "transfer" or item.op in PARTIAL_OPS
            if operation.missing or (is_partial and (operation.behind or item.backend == "gloo")):
                continue
            self._explained.add(operation)
            for rank in set(operation.waiters) - self._explained - self._outdated:
                if rank not in left or self._graph.began(operation) < self._graph.began(left[rank]):
                    left[rank] = operation
        if left:
            operations = list(dict.fromkeys(left[rank] for rank in sorted(left)))
            allowance = pace.for_operation(self._look, sorted(left))
            yield Fault("device", set(left), operations, min(operation.age for operation in operations), allowance)

    def _cycles(self) -> Iterable[Fault]:
        open_nodes = self._nodes - self._explained - self._outdated
        for knot in self._graph.cycles(open_nodes, Strength.LOOSE):
            # Any way out of a knot may be its reason. Then only cycles of certain waits stand by themselves.
            exits = {end for node in knot for end in self._graph.successors.get(node, ())} - knot
            is_closed = all(
                isinstance(end, Operation) and not end.awaited and end not in self._explained for end in exits
            )
            certain = self._graph.cycles(
                {n for n in knot if isinstance(n, int) or not n.needs_only_one}, Strength.CERTAIN
            )
            free = {node for node in knot if isinstance(node, int) and self._graph.strength(node) == Strength.LOOSE}
            if certain or not is_closed:
                yield from (self._deadlock(cycle, is_certain=True) for cycle in certain)
            elif free:
                yield from self._absences(free)
            else:
                cycles = self._graph.cycles(knot, Strength.LIKELY)
                yield from (self._deadlock(cycle, is_certain=False) for cycle in cycles)

    def _deadlock(self, cycle: set[Node], is_certain: bool) -> Fault:
        ranks = {node for node in cycle if isinstance(node, int)}
        operations = sorted((node for node in cycle if isinstance(node, Operation)), key=lambda op: op.waiters)
        stood = min(wait.age for operation in operations for wait in operation.waits if wait.rank in ranks)
        allowance = self._proof if is_certain else pace.for_operation(self._look, sorted(ranks))
        return Fault("deadlock", ranks, operations, stood, allowance, is_certain)

    def _ends(self) -> set[int]:
        """The awaited ranks that wait for nothing themselves."""
        awaited = {node for node in self._nodes if isinstance(node, int)}
        return {
            rank
            for rank in awaited - self._explained
            if rank not in self._graph.waits.by_rank or rank in self._outdated
        }

    def _is_unseen(self, rank: int) -> bool:
        """Whether a rank may be waiting for another, for all that we know."""
        row = self._look.rank[rank]
        if row.state == "gil_held":  # Calls into a stuck device do not always release the GIL.
            return self._fell_silent_meanwhile(rank) or any(op.is_on_device for op in self._graph.waiting_for([rank]))
        # The rendezvous has no groups, so a rank that never started is missed whatever the others do.
        never_came = row.state == "missing" and all(op.kind == "init" for op in self._graph.waiting_for([rank]))
        if (
            row.state == "stopped"
            or row.paused
            or (never_came and len(self._look.rank) <= 2 * len(self._look.main_thread))
        ):
            return False
        return (not row.has_record and row.state != "exited") or self._may_be_innocent(rank)

    def _fell_silent_meanwhile(self, rank: int) -> bool:
        """Whether the GIL was taken after the others began to wait, and not by the main thread, which may wait too."""
        row = self._look.rank[rank]
        if row.state != "gil_held" or not row.silent:  # Only a sidecar knows since when.
            return False
        main = self._look.main_thread.get(rank)
        is_late = any(op.age > row.silent + _HEARTBEAT_SLACK_S for op in self._graph.waiting_for([rank]))
        return is_late and not (main and main.holds_gil)

    def _may_be_innocent(self, rank: int) -> bool:
        row = self._look.rank[rank]
        is_victim = row.state == "exited" and raised_in_communication(row.exception_stack, row.exception)
        only_optional = all(op.needs_only_one for op in self._graph.waiting_for([rank]))
        is_unknown = row.state in ("not_asked", "moving") or rank in self._graph.waits.blind or rank in self._outdated
        return is_victim or only_optional or is_unknown

    def _roots(self) -> Iterable[Fault]:
        return self._absences({rank for rank in self._ends() if not self._is_unseen(rank)})

    def _absences(self, ranks: set[int]) -> Iterable[Fault]:
        alike: dict[object, Fault] = {}
        for rank in sorted(ranks):
            fault = self._absence(rank)
            key = fault.cause, fault.is_ripe, own_frame(self._look.stack_of(rank)), self._look.rank[rank].exception
            if (first := alike.setdefault(key, fault)) is not fault:
                first.culprits |= fault.culprits
                first.stood = min(first.stood, fault.stood)
        for fault in alike.values():
            fault.operations = self._graph.waiting_for(fault.culprits)
        return alike.values()

    def _absence(self, rank: int) -> Fault:
        row, operations = self._look.rank[rank], self._graph.waiting_for([rank])
        stood = min(max(operation.age for operation in operations), self._graph.waits.idle[rank])
        if row.paused == "exception":
            return Fault("absent", {rank}, operations, stood, Allowance(limit=0), True)
        if row.paused:
            return Fault("paused", {rank}, operations, stood, Allowance(limit=0), True)
        if row.state in ("exited", "exiting"):
            return Fault("exited", {rank}, operations, stood, Allowance(), row.state == "exited")
        allowance = Allowance() if row.state == "stopped" else pace.for_absence(self._look, rank, operations[0].waiters)
        cause = "startup" if operations[0].kind == "init" else "absent"
        return Fault(row.state if row.state in ("stopped", "gil_held") else cause, {rank}, operations, stood, allowance)

    def _stuck_operations(self) -> list[Fault]:
        """Operations that nobody holds up, and that do not end all the same."""
        found: dict[str | None, list[Operation]] = {}
        held_up = {rank for op in self._operations if op.awaited or op in self._explained for rank in op.waiters}
        for operation in self._operations:
            if operation in self._explained or operation.awaited or self._explained.intersection(operation.waiters):
                continue
            if operation.strength == Strength.LOOSE and self._look.is_live and operation.entry.backend == "gloo":
                continue
            # A device may not have started what its host has issued, if the rank is held up anywhere else.
            peers = [operation.entry.peer] if operation.kind == "transfer" else []
            if operation.strength < Strength.CERTAIN and not held_up.isdisjoint(operation.waiters + peers):
                continue
            is_known = operation.kind != "collective" or self._look.group[operation.entry.group].members_known
            # Without roots, a broadcast that only some have completed may as well be a mismatch.
            cause = "transport" if is_known and not operation.completed else None
            found.setdefault("startup" if operation.kind == "init" else cause, []).append(operation)
        return [
            Fault(
                cause,
                set(),
                operations,
                _youngest_wait(operations),
                pace.for_operation(self._look, operations[0].waiters),
            )
            for cause, operations in found.items()
        ]

    def _unseen(self, faults: list[Fault]) -> list[Fault]:
        """Ranks that give no account of themselves are blamed only where nothing else can explain the wait."""
        unseen = self._ends()
        units = _units(self._look, unseen)
        found: list[Fault] = []
        ends: set[Node] = set(unseen)
        # An unseen rank may wait for any other culprit, and in a send or receive that nobody else would show.
        has_rivals = any(fault.is_ripe for fault in faults) or (
            len(units) > 1 and self._look.entries["is_transfer"].any()
        )
        for unit in [] if has_rivals or len(units) > _MAX_UNSEEN_UNITS else units:
            operations = [op for op in self._graph.waiting_for(unit) if op.strength > Strength.LOOSE]
            held_by_others = self._graph.reach(ends - unit | self._explained, backwards=True)
            is_alone = any(operation.awaited <= unit and not operation.needs_only_one for operation in operations)
            may_wait = any(op.kind != "transfer" and op in held_by_others for op in operations)
            # gloo's dumps do not tell the job's size. With a lone witness, more are likely to be lost than one.
            may_wait |= not self._look.groups["members_known"].any() and len(self._look.rank) - len(unseen) < 2
            may_wait |= _shares_a_group_without_witness(self._look, unit, ends)
            if is_alone and not may_wait and not any(map(self._may_be_innocent, unit)):
                rank = min(unit)
                state = self._look.rank[rank].state
                cause = {"gil_held": "gil_held", "exiting": "exited"}.get(state, "unreachable")
                allowance = pace.for_absence(self._look, rank, operations[0].waiters)
                if cause == "unreachable":  # The history of those that wait stands in for its own.
                    allowance = max(
                        allowance, pace.for_operation(self._look, operations[0].waiters), key=lambda a: a.limit
                    )
                found.append(Fault(cause, unit, operations, operations[0].age, allowance))
                unseen = unseen - unit
        if unseen:
            operations = self._graph.waiting_for(unseen)
            allowance = pace.for_operation(self._look, operations[0].waiters)
            found.append(Fault(None, set(), operations, operations[0].age, allowance, suspects=unseen))
        return found

    def _blind(self, faults: list[Fault]) -> list[Fault]:
        """Ranks that wait inside torch.distributed for something that no recorder shows."""
        waits = self._graph.waits
        blind = waits.blind - {rank for fault in faults for rank in fault.suspects | fault.culprits}
        if not blind or any(fault.is_ripe for fault in faults):
            return []
        stood = max(waits.idle[rank] for rank in blind)
        return [Fault(None, set(), [], stood, pace.for_operation(self._look, sorted(blind)), suspects=blind)]


def _youngest_wait(operations: list[Operation]) -> float:
    """An operation can only be slow to complete from when its last rank came."""
    return max(min(wait.age for wait in operation.waits) for operation in operations)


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


def _creation_divergence(
    table: pd.DataFrame, name: str, members: tuple[int, ...], missing: set[int]
) -> dict[tuple[int, ...] | None, list[int]]:
    """Groups are named by counting calls. If an awaited rank counts differently, where did that begin?"""
    theirs = rows(table[table["rank"].isin(missing)], CreationRow)
    has_same = {row.rank for row in theirs if row.name == name and row.members == members}
    is_off = any((row.name == name and row.members != members) for row in theirs if row.rank not in has_same)
    if not (name.isdecimal() and is_off):
        return {}
    by_name: dict[int, dict[tuple[int, ...] | None, list[int]]] = {}
    for row in rows(table[table["name"].astype(str).str.isdecimal()], CreationRow):
        by_name.setdefault(int(row.name), {}).setdefault(row.members, []).append(row.rank)
    return next((sides for _, sides in sorted(by_name.items()) if len(sides) > 1), {})


def _outdated(look: Look) -> set[int]:
    """Ranks whose dump was written before their peers': others have completed what it has not even issued."""
    if look.is_live:
        return set()
    done = look.collectives[look.collectives["done"] & ~look.collectives["op"].isin(PARTIAL_OPS)]
    newest = done.groupby("group")["seq"].max().to_dict()
    last = look.collectives.groupby(["group", "rank"], as_index=False)["seq"].max()
    return set(last.loc[last["seq"] < last["group"].map(newest).astype(float), "rank"])


def _units(look: Look, ranks: set[int]) -> list[set[int]]:
    """Ranks that fell silent together with their whole host count as one."""
    by_host: dict[str, set[int]] = {}
    for rank, row in look.rank.items():
        by_host.setdefault(row.host, set()).add(rank)
    hosts = [own for host, own in by_host.items() if host and own <= ranks]
    return hosts + [{rank} for rank in sorted(ranks.difference(*hosts))]


def _shares_a_group_without_witness(look: Look, unit: set[int], ends: set[Node]) -> bool:
    """Whether the unit could be waiting for another suspect in a group where no third rank would show it."""
    return any(
        not unit.isdisjoint(group.members) and not unit.issuperset(group.members) and ends.issuperset(group.members)
        for group in look.group.values()
        if len(group.members) <= len(ends)
    )
