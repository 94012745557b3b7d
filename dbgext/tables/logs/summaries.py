"""The launchers' reports of a failed worker that take several lines: torchrun's summary, and mpirun's."""

import re
from dataclasses import replace

from dbgext.tables.logs.events import Exit, Quote, Who
from dbgext.tables.logs.launcher_messages import exit_code, worker_of

_ROOT_CAUSE = "Root Cause (first observed failure)"
CUES = (_ROOT_CAUSE, "host      :", "(local_rank: ", "exitcode  :", "Process name: [", "Exit code:  ")
_FIELD = re.compile(
    r"host +: (?P<host>\S{1,200})"
    r"|rank {0,9}: (?P<rank>\d{1,7}) \(local_rank: (?P<local>\d{1,4})\)"
    r"|exitcode +: (?P<code>-?\d{1,4}) \(pid: (?P<pid>\d{1,9})\)"
    r"|Process name: \[\S{1,100},(?P<task>\d{1,7})\]"
    r"|Exit code: +(?P<task_code>\d{1,3})\b"
)


class Summaries:
    def __init__(self) -> None:
        self._entries: dict[Who, Exit] = {}  # By launcher, as far as each has been read.
        self._at_root_cause: set[Who] = set()

    def latest_worker(self, launcher: Who) -> Who | None:
        return entry.who if (entry := self._entries.get(launcher)) else None

    def read(self, at: Quote, message: str) -> Exit | None:
        """The entry, when its last field has come."""
        launcher = at.speaker
        if _ROOT_CAUSE in message:
            self._at_root_cause.add(launcher)
        if not (found := _FIELD.search(message)):
            return None
        entry = self._entries.get(launcher) or Exit(at, worker_of(at), None)
        if found["host"]:
            self._entries[launcher] = Exit(at, worker_of(at), None, host=found["host"])
        elif found["rank"]:
            self._entries[launcher] = replace(entry, at=at, who=worker_of(at, int(found["rank"]), int(found["local"])))
        elif found["task"]:
            self._entries[launcher] = Exit(at, Who(task=int(found["task"])), None)
        elif found["code"]:
            is_last = launcher in self._at_root_cause
            self._at_root_cause.discard(launcher)
            who = entry.who._replace(pid=int(found["pid"]))
            return replace(entry, who=who, code=exit_code(found["code"]), ends_a_summary=is_last)
        elif launcher in self._entries:
            return replace(entry, code=exit_code(found["task_code"]))
        return None
