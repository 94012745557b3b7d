"""The HTTP listener. One thread reads all requests, so slow or idle strangers cost a descriptor each and no more."""

import contextlib
import json
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dbgext.protocol.failures import Code, failure_of
from dbgext.protocol.messages.common import Params, Refusal
from dbgext.protocol.replies import WithBytes
from dbgext.protocol.wire import Head, WireError, parse_head
from dbgext.sidecar.gate import MAX_BODY_BYTES, UNAUTHORISED, Gate, Objection, Ticket

MAX_READING = 256
MAX_WORKING = 32
READ_TIMEOUT_S = 10.0
_SEND_TIMEOUT_S = 60.0
_STATUS_OF = {Code.BAD_REQUEST: 400, Code.FORBIDDEN: 403, Code.NO_HANDLER: 404, Code.OUR_FAULT: 500}  # Or else 503.
_TOO_LARGE: Objection = 413, {"error": "the request is over 1 MB", "code": Code.BAD_REQUEST}
_BUSY: Objection = 503, {"error": "its sidecar is busy. Try again", "code": Code.BUSY}


@dataclass
class _Incoming:
    deadline: float
    data: bytearray = field(default_factory=bytearray)
    head: Head | None = None
    ticket: Ticket | None = None
    is_refused: bool = False


class Server:
    def __init__(self, listener: socket.socket, gate: Gate, call: Callable[[str, Params], object]) -> None:
        self._listener, self._gate, self._call = listener, gate, call
        self._selector = selectors.DefaultSelector()
        self._reading: dict[socket.socket, _Incoming] = {}  # Oldest first.
        self._workers = threading.BoundedSemaphore(MAX_WORKING)

    def serve(self) -> None:
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        while True:
            for key, _ in self._selector.select(1.0 if self._reading else None):
                if key.data is None:
                    self._accept()
                elif key.data in self._reading:
                    try:
                        self._read(key.data, self._reading[key.data])
                    except BlockingIOError:
                        pass
                    except Exception:
                        self._drop(key.data)
            now = time.monotonic()
            for connection in [each for each, incoming in self._reading.items() if incoming.deadline < now]:
                self._drop(connection)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            time.sleep(0.01)  # Out of descriptors, perhaps: do not spin.
            return
        if len(self._reading) >= MAX_READING:
            self._drop(min(self._reading, key=lambda each: self._reading[each].ticket is not None))
        connection.setblocking(False)
        self._reading[connection] = _Incoming(time.monotonic() + READ_TIMEOUT_S)
        self._selector.register(connection, selectors.EVENT_READ, connection)

    def _read(self, connection: socket.socket, incoming: _Incoming) -> None:
        if not (chunk := connection.recv(1 << 16)):
            return self._drop(connection)
        if incoming.is_refused:
            return None
        incoming.data += chunk
        try:
            head = incoming.head = incoming.head or parse_head(incoming.data)
        except WireError:
            return self._refuse(connection, UNAUTHORISED)
        if head is None:
            return None
        if not (ticket := incoming.ticket):
            if not (ticket := self._gate.admit(head)):
                return self._refuse(connection, UNAUTHORISED)
            too_large = _TOO_LARGE if head.body_length > MAX_BODY_BYTES else None
            if objection := self._gate.objection(ticket) or too_large:
                return self._refuse(connection, self._gate.reply(ticket, *objection))
            incoming.ticket = ticket
        body = bytes(incoming.data[head.body_start : head.body_start + head.body_length])
        if len(body) < head.body_length:
            return None
        if objection := self._gate.objection_to_body(ticket, body):
            return self._refuse(connection, self._gate.reply(ticket, *objection))
        if not self._workers.acquire(blocking=False):
            return self._refuse(connection, self._gate.reply(ticket, *_BUSY))
        self._forget(connection)
        return threading.Thread(target=self._work, args=(connection, ticket, body), daemon=True).start()

    def _refuse(self, connection: socket.socket, reply: bytes) -> None:
        # Closing with unread data would reset the connection, and the peer might never see the reply.
        connection.send(reply)
        connection.shutdown(socket.SHUT_WR)
        self._reading[connection] = _Incoming(time.monotonic() + 1.0, is_refused=True)

    def _work(self, connection: socket.socket, ticket: Ticket, body: bytes) -> None:
        try:
            status, answer = self._answer(ticket.path, body)
            content, attached = answer if isinstance(answer, WithBytes) else (answer, b"")
            reply = self._gate.reply(ticket, status, content, attached)
            with contextlib.suppress(OSError):
                connection.settimeout(_SEND_TIMEOUT_S)
                connection.sendall(reply)
                connection.sendall(attached)
        finally:
            connection.close()
            self._workers.release()

    def _answer(self, path: str, body: bytes) -> tuple[int, object]:
        try:
            return 200, self._call(path.removeprefix("/handler/"), json.loads(body or "{}"))
        except Exception as error:
            code, text = failure_of(error, "its sidecar")
            refusal: Refusal = {"error": text, "code": code}
            return _STATUS_OF.get(code, 503), refusal

    def _forget(self, connection: socket.socket) -> None:
        if self._reading.pop(connection, None):
            self._selector.unregister(connection)

    def _drop(self, connection: socket.socket) -> None:
        self._forget(connection)
        connection.close()
