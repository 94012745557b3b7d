"""Knowing when the job captures a CUDA graph. Nothing here imports torch.

A recorder's dump queries the events of pending entries. NCCL records a send or receive during a capture too, and
querying its event would abort the capture, from any thread and in any capture mode.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from dbgext.agent import patching

_LONGEST_WAIT_S = 5.0  # On a broken device a dump never ends.
_POLL_S = 0.005

_capturing: "weakref.WeakSet[object]" = weakref.WeakSet()
_dumping_threads: set[int] = set()
_has_begun_one = False


def watch(graphs: object) -> None:
    """`torch.cuda.graph`, `make_graphed_callables` and the compiler's graphs all pass through these methods."""
    graph_class = vars(graphs)["CUDAGraph"]
    patching.surround(graph_class, "capture_begin", _around_begin)
    patching.surround(graph_class, "capture_end", _around_end)


def is_under_way() -> bool:
    return bool(_capturing)


def has_begun_one() -> bool:
    return _has_begun_one


@contextlib.contextmanager
def none_beginning() -> Iterator[None]:
    """Within this block, a capture that is not under way yet waits."""
    _dumping_threads.add(threading.get_ident())
    try:
        yield
    finally:
        _dumping_threads.discard(threading.get_ident())


def _around_begin(begin: Callable[[], object], arguments: patching.Arguments) -> object:
    global _has_begun_one
    _has_begun_one = True
    with contextlib.suppress(TypeError):  # The job's subclass may have no hash.
        _capturing.add(arguments["self"])
    try:
        deadline = time.monotonic() + _LONGEST_WAIT_S
        while _dumping_threads and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return begin()
    except BaseException:
        _forget(arguments["self"])
        raise


def _around_end(end: Callable[[], object], arguments: patching.Arguments) -> object:
    try:
        return end()
    finally:
        _forget(arguments["self"])


def _forget(graph: object) -> None:
    with contextlib.suppress(TypeError):
        _capturing.discard(graph)
