"""What drives the dashboard. It asks the job only on threads: one that refreshes, and one for each click."""

import threading
import time
from collections import deque
from collections.abc import Callable

import pandas as pd

from dbgext.frontends.notebook_console import NotebookConsole
from dbgext.frontends.page import PageLease
from dbgext.frontends.screen import PATIENCE_S, ROUTINE_S, rest_after
from dbgext.frontends.verbs import Verbs
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.text import one_line, printable
from dbgext.results.base import Result
from dbgext.results.heatmap import Heatmap
from dbgext.views import markup, progress
from dbgext.views.dashboard_widget import DashboardWidget
from dbgext.views.page_messages import BoardAction, Bundle
from dbgext.views.roster import roster

_MOST_TILES = 256
_KEPT_RATES = 150
_PING_S = 5.0
_PROFILED = 8  # In a large job: this many suspects, and as many others.


class Dashboard:
    def __init__(self, job: Verbs, timeout: float, interval: float) -> None:
        self._job, self._timeout, self._interval = job, timeout, interval
        self._monitor = job.monitor(timeout, PATIENCE_S, ROUTINE_S)
        self._monitor.look_in(0)
        self._results: dict[str, Result | str] = {}  # By tab, and "detail": the latest result, or why there is none.
        self._collective: list[str] = []
        self._rates: deque[tuple[float, float, float]] = deque(maxlen=_KEPT_RATES)
        self._counted: tuple[float, pd.Series] | None = None
        self._console: NotebookConsole | None = None
        self._wake, self._lock = threading.Event(), threading.Lock()
        self._is_refreshing = self._is_refresh_wanted = self._is_closed = False
        self._due = 0.0
        self.widget = DashboardWidget(job.name, self._on_action)
        self._board = self.widget.board
        self._lease = PageLease(lambda: self._board.send({"ping": True}), _PING_S)
        self._draw_banner()
        self._on_action({"action": "pong"})

    def _on_action(self, message: BoardAction) -> None:
        board, action = self._board, message["action"]
        self._lease.renew()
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
            self._monitor.look_in(0)
            self._is_refresh_wanted = True
        elif action == "tab":
            board.tab = message["tab"]
            self._draw_pane()
            self._in_background(self._load_pane)
        elif action in ("select", "deselect"):
            board.selection = {key: value for key, value in message.items() if key in ("rank", "column")}
            self._collective = []
            self._results.pop("detail", None)
            self._draw_detail()
            self._in_background(self._load_detail)
        elif action == "profile":
            self._in_background(self._profile)
        elif action == "pdb":
            self._in_background(self._open_console)
        elif action == "pin":
            board.send({"pin": self._static(), "view": message["view"]})
        elif action == "keep":
            self.widget.pin(message["bundle"])
        with self._lock:
            self._wake.set()
            if not self._is_refreshing:
                self._is_refreshing = True
                self._in_background(self._keep_refreshing)

    def _in_background(self, work: Callable[[], None]) -> None:
        threading.Thread(target=self._attempt, args=(work,), name="dbgext-dashboard", daemon=True).start()

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # On a thread, nobody would see it otherwise.
            self._board.status = one_line(f"failed: {error!r}")

    def _keep_refreshing(self) -> None:
        """Until it is closed, or no page shows it. A page that comes back starts it again."""
        while True:
            with self._lock:
                self._wake.clear()
                self._is_refreshing = not self._is_closed and self._lease.holds()
                if not self._is_refreshing:
                    return
            if self._is_refresh_wanted or (not self._board.paused and time.monotonic() >= self._due):
                self._is_refresh_wanted, self._due = False, time.monotonic() + ROUTINE_S
                self._attempt(self._refresh)
            self._wake.wait(_PING_S if self._board.paused else min(self._due - time.monotonic(), _PING_S))

    def _refresh(self) -> None:
        monitor, was_paused = self._monitor, self._board.paused
        looks, restarts = monitor.looks, monitor.restarts
        monitor.poll()
        began = time.monotonic()
        if monitor.restarts > restarts:
            self._results, self._counted, self._collective = {}, None, []
        self._draw_banner()
        ranks = self._results["ranks"] = self._result("ranks", lambda: self._job.ranks(timeout=monitor.timeout))
        if isinstance(ranks, Result):
            judgement = monitor.verdict.judgement if monitor.verdict and monitor.phase == "live" else None
            self._board.ranks = markup.render("roster", hosts=roster(ranks.df, judgement, _MOST_TILES))
            self._note_progress(ranks.df)
        rest = rest_after(began, self._interval)
        # The last evidence of a job that has gone stays on show. The tabs cost as much as a diagnosis, and go with it.
        if monitor.phase == "live" or not looks:
            if monitor.looks > looks:
                self._load_pane()
            self._load_detail()
        if was_paused or not self._board.paused:  # A pause that came meanwhile keeps its own status.
            self._board.status = f"{'paused, ' * self._board.paused}updated {time.strftime('%H:%M:%S')}"
        self._due = time.monotonic() + rest

    def _note_progress(self, ranks: pd.DataFrame) -> None:
        now, counts = time.monotonic(), ranks.groupby("rank")["progress"].max().astype(float)
        if self._counted:
            then, earlier = self._counted
            steps = (counts - earlier).dropna()
            self._rates.append((then, now, max(steps.median(), 0) / (now - then) if len(steps) else 0.0))
        self._counted = now, counts
        self._board.progress = progress.as_html(self._rates)

    def _result(self, name: str, verb: Callable[[], Result]) -> Result | str:
        try:
            return verb()
        except DbgextError as error:
            return str(error) if self._monitor.phase == "live" else self._results.get(name, str(error))

    def _load_pane(self) -> None:
        job, timeout, tab = self._job, self._monitor.timeout, self._board.tab
        verbs: dict[str, Callable[[], Result]] = {
            "stacks": lambda: job.stacks(timeout=timeout),
            "heatmap": lambda: job.heatmap(timeout=timeout, by="lag" if self._monitor.state == "slow" else "mismatch"),
            "counters": lambda: job.counters(timeout=timeout),
            "store": lambda: job.store(timeout=timeout),
        }
        if tab in verbs:
            self._results[tab] = self._result(tab, verbs[tab])
        self._draw_pane()

    def _load_detail(self) -> None:
        if selection := self._board.selection:
            stack = self._result("detail", lambda: self._job.stacks([selection["rank"]], self._monitor.timeout))
            if selection == self._board.selection:
                self._results["detail"] = stack
                self._draw_detail()

    def _profile(self) -> None:
        is_large = self._counted is not None and len(self._counted[1]) > 2 * _PROFILED
        ranks = [*self._suspects()[:_PROFILED], *range(_PROFILED)] if is_large else None
        self._results["profile"] = "Profiling…"
        self._draw_pane()
        self._results["profile"] = self._result("profile", lambda: self._job.profile(ranks, self._timeout))
        self._draw_pane()

    def _draw_detail(self) -> None:
        selection, heatmap = self._board.selection, self._results.get("heatmap")
        if "column" in selection and isinstance(heatmap, Heatmap):  # The column may have scrolled out of it since.
            self._collective = heatmap.describe(selection["rank"], selection["column"]) or self._collective
        self._board.detail = self._detail(is_clickable=True)
        if self._board.tab == "console":
            self._draw_pane()

    def _html(self, name: str) -> str:
        result = self._results.get(name, "Asking the ranks…")
        return markup.render("remarks", remarks=[result]) if isinstance(result, str) else result.bare_html()

    def _detail(self, is_clickable: bool) -> str:
        if not self._board.selection:
            return ""
        shown = {"rank": self._board.selection["rank"], "collective": self._collective, "stack": self._html("detail")}
        return markup.render("selection", is_clickable=is_clickable, **shown)

    def _draw_banner(self) -> None:
        monitor = self._monitor
        self._board.banner = markup.render(
            "banner", state=monitor.state, summary=monitor.summary, restarts=monitor.restarts
        )

    def _draw_pane(self) -> None:
        tab, result = self._board.tab, self._results.get(self._board.tab)
        html = "" if result is None and tab in ("profile", "console") else self._html(tab)
        if isinstance(result, Heatmap):
            html = result.clickable_html()
        elif tab == "profile":
            html = (
                markup.render("offer", action=tab, label="Profile for 3 s", text="It slows the job meanwhile.") + html
            )
        elif tab == "console" and not self._console:
            label, text = f"Open pdb on rank {self._rank_for_pdb()}", "It pauses the rank, and so the job."
            html += markup.render("offer", action="pdb", label=label, text=text)
        self._board.pane = html
        self.widget.console_slot.layout.display = None if tab == "console" else "none"

    def _suspects(self) -> list[int]:
        chosen = [self._board.selection["rank"]] if self._board.selection else []
        return chosen + (self._monitor.verdict.culprits if self._monitor.verdict else [])

    def _rank_for_pdb(self) -> int:
        return [*self._suspects(), 0][0]

    def _open_console(self) -> None:
        rank = self._rank_for_pdb()
        self._results.pop("console", None)
        try:
            if self._console:
                self._console.on_action({"action": "open", "rank": rank})
            else:
                self._console = NotebookConsole(self._job.name, lambda r: self._job.console(r, self._timeout), rank)
                self.widget.console_slot.children = [self._console.widget]
        except DbgextError as error:
            self._results["console"] = str(error)
        self._board.tab = "console"
        self._draw_pane()

    def _static(self) -> Bundle:
        board, title = self._board, f"{self._job.name}, pinned at {time.strftime('%Y-%m-%d %H:%M:%S')}"
        transcript = self._console.widget.transcript if self._console and board.tab == "console" else ""
        pane = self._html(board.tab) if board.tab in self._results else markup.render("text", text=transcript)
        # The heatmap has the verdict for its title.
        parts = [board.banner * (board.tab != "heatmap"), board.ranks, board.progress, pane, self._detail(False)]
        texts = [title, self._monitor.summary, self._results.get(board.tab, transcript)]
        texts += [*self._collective, self._results.get("detail")] * bool(board.selection)
        return {
            "text/html": markup.styled(markup.render("pin", title=title, parts=parts)),
            "text/plain": printable("\n\n".join(str(text) for text in texts if text)),
        }
