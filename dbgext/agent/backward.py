"""When and where the job calls backward. On a GPU, autograd's thread issues collectives, with no frame of the job."""

import functools
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType

from dbgext.agent import frames, patching, torch_names
from dbgext.agent.notices import warn_once
from dbgext.protocol.messages.channel import BackwardCall

_Site = tuple[tuple[str, str, int], ...]

# Each gets the frame of `torch.autograd.backward`, and the gradients that it starts from. A loss has None.
listeners: list[Callable[[FrameType, Sequence[object]], None]] = []
_sites: deque[tuple[float, _Site]] = deque(maxlen=64)  # Each with the time from which the calls came from there.
_notes_sites = False


@functools.cache
def watch() -> None:
    """Through a small function that backward calls first, so that no traceback of the job's gains a frame."""
    if not torch_names.BACKWARD_CALLS.is_on_or_warn():
        return
    original, graph_task = torch_names.BEGIN_BACKWARD.get(), torch_names.GRAPH_TASK.get()

    @functools.wraps(original)
    def begin(*args: object, **kwargs: object) -> Sequence[object]:
        gradients: Sequence[object] = original(*args, **kwargs)
        try:
            # Checkpointing calls backward again from autograd's thread, which the outer call speaks for.
            if graph_task() == -1:
                frame = sys._getframe(1)
                if _notes_sites:
                    _note_site(frame)
                if frame.f_code.co_name == "backward":  # `torch.autograd.grad` comes by too.
                    for listener in listeners:
                        listener(frame, gradients)
        except Exception as error:
            warn_once(repr(error))
        return gradients

    patching.make_opaque(begin)
    torch_names.BEGIN_BACKWARD.set(begin)


def note_sites() -> None:
    global _notes_sites
    _notes_sites = True
    watch()


def _note_site(top: FrameType) -> None:
    site = tuple((frame.f_code.co_name, frame.f_code.co_filename, line) for frame, line in frames.stack_of(top))
    if not _sites or _sites[-1][1] != site:
        _sites.append((time.time(), site))


def describe() -> list[BackwardCall]:
    return [
        {"since": since, "frames": [{"function": name, "file": file, "line": line} for name, file, line in site]}
        for since, site in list(_sites)
    ]
