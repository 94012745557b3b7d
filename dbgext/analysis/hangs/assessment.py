"""What one look shows, and what further looks could settle."""

import math
from dataclasses import replace

from dbgext.analysis.differences import alignment
from dbgext.analysis.endings.exceptions import have_all_ended
from dbgext.analysis.hangs.faults import Fault, FaultFinder
from dbgext.analysis.hangs.network import refused_on_loopback
from dbgext.analysis.hangs.wait_graph import PARTIAL_OPS, WaitGraph
from dbgext.analysis.hangs.waits import find_waits
from dbgext.tables.look import Look

NETWORK_MAY_EXPLAIN = (None, "startup", "transport", "device", "unreachable")
_CONFIRM_S = 0.2


class Assessment:
    """A fault that only history convicts must be seen in an earlier look as well."""

    def __init__(self, look: Look, earlier: "Assessment | None" = None) -> None:
        self.look = look = _with_failures_pending(look)
        self.graph = WaitGraph(look, find_waits(look))
        self.faults = sorted(filter(self._may_last, FaultFinder(self.graph).find()), key=self._began)
        self._stood_before = {key for fault in (earlier.faults if earlier else []) for key in _waits_of(fault)}

    def _may_last(self, fault: Fault) -> bool:
        """A short wait for ranks that are known to move does not."""
        return fault.is_ripe or not any(self.look.rank[rank].state == "moving" for rank in fault.suspects)

    def _began(self, fault: Fault) -> float:
        return min((self.graph.began(operation) for operation in fault.operations), default=math.inf)

    def is_settled(self, fault: Fault) -> bool:
        is_sure = fault.is_proven or not self.look.is_live or self.look.is_confirmed
        return fault.is_ripe and (is_sure or not self._stood_before.isdisjoint(_waits_of(fault)))

    @property
    def settled(self) -> list[Fault]:
        return list(filter(self.is_settled, self.faults))

    def open_questions(self, within: float) -> list[tuple[float, int]]:
        """For each fault that a look within this many seconds could settle: how long to wait, and whom to watch."""
        found = []
        for fault in self.faults:
            seconds = max(fault.allowance.limit - fault.stood + 0.05, 0.0 if fault.is_proven else _CONFIRM_S)
            if not self.is_settled(fault) and seconds <= within:
                watched = fault.operations[0].waiters if fault.operations else fault.suspects
                found.append((seconds, min(watched)))
        return found

    def ranks_to_search(self) -> list[int]:
        """The culprits whose children may be what they wait for."""
        absent = (fault for fault in self.faults if fault.cause in ("absent", "startup") and self.is_settled(fault))
        return [rank for fault in absent for rank in sorted(fault.culprits)[:8]]

    @property
    def has_ripe_fault(self) -> bool:
        return any(fault.is_ripe for fault in self.faults)

    def needs_network(self) -> bool:
        if have_all_ended(self.look):
            return bool(refused_on_loopback(self.look))
        return any(self.is_settled(fault) and fault.cause in NETWORK_MAY_EXPLAIN for fault in self.faults)


def _waits_of(fault: Fault) -> set[tuple[object, ...]]:
    """What identifies a standstill across looks."""
    waits = {(wait.rank, wait.since) for operation in fault.operations for wait in operation.waits[:64]}
    return {(rank, *wait) for rank in sorted(fault.culprits)[:4] or [-1] for wait in waits} or {
        tuple(sorted(fault.suspects))
    }


def _with_failures_pending(look: Look) -> Look:
    """gloo retires a collective that timed out. In a dump, a rank's last one has failed if it cannot have succeeded."""
    if look.is_live or not (look.entries["backend"] == "gloo").any():
        return look
    last = look.collectives.groupby("rank").tail(1)
    last = last[last["done"] & (last["backend"] == "gloo")]
    reached = {group: min(by_rank.values()) for group, by_rank in look.last_seq.items()}
    lacks_a_member = (last["seq"] == last["group"].map(reached) + 1) & ~last["op"].isin(PARTIAL_OPS)
    conflicts = alignment.conflicts(look)
    final = conflicts.index.isin(last.index) & conflicts["done"]
    is_final = final.groupby([conflicts["group"], conflicts["seq"]]).transform("all")
    failed = last.index[lacks_a_member].union(conflicts.index[is_final.astype(bool)])
    return replace(look, entries=look.entries.assign(done=look.entries["done"] & ~look.entries.index.isin(failed)))
