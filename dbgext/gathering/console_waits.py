"""When the prompt of a group returns, though not all its ranks have stopped, and what is then said of those."""

import time
from collections.abc import Mapping

from dbgext.gathering.rank_console import RankConsole
from dbgext.protocol.consoles import Mode
from dbgext.protocol.messages.code import Awaited, ConsoleView
from dbgext.views import console_text

_AFTER_THE_FIRST_S = 2.0  # For the others, once one rank has stopped.
_ALL_BLOCKED_S = 3.0  # A slow line is more likely than a hang. A DataLoader that waits wakes every 5 s.
_RELEASE_S = 1.0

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
        self._known: dict[int, tuple[float, str]] = {}  # By rank: when its mode began, and its activity at a prompt.
        self._told: set[int] = set()  # Those of them of which the user has heard.
        self._held_up: dict[int, Awaited] = {}  # What each waited for at the last prompt, if a stopped rank held it up.

    def begin(self, is_hurried: bool = False) -> None:
        """With a command. After an interrupt, the user wants the prompt, and no call is waited for."""
        self._began, self._is_hurried = time.monotonic(), is_hurried
        # A rank that waits answers commands. Of any other, each command must say why its output is missing.
        self._told = {rank for rank in self._told if not is_hurried and self._known[rank][1] in ("waiting", "stopped")}

    def describe(self, members: list[RankConsole]) -> dict[int, str]:
        """By rank, what it does."""
        stopped = _stopped(members)
        return {member.rank: _in_words(member, stopped) for member in members}

    def settle(self, members: list[RankConsole], focus: list[RankConsole]) -> dict[int, str] | None:
        """None while the prompt has to wait. Otherwise, what there is to say of ranks that have not stopped."""
        if not all(member.is_up_to_date or not member.is_answering for member in focus):
            return None
        stopped = _stopped(members)
        if any(self._is_being_released(member, stopped) for member in members):
            return None
        late = [member for member in focus if member.rank not in stopped]
        has_a_prompt = any(member.ready for member in focus)
        new = [member for member in late if not has_a_prompt or not self._is_known(member)]
        if not all(self._has_had_its_time(member, focus, stopped) for member in new):
            return None
        untold = [member for member in late if not self._is_known(member) or member.rank not in self._told]
        self.count_as_told(focus)
        self._held_up = {each.rank: each.view["awaits"] for each in members if _is_held_up(each, stopped)}
        return {member.rank: _in_words(member, stopped) for member in untold}

    def count_as_told(self, members: list[RankConsole]) -> None:
        self._known |= {member.rank: (member.mode_began, _activity(member)) for member in members}
        self._told |= {member.rank for member in members}

    def _is_known(self, member: RankConsole) -> bool:
        return self._known.get(member.rank) == (member.mode_began, _activity(member))

    def _is_being_released(self, member: RankConsole, stopped: Issued) -> bool:
        """The ranks that held it up have joined, and it has yet to tell that its wait is over."""
        is_in_the_same_wait = member.mode == Mode.INSPECTING and member.view.get("awaits") == self._held_up.get(
            member.rank
        )
        is_recent = time.monotonic() < self._began + _RELEASE_S
        return is_in_the_same_wait and is_recent and not holding_up(member.view, stopped)

    def _has_had_its_time(self, member: RankConsole, focus: list[RankConsole], stopped: Issued) -> bool:
        now = time.monotonic()
        stops = [each.mode_began for each in focus if each.rank in stopped]
        if _activity(member) == "waiting":
            patience = _AFTER_THE_FIRST_S if stops else _ALL_BLOCKED_S
            return self._is_hurried or now > member.mode_began + patience or _is_held_up(member, stopped)
        # A command, such as a collective, may wait for stopped ranks that are out of focus.
        may_need_others = member.is_paused and bool(stopped)
        first_stop = self._began if self._is_hurried or may_need_others else min(stops, default=now)
        return now > max(first_stop, self._began) + _AFTER_THE_FIRST_S


def _is_held_up(member: RankConsole, stopped: Issued) -> bool:
    return member.mode == Mode.INSPECTING and bool(holding_up(member.view, stopped))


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
    return _activity(member) + (
        "" if member.is_up_to_date and not member.undelivered else ", and gets its commands later"
    )
