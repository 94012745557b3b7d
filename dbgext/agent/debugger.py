"""Stopping and stepping a thread of the job. Whatever happens here, the job's code sees no exception of ours."""

import bdb
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from dbgext.agent import frames, patching
from dbgext.agent.pdb_commands import Commands
from dbgext.agent.walk import Walk
from dbgext.protocol.places import Owner, owner_of

# A break-in prefers the user's code, but a loop inside a library may never come back to it.
_SEEK_USER_S = 0.3


class Debugger(Commands):
    def __init__(self, write: Callable[[str], object], on_stop: Callable[[frames.Stack], None]) -> None:
        super().__init__(write)
        self._on_stop = on_stop
        self.walk = Walk()
        self._ended = False
        self._pid = os.getpid()
        self._seeking_since: float | None = None
        self._earlier_tracers: dict[int, Any] = {}  # By thread: the job's own, to be put back.
        self._earlier_frame_tracers: dict[FrameType, Any] = {}
        self.set_continue()
        patching.hide_from_compiler(Debugger.trace_dispatch.__code__)

    def break_in(self, frame: FrameType | None) -> None:
        """Stop the calling thread at its next line."""
        self._seeking_since = time.monotonic()
        self.follow(frame)

    def cancel_break_in(self) -> None:
        self._seeking_since = None

    def follow(self, frame: FrameType | None) -> None:
        """Trace the calling thread, if a breakpoint or a step needs it."""
        if self._is_idle():
            return
        self._earlier_tracers.setdefault(threading.get_ident(), sys.gettrace())
        for each, _ in frames.stack_of(frame):
            self._earlier_frame_tracers.setdefault(each, each.f_trace)
            each.f_trace = self.trace_dispatch
        sys.settrace(self.trace_dispatch)

    def end(self) -> None:
        """From any thread. A traced thread lets go at its next event."""
        self._ended = True
        self.walk.end()
        self.clear_all_breaks()
        bdb.Breakpoint.clearBreakpoints()  # type: ignore[attr-defined,unused-ignore]  # The next console counts from 1.

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        try:
            return self._dispatch(frame, event, arg)
        except BaseException as error:
            self.end()
            self._let_go(frame)
            if _raised_by_the_job(error):
                raise
            self.error(f"The debugger failed and let the rank go: {error!r}")
            return None

    def _dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        result = None
        owner = owner_of(frame.f_code.co_filename)
        if not self._is_idle() and not (owner >= Owner.RUNTIME and _is_ours(frame)):
            if self._seeking_since is None:
                is_walked = self.walk.is_on and self.walk.passes_through(frame)
                if is_walked and event == "line" and self.walk.arrive(frame):
                    self.interaction(frame, None)
                else:
                    result = super().trace_dispatch(frame, event, arg)
                result = self.trace_dispatch if is_walked else result
            else:
                result = self.trace_dispatch
                if event == "line" and self._is_good_stop(frame, owner, time.monotonic() - self._seeking_since):
                    self.interaction(frame, None)
        if self._is_idle():
            self._let_go(frame)
            return None
        return result

    def _is_good_stop(self, frame: FrameType, owner: Owner, sought_for: float) -> bool:
        if owner == Owner.USER:
            return True
        # Never while the thread may hold a lock that the agent needs as well.
        is_delicate = frame.f_code.co_filename.startswith("<") or frame.f_globals.get("__name__") == "threading"
        return sought_for > _SEEK_USER_S * (1 if owner == Owner.PACKAGE else 3) and not is_delicate

    def _is_idle(self) -> bool:
        has_no_stop_ahead = self._seeking_since is None and self.is_continuing and not self.breaks
        # A forked child, such as a DataLoader's worker, inherits the tracer, but no thread that could let it go on.
        return self._ended or os.getpid() != self._pid or (has_no_stop_ahead and not self.walk.is_on)

    def _let_go(self, frame: FrameType) -> None:
        if sys.gettrace() != self.trace_dispatch:
            # A generator that we once stepped through has woken under another tracer, such as the next console.
            if frame.f_trace == self.trace_dispatch:
                frame.f_trace = None
            return
        sys.settrace(self._earlier_tracers.pop(threading.get_ident(), None))
        for each, _ in frames.stack_of(frame):
            each.f_trace = self._earlier_frame_tracers.get(each)
        self._earlier_frame_tracers.clear()

    def interaction(self, frame: FrameType | None, traceback: TracebackType | BaseException | None) -> None:
        self._seeking_since = None
        stack = frames.stack_of(frame)
        self._on_stop(stack)
        # A step may return into a caller that was entered while no breakpoint needed it traced.
        for each, _ in stack:
            each.f_trace = self.trace_dispatch


def _is_ours(frame: FrameType) -> bool:
    """Whether this is one of our hooks, or standard-library code that it called."""
    caller: FrameType | None = frame
    while caller and str(caller.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
        caller = caller.f_back
    return caller is not None and owner_of(caller.f_code.co_filename) == Owner.DBGEXT


def _raised_by_the_job(error: BaseException) -> bool:
    """The job's signal handlers run on a stopped main thread too, and what they raise must reach the job."""
    files = [frame.f_code.co_filename for frame, _ in frames.stack_of_traceback(error.__traceback__)]
    return not isinstance(error, Exception) or any(owner_of(file) < Owner.RUNTIME for file in files)
