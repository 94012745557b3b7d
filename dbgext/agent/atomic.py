"""Touching what another thread may free, which is safe only while that thread cannot run."""

import functools
import gc
import itertools
import operator
import sys
from _frozen_importlib import _module_locks  # type: ignore[attr-defined]
from collections.abc import Callable
from typing import Any

_RESTORERS = {True: gc.enable, False: gc.disable}
call = operator.methodcaller("__call__")


def has_gil() -> bool:
    """Without one, nothing here keeps another thread still.

    A free-threaded Python takes the GIL for good when it imports an extension that needs it. It also takes it while
    it imports any extension, and may drop it at any moment, so during an import it does not count.
    """
    if "t" not in sys.abiflags or getattr(sys.flags, "gil", None) == 1:
        return True
    is_enabled, imports_under_way = map(call, [vars(sys)["_is_gil_enabled"], _module_locks.__len__])
    return bool(is_enabled and not imports_under_way)


def undisturbed(*steps: Callable[[], object]) -> list[Any]:
    """Run C functions one after the other with no bytecode and no collection, where the GIL could change hands.

    Python 3.11 collects inside any allocation. In `f_back` or `f_locals`, the frame could return meanwhile, and they
    would write to freed memory. In `sys._current_frames`, which holds a lock, it could deadlock.
    """
    restore: list[Any] = []
    remember = functools.partial(restore.extend, map(_RESTORERS.get, map(call, [gc.isenabled])))
    try:
        return list(map(call, itertools.chain([remember, gc.disable, *steps], restore)))[2:-1]
    except BaseException:
        list(map(call, restore))
        raise
