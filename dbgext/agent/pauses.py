"""A rank that stops by itself: at breakpoint(), at torch.distributed.breakpoint(), or at an exception."""

import contextlib
import functools
import os
import pdb
import sys
import threading
from collections.abc import Callable
from types import FrameType, SimpleNamespace, TracebackType
from typing import Any

from dbgext.agent import consoles, frames, last_words, patching, rank, settings, threads, torch_names, values
from dbgext.agent.notices import notice, warn_once
from dbgext.protocol import channel
from dbgext.protocol.messages.looks import PauseReason
from dbgext.protocol.places import Owner, owner_of, short_place
from dbgext.protocol.text import duration, one_line

_reasons: dict[int, PauseReason] = {}  # By thread.
_skipped: set[tuple[str, int]] = set()  # The breakpoints to which no console came.
_earlier_excepthook = sys.excepthook
_has_reported = False
before_report: list[Callable[[], None]] = []  # Of an exception. The launcher may end the rank right after it.


def reason() -> PauseReason | None:
    console = consoles.current()
    in_console: PauseReason | None = "console" if console and console.pauses_the_rank else None
    return next(iter(_reasons.copy().values()), in_console)


def watch_breakpoints_and_crashes() -> None:
    global _earlier_excepthook
    if sys.breakpointhook is sys.__breakpointhook__:
        sys.breakpointhook = _breakpoint
    _earlier_excepthook, sys.excepthook = sys.excepthook, _excepthook


def _excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    _earlier_excepthook(kind, error, traceback)
    _after_crash(error)


def watch_distributed_breakpoints() -> None:
    def make_pdb(original: Callable[[], object], _arguments: patching.Arguments) -> object:
        if not _takes_breakpoints():
            return original()
        return SimpleNamespace(message=lambda _text: None, set_trace=lambda: _at_breakpoint(sys._getframe(1)))

    if torch_names.BREAKPOINTS.is_on_or_warn():
        patching.surround(*torch_names.MAKE_PDB.locate(), make_pdb)
    patching.hide_from_compiler(_breakpoint.__code__)


def watch_spawned_workers() -> None:
    """mp.spawn catches its workers' exceptions, so no excepthook sees them."""
    if not torch_names.SPAWN.is_on_or_warn():
        return
    original = torch_names.RUN_WORKER.get()

    @functools.wraps(original)
    def run_worker(function: Callable[..., object], *args: object, **kwargs: object) -> object:
        return original(functools.partial(_run_worker, function), *args, **kwargs)

    torch_names.RUN_WORKER.set(run_worker)


def _run_worker(function: Callable[..., object], *args: object) -> object:
    try:
        return function(*args)
    except (Exception, KeyboardInterrupt) as error:
        _after_crash(error)
        raise


def _takes_breakpoints() -> bool:
    is_allowed = not os.environ.get("PYTHONBREAKPOINT") and not settings.get(settings.READ_ONLY)
    return is_allowed and rank.current is not None


def _breakpoint(*args: Any, **kwargs: Any) -> Any:
    if not _takes_breakpoints():
        # The default hook finds its caller by depth, and would stop in this function.
        if not os.environ.get("PYTHONBREAKPOINT"):
            return pdb.Pdb().set_trace(sys._getframe(1))
        return sys.__breakpointhook__(*args, **kwargs)
    return _at_breakpoint(sys._getframe(1))


def _at_breakpoint(frame: FrameType) -> None:
    stack = frames.stack_of(frame)
    # In code that a console or an eval runs, the stack ends short of the frame, or the thread is ours.
    if not stack or stack[-1][0] is not frame or threads.is_ours(threading.get_ident()):
        return
    # Of torch.distributed.breakpoint, the caller counts.
    places = [(each.f_code.co_filename, line) for each, line in reversed(stack)]
    place = next((place for place in places if owner_of(place[0]) < Owner.RUNTIME), places[0])
    if place in _skipped:
        return
    seconds = float(settings.get(settings.HOLD) or settings.DEFAULT_HOLD_S)
    if not _pause_for_console(stack, "breakpoint", "is paused at the breakpoint at {place}", seconds):
        _skipped.add(place)
        who = f"rank {rank.current.process.rank}" if rank.current else "this rank"
        notice(f"no console came, so {who} goes on, and skips the breakpoint at {short_place(*place)} from now on")


def post_mortem_seconds() -> float:
    return float(settings.get(settings.POST_MORTEM) or 0)


def hold_for_console(frame: FrameType, why: str) -> None:
    """As at a breakpoint. `why` is a clause."""
    what = f"is held at {{place}}, since {why}"
    _pause_for_console(frames.stack_of(frame), "breakpoint", what, post_mortem_seconds())


def _after_crash(error: BaseException) -> None:
    try:
        _report(error)
        seconds = post_mortem_seconds()
        stack = frames.stack_of_traceback(error.__traceback__)
        if seconds and stack and rank.current and isinstance(error, Exception):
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
    if rank.current and not _has_reported:
        _has_reported = True
        for action in before_report:
            action()
        details = last_words.describe_raised(error, values.describe_error(error))
        rank.current.link.tell(channel.EXCEPTION.encode(details), wait=1.0)


def _pause_for_console(stack: frames.Stack, why: PauseReason, what: str, seconds: float) -> bool:
    """Whether a console came within these seconds."""
    assert rank.current
    process, ident = rank.current.process, threading.get_ident()
    frame, line = stack[frames.own_index(stack)]
    clause = what.replace("{place}", short_place(frame.f_code.co_filename, line), 1)
    _reasons[ident] = why
    try:
        rank.current.link.tell(channel.PAUSED.encode({}))
        with consoles.opened:
            if not consoles.current():
                limit = f" It goes on in {duration(seconds)}." if why == "breakpoint" else ""
                command = f"dbgext pdb --job {process.job} --rank {process.rank}"
                notice(f"rank {process.rank} {clause}.{limit} Connect with: {command}")
            consoles.waiting_threads.add(ident)
            console = consoles.opened.wait_for(consoles.current, seconds)
        if console:
            console.stop_here(stack, process.rank, clause)
        return console is not None
    finally:
        consoles.waiting_threads.discard(ident)
        del _reasons[ident]
        rank.tell_pause(reason())
