"""The channel between a rank's agent and its sidecar: a JSON object, and bytes that need not be JSON.

They travel on a socket pair, which has no name that another process could connect to and leaves no file.
The agent serves the requests below, and those of `handlers.py` that the sidecar passes on as they are.
"""

import json
import socket
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from dbgext.protocol.handlers import Handler
from dbgext.protocol.messages import channel as messages
from dbgext.protocol.messages.code import ConsoleState, PollParams
from dbgext.protocol.messages.common import Empty, Params
from dbgext.protocol.messages.devices import GpuUse
from dbgext.protocol.messages.history import StepNews
from dbgext.protocol.messages.looks import LookParams, Raised
from dbgext.protocol.messages.measurements import CancelParams
from dbgext.protocol.messages.stacks import Threads

Details = TypeVar("Details", bound=Mapping[str, object])
_LENGTHS = struct.Struct("!II")
_LARGEST_READ = 4 << 20  # A length may be garbage.


@dataclass(frozen=True)
class Event(Generic[Details]):
    """A message that gets no reply."""

    name: str
    details: type[Details]

    def encode(self, details: Details, blob: bytes = b"") -> bytes:
        frame: messages.Frame = {"event": self.name}
        return encode({**frame, **details}, blob)

    def found_in(self, frame: messages.Frame) -> Details | None:
        return cast(Details, frame) if frame.get("event") == self.name else None


BEAT = Handler("beat", Params, messages.Beat)
THREADS = Handler("threads", LookParams, Threads)
PEEK = Handler("peek", messages.PeekParams, messages.Peeked)
COMMUNICATION = Handler("communication", LookParams, messages.Dumped)
SETUP = Handler("setup", Params, messages.RankSetup)
GPU_USE = Handler("gpu_use", Params, GpuUse)
OWN_HANDLERS = Handler("own_handlers", Params, messages.HandlerNames)
CANCEL_PROFILE = Handler("profile_cancel", CancelParams, Empty)
POLL_CONSOLE = Handler("pdb_poll", PollParams, ConsoleState)
PEERS_ARE_SAFE = Handler("peers_are_safe", Params, Empty)

# From the sidecar.
READY = Event("ready", messages.Ready)
WARNING = Event("warning", messages.Problem)
FAILED = Event("failed", messages.Problem)
# From the agent.
CLAIM = Event("claim", messages.Claim)
PAUSED = Event("paused", Empty)
PAUSE_CHANGED = Event("pause_changed", messages.PauseChange)
STEPS = Event("steps", StepNews)
SCRATCH = Event("scratch", messages.Scratch)
TIMEOUT_DUMP = Event("timeout_dump", messages.DumpPath)
EXCEPTION = Event("exception", Raised)
EXIT_CALL = Event("exit_call", Raised)
FAREWELL = Event("farewell", messages.Farewell)


def encode(message: Mapping[str, object], blob: bytes | memoryview = b"") -> bytes:
    text = json.dumps(message, default=str).encode()
    return _LENGTHS.pack(len(text), len(blob)) + text + blob


def send(connection: socket.socket, data: bytes) -> None:
    # A job may have restored SIGPIPE's default action, which would kill it.
    connection.sendall(data, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[messages.Frame, bytes]:
    """The next message. Raises EOFError when the other end has gone."""
    text_length, blob_length = _LENGTHS.unpack(_exactly(connection, _LENGTHS.size))
    return json.loads(_exactly(connection, text_length)), _exactly(connection, blob_length)


def _exactly(connection: socket.socket, count: int) -> bytes:
    chunks = []
    while count:
        if not (chunk := connection.recv(min(count, _LARGEST_READ), socket.MSG_WAITALL)):
            raise EOFError
        chunks.append(chunk)
        count -= len(chunk)
    return b"".join(chunks)  # Of a single chunk, that makes no copy.
