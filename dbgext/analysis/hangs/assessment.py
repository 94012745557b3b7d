"""The four steps for one look, and what further looks could settle."""

import copy
import math
from dataclasses import replace
from typing import NamedTuple

from dbgext.analysis.hangs import doubts, pace
from dbgext.analysis.hangs.facts import Facts, Strength
from dbgext.analysis.hangs.faults import Fault, find_faults
from dbgext.analysis.hangs.graph import WaitGraph
from dbgext.analysis.hangs.pace import Allowance, Standstill
from dbgext.analysis.hangs.waits import Wait, find_waits
from dbgext.protocol.places import own_frame
from dbgext.tables.devices import Devices
from dbgext.tables.look import Look
from dbgext.tables.rows import CreationRow, EntryRow

NETWORK_MAY_EXPLAIN = (None, "startup", "transport", "device", "unreachable")
_CONFIRM_S = 0.2
_LONG_S = 6.0
_MOST_SEARCHED = 8
_MOST_COMPARED = 64


class Question(NamedTuple):
    """A standstill that is settled after this time, unless this rank moves."""

    seconds: float
    rank: int
    queued: float | None  # If its stream waits, when that operation was issued: a host's moves say nothing of its end.


class Assessment:
    """A fault that only time convicts must be seen in an earlier look as well, unless it has long stood."""

    def __init__(self, look: Look, earlier: "Assessment | None" = None, devices: Devices | None = None) -> None:
        self.look = look
        self.facts = Facts(look, devices or Devices())
        self.graph = WaitGraph(self.facts, find_waits(self.facts))
        measured = [pace.measure(self.graph, fault) for fault in find_faults(self.graph)]
        self.standstills = sorted(filter(self._may_last, self._merged(self._eliminated(measured))), key=self._began)
        self._stood_before = {key for each in earlier.standstills for key in earlier._keys(each)} if earlier else set()

    def _eliminated(self, standstills: list[Standstill]) -> list[Standstill]:
        """Beside a fault that is seen, a rank that is not seen may be waiting for that."""
        has_rival = any(each.is_ripe and each.fault.cause and not each.fault.is_by_elimination for each in standstills)
        if not has_rival:
            return standstills
        doubted = [each.fault for each in standstills if each.fault.is_by_elimination or each.fault.cause is None]
        ranks = {rank for fault in doubted for rank in fault.culprits | fault.suspects}
        suspects = {rank for rank in ranks if doubts.is_suspect_beside_a_fault(self.graph, rank)}
        kept = [each for each in standstills if each.fault.cause and not each.fault.is_by_elimination]
        if suspects:
            kept.append(pace.measure(self.graph, Fault(None, set(), self.graph.waiting_for(suspects), suspects)))
        return kept

    def _merged(self, standstills: list[Standstill]) -> list[Standstill]:
        """Ranks that are absent in the same way are one fault."""
        alike: dict[object, list[Standstill]] = {}
        for each in standstills:
            alike.setdefault(self._manner(each), []).append(each)
        return [self._joined(group) if len(group) > 1 else group[0] for group in alike.values()]

    def _manner(self, standstill: Standstill) -> object:
        fault = standstill.fault
        if not fault.culprits or fault.cause in ("mismatch", "deadlock", "device") or fault.is_clean_up:
            return standstill
        rank = min(fault.culprits)
        return fault.cause, standstill.is_ripe, own_frame(self.look.stack_of(rank)), self.look.rank[rank].exception

    def _joined(self, group: list[Standstill]) -> Standstill:
        culprits = {rank for each in group for rank in each.fault.culprits}
        fault = replace(group[0].fault, culprits=culprits, operations=self.graph.waiting_for(culprits))
        return replace(min(group, key=lambda each: each.stood), fault=fault)

    def _may_last(self, standstill: Standstill) -> bool:
        """A short wait for ranks that are known to move does not."""
        awaited = standstill.fault.suspects | standstill.fault.culprits
        return standstill.is_ripe or all(self.look.rank[rank].state != "moving" for rank in awaited)

    def _began(self, standstill: Standstill) -> float:
        return min((self.graph.began(operation) for operation in standstill.fault.operations), default=math.inf)

    def _keys(self, standstill: Standstill) -> set[tuple[object, ...]]:
        """What identifies it across looks."""
        fault = standstill.fault
        waits = {self._key(wait) for operation in fault.operations for wait in operation.waits[:_MOST_COMPARED]}
        return {(rank, *wait) for rank in sorted(fault.culprits)[:4] or [-1] for wait in waits}

    def _key(self, wait: Wait) -> tuple[object, ...]:
        item = wait.item
        if isinstance(item, EntryRow):
            return wait.rank, item.group, item.seq, item.peer, wait.since if item.is_transfer and wait.since > 0 else 0
        if isinstance(item, CreationRow):
            return wait.rank, item.name
        return wait.rank, None if item.attached else item.issued, self.look.stack_of(wait.rank)

    def is_settled(self, standstill: Standstill) -> bool:
        is_sure = standstill.fault.is_proven or not self.look.is_live or self.look.is_confirmed
        is_sure = is_sure or self._has_outlasted_the_look(standstill)
        return standstill.is_ripe and (is_sure or not self._stood_before.isdisjoint(self._keys(standstill)))

    def _has_outlasted_the_look(self, standstill: Standstill) -> bool:
        """By the ranks' own records it is far older than the time between their answers, so a second would agree."""
        first = standstill.fault.operations[0]
        is_on_record = first.kind in ("collective", "transfer") and (
            first.is_on_device or first.strength == Strength.CERTAIN
        )
        return is_on_record and _LONG_S + 4 * self.look.span <= standstill.stood < math.inf

    @property
    def settled(self) -> list[Standstill]:
        return list(filter(self.is_settled, self.standstills))

    @property
    def has_ripe_fault(self) -> bool:
        return any(each.is_ripe for each in self.standstills)

    def open_questions(self, within: float) -> list[Question]:
        """Those that a look within this many seconds could settle."""
        if self.look.crowd and any(each.fault.culprits for each in self.settled):
            return []  # Another survey would hold back an answer for a fault that has only just begun.
        found = []
        confirm = pace.FLOOR_S if self.facts.only_stacks_show_progress else _CONFIRM_S
        for each in self.standstills:
            seconds = max(each.allowance.limit - each.stood + 0.05, 0.0 if each.fault.is_proven else confirm)
            if each.fault.is_stall and each.stood < pace.FLOOR_S:  # From then on it is not healthy.
                seconds = pace.FLOOR_S - each.stood + 0.05
            if not self.is_settled(each) and seconds <= within:
                wait = min(each.fault.operations[0].waits, key=lambda wait: wait.rank)
                is_watched = wait.is_stream and wait.rank in self.facts.last_completion
                found.append(Question(seconds, wait.rank, wait.since if is_watched else None))
        return found

    def ranks_to_search(self) -> list[int]:
        """The ranks whose children may be what they wait for."""
        absent = [each.fault.culprits for each in self.settled if each.fault.cause in ("absent", "startup")]
        stalls = (each for each in self.standstills if each.fault.is_stall and each.stood >= pace.FLOOR_S)
        stalled = [{min(each.fault.operations[0].waiters)} for each in stalls]
        return sorted({rank for ranks in (*absent, *stalled) for rank in sorted(ranks)[:_MOST_SEARCHED]})

    def needs_network(self) -> bool:
        return any(each.fault.cause in NETWORK_MAY_EXPLAIN and not each.fault.is_stall for each in self.settled)

    def seen_moving(self) -> "Assessment":
        """Once the ranks that seemed to wait have been seen elsewhere."""
        moving = copy.copy(self)
        moving.standstills = []
        return moving

    def after_timeout_of(self, ranks: set[int]) -> "Assessment":
        """Whatever these ranks waited for has lasted too long, whatever the job's history allows."""

        def holds_them(fault: Fault) -> bool:
            waiters = {rank for operation in fault.operations for rank in operation.waiters}
            return not ranks.isdisjoint(waiters | self.graph.ranks_behind(waiters))

        overdue = copy.copy(self)
        overdue.standstills = [
            replace(each, allowance=Allowance(limit=0)) if holds_them(each.fault) else each for each in self.standstills
        ]
        return overdue

    def with_launches(self, devices: Devices) -> "Assessment":
        """Once the job stands still, NCCL's own counts can say for whom ranks wait whose recorders cannot."""
        if not devices.behind() or all(each.fault.cause for each in self.settled):
            return self
        look = self.look
        if look.unfold:  # The counts are of real ranks, and matter only to those that stand in nothing on record.
            waits = (wait for operation in self.graph.operations for wait in operation.waits)
            on_record = {wait.rank for wait in waits if wait.kind != "unrecorded" and not wait.is_queued}
            if all(self.facts.unrecorded_need(rank) is None for rank in look.rank.keys() - on_record):
                return self
            look = look.unfold()
        again = Assessment(replace(look, is_confirmed=True), devices=devices)
        return again if again.settled else self
