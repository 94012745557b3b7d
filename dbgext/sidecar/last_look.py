"""The one look at its rank that a sidecar keeps, and when it takes a new one.

A look costs the rank a dump of its recorder. So it is taken only in a pause that the job has not had before, and again
each time that the pause has doubled.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from dbgext.protocol import recorder
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.communication import Communication
from dbgext.protocol.messages.looks import KeptLook, LookParams, LookReply, Occasion, Status
from dbgext.protocol.messages.stacks import RankStacks, StackFrame
from dbgext.protocol.pickles import load_plain
from dbgext.sidecar.rank import Rank
from dbgext.sidecar.source_lines import add_source_lines

_SHORTEST_STALL_S = 2.0
_LONGEST_UNSEEN_S = 60.0
_IMPORT_S = 15.0
_MARGIN = 1.5  # Over an earlier pause, as in the verdict.
_NEAR_TIMEOUT = 0.9
_AFTER_TIMEOUT_S = 120.0  # NCCL's watchdog aborts a minute after the timeout, and the rank may run on until then.
_RESTACK_S = 4.0
_TIMEOUT_S = 5.0
_LARGE_JOB = 256
_MOST_DUMP_BYTES = 32 * 1024 * 1024


@dataclass
class _Taken:
    look: LookReply
    occasion: Occasion
    pause: float  # When the pause began in which it was taken.
    idle: float
    restack_at: float = math.inf  # Set once the rank has left the line of its stacks.


class LastLook:
    def __init__(self, rank: Rank, take: Callable[[LookParams], LookReply]) -> None:
        self.timeout_dump: str | None = None  # The path of torch's own.
        self._rank, self._history, self._take = rank, rank.history, take
        self._taken: _Taken | None = None
        self._shortest_timeout = math.inf

    @property
    def entries(self) -> int:
        """Completed ones to keep. A reader has to get through those of all ranks."""
        return 256 if self._rank.process.world_size <= _LARGE_JOB else 16

    @property
    def is_of_a_stall(self) -> bool:
        return self._taken is not None and self._taken.occasion == "stall"

    def follow(self) -> bool:
        """Keep it true of the rank's present pause. Returns whether it has changed by more than time."""
        taken, idle = self._taken, self._history.idle_for()
        if taken and self._is_current(taken):
            if idle >= max(2 * taken.idle, _SHORTEST_STALL_S) and not _is_near_timeout(taken):
                return self._take_now("stall", _TIMEOUT_S)
            self._bring_up_to_date(taken)
            return False
        if taken and _is_near_timeout(taken) and time.time() - taken.look["status"]["time"] < _AFTER_TIMEOUT_S:
            return False
        if idle >= self.due_at():
            return self._take_now("stall", _TIMEOUT_S)
        if self.is_of_a_stall:
            self._taken = None
            return True
        return False

    def due_at(self) -> float:
        """How long the present pause must be to count as a stall."""
        beat = self._history.last_beat
        if beat["importing"]:
            return _IMPORT_S
        precedent = self._history.longest_pause_here()
        unusual = _MARGIN * (precedent + 1) if precedent else 0.0
        return max(min(unusual, _LONGEST_UNSEEN_S, self._shortest_timeout * 0.75), _SHORTEST_STALL_S)

    def take_at_failure(self, timeout: float) -> bool:
        """A look from the stall that led to it is better, since a failure wakes those that wait."""
        taken = self._taken
        if taken and self.is_of_a_stall and (self._is_current(taken) or _is_near_timeout(taken)):
            return self._restack(taken, timeout)
        return self._take_now("failure", timeout)

    def take_from_farewell(self, communication: Communication) -> bool:
        taken, raised = self._taken, self._rank.exception
        issued = communication.get("issued", 0)
        has_better = taken and taken.look["status"].get("issued") == issued and taken.look.get("communication")
        if has_better or (taken and _is_near_timeout(taken)):
            return False
        status: Status = {"state": "running", "time": raised["time"] if raised else time.time(), "issued": issued}
        status["cuda"] = self._history.last_beat.get("cuda", False)
        look: LookReply = {"status": status, "communication": communication}
        self._taken = _Taken(look, "exit", self._history.pause_began, 0.0)
        return True

    def describe(self, ended_at: list[StackFrame]) -> tuple[LookReply, KeptLook]:
        """Without stacks, it has the frames at which the rank ended, or else those of its last heartbeat."""
        taken = self._taken or self._from_heartbeat()
        look = taken.look.copy()
        if "stacks" not in look and (ended_at or taken.occasion != "exit"):
            look["stacks"] = _one_thread(ended_at) if ended_at else self._stack_of_heartbeat()
        if not look.get("communication"):
            look["communication"] = self._from_timeout_dump()
        kept: KeptLook = {
            "occasion": taken.occasion,
            "has_moved": not self._is_current(taken),
            "was_overdue": _is_near_timeout(taken),
        }
        if self.timeout_dump and self._has_dumped(self.timeout_dump):
            kept["dump"] = self.timeout_dump
        return look, kept

    def _is_current(self, taken: _Taken) -> bool:
        return taken.pause == self._history.pause_began

    def _take_now(self, occasion: Occasion, timeout: float) -> bool:
        earlier = self._taken.look.get("stacks") if self._taken and self._is_current(self._taken) else None
        waits = [thread.get("waits_on") for thread in earlier["threads"]] if earlier else []
        awaits_helper = any(wait and wait["via"] == "helper" for wait in waits)
        look = self._take({"last": self.entries, "timeout": timeout, "children": awaits_helper})
        communication = look.get("communication")
        if look["status"]["state"] == "exiting" or self._rank.exception:  # Its stacks show the end, not the reason.
            return communication is not None and self.take_from_farewell(communication)
        if communication:
            self._shortest_timeout = min([self._shortest_timeout, *communication.get("timeouts", {}).values()])
        self._taken = _Taken(look, occasion, self._history.pause_began, self._history.idle_for())
        return True

    def _bring_up_to_date(self, taken: _Taken) -> None:
        status, before = self._rank.status(), taken.look["status"]
        if status["state"] == "exiting" or self._rank.exception:
            return
        taken.look["status"] = status
        if (status["place"], status["state"]) != (before.get("place"), before["state"]):
            taken.restack_at = min(taken.restack_at, time.monotonic() + max(_RESTACK_S, status["idle"] / 10))
        if time.monotonic() > taken.restack_at:
            self._restack(taken, _TIMEOUT_S)

    def _restack(self, taken: _Taken, timeout: float) -> bool:
        if math.isinf(taken.restack_at) or _is_near_timeout(taken) or self._rank.exception:
            return False
        taken.restack_at = math.inf
        with contextlib.suppress(DbgextError):
            taken.look["stacks"] = self._rank.stacks(timeout, {})
        return True

    def _from_heartbeat(self) -> _Taken:
        beat = self._history.last_beat
        status: Status = {"state": "running", "time": self._history.heard, "issued": beat["issued"]}
        status |= {"place": beat["place"], "cuda": beat.get("cuda", False)}
        return _Taken({"status": status}, "heartbeat", self._history.pause_began, 0.0)

    def _stack_of_heartbeat(self) -> RankStacks:
        beat = self._history.last_beat
        places = dict.fromkeys(tuple(place) for place in (beat["place"], beat.get("innermost")) if place)
        frames = [cast(StackFrame, dict(zip(("file", "function", "line"), place, strict=True))) for place in places]
        add_source_lines(frames, self._rank.process.pid)
        return {**_one_thread(frames), "source": "heartbeat"}

    def _has_dumped(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return os.stat(path).st_mtime > self._rank.process.started
        return False

    def _from_timeout_dump(self) -> Communication | None:
        """For a rank that could not be asked: torch dumps without the GIL if it must."""
        if self.timeout_dump and self._has_dumped(self.timeout_dump):
            with contextlib.suppress(Exception), open(self.timeout_dump, "rb") as file:  # It may be half written.
                dump = cast(recorder.TorchDump, load_plain(file.read(_MOST_DUMP_BYTES)))
                return {"recorders": [recorder.compact(dump, self.entries)]}
        return None


def _one_thread(frames: list[StackFrame]) -> RankStacks:
    return {
        "threads": [{"name": "MainThread", "id": 0, "main": True, "frames": frames}],
        "source": "agent",
        "notes": [],
    }


def _is_near_timeout(taken: _Taken) -> bool:
    """From then on the look must stay: the timeout ends what is pending, and the rank goes on to something else."""
    communication = taken.look.get("communication")
    newest = [each for each in communication["recorders"] if each["done"][-1:] == [False]] if communication else []
    timeouts = [each["calls"][each["call"][-1]]["timeout"] for each in newest]
    return any(0 < _NEAR_TIMEOUT * timeout <= taken.look["status"].get("idle", 0.0) for timeout in timeouts)
