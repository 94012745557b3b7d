"""A pdb console on one rank or on several: one prompt, and one transcript in which equal output stands once."""

import atexit
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from dbgext.gathering.asking import Asker
from dbgext.gathering.console_lines import QUITS, is_focus_command, repetition_of, split_commands
from dbgext.gathering.console_opening import choose_ranks, is_all, open_on
from dbgext.gathering.console_waits import Waits
from dbgext.gathering.rank_console import Connection, RankConsole
from dbgext.gathering.walking import Guide
from dbgext.protocol import handlers
from dbgext.protocol.consoles import Mode
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.code import ConsoleView
from dbgext.protocol.ranksets import Ranks, format_ranks, name_ranks, parse_ranks, select_ranks
from dbgext.protocol.text import printable
from dbgext.sources.base import Source
from dbgext.views import console_panes, console_text

_TICK_S = 0.1
_HELD_BACK_S = 1.0  # Output waits this long for that of the other ranks.
_MODES = (Mode.STOPPED, Mode.INSPECTING, Mode.BREAKING, Mode.RUNNING)  # A group has the first that a rank in focus has.


class Console:
    """`run` sends a pdb command and returns its output. Closing it, or losing it, resumes the ranks."""

    def __init__(self, source: Source, ranks: Ranks, timeout: float, take_over: bool = False) -> None:
        chosen = choose_ranks(Asker(source, timeout), ranks)
        self.is_group = len(chosen) > 1
        self.on_change: Callable[[], None] = lambda: None
        self._connection = Connection(source, chosen, timeout)
        self._changed = self._connection.changed
        states, self._unread = open_on(self._connection, chosen, take_over)
        self.ranks, self.rank, self.world_size = sorted(states), min(states), self._connection.world_size
        self._members = [RankConsole(self._connection, rank, self._note_change) for rank in self.ranks]
        self._focus = set(self.ranks)
        self._waits, self._guide = Waits(), Guide(self._connection, self._tell)
        self._walk: Mode | None = None  # What the group shows as while it is on a walk.
        self._sending = threading.Lock()
        self._has_news = False
        self._repeated = ""  # By an empty line.
        self._following: deque[str] = deque()  # The rest of a line with `;;`.
        self._held_since: float | None = None
        self._sent = max(state["accepted"] for state in states.values())
        self._group_stops = sum(state.get("group_stops", 0) for state in states.values())
        for member in self._members:
            member.leaves_hold = member.rank != self.rank
            member.note(states[member.rank])
            member.start()
        atexit.register(self.close)
        if self.is_group:
            self._set_out(Mode.BREAKING, partial(self._guide.gather, self._members, is_opening=True))
        threading.Thread(target=self._watch, name="dbgext-console", daemon=True).start()

    def __enter__(self) -> "Console":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def focus(self) -> list[int]:
        """The ranks that get the commands."""
        return [member.rank for member in self._in_focus()]

    @property
    def mode(self) -> Mode:
        with self._changed:
            modes = [member.mode for member in self._in_focus()]
            return (self._walk or min(modes, key=_MODES.index)) if modes else Mode.CLOSED

    @property
    def ready(self) -> bool:
        with self._changed:
            return self._has_settled() and not self._following if self.is_group else self._members[0].ready

    @property
    def prompt(self) -> str:
        is_narrowed = len(self._in_focus()) < len(self._open())
        return f"(Pdb {format_ranks(self.focus, most=4)}) " if is_narrowed else "(Pdb) "

    @property
    def is_walking(self) -> bool:
        return self._walk is not None

    @property
    def has_running_ranks(self) -> bool:
        return self.is_group and any(member.mode != Mode.STOPPED or not member.ready for member in self._in_focus())

    @property
    def expects_stop(self) -> bool:
        return self.is_walking or bool(self._following) or any(member.expects_stop for member in self._in_focus())

    @property
    def warning(self) -> str:
        warnings = (member.warning for member in self._open() if member.warning)
        return next(warnings, "") if any(member.is_paused for member in self._open()) else ""

    @property
    def polled(self) -> float:
        """When a rank last answered."""
        return max(member.polled for member in self._members)

    @property
    def view(self) -> ConsoleView:
        """Of the first rank in focus that has a frame to show."""
        in_focus = self._in_focus() or self._members
        return next((member for member in in_focus if member.is_paused), in_focus[0]).view

    @property
    def panes(self) -> console_panes.Panes:
        """The view, and of a group where each rank is and which variables differ."""
        with self._changed:
            if not self.is_group:
                return console_panes.of_one(self.view)
            paused = {member.rank: member.view for member in self._open() if member.is_paused}
            return console_panes.of_group(self.view, paused, self._waits.describe(self._open()), self.focus)

    def run(self, command: str, timeout: float | None = None) -> str:
        """Wait for the prompt, send a command, and return the output up to the next prompt or `timeout` seconds."""
        self.wait(timeout)
        self.send(command)
        self.wait(timeout)
        return self.read()

    def send(self, command: str) -> None:
        if self.mode == Mode.CLOSED:
            raise DbgextError("The console is closed. Open another with pdb.")
        with self._sending:
            # A group's lines are split and repeated here: its ranks may each have had another last command.
            first, *rest = (
                split_commands(command if command.strip() else self._repeated) if self.is_group else [command]
            )
            self._following.extend(rest)
            self._run(first)
        self._note_change()

    def wait(self, timeout: float | None = None) -> bool:
        """Until the console can take a command or has closed. False if the time ran out."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with self._changed:
            while not (is_over := self.ready or self.mode == Mode.CLOSED) and time.monotonic() < deadline:
                self._changed.wait(min(_TICK_S, deadline - time.monotonic()))
            return is_over

    def read(self) -> str:
        """The output since the last read."""
        with self._changed:
            is_overdue = self._held_since is not None and time.monotonic() > self._held_since + _HELD_BACK_S
            if not self.is_group or self.ready or is_overdue or self.mode == Mode.CLOSED:
                self._collect_output()
            text, self._unread = self._unread, ""
        return text

    def interrupt(self) -> None:
        """End the command that runs, or else stop the ranks."""
        with self._changed:
            while self._following:
                self._tell(f"*** Dropped: {self._following.popleft()}\n")
            if self._walk:
                return self._guide.cancelled.set()
            members = self._in_focus()
            if self.is_group and members == self._open() and all(member.mode == Mode.RUNNING for member in members):
                return self._set_out(Mode.BREAKING, partial(self._guide.gather, members, is_opening=False))
            self._waits.begin(is_hurried=True)
        with contextlib.suppress(DbgextError):
            self._connection.ask(handlers.PDB_INTERRUPT({"console": self._connection.id}), _ranks_of(members))
        return None

    def complete(self, text: str) -> tuple[int, list[str]]:
        """Where the name that ends `text` starts, and what may replace it."""
        rank = next((member.rank for member in self._in_focus() if member.is_paused), self.rank)
        try:
            reply = self._connection.ask_one(
                handlers.PDB_COMPLETE({"console": self._connection.id, "text": text}), rank
            )
        except DbgextError:
            return len(text), []
        own = [word for word in ("diverge", "focus") if self.is_group and text and word.startswith(text)]
        return reply["start"], sorted([*own, *map(printable, reply["matches"])])

    def close(self) -> None:
        self._guide.cancelled.set()
        with contextlib.suppress(DbgextError):
            self._connection.ask(handlers.PDB_CLOSE({"console": self._connection.id}), _ranks_of(self._open()))
        for member in self._members:
            member.end()

    def _open(self) -> list[RankConsole]:
        return [member for member in self._members if member.mode != Mode.CLOSED]

    def _in_focus(self) -> list[RankConsole]:
        """If all of those have gone, the others."""
        return [member for member in self._open() if member.rank in self._focus] or self._open()

    def _has_settled(self) -> bool:
        """Whether the last command of a group is over, as far as the prompt goes. Its output is then collected."""
        if self._walk or self._sending.locked() or not self._open():
            return False
        if (news := self._waits.settle(self._open(), self._in_focus())) is None:
            return False
        self._collect_output()
        self._unread += console_text.labelled(news)
        return True

    def _run(self, command: str) -> None:
        line = command.strip()
        if not self.is_group:
            return self._deliver(command)
        self._repeated = repetition_of(line)
        if line in QUITS:
            self.close()
        elif self._walk:
            self._tell("*** Not run, since the ranks are running. An interrupt stops them.\n")
        elif is_focus_command(line):
            self._change_focus(line.removeprefix("focus").strip())
        elif line == "diverge":
            self._diverge()
        elif line in ("help focus", "help diverge"):
            self._tell(console_text.HELP)
        elif line:
            self._tell(console_text.HELP if line in ("h", "help") else "")
            self._deliver(command)
        return None

    def _diverge(self) -> None:
        members = self._in_focus()
        unable = [member for member in members if not member.is_answering or (member.is_paused and not member.ready)]
        if len(members) < 2:
            self._tell("*** `diverge` compares ranks, and only one is in focus. `focus all` widens.\n")
        elif unable:
            who = name_ranks(_ranks_of(unable)).capitalize()
            self._tell(f"*** {who} cannot take a command now. Wait, or `focus` on the others.\n")
        else:
            self._set_out(Mode.RUNNING, partial(self._guide.diverge, members))

    def _run_following(self) -> None:
        with self._changed:
            if not self._following or not self._has_settled() or not self._sending.acquire(blocking=False):
                return
            line = self._following.popleft()
        try:
            self._run(line)
        finally:
            self._sending.release()
            self._note_change()

    def _change_focus(self, ranks: str) -> None:
        known = _ranks_of(self._open())
        try:
            if ranks:
                self._focus = select_ranks(None if is_all(ranks) else parse_ranks(ranks), known, "This console")
        except DbgextError as error:
            return self._tell(f"*** {error}\n")
        with self._changed:
            self._waits.begin(is_hurried=True)
            states = self._waits.describe(self._open())
            self._waits.count_as_told(self._in_focus())
        headline = f"In focus: {name_ranks(self.focus)}, of {format_ranks(known, most=8)}.\n"
        return self._tell(headline + console_text.labelled(states))

    def _deliver(self, line: str) -> None:
        with self._changed:
            self._sent += 1
            number, members = self._sent, self._in_focus()
            self._waits.begin()
            for member in members:
                member.await_command(number)
            in_reach = [member for member in members if member.is_answering and not member.undelivered]
            # Ranks that may be blocked come first: a step of the others may end their calls.
            blocked = [member.rank for member in in_reach if member.mode != Mode.STOPPED]
        query = handlers.PDB_SEND({"console": self._connection.id, "number": number, "line": line})
        delivered: set[int] = set()
        try:
            for ranks in (blocked, [member.rank for member in in_reach if member.rank not in blocked]):
                with contextlib.suppress(DbgextError):
                    delivered |= {answer.rank for answer in self._connection.ask(query, ranks).answers}
        finally:  # The threads of the others try again, and tell why if that is of no use.
            for member in members:
                if member.rank not in delivered:
                    member.undelivered.append(query)

    def _set_out(self, shown_as: Mode, walk: Callable[[], None]) -> None:
        def lead() -> None:
            try:
                walk()
            except DbgextError as error:
                self._tell(f"*** {error}\n")
            finally:
                with self._changed:
                    self._walk = None
                    self._waits.begin(is_hurried=True)
                    self._note_change()

        self._guide.cancelled.clear()
        self._walk = shown_as
        threading.Thread(target=lead, name="dbgext-console", daemon=True).start()

    def _tell(self, text: str) -> None:
        with self._changed:
            self._unread += printable(text)
            self._note_change()

    def _collect_output(self) -> None:
        outputs = {member.rank: member.unread for member in self._members if member.unread}
        views = {member.rank: member.view for member in self._members}
        self._unread += console_text.labelled(outputs, views) if self.is_group else "".join(outputs.values())
        self._held_since = None
        for member in self._members:
            member.unread = ""

    def _note_change(self) -> None:
        with self._changed:
            self._has_news = True
            if self._held_since is None and any(member.unread for member in self._members):
                self._held_since = time.monotonic()
            self._changed.notify_all()

    def _watch(self) -> None:
        """The one thread that tells of changes, however many ranks there are."""
        is_open = True
        while is_open:
            with self._changed:
                self._changed.wait_for(lambda: self._has_news)
                self._has_news, is_open = False, bool(self._open())
                self._choose_holder()
            self._stop_all_after_a_group_break()
            self._run_following()
            self.on_change()
        atexit.unregister(self.close)

    def _choose_holder(self) -> None:
        holder = min(self._open(), key=lambda member: (not member.is_answering, member.leaves_hold), default=None)
        for member in self._members:
            member.leaves_hold = member is not holder

    def _stop_all_after_a_group_break(self) -> None:
        if (stops := sum(member.group_stops for member in self._members)) <= self._group_stops:
            return
        time.sleep(_TICK_S)  # For those that are about to hit it too.
        self._group_stops = max(stops, sum(member.group_stops for member in self._members))
        if not self._walk:  # That stops them by itself.
            with contextlib.suppress(DbgextError):
                self._connection.ask(self._connection.stopping(), _ranks_of(self._open()))


def _ranks_of(members: list[RankConsole]) -> list[int]:
    return [member.rank for member in members]
