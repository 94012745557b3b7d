"""The process that `dbgext run --watch` leaves beside the job's command, on every host.

The one with the lowest rank that still answers is in charge, and the next is its deputy. The rest only wait their turn.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from dbgext.gathering.plan import Assignment, Plan
from dbgext.protocol import procfs
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.handlers import PING
from dbgext.protocol.registry import Registry
from dbgext.protocol.secret import state_folder
from dbgext.protocol.text import one_line
from dbgext.sources.discovery import open_target

if TYPE_CHECKING:
    from dbgext.gathering.watched import Watched

_PING_TIMEOUT_S = 2.0
_PINGED = 32
_SEARCH_S = 2.0
_STANDBY_S = 5.0
_LAST_WORDS_S = 20.0


class Companion:
    def __init__(self, connect: Callable[[str], Watched], launch: str, name: str | None, plan: Plan) -> None:
        self._connect = connect
        self._launch, self._name, self._plan = launch, name, plan
        self._registry = Registry(state_folder())
        self._stopping = threading.Event()
        self._is_busy = threading.Event()

    def accompany(self, pid: int, start_ticks: int | None) -> None:
        thread = threading.Thread(target=self._watch_each_job, daemon=True)
        thread.start()
        while procfs.start_ticks(pid) == start_ticks:
            time.sleep(0.25)
        self._stopping.set()
        if self._is_busy.is_set():  # The snapshot and the command may be all that is left of this job.
            thread.join(_LAST_WORDS_S)

    def _watch_each_job(self) -> None:
        """The command may be a script that runs several."""
        pause, announced = _SEARCH_S, ""
        while not self._stopping.wait(pause):
            pause = _SEARCH_S
            try:
                pause = self._watch_or_stand_by()
            except DbgextError:
                pass  # A job that has just gone.
            except Exception as error:
                if (fault := one_line(repr(error))) != announced:
                    announced = fault
                    _tell(f"dbgext: the watcher failed, and goes on: {fault}")

    def _watch_or_stand_by(self) -> float:
        """Returns the seconds until it is to look again."""
        names = [self._name] if self._name else self._registry.names()
        if name := next(filter(self._own_ranks, names), None):
            own = self._own_ranks(name)
            if own and self._ranks_ahead(name) > len(own):
                # Later hosts ask less often, or thousands would keep the first ones busy.
                return _STANDBY_S * own[0] / len(own) / 2
            self._watch(name)
        return _SEARCH_S

    def _watch(self, name: str) -> None:
        # Only now: pandas would cost memory on every host.
        from dbgext.gathering.watcher import Watcher
        from dbgext.results.events import Event

        def report(event: Event) -> None:
            if event.kind in ("hung", "diverged"):
                self._is_busy.set()
            if event.kind != "ended":
                _tell(event.as_text(prefix="dbgext "))

        watcher = Watcher(self._connect(name), self._plan, report, lambda: not self._ranks_ahead(name))
        watcher.stopping = self._stopping
        watcher.run()

    def _own_ranks(self, name: str) -> list[int]:
        return [p.rank for p in self._registry.processes(name) if p.launch == self._launch and p.may_be_alive()]

    def _ranks_ahead(self, name: str) -> int:
        """How many lower ranks answer, of a sample. A sidecar answers for a rank that is stuck or stopped, too."""
        with contextlib.suppress(DbgextError):
            own = self._own_ranks(name)
            lower = sorted({*range(own[0])[:_PINGED], *range(0, own[0], own[0] // _PINGED + 1)}) if own else None
            if lower != []:
                return len(open_target(name, _PING_TIMEOUT_S).ask(PING({}), lower, _PING_TIMEOUT_S).answers)
        return 0


def _tell(text: str) -> None:
    with contextlib.suppress(OSError):  # Nobody reads the job's stderr any more.
        print(text, file=sys.stderr, flush=True)


def main(connect: Callable[[str], Watched]) -> None:
    setup = msgspec.convert(json.load(sys.stdin), Assignment)
    os.chdir(setup.folder)
    if os.fork():  # The job's command must not find a child that it did not start.
        os._exit(0)
    Companion(connect, setup.launch, setup.name, setup.plan).accompany(setup.pid, setup.start_ticks)
    os._exit(0)  # Without waiting for a poll: the job's stderr stays open as long as we do.
