"""A console behind the pdb widget."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable

from comm.base_comm import BaseComm

from dbgext.frontends.heartbeat import Heartbeat
from dbgext.frontends.page import PageLease
from dbgext.gathering.console import Console
from dbgext.gathering.console_lines import is_focus_command
from dbgext.gathering.console_opening import is_all
from dbgext.protocol.consoles import Mode
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.ranksets import Ranks, format_ranks, name_ranks, parse_ranks
from dbgext.views.console_widget import ConsoleView, ConsoleWidget
from dbgext.views.page_messages import ConsoleAction, Halt

_PING_S = 2.0
_SILENT_RANK_S = 6.0
_KEPT_TRANSCRIPT = 60_000
_KEPT_HISTORY = 200

# Running a cell again replaces its console, which would otherwise be in the new one's way.
_open: "weakref.WeakValueDictionary[tuple[str, int], Console]" = weakref.WeakValueDictionary()


class NotebookConsole:
    """`tab` is the comm of a dockable tab, which shows it in place of a widget."""

    def __init__(
        self, job: str, open_console: Callable[[Ranks], Console], ranks: Ranks, tab: BaseComm | None = None
    ) -> None:
        self._job, self._open_console = job, open_console
        self._lock = threading.RLock()
        self._lease = PageLease(lambda: self.widget.send({"ping": True}), _PING_S)
        for earlier in self._consoles_on(ranks):
            earlier.close()
        self._console = self._connect(ranks)
        self.widget = ConsoleView(self._on_action, tab) if tab else ConsoleWidget(self._on_action)
        self.widget.job, self.widget.world_size = job, self._console.world_size
        self._heartbeat = Heartbeat(self.widget.show_beat, self._why_halted, 0.0)
        self._beating: contextlib.ExitStack | None = None
        self._polled = 0.0
        self._console.on_change = self._refresh
        self._refresh()

    def close(self) -> None:
        self._console.close()

    def _connect(self, ranks: Ranks) -> Console:
        console = self._open_console(ranks)
        _open.update({(self._job, rank): console for rank in console.ranks})
        return console

    def _consoles_on(self, ranks: Ranks) -> set[Console]:
        wanted = None if is_all(ranks) else set(parse_ranks(ranks))
        on_them = (each for (job, rank), each in list(_open.items()) if job == self._job and rank in (wanted or [rank]))
        return {console for console in on_them if console.mode != Mode.CLOSED}

    def _on_action(self, message: ConsoleAction) -> None:
        self._lease.renew()
        self.act(message)
        self._heartbeat.beat()

    def act(self, message: ConsoleAction) -> None:
        console, action = self._console, message["action"]
        try:
            if action == "run":
                self._queue(message["line"])
            elif action == "complete":
                start, matches = console.complete(message["text"])
                self.widget.send({"text": message["text"], "start": start, "matches": matches})
            elif action == "interrupt":
                self._interrupt()
            elif action == "close":
                console.close()
            elif action == "open":
                self._switch_to(message.get("ranks") or message["rank"])
        except DbgextError as error:
            self._append(f"*** {error}\n")
        self._refresh()

    def _queue(self, line: str) -> None:
        """A command waits here for the prompt, where it can be shown, rather than in the rank."""
        with self._lock:
            self.widget.queued = [*self.widget.queued, line]
            if line.strip():
                others = [each for each in self.widget.history if each != line]
                self.widget.history = [*others, line][-_KEPT_HISTORY:]

    def _send_queued(self) -> None:
        with self._lock:
            # Ranks in focus that keep the prompt away may be waiting for others to be given a command.
            is_next_a_focus = self._console.is_group and is_focus_command("".join(self.widget.queued[:1]))
            if self.widget.queued and (self._console.ready or (is_next_a_focus and not self._console.is_walking)):
                line, *self.widget.queued = self.widget.queued
                self._append(self._console.read() + self._console.prompt + line.replace("\n", "\n...   ") + "\n")
                with contextlib.suppress(DbgextError):  # It has just closed, and says so itself.
                    self._console.send(line)

    def _drop_queued(self, why: str) -> None:
        with self._lock:
            self._append("".join(f"*** Dropped, since {why}: {line}\n" for line in self.widget.queued))
            self.widget.queued = []

    def _interrupt(self) -> None:
        """Breaking into a running rank gives the queued commands their stop. After a command, they may depend on it."""
        if self._console.mode in (Mode.STOPPED, Mode.INSPECTING):
            self._drop_queued("the command before it was interrupted")
        self._console.interrupt()

    def _switch_to(self, ranks: Ranks) -> None:
        old, in_the_way = self._console, self._consoles_on(ranks)
        is_the_same = not is_all(ranks) and parse_ranks(ranks) == old.ranks
        for other in in_the_way if is_the_same else in_the_way - {old}:
            who = f"{name_ranks(other.ranks).capitalize()} {'have' if other.is_group else 'has'}"
            raise DbgextError(f"{who} a console in this notebook already. Use that one, or quit it first.")
        if in_the_way:  # A rank has one console.
            old.close()
        # Otherwise the new one first: if it is refused, the user keeps the old.
        opened = self._connect(ranks)
        self._drop_queued("it was meant for the rank before")
        self._console = opened
        old.close()
        self._append(f"{old.read()}--- {name_ranks(opened.ranks)} ---\n")
        self._console.on_change = self._refresh

    def _append(self, text: str) -> None:
        with self._lock:
            self.widget.transcript = (self.widget.transcript + text)[-_KEPT_TRANSCRIPT:]

    def _refresh(self) -> None:
        console, widget = self._console, self.widget
        if console.mode != Mode.CLOSED and (widget.is_closed or not self._lease.holds()):
            console.close()
            self._append("The console was closed, since no page showed it.\n")
        self._send_queued()
        with self._lock, widget.hold_sync():
            self._append(console.read())
            if console.mode == Mode.CLOSED:
                self._drop_queued("the console has closed")
            widget.rank, widget.mode, widget.ready = console.rank, console.mode.value, console.ready
            widget.ranks, widget.prompt = format_ranks(console.ranks), console.prompt.strip()
            widget.warning, widget.view = console.warning, dict(console.panes)
            widget.can_interrupt = console.mode != Mode.CLOSED and (console.has_running_ranks or not widget.ready)
            widget.job_state = "paused" if console.mode in (Mode.STOPPED, Mode.INSPECTING) else ""
        self._beat_while_open()

    def _beat_while_open(self) -> None:
        with self._lock:
            console = self._console
            if console.polled > self._polled:
                self._polled = console.polled
                self._heartbeat.renew()
            if console.mode != Mode.CLOSED and not self._beating:
                self._beating = contextlib.ExitStack()
                self._beating.enter_context(self._heartbeat.beating())
            elif console.mode == Mode.CLOSED and self._beating:
                self._beating.close()
                self._beating = None

    def _why_halted(self) -> Halt | None:
        console = self._console
        if console.mode == Mode.CLOSED:
            return Halt(reason="The console has closed. This is what it showed last.", is_last=True)
        if time.monotonic() - console.polled > _SILENT_RANK_S:
            return Halt(reason=f"No answer comes from {name_ranks(console.ranks)}. A call may be holding the GIL.")
        return None
