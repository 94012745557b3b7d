"""Raising an exception in a console's command, and never in the job's code or in the console's own."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from dbgext.agent import frames, patching
from dbgext.agent.pdb_commands import CommandInterrupted, Commands
from dbgext.protocol.places import Owner, owner_of

_INTERRUPT = signal.SIGURG  # Ignored by default, so one that comes late does no harm.
_BOOKKEEPING = "_write"


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Only a signal with a Python handler ends a sleep or a wait for a lock."""
    if threading.get_ident() != frames.main_thread_id() or signal.getsignal(_INTERRUPT) is None:
        yield
        return
    patching.hide_from_compiler(_raise_if_in_command.__code__)
    earlier = signal.signal(_INTERRUPT, _raise_if_in_command)
    try:
        yield
    finally:
        signal.signal(_INTERRUPT, earlier)


def raise_in(thread: int) -> None:
    if thread == frames.main_thread_id():
        signal.pthread_kill(thread, _INTERRUPT)
    elif _is_in_command(frames.top_frame(thread)):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(CommandInterrupted))


def _is_in_command(frame: FrameType | None) -> bool:
    """Whether a thread is inside a command, and not in the console's bookkeeping, where a lock may be half taken."""
    for each in frames.outwards_from(frame):
        if each.f_code.co_name == _BOOKKEEPING and owner_of(each.f_code.co_filename) == Owner.DBGEXT:
            return False
        if each.f_code is Commands.run_line.__code__:
            return True
    return False


def _raise_if_in_command(_number: int, frame: FrameType | None) -> None:
    if _is_in_command(frame):
        raise CommandInterrupted
