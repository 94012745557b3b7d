"""Reading and writing the variables of a frame whose thread may run on.

Before Python 3.13, `f_locals` refreshes one snapshot that stays on the frame. If that frees an old value, and it is a
tensor, the GIL is let go halfway, and the frame may return under us. So old values are kept until the work is done.
"""

import _ctypes
import ctypes
import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from dbgext.agent.atomic import undisturbed

# Where `f_locals` lies in CPython's _PyInterpreterFrame, for the versions whose frames are freed as they return.
_SNAPSHOT_SLOT = {(3, 11): 3, (3, 12): 5}.get(sys.version_info[:2])
_lock = threading.RLock()  # All readers of a frame share its snapshot.


def read_locals(frame: FrameType) -> dict[str, Any]:
    with _lock:
        _kept, snapshot = undisturbed(_keep_old_values(frame), _refresh(frame))
        copy = dict(snapshot)
        # The snapshot would pin one step's tensors for good.
        # 3.10 would write an emptied one back, and a snapshot that the job holds is not ours to empty.
        if _SNAPSHOT_SLOT and _has_fast_locals(frame) and sys.getrefcount(snapshot) <= 3:
            code = frame.f_code
            names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
            extras = {name: value for name, value in copy.items() if name not in names}
            undisturbed(snapshot.copy, snapshot.clear, functools.partial(snapshot.update, extras), _write_back(frame))
    return copy


def write_locals(frame: FrameType, changes: dict[str, Any]) -> None:
    if sys.version_info >= (3, 13) or not _has_fast_locals(frame):
        for name, value in changes.items():
            frame.f_locals[name] = value
    elif changes:
        with _lock:
            _write_all(frame, changes)
            read_locals(frame)  # Empties the snapshot.


def _write_all(frame: FrameType, changes: dict[str, Any]) -> None:
    """All variables are written back, so the frame must not move on between reading and writing."""
    _kept, snapshot = undisturbed(_keep_old_values(frame), _refresh(frame))
    change = functools.partial(snapshot.update, changes)
    undisturbed(snapshot.copy, _refresh(frame), snapshot.copy, change, _write_back(frame))


def _has_fast_locals(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def _refresh(frame: FrameType) -> Callable[[], object]:
    return functools.partial(getattr, frame, "f_locals")


def _keep_old_values(frame: FrameType) -> Callable[[], object]:
    """Copies the snapshot that the job's own `locals()` may have left. No API gives it without a refresh."""
    if not _SNAPSHOT_SLOT or not _has_fast_locals(frame):
        return list
    # A frame object is an object's head, `f_back`, and then a pointer to the interpreter's frame.
    slots = ctypes.POINTER(ctypes.c_void_p).from_address(
        id(frame) + object.__basicsize__ + ctypes.sizeof(ctypes.c_void_p)
    )
    addresses = filter(None, map(operator.itemgetter(_SNAPSHOT_SLOT), [slots]))
    return functools.partial(list, map(dict.copy, map(_ctypes.PyObj_FromPtr, addresses)))


def _write_back(frame: FrameType) -> Callable[[], object]:
    function = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(("PyFrame_LocalsToFast", ctypes.pythonapi))
    return functools.partial(function, frame, 0)
