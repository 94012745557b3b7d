"""What the dashboard and the panel know of a job, and what they last knew once it has gone.

A job's ranks do not all end at once, and what is seen meanwhile shows only that ranks are missing. So evidence is put
aside only when no rank went while it was gathered, and that is what comes back when the job has gone.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd

from dbgext.analysis.explain.judgement import Judgement
from dbgext.frontends.screen import PATIENCE_S
from dbgext.frontends.verbs import Verbs
from dbgext.protocol.errors import DbgextError
from dbgext.results.base import Result
from dbgext.results.verdict import Verdict
from dbgext.views.roster import HostRow, roster


def _now() -> str:
    return time.strftime("%H:%M:%S")


@dataclass
class Answer:
    result: Result | str  # Or why there is none.
    clock: str = field(default_factory=_now)


@dataclass
class _Kept:
    answers: dict[str, Answer]
    verdict: Verdict | None
    clock: str = field(default_factory=_now)


class Evidence:
    def __init__(self, job: Verbs, timeout: float | None, routine: float) -> None:
        self._job = job
        self.monitor = job.monitor(timeout, PATIENCE_S, routine)
        self.monitor.look_in(0)
        self.answers: dict[str, Answer] = {}
        self._kept = _Kept({}, None)
        self._gone: set[int] | None = None
        self._paused: set[int] = set()

    @property
    def is_live(self) -> bool:
        return self.monitor.phase == "live"

    @property
    def ranks(self) -> pd.DataFrame | None:
        ranks = self.result("ranks")
        return ranks.df if isinstance(ranks, Result) else None

    @property
    def judgement(self) -> Judgement | None:
        """The one that goes with the answers, unless the verdict on the job's end names ranks."""
        latest = self.monitor.verdict
        names_ranks = bool(self.monitor.outcome and latest and latest.culprits)
        verdict = latest if self.is_live or names_ranks else self._kept.verdict
        return verdict.judgement if verdict else None

    @property
    def last_seen(self) -> str:
        """Of a job that has gone."""
        verdict = self._kept.verdict
        return f"Last seen at {self._kept.clock}. {verdict.summary}" if verdict and not self.is_live else ""

    def result(self, name: str) -> Result | str | None:
        answer = self.answers.get(name)
        return answer.result if answer else None

    def hosts(self, most: int) -> list[HostRow]:
        ranks = self.ranks
        return [] if ranks is None else roster(ranks, self.judgement, most)

    def poll(self) -> None:
        restarts = self.monitor.restarts
        self.monitor.poll()
        if self.monitor.restarts > restarts:
            self.answers, self._kept, self._gone = {}, _Kept({}, None), None
        if not self.is_live:
            self.answers |= self._kept.answers

    def ask(self, name: str, verb: Callable[[], Result]) -> None:
        """A job that has gone is asked only for what was not seen before."""
        if not self.is_live and isinstance(self.result(name), Result):
            return
        try:
            self.answers[name] = Answer(verb())
        except DbgextError as error:
            self.answers[name] = Answer(str(error))

    def ask_ranks(self) -> None:
        """This also shows whether the other answers are worth keeping."""
        self.ask("ranks", lambda: self._job.ranks(timeout=self.monitor.timeout))
        ranks = self.ranks
        if ranks is None or not self.is_live:
            return
        self._heed_pauses(set(ranks["rank"][ranks["state"] == "paused"]))
        gone = set(ranks["rank"][ranks["state"].isin(("exiting", "exited", "unreachable"))])
        is_steady = self._gone is None or gone <= self._gone
        if self.is_live and is_steady and len(gone) < len(ranks):
            results = {name: each for name, each in self.answers.copy().items() if isinstance(each.result, Result)}
            self._kept = _Kept(results, self.monitor.verdict)
        self._gone = gone

    def _heed_pauses(self, paused: set[int]) -> None:
        """The monitor samples a few ranks, and would hear of another's pause only when they came to wait for it."""
        has_changed, self._paused = paused != self._paused, paused
        if has_changed and paused != set(self.monitor.paused):
            self.monitor.look_in(0)
            self.poll()
