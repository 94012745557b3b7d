"""The rules of `diverge`: which ranks may take their next statement, and when they have parted.

Ranks go in step, as one party. At a branch that was declared harmless the party splits into sides. Each side goes in
step by itself, so a second branch within it is still found, and waits where it leaves the branch. If the sides leave
it at different places, as after a `continue` or a `return`, the branch is widened until they meet.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from dbgext.protocol.messages.looks import Place
from dbgext.protocol.messages.walking import Order, Whereabouts
from dbgext.protocol.places import short_place

Reports = Mapping[int, Whereabouts]  # By rank.
_Position = tuple[str, ...]


@dataclass
class Divergence:
    branch: Place
    depth: int  # Of its frame.
    sides: list[list[int]]


@dataclass
class Plan:
    orders: dict[int, Order] = field(default_factory=dict)
    divergence: Divergence | None = None


def is_at_rest(report: Whereabouts) -> bool:
    return report["standing"] in ("at_gate", "halted")


def by_position(ranks: list[int], reports: Reports) -> list[list[int]]:
    """Hosts may keep a file in different folders."""
    alike: dict[_Position, list[int]] = {}
    for rank in ranks:
        position = tuple(f"{function} {short_place(file, line)}" for file, function, line in reports[rank]["stack"])
        alike.setdefault(position, []).append(rank)
    return list(alike.values())


class Party:
    def __init__(self, ranks: list[int], level: int = 0) -> None:
        self.ranks = ranks
        self._level = level  # How many harmless branches it is a side of.
        self._left_from: list[Place] = []  # The stack at which its ranks were last together.
        self._sides: list[Party] = []
        self._width: int | None = None  # Of the branch that it is in, or has just left.

    def plan(self, reports: Reports, harmless: Set[Place]) -> Plan:
        plan = Plan()
        self._add_to(plan, reports, harmless)
        return plan

    def _add_to(self, plan: Plan, reports: Reports, harmless: Set[Place]) -> bool:
        """True if it has left its branch, and waits for the other sides."""
        have_left = [side._add_to(plan, reports, harmless) for side in self._sides]
        if not all(have_left) or not all(is_at_rest(reports[rank]) for rank in self.ranks):
            return False
        sides = by_position(self.ranks, reports)
        has_rejoined = self._width is not None
        is_outside = all(reports[rank]["level"] < self._level for rank in self.ranks)
        if is_outside and (len(sides) == 1 or has_rejoined):
            return True
        if len(sides) == 1:
            self._go_on(plan, reports)
        elif self._width is not None:
            self._split(plan, sides, 0, self._width + 1)
        else:
            # The branch is in the innermost function that some rank has not returned from.
            depth = max(max(reports[rank]["kept"] for rank in self.ranks) - 1, 0)
            if self._left_from[depth] in harmless:
                self._split(plan, sides, depth, 0)
            else:
                plan.divergence = plan.divergence or Divergence(self._left_from[depth], depth, sides)
        return False

    def _go_on(self, plan: Plan, reports: Reports) -> None:
        self._sides, self._width, self._left_from = [], None, reports[self.ranks[0]]["stack"]
        alone_in = self._level if len(self.ranks) == 1 else 0
        plan.orders |= {rank: {"do": "go", "alone_in": alone_in} for rank in self.ranks}

    def _split(self, plan: Plan, sides: list[list[int]], depth: int, width: int) -> None:
        self._sides, self._width = [Party(ranks, self._level + 1) for ranks in sides], width
        for rank in self.ranks:
            plan.orders[rank] = {"do": "enter", "entry": {"level": self._level, "depth": depth, "width": width}}
