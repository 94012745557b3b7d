"""One window of torch's profiler, started and stopped on the main thread between two bytecodes.

Profiling all threads from a side thread, as torch's debug server does, crashes jobs with async collectives.
"""

import atexit
import functools
import os
import resource
import sys
import tempfile
import threading
import time
import zlib
from collections import deque
from types import FrameType
from typing import Any

from dbgext.agent import calls, captures, frames, mainthread, patching, rank
from dbgext.agent import torch_profiler_api as api
from dbgext.agent.threads import start_thread
from dbgext.protocol import channel, procfs
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.limits import MAX_LIVE_TRACE_BYTES, checked_duration
from dbgext.protocol.messages.common import Empty
from dbgext.protocol.messages.measurements import CancelParams, ProfileParams, ProfileReply
from dbgext.protocol.places import Owner, owner_of
from dbgext.protocol.text import duration

_RETRY_S = 0.002
_CHECK_S = 0.05
_DRAIN_S = 0.5
_LAST_DRAIN_S = 5.0
_LONGEST_RETRY_S = 30.0
_MAX_GROWTH_BYTES = 128 << 20  # Of raw records. Stopping turns them into objects several times their size.
_USERS_PROFILER = "the job's own profiler is running, and two at once would crash it. Try again when it has stopped"
_CAPTURING = "it is capturing a CUDA graph, which a profiler could abort. Try again when that has ended"

_one_at_a_time = threading.Lock()
_window: "_Window | None" = None
_cancelled: deque[str] = deque(maxlen=64)  # A cancellation may overtake its request.


