"""The one look at its rank that a sidecar keeps, and when it takes a new one.

A look costs the rank a dump of its recorder. So it is taken only in a pause that the job has not had before. If the
recorder can have changed, it is taken again each time that the pause has doubled. Otherwise only the stacks are, each
time that the pause has grown fourfold.
"""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.communication import Communication
from dbgext.protocol.messages.looks import KeptLook, LookParams, LookReply, Occasion, Status
from dbgext.protocol.messages.stacks import StackFrame
from dbgext.sidecar import stand_ins
from dbgext.sidecar.rank import Rank

_SHORTEST_STALL_S = 2.0
_LONGEST_UNSEEN_S = 60.0
_IMPORT_S = 15.0
_MARGIN = 1.5  # Over an earlier pause, as in the verdict.
_BEFORE_TIMEOUT = 0.75  # Of it. By then there must be a look.
_NEAR_TIMEOUT = 0.9
_AFTER_TIMEOUT_S = 120.0  # NCCL's watchdog aborts a minute after the timeout, and the rank may run on until then.
_RESTACK_S = 4.0
_TIMEOUT_S = 5.0
_LARGE_JOB = 256


@dataclass
class _Taken:
    look: LookReply
    occasion: Occasion
    pause: float  # When the pause began in which it was taken.
    idle: float = 0.0  # How long that was then.
    has_left_its_line: bool = False
    restack_at: float = math.inf  # Set while its stacks are of another line than the rank's.

    @property
    def is_near_timeout(self) -> bool:
        """From then on the look must stay: the timeout ends what is pending, and the rank goes on to something else."""
        idle = self.look["status"].get("idle", 0.0)
        return any(0 < _NEAR_TIMEOUT * timeout <= idle for timeout in self._pending_timeouts())

    @property
    def may_have_other_entries(self) -> bool:
        """Without issuing anything, a rank can only complete what is pending. On a device, no line shows that."""
        is_on_device = bool(self.look["status"].get("cuda") and self._pending_timeouts())
        return self.has_left_its_line or is_on_device or not self.look.get("communication")

    def _pending_timeouts(self) -> list[float]:
        communication = self.look.get("communication")
        pending = [each for each in communication["recorders"] if each["done"][-1:] == [False]] if communication else []
        return [each["calls"][each["call"][-1]]["timeout"] for each in pending]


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

    def due_at(self) -> float:
        """How long the present pause must be to count as a stall."""
        if self._history.last_beat["importing"] and not self._rank.has_fallen_silent():
            return _IMPORT_S
        precedent = self._history.longest_pause_here()
        unusual = _MARGIN * (precedent + 1) if precedent else 0.0
        return max(min(unusual, _LONGEST_UNSEEN_S, _BEFORE_TIMEOUT * self._shortest_timeout), _SHORTEST_STALL_S)

    def follow(self) -> bool:
        """Keep it true of the rank's present pause. Returns whether the box on disk is out of date."""
        taken = self._taken
        if taken and self._is_current(taken):
            return self._go_on_with(taken)
        if taken and taken.is_near_timeout and time.time() - taken.look["status"]["time"] < _AFTER_TIMEOUT_S:
            return False
        if self._history.idle_for() >= self.due_at():
            return self._take_now("stall", _TIMEOUT_S)
        if self.is_of_a_stall:
            self._taken = None
            return True
        return False

    def take_at_failure(self, timeout: float) -> bool:
        """A look from the stall that led to it is better, since a failure wakes those that wait."""
        taken = self._taken
        if taken and self.is_of_a_stall and (self._is_current(taken) or taken.is_near_timeout):
            return math.isfinite(taken.restack_at) and self._restack(taken, timeout)
        return self._take_now("failure", timeout)

    def take_from_farewell(self, communication: Communication) -> bool:
        taken, raised = self._taken, self._rank.exception
        issued = communication.get("issued", 0)
        has_better = taken and taken.look["status"].get("issued") == issued and taken.look.get("communication")
        if has_better or (taken and taken.is_near_timeout):
            return False
        status: Status = {"state": "running", "time": raised["time"] if raised else time.time(), "issued": issued}
        status["cuda"] = self._history.last_beat.get("cuda", False)
        self._taken = _Taken({"status": status, "communication": communication}, "exit", self._history.pause_began)
        return True

    def describe(self, ended_at: list[StackFrame]) -> tuple[LookReply, KeptLook]:
        """Without stacks, it has the frames at which the rank ended, or else those of its last heartbeat."""
        rank = self._rank
        taken = self._taken or _Taken({"status": stand_ins.last_status(rank)}, "heartbeat", self._history.pause_began)
        look = taken.look.copy()
        if "stacks" not in look and (ended_at or taken.occasion != "exit"):
            look["stacks"] = stand_ins.one_thread(ended_at) if ended_at else stand_ins.last_stack(rank)
        has_moved = not self._is_current(taken)
        kept: KeptLook = {"occasion": taken.occasion, "has_moved": has_moved, "was_overdue": taken.is_near_timeout}
        if self.timeout_dump and stand_ins.has_dumped(rank, self.timeout_dump):
            kept["dump"] = self.timeout_dump
            look["communication"] = look.get("communication") or stand_ins.read_dump(self.timeout_dump, self.entries)
        return look, kept

    def _is_current(self, taken: _Taken) -> bool:
        return taken.pause == self._history.pause_began

    def _take_now(self, occasion: Occasion, timeout: float) -> bool:
        look = self._take({"last": self.entries, "timeout": timeout, "children": self._awaits_a_helper()})
        communication = look.get("communication")
        if self._is_ending(look["status"]):  # Its stacks show the end, and not the reason.
            return communication is not None and self.take_from_farewell(communication)
        issued = look["status"].get("issued", 0)
        if occasion == "stall" and communication and communication.get("issued", issued) < issued:
            return False  # The pause ended amid the look, whose entries would pass for those of the next.
        if communication:
            self._shortest_timeout = min([self._shortest_timeout, *communication.get("timeouts", {}).values()])
        self._taken = _Taken(look, occasion, self._history.pause_began, self._history.idle_for())
        return True

    def _go_on_with(self, taken: _Taken) -> bool:
        status, before = self._rank.status(), taken.look["status"]
        if self._is_ending(status):
            return False
        taken.look["status"] = status
        if (status["place"], status["state"]) != (before.get("place"), before["state"]):
            taken.has_left_its_line = True
            taken.restack_at = min(taken.restack_at, time.monotonic() + max(_RESTACK_S, status["idle"] / 10))
        growth = 2 if taken.may_have_other_entries else 4
        if status["idle"] < max(growth * taken.idle, _SHORTEST_STALL_S):
            if time.monotonic() > taken.restack_at:
                self._restack(taken, _TIMEOUT_S)
            return False
        if not taken.is_near_timeout and (taken.may_have_other_entries or not self.is_of_a_stall):
            return self._take_now("stall", _TIMEOUT_S)
        taken.idle = status["idle"]
        self._restack(taken, _TIMEOUT_S)
        return True

    def _restack(self, taken: _Taken, timeout: float) -> bool:
        taken.restack_at = math.inf
        with contextlib.suppress(DbgextError):
            if not taken.is_near_timeout and not self._rank.exception:
                taken.look["stacks"] = self._rank.stacks(timeout, {"children": self._awaits_a_helper()})
                return True
        return False

    def _is_ending(self, status: Status) -> bool:
        return status["state"] == "exiting" or self._rank.exception is not None

    def _awaits_a_helper(self) -> bool:
        """By the look before, in this pause. Only then are its children worth a run of py-spy each."""
        earlier = self._taken.look.get("stacks") if self._taken and self._is_current(self._taken) else None
        waits = [thread.get("waits_on") for thread in earlier["threads"]] if earlier else []
        return any(wait and wait["via"] == "helper" for wait in waits)
