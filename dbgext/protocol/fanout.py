"""Many HTTP requests at once from one thread, with no event loop to clash with Jupyter's."""

import contextlib
import errno
import itertools
import os
import selectors
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from dbgext.protocol.errors import Interruption
from dbgext.protocol.failures import INTERRUPTED, Code, Failure
from dbgext.protocol.wire import Head, WireError, parse_head

MAX_REPLY_BYTES = 256 * 1024 * 1024
MAX_FRESH = 1000
Progress: TypeAlias = Callable[[int, int], None]

_TICK_S = 0.1
_FRESH_S = 1.0
_CONNECTS_PER_TURN = 200
_MOST_DESCRIPTORS = 40_000
_NO_ADDRESS = Failure(Code.UNREACHABLE, "it has no address")


class Request(NamedTuple):
    addresses: Sequence[str]  # Numeric addresses of one host, tried in turn.
    port: int
    build: Callable[[], bytes]  # Called when the connection stands, so that a signature is fresh.


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes
    sent: float
    received: float


def fan_out(requests: Sequence[Request], timeout: float, progress: Progress | None = None) -> list[Response | Failure]:
    """A response or the reason for none, for each request."""
    outcomes: list[Response | Failure] = [INTERRUPTED] * len(requests)
    stream(requests, timeout, outcomes.__setitem__, progress)
    return outcomes


def fan_out_whole(requests: Sequence[Request], timeout: float) -> list[Response | Failure]:
    """For a caller to whom some of the outcomes are of no use. It passes an interrupt on."""
    outcomes = fan_out(requests, timeout)
    if INTERRUPTED in outcomes:
        raise Interruption
    return outcomes


def stream(
    requests: Sequence[Request],
    timeout: float,
    take: Callable[[int, Response | Failure], None],
    progress: Progress | None = None,
) -> None:
    """Gives `take` each request's index and outcome as it comes. Each has `timeout` seconds from when it is sent.

    After an interrupt, the outcome of the rest is INTERRUPTED.
    """
    active: dict[int, _Exchange] = {}
    is_open = bytearray([True]) * len(requests)
    started = 0
    # A request that has been waiting for a while takes no more of our time, so it makes room for another.
    fresh: set[int] = set()
    stale_after = min(timeout / 5, _FRESH_S)

    def settle(exchange: _Exchange, outcome: Response | Failure | None) -> None:
        if outcome is not None:
            exchange.close(selector)
            del active[exchange.index]
            fresh.discard(exchange.index)
            take(exchange.index, outcome)
            is_open[exchange.index] = False

    with _descriptors_for(len(requests)) as most_open, selectors.DefaultSelector() as selector:
        try:
            next_sweep = 0.0
            while started < len(requests) or active:
                room = min(len(requests) - started, MAX_FRESH - len(fresh), most_open - len(active))
                for _ in range(min(room, _CONNECTS_PER_TURN)):
                    exchange = active[started] = _Exchange(started, requests[started], timeout)
                    fresh.add(started)
                    started += 1
                    settle(exchange, exchange.connect(selector))
                now = time.monotonic()  # What has come by now is read before anything expires.
                if active:
                    for key, _ in selector.select(0 if room > 0 else _TICK_S):
                        settle(key.data, key.data.advance(selector))
                if now >= next_sweep:
                    next_sweep = now + _TICK_S
                    fresh = {index for index in fresh if now - active[index].started < stale_after}
                    for exchange in [each for each in active.values() if each.deadline <= now]:
                        settle(exchange, exchange.expire(selector))
                    if progress:
                        progress(started - len(active), len(requests))
        except KeyboardInterrupt:
            for index in itertools.compress(range(len(requests)), is_open):
                take(index, INTERRUPTED)
        finally:
            for exchange in active.values():
                if exchange.socket:
                    exchange.socket.close()