class _Window:
    def __init__(self, params: ProfileParams) -> None:
        self.id = params.get("id")
        self.shapes, self.memory = params.get("shapes", False), params.get("memory", False)
        self.stacks = params.get("stacks", False)
        self.started, self.ending, self.stopped = threading.Event(), threading.Event(), threading.Event()
        self.profiler: Any = None
        self.problem = ""
        self.notes: list[str] = []
        self.times: list[float] = []
        self._is_claimed = threading.Lock()  # By whoever comes first: the start, or giving up on it.
        self._is_stopping = False
        self._due = self._stop_by = self._next_try = 0.0
        self._is_muted = False

    def run(self, seconds: float, patience: float) -> None:
        """On a thread of its own, which outlives the request: however that ends, the profiler gets stopped."""
        deadline = time.monotonic() + patience
        while not self.started.is_set() and not self.ending.is_set() and time.monotonic() < deadline:
            mainthread.call_soon(self._start)
            self.started.wait(_RETRY_S)
        mainthread.cancel(self._start)
        if self._is_claimed.acquire(blocking=False):
            self.problem = (
                _CAPTURING
                if captures.is_under_way()
                else (
                    f"its main thread stayed in one call for {duration(patience)}, so it is hung or in a long step. "
                    "Try `diagnose`, or a longer --timeout"
                )
            )
            self.stopped.set()
            self.started.set()
        self.started.wait()
        most_memory = max(_first_peak(), _resident_bytes()) + _MAX_GROWTH_BYTES
        deadline = time.monotonic() + seconds
        while not self.stopped.is_set() and (left := deadline - time.monotonic()) > 0:
            if self.ending.wait(min(left, _CHECK_S)):
                break
            if _resident_bytes() > most_memory:
                self.notes.append(f"cut short, since the rank's memory grew by {_MAX_GROWTH_BYTES >> 20} MB")
                break
        pause, self._due = _RETRY_S, time.monotonic()
        self._stop_by = self._due + patience / 2
        while not self.stopped.is_set():
            mainthread.call_soon(self._stop_if_safe)
            self.stopped.wait(pause)
            pause = _RETRY_S if time.monotonic() < deadline + patience else _CHECK_S
        mainthread.cancel(self._stop_if_safe)

    def _start(self, frame: FrameType | None) -> None:
        if _is_delicate(frame) or not self._is_claimed.acquire(blocking=False):
            return
        try:
            if api.is_in_use():
                self.problem = _USERS_PROFILER
            elif self.stacks and sys.getprofile():
                self.problem = "--stacks would displace the Python profiler that the job runs. Leave it out"
            else:
                device, self.notes = api.choose_device()
                self.profiler = api.start(device, self.shapes, self.memory, self.stacks)
                self.times.append(time.time())
        except Exception as error:
            self.problem = f"torch's profiler did not start: {error}"
        finally:
            if self.profiler is None:
                self.stopped.set()
            self.started.set()

    def _stop_if_safe(self, frame: FrameType | None) -> None:
        """An operation that began in the window writes its end into the profiler's buffers, which stopping frees."""
        if self.profiler is None or _is_delicate(frame) or (now := time.monotonic()) < self._next_try:
            return
        if now > self._stop_by and not self._is_muted:  # From here on nothing new is recorded, so the wait can be long.
            self._is_muted = True
            api.set_recording(False)
        # Only the job can end a send or receive, by waiting for it. gloo's threads end collectives by themselves.
        if calls.has_transfer_pending_since(self.times[0]):
            return
        if self._drain(_DRAIN_S):
            self._stop()
        else:  # A peer may need us to go on first.
            self._next_try = time.monotonic() + min(time.monotonic() - self._due, _LONGEST_RETRY_S)

    def _drain(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while api.has_gloo_work_since(self.times[0]):
            if time.monotonic() > deadline:
                return False
            time.sleep(_RETRY_S)
        return True

    def _stop(self) -> None:
        if self.profiler is None or self._is_stopping:
            return
        self._is_stopping = True
        self.times.append(time.time())
        try:
            if self._is_muted:
                api.set_recording(True)
            api.stop(self.profiler)
        except Exception as error:
            self.problem = f"torch's profiler failed: {error}"
        finally:
            self.stopped.set()

    def end_now(self, why: str) -> None:
        if self.stopped.is_set():
            return
        self.notes.append(f"cut short, since {why}")
        self.ending.set()
        if threading.get_ident() != frames.main_thread_id():
            self.stopped.wait(10)
        elif self._is_claimed.acquire(blocking=False):
            self.problem = why
            self.stopped.set()
            self.started.set()
        else:
            try:
                self._drain(_LAST_DRAIN_S)
            finally:
                self._stop()


def _is_delicate(frame: FrameType | None) -> bool:
    """Pending calls run just after a native call returns: between an operation's start and our note of it."""
    if captures.is_under_way():  # CUPTI synchronises the device as it stops, which would abort the capture.
        return True
    file = frame.f_code.co_filename if frame else ""
    return api.is_in_backward() or owner_of(file) == Owner.DBGEXT or api.is_entering_scope(frame)


def profile(params: ProfileParams) -> tuple[ProfileReply, bytes]:
    """Where the window lies, and its trace, gzipped."""
    global _window
    seconds, patience = checked_duration(params["duration"]), float(params.get("patience", 4.0))
    api.require_profiler()
    with _one_at_a_time:
        _hook_process()
        if _window and not _window.stopped.wait(_CHECK_S):
            raise DbgextError("another `profile` is still running in it. Try again when that has ended")
        window = _Window(params)
        start_thread(lambda: window.run(seconds, patience))
        _window = window
    if window.id in _cancelled:
        window.ending.set()
    window.started.wait()
    try:
        if not window.stopped.wait(seconds + patience) and not (len(window.times) > 1 and window.stopped.wait()):
            raise DbgextError(
                f"it blocked for over {duration(patience)} while being profiled, or left an operation pending. "
                "Its profiler stops when it moves on. "
                "Try `diagnose`, or a longer --timeout"
            )
        if window.problem or window.id in _cancelled:
            raise DbgextError(window.problem or "the profile was interrupted")
        started, stopped = window.times
        return {"thread": os.getpid(), "window": (started, stopped), "notes": window.notes}, _export(window.profiler)
    finally:
        start_thread(lambda: _release(window))


def _release(window: _Window) -> None:
    window.stopped.wait()
    window.profiler = None


def cancel(params: CancelParams) -> Empty:
    _cancelled.append(params["id"])
    if (window := _window) and window.id == params["id"]:
        window.ending.set()
        window.stopped.wait(1)
    return {}


def _export(profiler: Any) -> bytes:
    with tempfile.TemporaryDirectory(prefix="dbgext-") as folder:
        if rank.current:  # For the sidecar to remove, if the rank is killed now.
            rank.current.link.tell(channel.SCRATCH.encode({"folder": folder}))
        path = os.path.join(folder, "trace.json")
        profiler.export_chrome_trace(path)
        if not os.path.exists(path):
            raise DbgextError(f"torch could not write the trace in {os.path.dirname(folder)}. Make room there")
        if (size := os.path.getsize(path)) > MAX_LIVE_TRACE_BYTES:
            limit = MAX_LIVE_TRACE_BYTES >> 20
            raise DbgextError(f"its trace of {size >> 20} MB is over the limit of {limit} MB. Try a shorter --duration")
        packer = zlib.compressobj(1, wbits=31)
        with open(path, "rb") as file:
            return b"".join([*map(packer.compress, iter(lambda: file.read(1 << 20), b"")), packer.flush()])


def _resident_bytes() -> int:
    pages = procfs.read_text("/proc/self/statm").split()
    return int(pages[1]) * resource.getpagesize() if pages else 0


@functools.cache
def _first_peak() -> int:
    """The job's own swings in memory are no growth. Later peaks may be an earlier profile's."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@functools.cache
def _hook_process() -> None:
    _first_peak()
    for action in (_Window._start, _Window._stop_if_safe, _Window.end_now):
        patching.hide_from_compiler(action.__code__)
    api.before_users_profiler(lambda: _end("the job started its own profiler"))
    atexit.register(_end, "the rank is exiting")
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def _end(why: str) -> None:
    if _window:
        _window.end_now(why)


def _before_fork() -> None:
    # These two cannot be switched off in the child.
    if _window and (_window.memory or _window.stacks) and not api.is_in_backward():
        _end("the rank forked, which --memory and --stacks do not survive")


def _in_child() -> None:
    global _window
    if _window and _window.profiler is not None and not _window.stopped.is_set():
        api.mute_in_child()
    _window = None
