"""The result of `watch`."""

import shlex
import time
from dataclasses import dataclass, field

import pandas as pd

from dbgext.protocol.text import printable
from dbgext.results.base import Result
from dbgext.results.verdict import Verdict
from dbgext.views import markup
from dbgext.views.terminal import Block

_MOST_SHOWN = 20


@dataclass
class Event:
    kind: str  # watching, hung, diverged, paused, saved, recovered, restarted, ended, lost, problem or stopped
    job: str
    text: str
    verdict: Verdict | None = None
    snapshot: str | None = None
    when: float = field(default_factory=time.time)

    @property
    def clock(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.when))

    def as_text(self, prefix: str = "") -> str:
        if self.verdict:
            self.verdict.for_the_terminal(f" --job {shlex.quote(self.job)}")
        return printable(f"{prefix}[{self.clock}] {self.verdict or self.text}")


class Events(Result):
    """`.df` has a row for each thing that the watcher saw or did, and `.verdicts` those that it announced."""

    def __init__(self, job: str, is_active: bool = False) -> None:
        super().__init__({})
        self.job, self.is_active = job, is_active
        self._events: list[Event] = []

    @property
    def verdicts(self) -> list[Verdict]:
        return [event.verdict for event in self._events if event.verdict]

    def add(self, event: Event) -> None:
        self._events.append(event)
        self.__dict__.pop("df", None)

    def log(self) -> str:
        return printable("\n".join(f"[{event.clock}] {event.text}" for event in self._events[-_MOST_SHOWN:]))

    def _table(self) -> pd.DataFrame:
        rows = [
            (pd.Timestamp(e.when, unit="s", tz="UTC").round("ms"), e.kind, e.text, e.snapshot) for e in self._events
        ]
        return pd.DataFrame(rows, columns=["time", "event", "summary", "snapshot"])

    def _blocks(self) -> list[Block]:
        return [self._headline()]

    def _headline(self) -> str:
        kinds = [event.kind for event in self._events]
        hangs = {0: "no hang", 1: "1 hang"}.get(count := kinds.count("hung"), f"{count} hangs")
        diverged = " It has diverged." * ("diverged" in kinds)
        if self.is_active:
            return f"Watching {self.job} in the background: {hangs} so far.{diverged} `%dist_watch --stop` ends that."
        return f"Watched {self.job}: {hangs}.{diverged}"

    def _html(self) -> str:
        latest = self.verdicts[-1]._html() if self.verdicts else ""
        return markup.render("events", headline=self._headline(), events=self._events[-_MOST_SHOWN:], latest=latest)
