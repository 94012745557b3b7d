"""A verdict for ranks without an agent, from their stacks and from whether their main threads ever wake."""

from dbgext.analysis import phases
from dbgext.analysis.explain import faults as explain
from dbgext.analysis.explain.findings import Finding, verb, where
from dbgext.analysis.explain.network import Network, network_findings
from dbgext.analysis.hangs import pace
from dbgext.analysis.hangs.waits import Doing, doing, is_in_distributed
from dbgext.analysis.verdict import Judgement
from dbgext.protocol.places import own_frame
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import duration
from dbgext.tables.look import Look

_CAVEAT = "This is from the stacks alone, and may only be a long step."
_REMEDY = "Under `dbgext run`, the collectives of each rank would settle it."


def applies(look: Look) -> bool:
    return bool(look.ranks["attached"].any() and not look.ranks["has_record"].any())


class StackAssessment:
    """The same questions as for an Assessment."""

    def __init__(self, look: Look) -> None:
        self.look = look
        self.network: Network | None = None
        threads = look.main_thread
        self._waiting = [
            rank
            for rank, row in look.rank.items()
            if row.state == "running" and doing(threads.get(rank)) != Doing.ELSEWHERE
            if is_in_distributed(threads.get(rank)) or doing(threads.get(rank)) == Doing.IN_TORCH
        ]
        self._in_init = [r for r in look.rank if any(f.function == "init_process_group" for f in look.stack_of(r))]
        self._waiting = self._in_init or self._waiting
        self._stood = max((look.rank[rank].idle for rank in self._waiting), default=0.0)
        self._allowance = pace.for_operation(look, self._waiting)
        self._others = [rank for rank in look.rank if rank not in self._waiting]

    @property
    def has_ripe_fault(self) -> bool:
        return self._stood >= self._allowance.limit

    def open_questions(self, within: float) -> list[tuple[float, int]]:
        left = self._allowance.limit - self._stood
        return [(left + 0.1, rank) for rank in self._waiting[:4]] if 0 < left <= within else []

    def ranks_to_search(self) -> list[int]:
        return self._others[:8] if self.has_ripe_fault else []

    def needs_network(self) -> bool:
        return self.has_ripe_fault and not self._others

    def add_threads(self, look: Look) -> None:
        self.look = look

    def judge(self) -> Judgement:
        look = self.look
        if not self.has_ripe_fault:
            unseen = [rank for rank in look.rank if rank not in look.main_thread or look.rank[rank].state != "running"]
            if unseen or self._stood > max(self._allowance.usual, pace.FLOOR_S):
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
                "hung", f"HUNG for at least {duration(self._stood)}: {finding.summary}. {_CAVEAT}", [finding]
            )
        who = f"{name_ranks(self._waiting)} {verb(self._waiting, 'has', 'have')}"
        clause = f"{who} waited for {duration(self._stood)}, but not for whom"
        finding = Finding(
            f"the stacks alone show that {clause}", evidence=self._places(), remedy=_REMEDY, next_step="%dist_stacks"
        )
        return Judgement("unknown", f"UNKNOWN: {finding.summary}.", [finding])

    def _calls(self) -> dict[tuple[str, str], list[int]]:
        found: dict[tuple[str, str], list[int]] = {}
        for rank in self._waiting:
            stack = self.look.stack_of(rank)
            call = phases.phase(stack) or phases.callee(stack) or "torch"
            found.setdefault((call, phases.locate(own_frame(stack))), []).append(rank)
        return dict(sorted(found.items(), key=lambda item: len(item[1])))

    def _places(self) -> list[str]:
        return [f"{name_ranks(ranks)} in {call} at {place}" for (call, place), ranks in self._calls().items()][:6]

    def _absence(self) -> Finding | None:
        """Without groups, a rank that waits for nobody is the reason only if it is the only one."""
        if len(self._others) != 1 or self.look.rank[self._others[0]].state in ("missing", "not_asked", "unreachable"):
            return None
        (rank,), look = self._others, self.look
        thread, state = look.main_thread.get(rank), look.rank[rank].state
        if thread is None and state == "running":
            return None
        activity = explain.activity(look, [rank])
        if state == "running" and thread and thread.holds_gil and thread.kernel_wait:
            state, activity = "gil_held", f"holds the GIL in native code ({phases.locate(own_frame(thread.stack))})"
        cause = state if state != "running" else "startup" if self._in_init else "absent"
        summary = f"all other ranks wait, and rank {rank} {activity}"
        return Finding(summary, cause, [rank], self._places(), next_step=f"%dist_stacks --ranks {rank} --children")

    def _odd_call(self) -> Finding | None:
        """One rank in a collective of its own. In a barrier or a transfer, it may as well be a bystander."""
        if self._others or len(calls := list(self._calls().items())) != 2:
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
