"""Running a function on the main thread between two bytecodes, at no cost before or after."""

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from dbgext.agent import patching
from dbgext.agent.notices import warn_once

Action = Callable[[FrameType | None], None]

_lock = threading.Lock()
_actions: list[Action] = []
_queued = False
_queued_at = 0.0
_callback: Any = None  # Kept for ever: CPython cannot take a pending call back.


def call_soon(action: Action) -> None:
    """Call `action(interrupted frame)` once. On a blocked rank that may be much later, so it must check its welcome."""
    global _callback, _queued, _queued_at
    with _lock:
        if action not in _actions:
            _actions.append(action)
        if not _queued:  # CPython's queue is short, and shared with the job.
            _callback = _callback or ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_run_actions)
            _queued_at = time.monotonic()
            _queued = ctypes.pythonapi.Py_AddPendingCall(_callback, None) == 0


def call_native_soon(function: object, argument: int) -> bool:
    """Queue a C function that returns 0. Not while an action may run: see `_run_actions`."""
    with _lock:
        return not _queued and ctypes.pythonapi.Py_AddPendingCall(function, ctypes.c_void_p(argument)) == 0


def queued_for() -> float:
    """For how long an action has waited for the main thread."""
    return time.monotonic() - _queued_at if _queued else 0.0


def cancel(action: Action) -> None:
    with _lock:
        _actions[:] = [queued for queued in _actions if queued != action]


def _run_actions(_: object) -> int:
    global _queued
    # No lock: the interrupted code may hold it.
    while _actions:
        try:
            _actions.pop(0)(sys._getframe().f_back)
        except IndexError:
            break
        except Exception as error:
            warn_once(repr(error))
    # Only now. Under a profile or trace function, Python 3.11 spins for ever if a call is queued while one runs.
    _queued = False
    return 0


patching.hide_from_compiler(_run_actions.__code__)
