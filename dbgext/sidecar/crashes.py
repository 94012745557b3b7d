"""Hearing of a fatal signal while the rank still exists, from what faulthandler writes."""

import contextlib
import re
import select
import signal
import socket
import threading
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
_PAUSE_MS = 200
_FINISH_S = 1.0
_PIECE = 4096
_MOST_BYTES = 1 << 18


class CrashWatch:
    """The crashing thread waits while `on_crash` runs, for a tenth of a second for each piece of text that is left."""

    def __init__(self, descriptor: int, on_crash: Callable[[Crash], None]) -> None:
        self._connection, self._on_crash = socket.socket(fileno=descriptor), on_crash
        self._reader = threading.Thread(target=self._read, daemon=True)

    def start(self) -> None:
        self._reader.start()

    def finish(self) -> None:
        """Once the rank has gone. Its last text may still be in the socket."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RD)
        self._reader.join(_FINISH_S)

    def _read(self) -> None:
        with self._connection:
            text = bytearray(self._connection.recv(_PIECE))
            began = time.time()
            while not text.endswith(_AFTER_THE_STACK) and len(text) < _MOST_BYTES and (piece := self._next_piece()):
                text += piece
            written = text.decode(errors="replace")
            if heading := _HEADING.search(written):
                self._on_crash({"signal": _SIGNALS[heading[1]], "time": began, "frames": _frames(written)})

    def _next_piece(self) -> bytes:
        poll = select.poll()  # The descriptor's number is the rank's, and may be too high for `select`.
        poll.register(self._connection, select.POLLIN)
        return self._connection.recv(_PIECE) if poll.poll(_PAUSE_MS) else b""


def _frames(text: str) -> list[StackFrame]:
    innermost_first = _FRAME.findall(text)
    return [{"function": name, "file": file, "line": int(line)} for file, line, name in reversed(innermost_first)]
