"""The watcher: for each stall, one verdict, one snapshot and one run of the user's command. It never ends the job.

A job that has diverged gets the verdict and the snapshot, but not the command, which may cancel a job that still runs.
"""

import contextlib
import json
import os
import shlex
import subprocess
import threading
import time
from collections.abc import Callable

from dbgext.gathering.monitor import Stall
from dbgext.gathering.plan import Plan
from dbgext.gathering.watched import Watched
from dbgext.protocol.failures import failure_of
from dbgext.protocol.registry import Registry, safe_name
from dbgext.protocol.secret import state_folder
from dbgext.protocol.text import duration, one_line
from dbgext.results.events import Event
from dbgext.results.verdict import Verdict
from dbgext.sources.black_boxes import note_hang

PATIENCE_S = 4.0
_PATIENCE_WITHOUT_HISTORY_S = 30.0
_ROUTINE_S = 60.0
_GIVE_UP_S = {"ended": 5.0, "lost": 300.0}  # A launcher may restart the job, and a network may come back.
_COMMAND_GRACE_S = 60.0
_AFTER_FAULT_S = 4.0


class Watcher:
    """`is_in_charge` lets a deputy follow the job in silence, so that it repeats nothing when it takes over."""

    def __init__(
        self, job: Watched, plan: Plan, report: Callable[[Event], None], is_in_charge: Callable[[], bool] = lambda: True
    ) -> None:
        self.stopping = threading.Event()
        self.fault = ""  # Its own, in the latest step.
        self._job, self._plan, self._report, self._is_in_charge = job, plan, report, is_in_charge
        self._monitor = job.monitor(plan.timeout, patience=plan.after or PATIENCE_S, routine=_ROUTINE_S)
        self._handled: Stall | None = None
        self._divergences: set[str | None] = set()  # The causes that are announced, and still hold.
        self._announced_pause = self._announced_fault = ""
        self._changed = self._monitor.clock.monotonic()  # When its phase last did.
        self._commands: list[threading.Thread] = []

    @property
    def state(self) -> str:
        """A hang counts from when it is reported, and a job that moves is judged too seldom to be called healthy."""
        if self._monitor.phase == "live" and self._handled:
            return "hung"
        if self._monitor.phase == "live" and self._divergences:
            return "diverged"
        return self._monitor.state if self._monitor.state in ("ended", "lost", "paused") else "watched"

    @property
    def outcome(self) -> dict[str, str]:
        return self._monitor.outcome

    def run(self, on_step: Callable[[float, float], None] = lambda took, rest: None) -> None:
        """Until the job has gone, or `stopping` is set."""
        pause: float | None = 0.0
        while pause is not None and not self.stopping.wait(pause):
            began = self._monitor.clock.monotonic()
            pause = self.step()
            on_step(self._monitor.clock.monotonic() - began, pause or 0.0)
        for command in self._commands:
            command.join(_COMMAND_GRACE_S)

    def step(self) -> float | None:
        """One poll and what follows from it. Returns the seconds until the next, or None if the job has gone."""
        try:
            pause = self._poll()
        except Exception as error:  # A hang in the night must find the watcher alive.
            self.fault = one_line(repr(error))
            if self.fault != self._announced_fault:
                self._announced_fault = self.fault
                with contextlib.suppress(Exception):
                    self._tell("problem", f"The watcher failed, and goes on: {self.fault}")
            return _AFTER_FAULT_S
        self.fault = ""
        return pause

    def _poll(self) -> float | None:
        monitor = self._monitor
        phase, looks, restarts = monitor.phase, monitor.looks, monitor.restarts
        pause = monitor.poll()
        if monitor.restarts > restarts:
            self._handled, self._divergences = None, set()
            self._note_hang(None)
            self._tell("restarted", "RESTARTED: the job has new processes, and is still watched.")
        if monitor.phase != phase:
            self._changed = monitor.clock.monotonic()
            if monitor.phase != "live":
                self._tell(monitor.phase, monitor.summary)
        if monitor.phase != "live" and monitor.clock.monotonic() - self._changed > _GIVE_UP_S[monitor.phase]:
            return None
        if monitor.phase == "live" and monitor.looks > looks and monitor.verdict:
            self._announce_breakpoint(monitor.verdict)
            self._announce_divergence(monitor.verdict)
            self._weigh(monitor.verdict, monitor.stall)
        return pause

    def _announce_breakpoint(self, verdict: Verdict) -> None:
        """Nobody may be there to open the console that the job waits for."""
        ranks = verdict.judgement.at_breakpoint if verdict.state != "diverged" else []
        if ranks and verdict.summary != self._announced_pause:
            connect = f"dbgext pdb --job {shlex.quote(self._job.name)} --rank {ranks[0]}"
            clause = verdict.judgement.findings[0].summary
            self._tell("paused", f"PAUSED: {clause}, and waits for a console until --hold has passed. Next: {connect}")
        self._announced_pause = verdict.summary if ranks else ""

    def _announce_divergence(self, verdict: Verdict) -> None:
        if verdict.state in ("healthy", "slow") and not verdict.failures:
            self._divergences.clear()
        causes = {finding.cause for finding in verdict.judgement.findings if finding.is_divergence}
        if verdict.state == "diverged" and not causes <= self._divergences:
            self._divergences |= causes
            if self._is_in_charge():
                self._report(Event("diverged", self._job.name, verdict.summary, verdict))
                self._save()

    def _weigh(self, verdict: Verdict, stall: Stall | None) -> None:
        if self._handled and self._handled is not stall:
            self._tell("recovered", f"RECOVERED: the job moves again, after {duration(self._handled.seconds)}.")
            self._handled = None
            self._note_hang(None)
        if not stall or self._handled or verdict.state != "hung":
            return
        patience = self._plan.after or (PATIENCE_S if stall.has_history else _PATIENCE_WITHOUT_HISTORY_S)
        if stall.seconds < patience:
            self._monitor.look_in(patience - stall.seconds)
            return
        self._handled = stall
        if self._is_in_charge():
            self._report(Event("hung", self._job.name, verdict.summary, verdict))
            snapshot = self._save(self._note_hang)
            if self._plan.on_hang:
                details = verdict.to_dict() | {"job": self._job.name, "snapshot": snapshot}
                self._commands.append(threading.Thread(target=self._run_command, args=(details,), daemon=True))
                self._commands[-1].start()

    def _save(self, on_saved: Callable[[str], None] = lambda path: None) -> str | None:
        path = os.path.join(self._plan.folder, f"{safe_name(self._job.name)}-{time.strftime('%Y%m%d-%H%M%S')}.zip")
        try:
            self._job.save(path, timeout=self._monitor.timeout)
        except Exception as error:  # The command must still run.
            self._report(Event("problem", self._job.name, f"No snapshot: {failure_of(error)}"))
            return None
        on_saved(path)
        self._report(Event("saved", self._job.name, f"Saved {path}", snapshot=path))
        return path

    def _note_hang(self, snapshot: str | None) -> None:
        """For a verdict on the job once it has gone."""
        note_hang(Registry(state_folder()), self._job.name, snapshot)

    def _run_command(self, details: dict[str, object]) -> None:
        """On a thread, so that a command that blocks does not blind the watcher."""
        assert self._plan.on_hang
        environment = os.environ | {"DBGEXT_JOB": self._job.name, "DBGEXT_SNAPSHOT": str(details["snapshot"] or "")}
        problem = "could not be started"
        with contextlib.suppress(OSError, ValueError):
            stdin = f"{json.dumps(details)}\n".encode()
            status = subprocess.run(self._plan.on_hang, shell=True, input=stdin, env=environment).returncode
            problem = f"exited with status {status}" if status else ""
        if problem:
            self._report(Event("problem", self._job.name, f"The --on-hang command {problem}."))

    def _tell(self, kind: str, text: str) -> None:
        if self._is_in_charge():
            self._report(Event(kind, self._job.name, text))
