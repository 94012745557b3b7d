"""Hearing of a fatal signal while the rank still exists, from what faulthandler writes."""

import contextlib
import re
import signal
import socket
import time
from collections.abc import Callable

from dbgext.protocol.messages.looks import Crash
from dbgext.protocol.messages.stacks import StackFrame

_SIGNALS = {
    "Aborted": signal.SIGABRT,
    "Segmentation": signal.SIGSEGV,
    "Bus": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal": signal.SIGILL,
}
_HEADING = re.compile(rf"Fatal Python error: ({'|'.join(_SIGNALS)})")
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}) in (.*)$', re.MULTILINE)
_AFTER_THE_STACK = b"\nExtension modules: "
_PAUSE_S = 0.2
_MOST_BYTES = 1 << 18


def watch(descriptor: int, on_crash: Callable[[Crash], None]) -> None:
    """The crashing thread waits while `on_crash` runs, for a tenth of a second for each piece of text that is left."""
    with socket.socket(fileno=descriptor) as connection:
        text = bytearray(connection.recv(4096))
        began = time.time()
        connection.settimeout(_PAUSE_S)
        with contextlib.suppress(OSError):
            while not text.endswith(_AFTER_THE_STACK) and len(text) < _MOST_BYTES:
                text += connection.recv(4096)
        written = text.decode(errors="replace")
        if heading := _HEADING.search(written):
            frames: list[StackFrame] = [
                {"function": function, "file": file, "line": int(line)}
                for file, line, function in _FRAME.findall(written)
            ]
            on_crash({"signal": _SIGNALS[heading[1]], "time": began, "frames": frames[::-1]})
