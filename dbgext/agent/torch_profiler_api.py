"""What the agent does with torch's profilers and wait counters. Nothing here imports torch."""

import functools
import json
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from dbgext.agent import captures, patching, torch_api
from dbgext.agent import torch_names as names
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.measurements import WaitCounter

_ours: "weakref.WeakSet[Any]" = weakref.WeakSet()
_users: "weakref.WeakSet[Any]" = weakref.WeakSet()  # From their warm-up on, of which torch's own flag says nothing.
_make_way: Callable[[], None] | None = None
_is_watching = False
_scopes: "weakref.WeakSet[Any]" = weakref.WeakSet()  # The record_function blocks entered under our profiler.


def _module() -> Any:
    return sys.modules["torch.autograd.profiler"]


def watch_users_profilers(module: Any) -> None:
    """Two profilers at once crash the process, so each way to start one must tell us first."""
    global _is_watching
    if not names.PREPARE_TRACE.find():
        return
    _watch(*names.PREPARE_TRACE.locate())
    _watch(module.emit_nvtx, "__enter__")
    _watch(module.emit_itt, "__enter__")
    _is_watching = True


def _watch(owner: Any, starting: str) -> None:
    start, stop = getattr(owner, starting), owner.__exit__

    @functools.wraps(start)
    def watched_start(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self not in _ours and getattr(self, "enabled", True):
            _users.add(self)
            if _make_way:
                _make_way()
        return start(self, *args, **kwargs)

    @functools.wraps(stop)
    def watched_stop(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stop(self, *args, **kwargs)
        finally:
            _users.discard(self)

    setattr(owner, starting, watched_start)
    owner.__exit__ = watched_stop


def before_users_profiler(make_way: Callable[[], None]) -> None:
    global _make_way
    _make_way = make_way


def require_profiler() -> None:
    if not torch_api.is_available():
        raise DbgextError("it has not imported torch yet")
    names.PROFILE.require()
    if not _is_watching:
        raise DbgextError("dbgext could not hook its torch's profilers. The job's log says why")


def is_in_use() -> bool:
    return bool(_users or names.IS_PROFILING.get() or names.IS_THREAD_PROFILED.get()())


def is_in_backward() -> bool:
    """The engine restores the thread's profiler state after each node, which would undo a start or a stop."""
    return bool(names.GRAPH_TASK.get()() != -1)


def is_entering_scope(frame: FrameType | None) -> bool:
    """In record_function's `__enter__`, or in the operator that it calls."""
    nearest = [each for each in (frame, frame and frame.f_back) if each]
    return any(each.f_code.co_filename == _module().__file__ for each in nearest)


def has_gloo_work_since(moment: float) -> bool:
    # `onlyActive` filters nothing on gloo, and parsing a full ring would take longer than dumping it.
    if not torch_api.is_initialised() or not re.search(rb'"retired":\s*false', text := names.DUMP_AS_JSON.get()()):
        return False
    entries = json.loads(text)["entries"]
    return any(not entry["retired"] and entry["time_created_ns"] >= moment * 1e9 for entry in entries)


def set_recording(is_on: bool) -> None:
    names.ENABLE_RECORDING.get()(is_on)


def choose_device() -> tuple[str | None, list[str]]:
    """The kind of device to trace, and what the user must know of that.

    CUPTI stays attached after a profile unless TEARDOWN_CUPTI is 1, and detaching it can crash a job with CUDA graphs.
    So dbgext never sets that, and keeps away from CUPTI where the job has both.
    """
    torch = sys.modules["torch"]
    device = next((name for name in ("cuda", "xpu") if getattr(torch, name).is_initialized()), None)
    if device != "cuda" or torch.version.hip:
        return device, []
    if os.environ.get("TEARDOWN_CUPTI") != "1":
        return device, ["CUPTI stays attached until the rank ends, which may slow its kernel launches"]
    if captures.has_begun_one():
        return None, ["the GPU is left out, since TEARDOWN_CUPTI=1 can crash a job that has CUDA graphs"]
    return device, []


def start(device: str | None, shapes: bool, memory: bool, stacks: bool) -> Any:
    """torch.profiler's own engine. Its front end would import the compiler into the job, for seconds."""
    profiler = _module().profile(
        use_kineto=True, use_device=device, record_shapes=shapes, profile_memory=memory, with_stack=stacks
    )
    _ours.add(profiler)
    try:
        profiler.__enter__()
    except Exception:
        names.ON_PROFILER_STOP.get()()
        raise
    _track_scopes()
    return profiler


def _track_scopes() -> None:
    scope = _module().record_function
    enter = scope.__enter__

    def tracked(self: Any) -> Any:
        if threading.get_ident() == threading.main_thread().ident:
            _scopes.add(self)
        return enter(self)

    patching.hide_from_compiler(tracked.__code__)
    scope.__enter__ = functools.wraps(enter)(tracked)


def _end_scopes() -> None:
    """A block that ends under a later profiler writes into this one's freed buffers. Ending it twice does nothing."""
    scope = _module().record_function
    scope.__enter__ = getattr(scope.__enter__, "__wrapped__", scope.__enter__)
    records = [each.record for each in _scopes if each.record is not None]
    _scopes.clear()
    with names.NO_TORCH_FUNCTION.get()(), names.NO_TORCH_DISPATCH.get()():
        for record in records:
            names.END_SCOPE.get()(record)


def stop(profiler: Any) -> None:
    # Without this it synchronises the device: a deadlock, between a receive and the send that its peer waits for.
    profiler.use_device = None
    try:
        _end_scopes()
    finally:
        profiler.__exit__(None, None, None)


def mute_in_child() -> None:
    """A forked worker inherits the running profiler, and would record for the rest of its life."""
    set_recording(False)
    names.ON_PROFILER_STOP.get()()


def wait_counters() -> dict[str, WaitCounter]:
    """Calls the handler of torch's debug server directly: a live server would abort the job in some forks."""
    if not torch_api.is_available():
        raise DbgextError("it has not imported torch.distributed yet")
    names.COUNTERS.require()
    if "wait_counter_values" not in names.HANDLER_NAMES.get()():
        raise DbgextError("its torch does not publish wait counters. Upgrade torch in the job's environment")
    request, response = (kind() for kind in _exchange_types())
    names.GET_HANDLER.get()("wait_counter_values")(request, response)
    return json.loads(response.content) or {}


@functools.cache
def _exchange_types() -> tuple[type, type]:
    request = {"body": lambda _: b"", "params": lambda _: {}}
    response = {"set_content": lambda self, text, _: setattr(self, "content", text), "set_status": lambda *_: None}
    return type("Request", (names.REQUEST.get(),), request), type("Response", (names.RESPONSE.get(),), response)
