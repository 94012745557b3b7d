"""For how long the main thread has run no Python.

A host that waits for its GPU spins, so neither its stack nor the kernel tells it from one that works. A pending call
does: CPython runs it only between two bytecodes. Ours is libc's `sem_post`, so the job's thread runs no code of ours.
"""

import ctypes
import functools
import threading
import time

from dbgext.agent import frames, mainthread

_SEMAPHORE_WORDS = 16  # More than any sem_t.

_lock = threading.Lock()
_asked: float | None = None  # When the call was queued that has not run yet.


@functools.cache
def _semaphore() -> tuple[ctypes.PyDLL, int]:
    """Never freed: CPython cannot take a pending call back."""
    libc = ctypes.PyDLL(None)
    libc.calloc.restype = ctypes.c_void_p
    address: int = libc.calloc(_SEMAPHORE_WORDS, 8)
    libc.sem_init(ctypes.c_void_p(address), 0, 0)
    return libc, address


def seconds() -> float | None:
    """At least this long, and 0 if it has run since the last question. None where another thread trains."""
    global _asked
    if frames.training_thread_id() != frames.main_thread_id():
        return None
    libc, address = _semaphore()
    with _lock:
        if _asked is not None and libc.sem_trywait(ctypes.c_void_p(address)) != 0:
            return time.monotonic() - _asked
        _asked = time.monotonic() if mainthread.call_native_soon(libc.sem_post, address) else None
        return mainthread.queued_for()
