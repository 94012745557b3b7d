"""Where a verdict's evidence has the job stand still, and whom it accuses."""

from typing import TypeAlias

from dbgext.analysis.explain.judgement import Judgement
from dbgext.analysis.hangs.facts import Strength
from dbgext.analysis.hangs.operations import Operation
from dbgext.analysis.hangs.pace import FLOOR_S
from dbgext.analysis.verdict import Evidence

Position: TypeAlias = tuple[str, int]  # A group's key, and a sequence number.


def position_of(operation: Operation) -> Position:
    return operation.entry.group, operation.entry.seq


class Focus:
    def __init__(self, evidence: Evidence, judgement: Judgement, by_lag: bool) -> None:
        """Lags are of the past, so for them the job counts as moving."""
        assessment = evidence.assessment
        self.look, self.graph = evidence.look, assessment.graph
        self.culprits = self.look.rank.keys() & judgement.culprits
        self.suspects = self.look.rank.keys() & judgement.suspects
        self.accused = self.culprits | self.suspects
        lasting = assessment.settled or [each for each in assessment.standstills if each.stood >= FLOOR_S]
        self.faults = [each.fault for each in lasting if not by_lag]
        # In a job that moves, what is pending or missing only shows that its ranks were asked at different moments.
        self.is_moving = not self.faults
        self.held = [] if self.is_moving else [each for each in self.graph.operations if each in self.graph.held]
        self.faulty = {operation for fault in self.faults for operation in _foremost(fault.operations)}
        self.fault_positions = {position_of(each) for each in self.faulty if each.kind == "collective"}
        self.fault_positions |= {finding.position for finding in judgement.findings if finding.position and not by_lag}

    def is_telling(self, operation: Operation) -> bool:
        """Whether a rank stands in it, or an accused rank owes it."""
        is_stood_in = any(wait.strength > Strength.LOOSE for wait in operation.waits)
        return operation in self.faulty or is_stood_in or not self.accused.isdisjoint(operation.missing)


def _foremost(operations: list[Operation]) -> list[Operation]:
    """Those that a rank has got to. The others are queued behind them."""
    return [each for each in operations if not each.is_queued] or operations[:1]
