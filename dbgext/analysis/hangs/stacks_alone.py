"""Waits of ranks without an agent, from their stacks and from whether their main threads ever wake."""

from dbgext.analysis.hangs import pace
from dbgext.analysis.hangs.waits import Doing, doing, is_in_distributed
from dbgext.tables.look import Look


def applies(look: Look) -> bool:
    return bool(look.ranks["attached"].any() and not look.ranks["has_record"].any())


class StackAssessment:
    """The same questions as for an Assessment."""

    def __init__(self, look: Look) -> None:
        self.look = look
        threads = look.main_thread
        self.waiting = [
            rank
            for rank, row in look.rank.items()
            if row.state == "running" and doing(threads.get(rank)) != Doing.ELSEWHERE
            if is_in_distributed(threads.get(rank)) or doing(threads.get(rank)) == Doing.IN_TORCH
        ]
        self.in_init = [r for r in look.rank if any(f.function == "init_process_group" for f in look.stack_of(r))]
        self.waiting = self.in_init or self.waiting
        self.stood = max((look.rank[rank].idle for rank in self.waiting), default=0.0)
        self.allowance = pace.for_operation(look, self.waiting)
        self.others = [rank for rank in look.rank if rank not in self.waiting]

    @property
    def has_ripe_fault(self) -> bool:
        return self.stood >= self.allowance.limit

    def open_questions(self, within: float) -> list[tuple[float, int]]:
        left = self.allowance.limit - self.stood
        return [(left + 0.1, rank) for rank in self.waiting[:4]] if 0 < left <= within else []

    def ranks_to_search(self) -> list[int]:
        return self.others[:8] if self.has_ripe_fault else []

    def needs_network(self) -> bool:
        return self.has_ripe_fault and not self.others
