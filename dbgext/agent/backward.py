"""Where the job calls backward. On a GPU, autograd's own thread issues the collectives, with no frame of the job."""

import contextlib
import functools
import sys
import time
from collections import deque
from collections.abc import Callable

from dbgext.agent import frames, patching, torch_names
from dbgext.protocol.messages.channel import BackwardCall

_Site = tuple[tuple[str, str, int], ...]
_sites: deque[tuple[float, _Site]] = deque(maxlen=64)  # Each with the time from which the calls came from there.


@functools.cache
def watch() -> None:
    """Through a small function that backward calls first, so that no traceback of the job's gains a frame."""
    if torch_names.BACKWARD_CALLS.is_on_or_warn():
        patching.surround(*torch_names.BEGIN_BACKWARD.locate(), _note_call)


def _note_call(call: Callable[[], object], _arguments: patching.Arguments) -> object:
    with contextlib.suppress(Exception):
        stack = frames.stack_of(sys._getframe())
        site = tuple((frame.f_code.co_name, frame.f_code.co_filename, line) for frame, line in stack)
        # Checkpointing calls backward again from autograd's thread, which the outer call speaks for.
        if torch_names.GRAPH_TASK.get()() == -1 and (not _sites or _sites[-1][1] != site):
            _sites.append((time.time(), site))
    return call()


def describe() -> list[BackwardCall]:
    return [
        {"since": since, "frames": [{"function": name, "file": file, "line": line} for name, file, line in site]}
        for since, site in list(_sites)
    ]
