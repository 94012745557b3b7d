"""The dashboard's parts: what each asks of the job, and how it is drawn onto the board."""

import time
from collections import deque
from collections.abc import Callable

import pandas as pd

from dbgext.frontends.evidence import Answer, Evidence
from dbgext.frontends.verbs import Verbs
from dbgext.gathering.monitor import Stall
from dbgext.protocol.text import printable
from dbgext.results.base import Result
from dbgext.results.heatmap import Heatmap
from dbgext.views import common, markup, progress
from dbgext.views.dashboard_widget import Board
from dbgext.views.page_messages import Bundle

_MOST_TILES = 256
_KEPT_RATES = 150
_PROFILED = 8  # In a large job: this many suspects, and as many others.
_TABS_OF_A_HANG = ("stacks", "heatmap")  # Asked even if they are not open, since the timeout will end the job.


class Parts:
    def __init__(self, job: Verbs, timeout: float, evidence: Evidence, board: Board) -> None:
        self._job, self._timeout, self._evidence, self._board = job, timeout, evidence, board
        self._monitor = evidence.monitor
        self._collective: list[str] = []
        self._rates: deque[tuple[float, float, float]] = deque(maxlen=_KEPT_RATES)
        self._counted: tuple[float, pd.Series] | None = None
        self._recorded: Stall | None = None
        self._draw_overview()

    @property
    def suspects(self) -> list[int]:
        chosen = [self._board.selection["rank"]] if self._board.selection else []
        return chosen + (self._evidence.judgement.culprits if self._evidence.judgement else [])

    @property
    def rank_for_pdb(self) -> int:
        return [*self.suspects, 0][0]

    def refresh(self) -> float:
        """Returns the seconds that it took to ask for the ranks, which each refresh costs."""
        evidence, monitor = self._evidence, self._monitor
        looks, restarts = monitor.looks, monitor.restarts
        evidence.poll()
        if monitor.restarts > restarts:
            self._counted, self._collective = None, []
        self._draw_banner()
        began = time.monotonic()
        evidence.ask_ranks()
        took = time.monotonic() - began
        self._note_progress()
        self._draw_overview()
        self.load_detail()
        if monitor.looks > looks or not evidence.is_live:  # The tabs cost as much as a diagnosis, and go with it.
            self.load_pane()
            self._record_hang()
            evidence.ask_ranks()
        return took

    def select(self, selection: dict[str, object]) -> None:
        self._board.selection, self._collective = selection, []
        if selection and self._evidence.is_live:  # An earlier stack must not pass for the present one.
            self._evidence.answers.pop(f"rank {selection['rank']}", None)
        self._draw_detail()

    def load_pane(self) -> None:
        self._ask_for_tab(self._board.tab)
        self.draw_pane()

    def load_detail(self) -> None:
        if selection := self._board.selection:
            rank = selection["rank"]
            self._evidence.ask(f"rank {rank}", lambda: self._job.stacks([rank], self._monitor.timeout))
            self._draw_detail()

    def profile(self) -> None:
        is_large = self._board.size > 2 * _PROFILED
        ranks = [*self.suspects[:_PROFILED], *range(_PROFILED)] if is_large else None
        if self._evidence.is_live:
            self._evidence.answers["profile"] = Answer("Profiling…")
            self.draw_pane()
        self._evidence.ask("profile", lambda: self._job.profile(ranks, self._timeout))
        self.draw_pane()

    def draw_pane(self) -> None:
        board = self._board
        tab, result = board.tab, self._evidence.result(board.tab)
        html = "" if result is None and tab in ("profile", "console") else self._html(tab, is_clickable=True)
        if tab == "profile":
            offer = markup.render("offer", action=tab, label="Profile for 3 s", text="It slows the job meanwhile.")
            html = offer + html
        elif tab == "console" and not board.console:
            label, text = f"Open pdb on rank {self.rank_for_pdb}", "It pauses the rank, and so the job."
            html += markup.render("offer", action="pdb", label=label, text=text)
        board.pane = html

    def as_pin(self, transcript: str) -> Bundle:
        board, evidence = self._board, self._evidence
        title = f"{self._job.name}, pinned at {time.strftime('%Y-%m-%d %H:%M:%S')}"
        pane = self._html(board.tab) if board.tab in evidence.answers else markup.render("text", text=transcript)
        # The heatmap has the verdict for its title.
        parts = [board.banner * (board.tab != "heatmap"), board.ranks, board.progress, pane, self._detail(False)]
        texts = [title, self._monitor.summary, evidence.last_seen, evidence.result(board.tab) or transcript]
        if board.selection:
            texts += [*self._collective, evidence.result(f"rank {board.selection['rank']}") or ""]
        return {
            "text/html": markup.styled(markup.render("pin", title=title, parts=parts)),
            "text/plain": printable("\n\n".join(str(text) for text in texts if text)),
        }

    def _ask_for_tab(self, tab: str) -> None:
        job, timeout = self._job, self._monitor.timeout
        verbs: dict[str, Callable[[], Result]] = {
            "stacks": lambda: job.stacks(timeout=timeout),
            "heatmap": lambda: job.heatmap(timeout=timeout, by="lag" if self._monitor.state == "slow" else "mismatch"),
            "history": lambda: job.history(timeout=timeout),
            "counters": lambda: job.counters(timeout=timeout),
            "store": lambda: job.store(timeout=timeout),
        }
        if tab in verbs:
            self._evidence.ask(tab, verbs[tab])

    def _record_hang(self) -> None:
        if self._monitor.state == "hung" and self._monitor.stall is not self._recorded:
            self._recorded = self._monitor.stall
            for tab in _TABS_OF_A_HANG:
                if tab != self._board.tab:
                    self._ask_for_tab(tab)

    def _note_progress(self) -> None:
        ranks = self._evidence.ranks
        if ranks is None or not self._evidence.is_live:
            return
        now, counts = time.monotonic(), ranks.groupby("rank")["progress"].max().astype(float)
        if self._counted:
            then, earlier = self._counted
            steps = (counts - earlier).dropna()
            self._rates.append((then, now, max(steps.median(), 0) / (now - then) if len(steps) else 0.0))
        self._counted = now, counts
        self._board.progress = progress.as_html(self._rates)

    def _draw_banner(self) -> None:
        monitor = self._monitor
        self._board.outcome = monitor.outcome  # First: the state is what makes a page announce the end.
        self._board.job_state = monitor.state
        self._board.banner = markup.render(
            "banner",
            state=monitor.outcome.get("state", monitor.state),
            summary=monitor.summary,
            last_seen=self._evidence.last_seen,
            restarts=monitor.restarts,
        )

    def _draw_overview(self) -> None:
        self._draw_banner()
        if (ranks := self._evidence.ranks) is not None and not ranks.empty:
            self._board.size = int(ranks["rank"].max()) + 1
            self._board.ranks = markup.render("roster", hosts=self._evidence.hosts(_MOST_TILES))

    def _draw_detail(self) -> None:
        selection, heatmap = self._board.selection, self._evidence.result("heatmap")
        if "column" in selection and isinstance(heatmap, Heatmap):  # The column may have scrolled out of it since.
            self._collective = heatmap.describe(selection["rank"], selection["column"]) or self._collective
        self._board.detail = self._detail(is_clickable=True)
        if self._board.tab == "console":
            self.draw_pane()

    def _detail(self, is_clickable: bool) -> str:
        if not (selection := self._board.selection):
            return ""
        rank = selection["rank"]
        shown = {"rank": rank, "collective": self._collective, "stack": self._html(f"rank {rank}")}
        return markup.render("selection", is_clickable=is_clickable, **shown)

    def _html(self, name: str, is_clickable: bool = False) -> str:
        answer = self._evidence.answers.get(name, Answer("Asking the ranks…"))
        result = answer.result
        if isinstance(result, str):
            return markup.render("remarks", remarks=[result])
        html = result.clickable_html() if is_clickable and isinstance(result, Heatmap) else result.bare_html()
        return html if self._evidence.is_live else common.aside_html(f"As of {answer.clock}.") + html
