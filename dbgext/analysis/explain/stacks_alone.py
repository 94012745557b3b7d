"""A verdict for ranks without an agent."""

from dbgext.analysis import phases
from dbgext.analysis.explain import faults as explain
from dbgext.analysis.explain.findings import Finding, verb, where
from dbgext.analysis.explain.judgement import Judgement
from dbgext.analysis.explain.network import network_findings
from dbgext.analysis.hangs import pace
from dbgext.analysis.hangs.network import Network
from dbgext.analysis.hangs.stacks_alone import StackAssessment
from dbgext.protocol.places import own_frame
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import duration
from dbgext.tables.look import Look

_CAVEAT = "This is from the stacks alone, and may only be a long step."
_REMEDY = "Under `dbgext run`, the collectives of each rank would settle it."


class StackJudge:
    def __init__(self, assessment: StackAssessment, look: Look, network: Network | None) -> None:
        self._assessment, self.look, self.network = assessment, look, network

    def judge(self) -> Judgement:
        look = self.look
        if not self._assessment.has_ripe_fault:
            unseen = [rank for rank in look.rank if rank not in look.main_thread or look.rank[rank].state != "running"]
            if unseen or self._assessment.stood > max(self._assessment.allowance.usual, pace.FLOOR_S):
                clause = (
                    f"{name_ranks(unseen)} {explain.activity(look, unseen)}" if unseen else "it is too early to tell"
                )
                return Judgement(
                    "unknown", f"UNKNOWN, from the stacks alone: {clause}.", [Finding(clause, remedy=_REMEDY)]
                )
            return Judgement("healthy", "HEALTHY, from the stacks alone: no rank stays waiting for another.")
        finding = (
            (self.network and next(iter(network_findings(look, self.network)), None))
            or self._absence()
            or self._odd_call()
        )
        if finding:
            finding.where = [place for rank in finding.culprits for place in where(look, rank)]
            return Judgement(
                "hung", f"HUNG for at least {duration(self._assessment.stood)}: {finding.summary}. {_CAVEAT}", [finding]
            )
        who = f"{name_ranks(self._assessment.waiting)} {verb(self._assessment.waiting, 'has', 'have')}"
        clause = f"{who} waited for {duration(self._assessment.stood)}, but not for whom"
        finding = Finding(
            f"the stacks alone show that {clause}", evidence=self._places(), remedy=_REMEDY, next_step="%dist_stacks"
        )
        return Judgement("unknown", f"UNKNOWN: {finding.summary}.", [finding])

    def _calls(self) -> dict[tuple[str, str], list[int]]:
        found: dict[tuple[str, str], list[int]] = {}
        for rank in self._assessment.waiting:
            stack = self.look.stack_of(rank)
            call = phases.phase(stack) or phases.callee(stack) or "torch"
            found.setdefault((call, phases.locate(own_frame(stack))), []).append(rank)
        return dict(sorted(found.items(), key=lambda item: len(item[1])))

    def _places(self) -> list[str]:
        return [f"{name_ranks(ranks)} in {call} at {place}" for (call, place), ranks in self._calls().items()][:6]

    def _absence(self) -> Finding | None:
        """Without groups, a rank that waits for nobody is the reason only if it is the only one."""
        if len(self._assessment.others) != 1 or self.look.rank[self._assessment.others[0]].state in (
            "missing",
            "not_asked",
            "unreachable",
        ):
            return None
        (rank,), look = self._assessment.others, self.look
        thread, state = look.main_thread.get(rank), look.rank[rank].state
        if thread is None and state == "running":
            return None
        activity = explain.activity(look, [rank])
        if state == "running" and thread and thread.holds_gil and thread.kernel_wait:
            state, activity = "gil_held", f"holds the GIL in native code ({phases.locate(own_frame(thread.stack))})"
        cause = state if state != "running" else "startup" if self._assessment.in_init else "absent"
        summary = f"all other ranks wait, and rank {rank} {activity}"
        return Finding(summary, cause, [rank], self._places(), next_step=f"%dist_stacks --ranks {rank} --children")

    def _odd_call(self) -> Finding | None:
        """One rank in a collective of its own. In a barrier or a transfer, it may as well be a bystander."""
        if self._assessment.others or len(calls := list(self._calls().items())) != 2:
            return None
        ((call, place), odd), ((usual, _), rest) = calls
        if (
            len(odd) > 1
            or len(rest) < 2
            or call == usual
            or any(word in call + usual for word in ("send", "recv"))
            or "barrier" in call
        ):
            return None
        summary = f"rank {odd[0]} is in {call} ({place}) while all others are in {usual}"
        return Finding(summary, "mismatch", odd, self._places(), _REMEDY, "%dist_stacks")
