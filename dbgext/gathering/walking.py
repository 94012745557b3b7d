"""Leading the ranks of a console on a walk: to one line, or on to where they diverge."""

import itertools
import math
import threading
import time
from collections.abc import Callable

from dbgext.gathering.console_waits import holding_up
from dbgext.gathering.lockstep import Divergence, Party, by_position, is_at_rest
from dbgext.gathering.rank_console import Connection, RankConsole
from dbgext.protocol import handlers
from dbgext.protocol.consoles import Mode
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import Code
from dbgext.protocol.messages.looks import Place
from dbgext.protocol.messages.walking import Goal, Order, Whereabouts
from dbgext.protocol.ranksets import name_ranks
from dbgext.views import console_text

_GATE_WAIT_S = 0.05
_GATHER_S = 3.0
_BLOCKED_AT_OPENING_S = 1.5
_BLOCKED_IN_STEP_S = 10.0  # Long enough for a host that waits for its GPU's step.
_LAST_GATE_S = 0.3
_LONG_WALK_S = 2.0
_RETRY_S = 0.2


class _WalkEndedError(DbgextError):
    """Its text says why."""


class Guide:
    """One walk at a time. However that ends, the ranks stop."""

    def __init__(self, connection: Connection, tell: Callable[[str], None]) -> None:
        self.cancelled = threading.Event()
        self._connection, self._tell = connection, tell
        self._members: dict[int, RankConsole] = {}
        self._reports: dict[int, Whereabouts] = {}
        self._progressed_at = 0.0  # When a rank last ran a line of the user's.
        self._numbers = itertools.count(1)
        self._party: Party | None = None  # Of the last `diverge`.
        self._found: Place | None = None
        self._harmless: set[Place] = set()

    def gather(self, members: list[RankConsole], is_opening: bool) -> None:
        """Stop ranks that run, at one line if they can come to one soon. Those of a new console have set out."""
        self._take(members)
        self._party = None
        try:
            self._exchange({} if is_opening else self._to_all({"do": "begin"}), wait=0)
            # A rank that has stopped by itself is where the user wants it.
            if all(report["standing"] in ("moving", "at_gate") for report in self._reports.values()):
                self._bring_together(time.monotonic() + _GATHER_S, _BLOCKED_AT_OPENING_S)
        except _WalkEndedError:
            pass
        finally:
            self._halt()
            if late := [rank for rank, report in self._reports.items() if report["standing"] == "moving"]:
                self._connection.ask(self._connection.stopping(), late)

    def diverge(self, members: list[RankConsole]) -> None:
        self._take(members)
        self._harmless |= {self._found} if self._found else set()
        self._found = None
        try:
            self._explain(self._go_in_step(self._resume() or self._begin()))
        except _WalkEndedError as ending:
            self._tell(f"{ending}\n")
        finally:
            self._halt()

    def _take(self, members: list[RankConsole]) -> None:
        self._members, self._reports = {member.rank: member for member in members}, {}
        self._progressed_at = time.monotonic()

    def _resume(self) -> Party | None:
        """The last walk can go on if no command has moved its ranks since."""
        if not self._party or self._party.ranks != list(self._members):
            return None
        self._exchange(self._to_all({"do": "resume"}), wait=0)
        is_intact = all(report["standing"] not in ("off", "held") for report in self._reports.values())
        return self._party if is_intact else None

    def _begin(self) -> Party:
        self._party = None
        self._exchange(self._to_all({"do": "begin"}), wait=0)
        if held := [rank for rank, report in self._reports.items() if report["standing"] == "held"]:
            raise _WalkEndedError(
                f"*** {name_ranks(held).capitalize()} cannot be stepped, having raised or training off the main "
                "thread. `focus` on the others."
            )
        if not self._are_together():
            self._tell("The ranks are at different lines, so they first run to the end of their next collective.\n")
            if not self._bring_together(math.inf, _BLOCKED_IN_STEP_S):
                raise _WalkEndedError("They did not come to one line. Try a breakpoint that all of them pass.")
        self._party = Party(list(self._members))
        return self._party

    def _go_in_step(self, party: Party) -> Divergence:
        remark_at = time.monotonic() + _LONG_WALK_S
        while not (plan := party.plan(self._reports, self._harmless)).divergence:
            if not plan.orders and self._is_blocked(_BLOCKED_IN_STEP_S):
                raise _WalkEndedError("The ranks cannot go on in step, since some are blocked.")
            if time.monotonic() > remark_at:
                self._tell("The ranks run in step, and have not diverged so far. An interrupt stops them.\n")
                remark_at = math.inf
            self._advance(plan.orders)
        if plan.orders:  # Other sides count theirs as given.
            self._advance(plan.orders)
        return plan.divergence

    def _explain(self, divergence: Divergence) -> None:
        ranks = sorted(rank for side in divergence.sides for rank in side)
        self._found = divergence.branch
        self._exchange({rank: {"do": "explain", "depth": divergence.depth} for rank in ranks}, wait=0)
        self._check_on_the_ranks()
        self._tell(console_text.divergence(divergence.branch, divergence.sides, self._reports))

    def _bring_together(self, deadline: float, patience: float) -> bool:
        """Ranks that run the same program are at the same line just after the same collective."""
        groups = [set(report["issued"]) for report in self._reports.values()]
        every, shared = sorted(set.union(*groups)), sorted(set.intersection(*groups))
        # Ranks in groups of their own may issue more than the others.
        for counted in [every, shared] if shared and shared != every else [every]:
            goal: Goal = {"groups": counted, "count": max(self._count(rank, counted) for rank in self._members) + 1}
            while time.monotonic() < deadline:
                behind = [rank for rank in self._at_rest() if self._count(rank, counted) < goal["count"]]
                if not behind and (len(self._at_rest()) == len(self._members) or self._is_blocked(patience)):
                    break
                self._advance({rank: {"do": "go", "goal": goal} for rank in behind})
            if self._are_together():
                return True
        return False

    def _count(self, rank: int, groups: list[str]) -> int:
        return sum(self._reports[rank]["issued"].get(name, 0) for name in groups)

    def _at_rest(self) -> list[int]:
        return [rank for rank, report in self._reports.items() if is_at_rest(report)]

    def _are_together(self) -> bool:
        at_rest = self._at_rest()
        has_own_code = all(self._reports[rank]["stack"] for rank in at_rest)
        return len(at_rest) == len(self._members) and has_own_code and len(by_position(at_rest, self._reports)) == 1

    def _is_blocked(self, patience: float) -> bool:
        """Whether all that move are in a call which has lasted, or which waits for a rank at rest."""
        at_rest = {rank: self._reports[rank]["issued"] for rank in self._at_rest()}
        moving = [member for rank, member in self._members.items() if rank not in at_rest]
        if not moving or not all(member.mode == Mode.INSPECTING and member.ready for member in moving):
            return False
        has_lasted = time.monotonic() - self._progressed_at > patience
        return has_lasted or any(holding_up(member.view, at_rest) for member in moving)

    def _advance(self, orders: dict[int, Order]) -> None:
        self._exchange(orders, _GATE_WAIT_S)
        if self.cancelled.is_set():
            raise _WalkEndedError("Interrupted before the ranks diverged.")
        self._check_on_the_ranks()

    def _check_on_the_ranks(self) -> None:
        if left := [rank for rank, report in self._reports.items() if report["standing"] in ("off", "held")]:
            raise _WalkEndedError(f"{name_ranks(left).capitalize()} stopped before the ranks diverged.")

    def _to_all(self, order: Order) -> dict[int, Order]:
        return dict.fromkeys(self._members, order)

    def _exchange(self, orders: dict[int, Order], wait: float) -> None:
        """Give the orders, and hear from all that may have moved. A rank may hold the GIL for a while."""
        at_rest = set(self._at_rest())
        asked = [rank for rank in self._members if rank in orders or rank not in at_rest]
        numbered = self._numbered(orders)
        while asked := self._ask(asked, numbered, wait):
            if gone := [rank for rank in asked if self._members[rank].mode == Mode.CLOSED]:
                self._party = None
                raise _WalkEndedError(f"{name_ranks(gone).capitalize()} left before the ranks diverged.")
            if self.cancelled.wait(_RETRY_S):
                self._party = None
                raise _WalkEndedError(f"Interrupted, with no answer from {name_ranks(asked)}.")

    def _numbered(self, orders: dict[int, Order]) -> dict[str, Order]:
        number = next(self._numbers)
        return {str(rank): {**order, "number": number} for rank, order in orders.items()}

    def _ask(self, ranks: list[int], orders: dict[str, Order], wait: float) -> list[int]:
        """Returns those that did not answer."""
        query = handlers.PDB_WALK({"console": self._connection.id, "orders": orders, "wait": wait})
        replies = self._connection.ask(query, ranks)
        for answer in replies.answers:
            if answer.rank in self._reports and answer.body["lines"] != self._reports[answer.rank]["lines"]:
                self._progressed_at = time.monotonic()
            self._reports[answer.rank] = answer.body
            self._members[answer.rank].await_version(answer.body.get("version", 0))
        for rank, failure in replies.failures.items():
            if failure.code in (Code.OUR_FAULT, Code.UNREADABLE):
                self._party = None
                raise _WalkEndedError(f"*** Rank {rank} cannot go in step: {failure}.")
        return [int(rank) for rank in replies.failures]

    def _halt(self) -> None:
        ranks = [rank for rank, member in self._members.items() if member.mode != Mode.CLOSED]
        try:
            silent = self._ask(ranks, self._numbered(self._to_all({"do": "halt"})), _LAST_GATE_S)
        except DbgextError:
            silent = ranks
        for rank in silent:
            self._members[rank].undelivered.append(self._connection.stopping())
