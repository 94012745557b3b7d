"""The sidecar's end of the channel: requests to the agent, and a heartbeat that tells whether it can answer."""

import contextlib
import itertools
import math
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import cast

from dbgext.protocol import channel
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import Code, RankError
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.messages.channel import Beat, Frame
from dbgext.protocol.messages.common import Params

BEAT_S = 0.5
PATIENCE_S = 1.0  # A busy interpreter hands over the GIL within milliseconds.
# Silence is counted in rounds of listening: a stall of the sidecar or the host, however long, costs the rank just one.
_ROUND_S = 0.25

_Mailbox = queue.SimpleQueue[tuple[Frame, bytes]]


class AgentSilentError(Exception):
    """The agent cannot run at all, as opposed to one request that takes long."""


class AgentLink:
    def __init__(self, connection: socket.socket) -> None:
        self.ended = threading.Event()
        self._connection = connection
        # The agent may yet answer a request of the sidecar before this one.
        self._ids = itertools.count(time.monotonic_ns())
        self._mailboxes: dict[int, _Mailbox] = {}
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._beat_sent: float | None = None
        self._empty_rounds = 0

    def start(
        self,
        on_event: Callable[[Frame, bytes], None],
        on_beat: Callable[[Beat], None],
        on_garbage: Callable[[], object],
    ) -> None:
        """After `on_garbage`, nothing more can be read, and the agent's silence would mean nothing."""
        for work, args in ((self._read, [on_event, on_garbage]), (self._write, []), (self._beat, [on_beat])):
            threading.Thread(target=work, args=args, daemon=True).start()

    def tell(self, event: bytes) -> None:
        self._outbox.put(event)

    def silent_for(self) -> float:
        sent = self._beat_sent
        return 0.0 if sent is None else time.monotonic() - sent

    def is_silent(self, patience: float = PATIENCE_S) -> bool:
        return self.ended.is_set() or self._empty_rounds * _ROUND_S >= patience

    def ask(self, query: Query[Reply], timeout: float, patience: float = PATIENCE_S) -> tuple[Reply, bytes]:
        """The agent's result and its bytes. A request that itself holds the GIL needs more `patience` with silence."""
        deadline = time.monotonic() + timeout
        if self.is_silent():
            raise AgentSilentError
        with self._request(query.name, query.params, deadline) as mailbox:
            while True:
                with contextlib.suppress(queue.Empty):
                    reply, blob = mailbox.get(timeout=BEAT_S if math.isinf(patience) else 0.05)
                    if "error" in reply:
                        raise RankError(Code(reply.get("code")), reply["error"])
                    return cast(Reply, reply["result"]), blob
                if self.is_silent(patience):
                    raise AgentSilentError
                if time.monotonic() > deadline:
                    raise DbgextError(f"it did not finish in {timeout:.3g} s. Try a longer --timeout")

    @contextlib.contextmanager
    def _request(self, handler: str, params: Params, deadline: float) -> Iterator[_Mailbox]:
        request: Frame = {"id": next(self._ids), "handler": handler, "params": params, "deadline": deadline}
        mailbox = self._mailboxes[request["id"]] = queue.SimpleQueue()
        try:
            self._outbox.put(channel.encode(request))
            yield mailbox
        finally:
            del self._mailboxes[request["id"]]

    def _beat(self, on_beat: Callable[[Beat], None]) -> None:
        while not self.ended.is_set():
            self._beat_sent = time.monotonic()
            reply: Frame = {}
            with self._request(channel.BEAT.name, {}, math.inf) as mailbox:
                while not reply and not self.ended.is_set():
                    try:
                        reply = mailbox.get(timeout=_ROUND_S)[0]
                    except queue.Empty:
                        self._empty_rounds += 1
            if "result" in reply:
                with contextlib.suppress(Exception):  # Without heartbeats, a rank that moves would read as idle.
                    on_beat(cast(Beat, reply["result"]))
            self._beat_sent, self._empty_rounds = None, 0
            self.ended.wait(BEAT_S)

    def _read(self, on_event: Callable[[Frame, bytes], None], on_garbage: Callable[[], object]) -> None:
        try:
            while True:
                frame, blob = channel.receive(self._connection)
                if frame.get("event"):
                    with contextlib.suppress(Exception):  # Without a reader, the rank would read as holding the GIL.
                        on_event(frame, blob)
                elif mailbox := self._mailboxes.get(frame["id"]):
                    mailbox.put((frame, blob))
        except (EOFError, OSError):
            pass
        except Exception:
            on_garbage()
        self.ended.set()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                channel.send(self._connection, self._outbox.get())
