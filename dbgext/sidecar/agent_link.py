"""The sidecar's end of the channel: requests to the agent, and a heartbeat that tells whether it can answer."""

import contextlib
import itertools
import math
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator

from dbgext.protocol import channel
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.replies import Json

BEAT_S = 0.5
PATIENCE_S = 1.0  # A busy interpreter hands over the GIL within milliseconds.
# Silence is counted in rounds of listening: a stall of the sidecar or the host, however long, costs the rank just one.
_ROUND_S = 0.25

_Mailbox = queue.SimpleQueue[tuple[Json, bytes]]


class AgentSilentError(DbgextError):
    """The agent cannot run at all, as opposed to one request that takes long."""


class AgentLink:
    def __init__(self, connection: socket.socket) -> None:
        self.ended = threading.Event()
        self._connection = connection
        self._ids = itertools.count()
        self._mailboxes: dict[int, _Mailbox] = {}
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._beat_sent: float | None = None
        self._empty_rounds = 0

    def start(self, on_event: Callable[[Json, bytes], None], on_beat: Callable[[Json], None]) -> None:
        for work, args in ((self._read, [on_event]), (self._write, []), (self._beat, [on_beat])):
            threading.Thread(target=work, args=args, daemon=True).start()

    def tell(self, message: Json) -> None:
        self._outbox.put(channel.encode(message))

    def silent_for(self) -> float:
        sent = self._beat_sent
        return 0.0 if sent is None else time.monotonic() - sent

    def is_silent(self, patience: float = PATIENCE_S) -> bool:
        return self.ended.is_set() or self._empty_rounds * _ROUND_S >= patience

    def ask(self, handler: str, params: Json, timeout: float, patience: float = PATIENCE_S) -> tuple[Json, bytes]:
        """The agent's result and its bytes. A request that itself holds the GIL needs more `patience` with silence."""
        deadline = time.monotonic() + timeout
        if self.is_silent():
            raise AgentSilentError
        with self._request(handler, params, deadline) as mailbox:
            while True:
                with contextlib.suppress(queue.Empty):
                    reply, blob = mailbox.get(timeout=BEAT_S if math.isinf(patience) else 0.05)
                    if "error" in reply:
                        raise DbgextError(reply["error"])
                    return reply["result"], blob
                if self.is_silent(patience):
                    raise AgentSilentError
                if time.monotonic() > deadline:
                    raise DbgextError(f"it did not finish in {timeout:.3g} s. Try a longer --timeout")

    @contextlib.contextmanager
    def _request(self, handler: str, params: Json, deadline: float) -> Iterator[_Mailbox]:
        request_id = next(self._ids)
        mailbox = self._mailboxes[request_id] = queue.SimpleQueue()
        try:
            self.tell({"id": request_id, "handler": handler, "params": params, "deadline": deadline})
            yield mailbox
        finally:
            del self._mailboxes[request_id]

    def _beat(self, on_beat: Callable[[Json], None]) -> None:
        while not self.ended.is_set():
            self._beat_sent = time.monotonic()
            reply: Json = {}
            with self._request("beat", {}, math.inf) as mailbox:
                while not reply and not self.ended.is_set():
                    try:
                        reply = mailbox.get(timeout=_ROUND_S)[0]
                    except queue.Empty:
                        self._empty_rounds += 1
            if "result" in reply:
                with contextlib.suppress(DbgextError):
                    on_beat(reply["result"])
            self._beat_sent, self._empty_rounds = None, 0
            self.ended.wait(BEAT_S)

    def _read(self, on_event: Callable[[Json, bytes], None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                message, blob = channel.receive(self._connection)
                if "event" in message:
                    on_event(message, blob)
                elif mailbox := self._mailboxes.get(message["id"]):
                    mailbox.put((message, blob))
        self.ended.set()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                channel.send(self._connection, self._outbox.get())
