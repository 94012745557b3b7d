"""What drives the dashboard. It asks the job only on threads: one that refreshes, and one for each click."""

import threading
import time
from collections.abc import Callable

from dbgext.frontends.dashboard_parts import Parts
from dbgext.frontends.evidence import Answer, Evidence
from dbgext.frontends.heartbeat import Heartbeat
from dbgext.frontends.notebook_console import NotebookConsole
from dbgext.frontends.page import PageLease
from dbgext.frontends.screen import ROUTINE_S, rest_after
from dbgext.frontends.verbs import Verbs
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.text import one_line
from dbgext.views.dashboard_widget import DashboardWidget
from dbgext.views.page_link import Origin
from dbgext.views.page_messages import BoardAction, Halt

_PING_S = 5.0
_REASON_BY_PHASE = {
    "ended": "The job has ended. This is its last evidence.",
    "lost": "The job cannot be reached. This is its last evidence.",
}


class Dashboard:
    def __init__(self, job: Verbs, timeout: float, interval: float) -> None:
        self._job, self._timeout, self._interval = job, timeout, interval
        self._evidence = Evidence(job, timeout, ROUTINE_S)
        self._console: NotebookConsole | None = None
        self._wake, self._lock = threading.Event(), threading.Lock()
        self._is_refreshing = self._is_refresh_wanted = self._is_closed = False
        self._due, self._failure = 0.0, ""
        self._cell = Origin()
        self.widget = DashboardWidget(job.name, self._on_action)
        self._board = self.widget.board
        self._parts = Parts(job, timeout, self._evidence, self._board)
        self._lease = PageLease(lambda: self._board.send({"ping": True}), _PING_S)
        self._heartbeat = Heartbeat(self._board.show_beat, self._why_halted, timeout)
        self._on_action({"action": "pong"})

    def _on_action(self, message: BoardAction) -> None:
        self._lease.renew()
        self._act(message)
        with self._lock:
            self._wake.set()
            if not self._is_refreshing:
                self._is_refreshing = True
                self._in_background(self._keep_refreshing)
        self._heartbeat.beat()

    def _act(self, message: BoardAction) -> None:
        board, parts, action = self._board, self._parts, message["action"]
        if action == "close":
            self.widget.close()
        elif action == "closed":
            self._is_closed = True
            if self._console:
                self._in_background(self._console.close)
        elif action == "pause":
            board.paused, self._due = not board.paused, 0.0
            board.status = "paused" if board.paused else "resuming…"
        elif action == "refresh":
            self._evidence.monitor.look_in(0)
            self._is_refresh_wanted = True
        elif action == "tab":
            board.tab = message["tab"]
            parts.draw_pane()
            self._in_background(parts.load_pane)
        elif action in ("select", "deselect"):
            parts.select({key: value for key, value in message.items() if key in ("rank", "column")})
            self._in_background(parts.load_detail)
        elif action == "profile":
            self._in_background(parts.profile)
        elif action == "pdb":
            self._in_background(self._open_console)
        elif action == "pin":
            transcript = self._console.widget.transcript if self._console and board.tab == "console" else ""
            board.send({"pin": parts.as_pin(transcript), "view": message["view"]})
        elif action == "keep":
            self.widget.pin(message["bundle"])

    def _in_background(self, work: Callable[[], None]) -> None:
        """In the cell's name, as the widgets that it may make must be."""
        threading.Thread(
            target=self._cell.run, args=(lambda: self._attempt(work),), name="dbgext-dashboard", daemon=True
        ).start()

    def _attempt(self, work: Callable[[], None]) -> str:
        """Returns what went wrong."""
        try:
            work()
        except Exception as error:  # On a thread, nobody would see it otherwise.
            failure = one_line(f"failed: {error!r}")
            self._board.status = failure
            return failure
        return ""

    def _why_halted(self) -> Halt | None:
        if not self._is_refreshing:
            return Halt(reason="It stopped asking the job, since no page showed it.", remedy="reconnect")
        if self._failure:
            return Halt(reason=f"The last refresh {self._failure}", remedy="rerun")
        if not self._evidence.is_live:
            return Halt(reason=_REASON_BY_PHASE[self._evidence.monitor.phase])
        return Halt(reason="It does not ask the job until you resume it.") if self._board.paused else None

    def _keep_refreshing(self) -> None:
        """Until it is closed, or no page shows it. A page that comes back starts it again."""
        with self._heartbeat.beating():
            while self._is_wanted():
                if self._is_refresh_wanted or (not self._board.paused and time.monotonic() >= self._due):
                    self._is_refresh_wanted, self._due = False, time.monotonic() + ROUTINE_S
                    self._failure = self._attempt(self._refresh)
                    self._heartbeat.beat()
                self._wake.wait(_PING_S if self._board.paused else min(self._due - time.monotonic(), _PING_S))

    def _is_wanted(self) -> bool:
        with self._lock:
            self._wake.clear()
            self._is_refreshing = not self._is_closed and self._lease.holds()
            return self._is_refreshing

    def _refresh(self) -> None:
        began, was_paused = time.monotonic(), self._board.paused
        rest = rest_after(self._parts.refresh(), self._interval)
        if self._evidence.is_live:
            self._heartbeat.renew(time.monotonic() - began, rest)
            if was_paused or not self._board.paused:  # A pause that came meanwhile keeps its own status.
                self._board.status = f"{'paused, ' * self._board.paused}updated {time.strftime('%H:%M:%S')}"
        elif not self._board.paused:
            self._board.status = self._evidence.monitor.phase
        self._due = time.monotonic() + rest

    def _open_console(self) -> None:
        rank = self._parts.rank_for_pdb
        self._evidence.answers.pop("console", None)
        try:
            if self._console:
                self._console.act({"action": "open", "rank": rank})
            else:
                self._console = NotebookConsole(self._job.name, lambda r: self._job.console(r, self._timeout), rank)
                self.widget.add_console(self._console.widget)
        except DbgextError as error:
            self._evidence.answers["console"] = Answer(str(error))
        self._board.tab = "console"
        self._parts.draw_pane()
