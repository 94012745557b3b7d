"""A console behind the pdb widget."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

from dbgext.frontends.page import PageLease
from dbgext.gathering.console import Console
from dbgext.protocol.consoles import Mode
from dbgext.protocol.errors import DbgextError
from dbgext.views.console_widget import ConsoleWidget
from dbgext.views.page_messages import ConsoleAction

_PING_S = 2.0
_KEPT_TRANSCRIPT = 60_000
_KEPT_HISTORY = 200

# Running a cell again replaces its console, which would otherwise be in the new one's way.
_open: "weakref.WeakValueDictionary[tuple[str, int], Console]" = weakref.WeakValueDictionary()


class NotebookConsole:
    def __init__(
        self, job: str, open_console: Callable[[int], Console], rank: int, make_view: Callable[..., Any] = ConsoleWidget
    ) -> None:
        self._job, self._open_console = job, open_console
        self._lock = threading.RLock()
        self._lease = PageLease(lambda: self.widget.send({"ping": True}), _PING_S)
        if earlier := _open.get((job, rank)):
            earlier.close()
        self._console = self._connect(rank)
        self.widget = make_view(self.on_action, rank=rank, world_size=self._console.world_size)
        self._console.on_change = self._refresh
        self._refresh()

    def close(self) -> None:
        self._console.close()

    def _connect(self, rank: int) -> Console:
        console = _open[self._job, rank] = self._open_console(rank)
        return console

    def on_action(self, message: ConsoleAction) -> None:
        self._lease.renew()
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
                self._switch_to(message["rank"])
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
            if self._console.ready and self.widget.queued:
                line, *self.widget.queued = self.widget.queued
                self._append(self._console.read() + "(Pdb) " + line.replace("\n", "\n...   ") + "\n")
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

    def _switch_to(self, rank: int) -> None:
        if (other := _open.get((self._job, rank))) and other.mode != Mode.CLOSED:
            raise DbgextError(f"Rank {rank} has a console in this notebook already. Use that one, or quit it first.")
        # The new one first: if it is refused, the user keeps the old.
        opened = self._connect(rank)
        self._drop_queued("it was meant for the rank before")
        old, self._console = self._console, opened
        old.close()
        self._append(f"{old.read()}--- rank {rank} ---\n")
        self._console.on_change = self._refresh

    def _append(self, text: str) -> None:
        with self._lock:
            self.widget.transcript = (self.widget.transcript + text)[-_KEPT_TRANSCRIPT:]

    def _refresh(self) -> None:
        console, widget = self._console, self.widget
        if console.mode != Mode.CLOSED and (widget.comm is None or not self._lease.holds()):
            console.close()
            self._append("The console was closed, since no page showed it.\n")
        self._send_queued()
        with self._lock, widget.hold_sync():
            self._append(console.read())
            if console.mode == Mode.CLOSED:
                self._drop_queued("the console has closed")
            widget.rank, widget.mode, widget.ready = console.rank, console.mode.value, console.ready
            widget.warning, widget.view = console.warning, dict(console.view)
