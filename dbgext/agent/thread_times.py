"""Over a watch, the stacks of the job's threads, with the time that each spent there and the time that it ran."""

import time
from dataclasses import dataclass, field
from types import FrameType

from dbgext.agent import frames
from dbgext.protocol.messages.looks import Place
from dbgext.protocol.messages.measurements import WatchedThread, frame_at
from dbgext.protocol.messages.stacks import StackFrame

_MOST_THREADS = 64
_MOST_FRAMES = 200
_LONG_WAIT = 2  # In samples.

_Stack = tuple[int, ...]


@dataclass(eq=False)
class _Thread:
    name: str
    stack: _Stack = ()
    line: int = -1  # The user's, as an index of the frames.
    cpu: float | None = None  # Its clock at the last sample.
    slept: int = 0  # For how many samples it has not run.
    wakes_main: list[int] = field(default_factory=list)
    times: dict[_Stack, tuple[float, float]] = field(default_factory=dict)  # Seconds spent, and seconds run.


class ThreadTimes:
    """It keeps no frame, and reads a stack only if its thread has run, so that idle threads cost the job little."""

    def __init__(self, main: int) -> None:
        self._main = main
        self._places: dict[Place, int] = {}
        self._threads: dict[tuple[int, str], _Thread] = {}  # An id is used again when its thread has ended.
        self._present: list[_Thread] = []

    def sample(self, seconds: float) -> None:
        try:
            tops = frames.job_threads()
        except frames.NoGilError:
            return
        kernel_ids = frames.kernel_ids()
        before, self._present = self._present, []
        woken_from = None
        for ident in sorted(tops, key=lambda ident: ident != self._main)[:_MOST_THREADS]:
            name, top = tops[ident]
            thread = self._threads.setdefault((ident, name), _Thread(name))
            waited_at = thread.line if thread.slept >= _LONG_WAIT else None
            self._note(thread, top, _cpu_seconds(kernel_ids.get(ident)), seconds)
            self._present.append(thread)
            if ident == self._main and not thread.slept:
                woken_from = waited_at
        if woken_from is not None:
            for thread in before:
                if thread.slept < _LONG_WAIT or thread not in self._present:
                    thread.wakes_main.append(woken_from)

    def _note(self, thread: _Thread, top: FrameType, cpu: float | None, seconds: float) -> None:
        ran = 0.0 if cpu is None or thread.cpu is None else max(cpu - thread.cpu, 0.0)
        if cpu is None or cpu != thread.cpu:
            stack = frames.stack_of(top)
            if len(stack) > _MOST_FRAMES:
                del stack[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2]
            thread.stack = tuple(self._places.setdefault(frames.place_of(*each), len(self._places)) for each in stack)
            thread.line = thread.stack[frames.own_index(stack)] if stack else -1
            thread.slept = 0
        else:
            thread.slept += 1
        thread.cpu = cpu
        spent, run = thread.times.get(thread.stack, (0.0, 0.0))
        thread.times[thread.stack] = spent + seconds, run + ran

    def frames(self) -> list[StackFrame]:
        return list(map(frame_at, self._places))

    def describe(self, seconds: float) -> list[WatchedThread]:
        return [
            {
                "name": thread.name,
                "main": ident == self._main,
                "wakes_main": thread.wakes_main,
                "stacks": [
                    {"frames": list(stack), "share": spent / seconds, "cpu": run / seconds}
                    for stack, (spent, run) in thread.times.items()
                ],
            }
            for (ident, _), thread in self._threads.items()
        ]


def _cpu_seconds(kernel_id: int | None) -> float | None:
    """By Linux's clock for that id. `pthread_getcpuclockid` would read freed memory if the thread has just ended."""
    try:
        return time.clock_gettime(~kernel_id << 3 | 6) if kernel_id else None
    except OSError:
        return None
