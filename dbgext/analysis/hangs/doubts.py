"""Step 3: when a root of the graph may be waiting too, for something that cannot be seen. It is then only a suspect."""

from collections.abc import Iterator
from enum import Enum

from dbgext.analysis.endings.exceptions import raised_in_communication
from dbgext.analysis.hangs.facts import STILL_S, Facts, Strength
from dbgext.analysis.hangs.graph import Node, WaitGraph, actors_of
from dbgext.tables.look import Look

_MOST_UNITS = 32


class Doubt(Enum):
    NONE = "it is seen to wait for no peer"
    UNSEEN = "it is not seen to wait, and not seen not to. It is at fault if nothing else can be"
    EXCUSED = "there is reason to think that it waits, or that it is not the one that is waited for"


def about(graph: WaitGraph, rank: int) -> Doubt:
    facts, row, operations = graph.facts, graph.look.rank[rank], graph.waiting_for([rank])
    if row.state == "stopped" or row.paused or facts.is_training(rank):
        return Doubt.NONE
    is_victim = row.state == "exited" and raised_in_communication(row.exception_stack, row.exception)
    is_one_of_several = all(operation.needs_only_one for operation in operations)
    is_not_current = row.state in ("not_asked", "moving") or rank in facts.outdated
    is_only_polled_for = all(each.kind == "outside" and not graph.is_for_a_lock(each) for each in operations)
    may_yet_write = is_only_polled_for and graph.is_at_work(rank)
    if is_victim or is_one_of_several or may_yet_write or is_not_current or _seems_to_wait(facts, rank):
        return Doubt.EXCUSED
    if all(operation.kind == "unrecorded" for operation in operations):
        return Doubt.UNSEEN
    if row.state == "gil_held":  # Calls into a stuck device do not always release the GIL.
        return Doubt.UNSEEN if facts.uses_gpus or fell_silent_meanwhile(graph, rank) else Doubt.NONE
    if row.state == "exited" or _never_started(graph, rank):
        return Doubt.NONE
    return Doubt.UNSEEN if facts.waits_for_device(rank) or not row.has_record else Doubt.NONE


def is_suspect_beside_a_fault(graph: WaitGraph, rank: int) -> bool:
    """Waits that are not on record are taken to be waits for that fault."""
    is_awaited = any(operation.kind != "unrecorded" for operation in graph.waiting_for([rank]))
    return is_awaited and not _seems_to_wait(graph.facts, rank)


def _seems_to_wait(facts: Facts, rank: int) -> bool:
    """Without a GPU, a call that waits for a peer does not keep the GIL."""
    is_in_a_wait = facts.unrecorded_need(rank) == Strength.LIKELY
    return is_in_a_wait and (facts.look.rank[rank].state != "gil_held" or facts.uses_gpus)


def _never_started(graph: WaitGraph, rank: int) -> bool:
    """The rendezvous has no groups, so it misses a rank whatever the others do. Half of the job must be seen."""
    look = graph.look
    is_awaited_at_start = all(operation.kind == "init" for operation in graph.waiting_for([rank]))
    return look.rank[rank].state == "missing" and is_awaited_at_start and look.size <= 2 * look.count(look.main_thread)


def fell_silent_meanwhile(graph: WaitGraph, rank: int) -> bool:
    """Whether the GIL was taken after the others began to wait, and not by the thread that trains."""
    row, thread = graph.look.rank[rank], graph.look.training_thread.get(rank)
    if row.state != "gil_held" or not row.silent:  # Only a sidecar knows since when.
        return False
    is_late = any(operation.age > row.silent + STILL_S for operation in graph.waiting_for([rank]))
    return is_late and not (thread and thread.holds_gil)


def sole_explanations(graph: WaitGraph, unseen: set[int], eligible: set[int], faulty: set[Node]) -> Iterator[set[int]]:
    """Among the `unseen` roots, the `eligible` ones that cannot be waiting for another of them, or for a fault."""
    look = graph.look
    units = _units(look, unseen) if eligible and look.count(unseen) == len(unseen) else []  # Else they are too many.
    # One may wait for another in a send or receive, which nobody else would show.
    if len(units) > _MOST_UNITS or (len(units) > 1 and look.entries["is_transfer"].any()):
        return
    # Dumps without groups do not tell the job's size. With a lone witness, more are likely to be lost than one.
    if not look.is_live and not look.groups["members_known"].any() and len(look.rank) - len(unseen) < 2:
        return
    for unit in (unit for unit in units if unit <= eligible):
        operations = [operation for operation in graph.waiting_for(unit) if operation.strength > Strength.LOOSE]
        is_awaited_alone = any(op.awaited <= unit and not op.needs_only_one for op in operations)
        held_by_others = graph.reach(actors_of(unseen - unit) | faulty, backwards=True)
        may_wait_there = any(op.kind != "transfer" and op in held_by_others for op in operations)
        if is_awaited_alone and not may_wait_there and not _shares_a_group_without_witness(look, unit, unseen):
            yield unit


def _units(look: Look, ranks: set[int]) -> list[set[int]]:
    """Ranks that fell silent together with their whole host count as one."""
    by_host: dict[str, set[int]] = {}
    concerned = {look.rank[rank].host for rank in ranks}
    for rank, host in look.hosts.items():
        if host in concerned:
            by_host.setdefault(host, set()).add(rank)
    hosts = [own for host, own in by_host.items() if host and own <= ranks]
    return hosts + [{rank} for rank in sorted(ranks.difference(*hosts))]


def _shares_a_group_without_witness(look: Look, unit: set[int], unseen: set[int]) -> bool:
    """Whether the unit could be waiting for another suspect in a group where no third rank would show it."""
    return any(
        not unit.isdisjoint(group.members) and not unit.issuperset(group.members) and unseen.issuperset(group.members)
        for group in look.group.values()
        if len(group.members) <= len(unseen)
    )
