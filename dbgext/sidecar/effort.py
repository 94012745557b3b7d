"""Whether the threads and children of a rank that does not communicate do any work."""

import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass

from dbgext.protocol import procfs
from dbgext.sidecar import process_state

_LEAST_TICKS = 2  # Between two samples. Waking to look at a clock or a queue takes a hundredth of one.
_CHILDREN_EVERY_S = 4.0  # Finding them may read all of /proc.
_JUST_NOW_S = 2.5  # Two samples.
_MOST_THREADS = 512


@dataclass
class _Counter:
    value: int
    rose: float  # When it last did, or was first read.
    has_risen: bool = False

    def note(self, value: int, least: int) -> None:
        if value - self.value >= least:
            self.rose, self.has_risen = time.monotonic(), True
        self.value = value


class Effort:
    """Of one pause."""

    def __init__(self, pid: int) -> None:
        self._pid, self._began = pid, time.monotonic()
        self._ticks: dict[int, _Counter] = {}  # By thread, or by child.
        self._wakings: dict[int, _Counter] = {}  # Of the main thread, and of each child's.
        self._children: list[int] = []
        self._children_found = -_CHILDREN_EVERY_S

    def sample(self) -> None:
        pid, now = self._pid, time.monotonic()
        if now - self._children_found > _CHILDREN_EVERY_S and process_state.kernel_wait(pid, pid):
            self._children, self._children_found = process_state.own_children(pid), now
        stats = {child: f"/proc/{child}/stat" for child in self._children}
        with contextlib.suppress(OSError):
            threads = os.listdir(f"/proc/{pid}/task")[:_MOST_THREADS]
            stats |= {int(thread): f"/proc/{pid}/task/{thread}/stat" for thread in threads}
        ticks = {task: _cpu_ticks(path) for task, path in stats.items()}
        self._ticks = _noted(self._ticks, ticks, _LEAST_TICKS)
        self._wakings = _noted(self._wakings, {each: process_state.wakings(each) for each in (pid, *self._children)}, 1)

    def rested(self, threads: Iterable[int]) -> float:
        """Seconds for which neither these threads nor any child has worked."""
        if any(map(self._is_at_work, self._children)):
            return 0.0
        counters = filter(None, map(self._ticks.get, (*threads, *self._children)))
        return time.monotonic() - max((counter.rose for counter in counters), default=self._began)

    def has_worked(self, threads: Iterable[int]) -> bool:
        """Whether one of these threads, or a child, is seen to have worked just now."""
        counters = filter(None, map(self._ticks.get, (*threads, *self._children)))
        has_risen = any(counter.has_risen and time.monotonic() - counter.rose < _JUST_NOW_S for counter in counters)
        return has_risen or any(map(self._is_at_work, self._children))

    def asleep(self) -> float:
        """Seconds for which the main thread has not woken."""
        counter = self._wakings.get(self._pid)
        is_same = counter and counter.value == process_state.wakings(self._pid)
        return time.monotonic() - counter.rose if counter and is_same else 0.0

    def _is_at_work(self, child: int) -> bool:
        """One sleep ends by itself. A child that wakes only to sleep again waits for something."""
        wakings = self._wakings.get(child)
        is_in_one_sleep = "nanosleep" in process_state.kernel_wait(child, child) and not (wakings and wakings.has_risen)
        return is_in_one_sleep or procfs.stat_fields(child)[:1] == ["R"]


def _noted(counters: dict[int, _Counter], values: dict[int, int], least: int) -> dict[int, _Counter]:
    noted = {task: counters.get(task) or _Counter(value, time.monotonic()) for task, value in values.items()}
    for task, counter in noted.items():
        counter.note(values[task], least)
    return noted


def _cpu_ticks(path: str) -> int:
    return sum(map(int, procfs.read_text(path).rpartition(")")[2].split()[11:13]))
