"""A rank that stops by itself: at breakpoint(), at torch.distributed.breakpoint(), or at an exception."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType, SimpleNamespace, TracebackType
from typing import Any

from dbgext.agent import consoles, frames, lifecycle, settings, stacks, torch_api, values
from dbgext.agent.notices import notice, warn_once
from dbgext.protocol.consoles import Mode
from dbgext.protocol.places import short_place
from dbgext.protocol.replies import Json
from dbgext.protocol.text import duration, one_line

_reasons: dict[int, str] = {}  # By thread.
_has_reported = False


def reason() -> str | None:
    """Why the rank is paused: `breakpoint`, `exception` or `console`."""
    console = consoles.current()
    return next(iter(_reasons.copy().values()), "console" if console and console.mode == Mode.STOPPED else None)


def watch_breakpoints_and_crashes() -> None:
    if sys.breakpointhook is sys.__breakpointhook__:
        sys.breakpointhook = _breakpoint
    earlier = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        earlier(kind, error, traceback)
        _after_crash(error)

    sys.excepthook = excepthook


def watch_distributed_breakpoints() -> None:
    def make_pdb(original: Callable[[], Any], _arguments: Json) -> Any:
        if not _takes_breakpoints():
            return original()
        return SimpleNamespace(message=lambda _text: None, set_trace=lambda: _at_breakpoint(sys._getframe(1)))

    torch_api.around_distributed_pdb(make_pdb)
    torch_api.hide_from_compiler(_breakpoint.__code__)


def watch_spawned_workers() -> None:
    def guard(function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(_run_worker, function)

    torch_api.wrap_spawned_function(guard)


def _run_worker(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        _after_crash(error)
        raise


def _takes_breakpoints() -> bool:
    is_allowed = not os.environ.get("PYTHONBREAKPOINT") and not settings.get(settings.READ_ONLY)
    return is_allowed and lifecycle.current() is not None


def _breakpoint(*args: Any, **kwargs: Any) -> Any:
    if not _takes_breakpoints():
        # The default hook finds its caller by depth, and would stop in this function.
        if not os.environ.get("PYTHONBREAKPOINT"):
            import pdb

            return pdb.Pdb().set_trace(sys._getframe(1))
        return sys.__breakpointhook__(*args, **kwargs)
    return _at_breakpoint(sys._getframe(1))


def _at_breakpoint(frame: FrameType) -> None:
    stack = frames.stack_of(frame)
    # In code that a console or an eval runs, the stack ends short of the frame, or the thread is ours.
    if stack and stack[-1][0] is frame and threading.get_ident() in frames.job_threads():
        _pause_for_console(stack, "breakpoint", "is paused at the breakpoint at {place}", None)


def _after_crash(error: BaseException) -> None:
    try:
        _report(error)
        seconds = float(settings.get(settings.POST_MORTEM) or 0)
        stack = frames.stack_of_traceback(error.__traceback__)
        if seconds and stack and lifecycle.current() and isinstance(error, Exception):
            frames.crashed_stacks[threading.get_ident()] = stack
            raised = one_line(values.describe_error(error))
            what = f"is held for {duration(seconds)} at {{place}}, where it raised {raised}"
            _pause_for_console(stack, "exception", what, seconds)
    except KeyboardInterrupt:
        pass  # It ends the hold. The exit status stays that of the exception.
    except Exception as problem:
        warn_once(repr(problem))
    finally:
        frames.crashed_stacks.pop(threading.get_ident(), None)


def report_last_exception() -> None:
    """For a job that has replaced sys.excepthook."""
    if error := getattr(sys, "last_value", None):
        with contextlib.suppress(Exception):
            _report(error)


def _report(error: BaseException) -> None:
    global _has_reported
    if (rank := lifecycle.current()) and not _has_reported:
        _has_reported = True
        stack = stacks.describe_stack(frames.stack_of_traceback(error.__traceback__))
        details = {"text": values.describe_error(error), "frames": stack, "time": time.time()}
        rank.link.tell("exception", details, wait=1.0)


def _pause_for_console(stack: frames.Stack, why: str, what: str, seconds: float | None) -> None:
    rank, ident = lifecycle.current(), threading.get_ident()
    assert rank
    frame, line = stack[frames.own_index(stack)]
    text = f"{rank.process.rank} " + what.replace("{place}", short_place(frame.f_code.co_filename, line), 1)
    _reasons[ident] = why
    try:
        rank.link.tell("paused")
        with consoles.opened:
            if not consoles.current():
                notice(f"rank {text}. Connect with: dbgext pdb --job {rank.process.job} --rank {rank.process.rank}")
            consoles.waiting_threads.add(ident)
            console = consoles.opened.wait_for(consoles.current, seconds)
        if console:
            console.stop_here(stack, f"Rank {text}.")
    finally:
        consoles.waiting_threads.discard(ident)
        del _reasons[ident]