@contextlib.contextmanager
def _descriptors_for(count: int) -> Iterator[int]:
    """How many sockets may be open at once. Silent ranks each hold one, so the soft limit is raised meanwhile."""
    if sys.platform == "win32":
        yield 250  # select() takes 512 sockets there.
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = _MOST_DESCRIPTORS if soft < 0 else soft
    if limit < min(2 * count, _MOST_DESCRIPTORS):
        with contextlib.suppress(ValueError, OSError):
            wanted = _MOST_DESCRIPTORS if hard < 0 else min(hard, _MOST_DESCRIPTORS)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            limit = wanted
    try:
        yield max(1, limit // 2)
    finally:
        if 0 <= soft < limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@dataclass(eq=False, slots=True)
class _Exchange:
    """One request's way from connecting to a whole reply. Each step returns the outcome, or None to go on."""

    index: int
    request: Request
    timeout: float
    tried: int = 0
    started: float = 0.0
    deadline: float = 0.0
    sent: float = 0.0
    socket: "socket.socket | None" = None
    unsent: bytes | None = None
    received: bytearray = field(default_factory=bytearray)
    head: Head | None = None

    def connect(self, selector: selectors.BaseSelector, problem: Failure = _NO_ADDRESS) -> Failure | None:
        self.close(selector)
        self.started = self.started or time.monotonic()
        while self.tried < len(self.request.addresses):
            address = self.request.addresses[self.tried]
            self.tried += 1
            try:
                self.socket = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
                self.socket.setblocking(False)
                selector.register(self.socket, selectors.EVENT_WRITE, self)
                code = self.socket.connect_ex((address, self.request.port))
            except OSError as error:
                code = error.errno or errno.EINVAL
            if code in (0, errno.EINPROGRESS, errno.EWOULDBLOCK):
                self.deadline = self.started + self.timeout * self.tried / len(self.request.addresses)
                return None
            problem = self._cannot_connect(code)
            self.close(selector)
        return problem

    def advance(self, selector: selectors.BaseSelector) -> Response | Failure | None:
        assert self.socket
        try:
            if self.unsent is None:
                if code := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    return self.connect(selector, self._cannot_connect(code))
                self.unsent, self.sent = self.request.build(), time.time()
                self.deadline = time.monotonic() + self.timeout
            if self.unsent:
                self.unsent = self.unsent[self.socket.send(self.unsent) :]
                if not self.unsent:
                    selector.modify(self.socket, selectors.EVENT_READ, self)
                return None
            return self._receive(self.socket.recv(1 << 18))
        except BlockingIOError:
            return None
        except OSError as error:
            return Failure(Code.BROKEN, f"the connection broke: {error.strerror}")
        except WireError as error:
            return Failure(Code.FOREIGN, f"its reply cannot be read: {error}")

    def expire(self, selector: selectors.BaseSelector) -> Failure | None:
        if self.unsent is None:
            return self.connect(selector, self._cannot_connect(None))
        return Failure(Code.SILENT, f"no answer in {self.timeout:g} s")

    def close(self, selector: selectors.BaseSelector) -> None:
        if self.socket:
            selector.unregister(self.socket)
            self.socket.close()
            self.socket = None

    def _receive(self, chunk: bytes) -> Response | Failure | None:
        if not chunk and self.head and "content-length" not in self.head.headers:  # It ends with the connection.
            return self._response(self.head, len(self.received))
        if not chunk:
            return Failure(Code.BROKEN, "it closed the connection without a whole reply")
        self.received += chunk
        head = self.head = self.head or parse_head(self.received)
        if head is None:
            return None
        if (
            max(head.body_length, len(self.received)) > MAX_REPLY_BYTES
            or not head.start[1].isdecimal()
            or len(head.start[1]) != 3
        ):
            raise WireError("it is too large, or not HTTP")
        end = head.body_start + head.body_length
        return self._response(head, end) if "content-length" in head.headers and len(self.received) >= end else None

    def _response(self, head: Head, end: int) -> Response:
        body = bytes(memoryview(self.received)[head.body_start : end])
        return Response(int(head.start[1]), head.headers, body, self.sent, time.time())

    def _cannot_connect(self, number: int | None) -> Failure:
        """From the system's number for the error, or None if the time ran out."""
        code = {None: Code.DROPPED, errno.ECONNREFUSED: Code.REFUSED}.get(number, Code.UNREACHABLE)
        why = "no answer" if number is None else os.strerror(number).lower()
        address = self.request.addresses[self.tried - 1]
        return Failure(code, f"cannot connect to {address} port {self.request.port}: {why}")
