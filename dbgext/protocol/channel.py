"""Messages between a rank's agent and its sidecar: a JSON object, and bytes that need not be JSON.

They travel on a socket pair, which has no name that another process could connect to and leaves no file.
"""

import json
import socket
import struct

from dbgext.protocol.replies import Json

_LENGTHS = struct.Struct("!II")


def encode(message: Json, blob: bytes = b"") -> bytes:
    text = json.dumps(message, default=str).encode()
    return _LENGTHS.pack(len(text), len(blob)) + text + blob


def send(connection: socket.socket, data: bytes) -> None:
    # A job may have restored SIGPIPE's default action, which would kill it.
    connection.sendall(data, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[Json, bytes]:
    """The next message. Raises EOFError when the other end has gone."""
    text_length, blob_length = _LENGTHS.unpack(_exactly(connection, _LENGTHS.size))
    return json.loads(_exactly(connection, text_length)), _exactly(connection, blob_length)


def _exactly(connection: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        if not (chunk := connection.recv(min(count - len(data), 1 << 20))):
            raise EOFError
        data += chunk
    return bytes(data)
