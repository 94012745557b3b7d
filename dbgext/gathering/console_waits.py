"""When the prompt of a group returns, though not all its ranks have stopped, and what is then said of those."""

import time
from collections.abc import Mapping

from dbgext.gathering.rank_console import RankConsole
from dbgext.protocol.consoles import Mode
from dbgext.protocol.messages.code import ConsoleView
from dbgext.views import console_text

_AFTER_THE_FIRST_S = 2.0  # For the others, once one rank has stopped.
_ALL_BLOCKED_S = 5.0  # A slow line is more likely than a hang.

Issued = Mapping[int, Mapping[str, int]]  # By rank and group.


def holding_up(view: ConsoleView, at_rest: Issued) -> list[int]:
    """Those of the ranks at rest without which a blocked rank cannot go on."""
    awaits = view.get("awaits", {})
    if "number" not in awaits:
        return [rank for rank in at_rest if rank == awaits.get("peer")]
    number = awaits["number"]
    return [rank for rank, issued in at_rest.items() if issued.get(awaits["group"], number) < number]


class Waits:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._is_hurried = False
        self._told: dict[int, tuple[float, str]] = {}  # By rank: when its mode began, and what was said of it.

    def begin(self, is_hurried: bool = False) -> None:
        """With a command. After an interrupt, the user wants the prompt, and no call is waited for."""
        self._began, self._is_hurried = time.monotonic(), is_hurried
        if is_hurried:
            self._told = {}

    def describe(self, members: list[RankConsole]) -> dict[int, str]:
        """By rank, what it does."""
        stopped = _stopped(members)
        return {member.rank: _in_words(member, stopped) for member in members}

    def settle(self, members: list[RankConsole], focus: list[RankConsole]) -> dict[int, str] | None:
        """None while the prompt has to wait. Otherwise, what there is to say of ranks that have not stopped."""
        if not all(member.is_up_to_date or not member.is_answering for member in focus):
            return None
        stopped = _stopped(members)
        late = [member for member in focus if member.rank not in stopped]
        self._told = {member.rank: self._told[member.rank] for member in late if member.rank in self._told}
        has_a_prompt = any(member.ready for member in focus)
        news = [member for member in late if not has_a_prompt or not self._is_told(member)]
        if not all(self._has_had_its_time(member, focus, stopped) for member in news):
            return None
        words = {member.rank: _in_words(member, stopped) for member in news if not self._is_told(member)}
        self.count_as_told(news)
        return words

    def count_as_told(self, members: list[RankConsole]) -> None:
        self._told |= {member.rank: (member.mode_began, _activity(member)) for member in members}

    def _is_told(self, member: RankConsole) -> bool:
        return self._told.get(member.rank) == (member.mode_began, _activity(member))

    def _has_had_its_time(self, member: RankConsole, focus: list[RankConsole], stopped: Issued) -> bool:
        now = time.monotonic()
        stops = [each.mode_began for each in focus if each.rank in stopped]
        if _activity(member) == "waiting":
            patience = _AFTER_THE_FIRST_S if stops else _ALL_BLOCKED_S
            return self._is_hurried or now > member.mode_began + patience or bool(holding_up(member.view, stopped))
        first_stop = self._began if self._is_hurried else min(stops, default=now)
        return now > max(first_stop, self._began) + _AFTER_THE_FIRST_S


def _stopped(members: list[RankConsole]) -> Issued:
    return {member.rank: member.view.get("issued", {}) for member in members if _activity(member) == "stopped"}


def _activity(member: RankConsole) -> str:
    if not member.is_answering:
        return "not answering"
    if not member.is_paused:
        return "running"
    if not member.ready:
        return "busy with a command"
    return "stopped" if member.mode == Mode.STOPPED else "waiting"


def _in_words(member: RankConsole, stopped: Issued) -> str:
    if _activity(member) == "waiting":
        return console_text.waiting(member.view, holding_up(member.view, stopped))
    if _activity(member) == "stopped":
        return f"stopped at {console_text.place_in(member.view)}"
    return _activity(member)
