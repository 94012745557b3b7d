"""What a rank tells its sidecar of an end that prints no traceback: a fatal signal, or a call of sys.exit."""

import contextlib
import faulthandler
import fcntl
import functools
import os
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from dbgext.agent import frames, in_flight, patching, settings, stacks, values
from dbgext.protocol import procfs
from dbgext.protocol.messages.channel import Descriptors
from dbgext.protocol.messages.looks import Raised

_FATAL = (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL)
_HIGH_DESCRIPTOR = 700  # A job that closes all descriptors will not soon have a file of its own there.
_LONGEST_WRITE = struct.pack("ll", 0, 100_000)  # 0.1 s

exit_call: Raised | None = None
_crash_descriptor: int | None = None


@contextlib.contextmanager
def descriptors() -> Iterator[Descriptors]:
    """Those that a new sidecar needs for its black box. They are open while it is being started."""
    handed: Descriptors = {}
    with contextlib.ExitStack() as opened:
        if settings.keeps_black_box():
            with contextlib.suppress(OSError):  # The job may have closed it.
                handed["stderr"] = fcntl.fcntl(2, fcntl.F_DUPFD_CLOEXEC, 3)
                opened.callback(os.close, handed["stderr"])
            handed["crashes"] = opened.enter_context(_crash_channel()).fileno()
        yield handed


def _crash_channel() -> socket.socket:
    """The sidecar's end of the socket to which faulthandler writes. Each new sidecar needs a new one.

    The socket holds only a few pieces of text. So a thread that aborts stays in its handler while the sidecar does not
    read, and meanwhile the agent can still answer. No Python runs in the handler, and each write gives up by itself.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    with ours, contextlib.suppress(OSError, RuntimeError):
        for end in (ours, theirs):
            end.setblocking(True)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 0)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _LONGEST_WRITE)
        if _crash_descriptor is not None:
            _redirect_crashes(ours.fileno())
        elif not _has_fatal_handler():
            _watch_crashes(ours)
    return theirs


def _has_fatal_handler() -> bool:
    """The job's own faulthandler, or a runtime such as Java's, for which a SIGSEGV is routine."""
    caught = procfs.read_text("/proc/self/status").partition("SigCgt:")[2].split()[:1]
    return not caught or any(int(caught[0], 16) >> (number - 1) & 1 for number in _FATAL)


def _watch_crashes(connection: socket.socket) -> None:
    global _crash_descriptor
    _crash_descriptor = fcntl.fcntl(connection, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
    # Only the crashing thread: the frames of others change while they are read.
    faulthandler.enable(_crash_descriptor, all_threads=False)
    _hide_faulthandler()


def _hide_faulthandler() -> None:
    """A job that enables it only if nobody has must still get its own."""
    enable, is_enabled = faulthandler.enable, faulthandler.is_enabled

    def enable_for_the_job(*args: object, **kwargs: object) -> None:
        call: Callable[..., None] = enable
        call(*args, **kwargs)
        faulthandler.is_enabled = is_enabled

    faulthandler.enable = functools.update_wrapper(enable_for_the_job, enable)
    faulthandler.is_enabled = functools.update_wrapper(lambda: False, is_enabled)


def _redirect_crashes(descriptor: int) -> None:
    if _crash_descriptor is not None and os.readlink(f"/proc/self/fd/{_crash_descriptor}").startswith("socket:"):
        os.dup2(descriptor, _crash_descriptor, inheritable=False)


def forget_in_child() -> None:
    """The crash of a DataLoader worker is not the rank's."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as unconnected:
        _redirect_crashes(unconnected.fileno())


def watch_exit_calls() -> None:
    """Hydra and many scripts catch an exception, print it and exit. No excepthook sees that."""
    original = sys.exit

    def exit(status: str | int | None = None, /) -> NoReturn:  # noqa: A001
        with contextlib.suppress(Exception):
            _note_exit_call(status)
        original(status)

    patching.make_opaque(exit)
    sys.exit = functools.update_wrapper(exit, original)


def _note_exit_call(status: object) -> None:
    global exit_call
    if threading.get_ident() != frames.training_thread_id():
        return
    error = sys.exc_info()[1]
    is_success = status is None or (isinstance(status, int) and status == 0)
    if error is not None and not is_success:
        exit_call = describe_raised(error, in_flight.describe(error))
    else:
        stack = stacks.describe_stack(frames.stack_of(sys._getframe(2)))
        text = f"SystemExit: {0 if is_success else values.glance(status)}"
        exit_call = {"text": text, "frames": stack, "time": time.time()}


def describe_raised(error: BaseException, text: str) -> Raised:
    stack = stacks.describe_stack(frames.stack_of_traceback(error.__traceback__))
    raised: Raised = {"text": text, "frames": stack, "time": time.time()}
    if origin := stacks.describe_origin(error):
        raised["origin"] = origin
    return raised
