"""One rank of a console. A thread polls it, which keeps its lease alive even while the kernel is busy."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from dbgext.protocol import handlers
from dbgext.protocol.consoles import LEASE_S, Mode
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.failures import NO_REPLY, Code, RankError, failure_of
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.messages.code import ConsoleView, PollReply
from dbgext.protocol.messages.common import Empty
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.replies import Replies
from dbgext.protocol.text import duration, printable
from dbgext.sources.base import Source
from dbgext.sources.live import LiveSource

_FINAL = (Code.EXITED, Code.CONSOLE_CLOSED)
_PASSING = (*NO_REPLY, Code.BUSY, Code.GIL_HELD, Code.STOPPED, Code.INTERRUPTED)
_CODE_BY_STATE = {"gil_held": Code.GIL_HELD, "running": Code.CONSOLE_CLOSED, "paused": Code.CONSOLE_CLOSED}
_MOST_POLLS_THROUGH_ONE_PORT = 12  # Each takes one of the 32 workers of the sidecar at --via.
_REST_S = 0.2
_NO_HURRY_S = 6 * 3600  # As for an operation that began under an earlier console.


class Connection:
    """What the ranks of one console share."""

    def __init__(self, source: Source, ranks: list[int], timeout: float) -> None:
        self.id, self.world_size = os.urandom(8).hex(), 0
        self.changed = threading.Condition()
        self._source = source.pinned(ranks) if isinstance(source, LiveSource) else source
        self._timeout = timeout
        is_through_one_port = isinstance(source, LiveSource) and source.is_through_one_port
        self.is_crowded = is_through_one_port and len(ranks) > _MOST_POLLS_THROUGH_ONE_PORT
        self.turns = threading.Semaphore(_MOST_POLLS_THROUGH_ONE_PORT if self.is_crowded else len(ranks))

    def ask(self, query: Query[Reply], ranks: list[int]) -> Replies[Reply]:
        if not ranks:
            return Replies()
        timeout = self._timeout if query.name == handlers.PDB_OPEN.name else min(max(self._timeout, 3), LEASE_S / 3)
        replies = self._source.ask(query, ranks, timeout)
        self.world_size = replies.world_size
        return replies

    def ask_one(self, query: Query[Reply], rank: int) -> Reply:
        replies = self.ask(query, [rank])
        if replies.interrupted:
            raise Interruption
        if not replies.answers:
            raise RankError(*replies.failures[rank])
        return replies.answers[0].body

    def stopping(self) -> Query[Empty]:
        """Stops a rank that runs, and leaves one alone that has stopped."""
        return handlers.PDB_INTERRUPT({"console": self.id, "only_stops": True})


class RankConsole:
    """Its attributes change under `connection.changed`."""

    def __init__(self, connection: Connection, rank: int, on_change: Callable[[], None]) -> None:
        self.rank = rank
        self.mode, self.mode_began = Mode.BREAKING, time.monotonic()
        self.view: ConsoleView = {}
        self.expects_stop, self.is_answering, self.leaves_hold = False, True, False
        self.group_stops = self.accepted = 0
        self.unread = self.warning = ""
        self.polled = time.monotonic()  # When the rank last answered a poll.
        self.undelivered: deque[Query[Empty]] = deque()
        self._connection, self._on_change = connection, on_change
        self._is_idle = False
        self._cursor, self._version = 0, -1
        self._awaited_number = self._awaited_version = 0

    @property
    def is_up_to_date(self) -> bool:
        """Whether what is known of the rank is from after the last thing that it was told."""
        return self.accepted >= self._awaited_number and self._version >= self._awaited_version

    @property
    def ready(self) -> bool:
        return self._is_idle and self.is_up_to_date and self.mode != Mode.CLOSED

    @property
    def is_paused(self) -> bool:
        return self.mode in (Mode.STOPPED, Mode.INSPECTING)

    def start(self) -> None:
        threading.Thread(target=self._keep_polling, name="dbgext-console", daemon=True).start()

    def await_command(self, number: int) -> None:
        self._awaited_number = number

    def await_version(self, version: int) -> None:
        self._awaited_version = version

    def note(self, reply: PollReply) -> None:
        with self._connection.changed:
            if self.mode == Mode.CLOSED:
                return
            self.polled, self.is_answering = time.monotonic(), True
            self.mode_began = self.mode_began if reply["mode"] == self.mode else self.polled
            self.unread += printable(reply["output"])
            self._cursor, self._version, self.mode = reply["cursor"], reply["version"], reply["mode"]
            self.accepted, self._is_idle, self.expects_stop = reply["accepted"], reply["ready"], reply["expects_stop"]
            self.view, self.group_stops = reply["view"] or self.view, reply.get("group_stops", 0)
            self.warning = _warning(reply)
            self._on_change()

    def end(self, message: str = "") -> None:
        with self._connection.changed:
            if self.mode != Mode.CLOSED:
                self.unread += printable(message)
                self.mode = Mode.CLOSED
                self._on_change()

    def _keep_polling(self) -> None:
        heard = time.monotonic()
        while self.mode != Mode.CLOSED:
            try:
                with self._connection.turns:
                    self._deliver()
                    self._poll()
                heard = time.monotonic()
                time.sleep(_REST_S * self._connection.is_crowded)
            except DbgextError as error:
                code = self._code_of(error)
                # A command may hold the GIL for as long as it likes, and the lease waits for it.
                heard = time.monotonic() if code == Code.GIL_HELD else heard
                if code in _FINAL or time.monotonic() - heard > LEASE_S:
                    self.end(f"Lost rank {self.rank}: {error}.\n")
                with self._connection.changed:
                    self.is_answering = False
                    self._on_change()
                time.sleep(_REST_S)

    def _deliver(self) -> None:
        """A command that got no answer may have arrived. So it keeps its number, and the rank takes it once."""
        while self.undelivered:
            try:
                self._connection.ask_one(self.undelivered[0], self.rank)
            except DbgextError as error:
                if failure_of(error).code in _PASSING:
                    raise
                with self._connection.changed:
                    self.unread += printable(f"*** The command was not sent: {error}.\n")
                    self._awaited_number, self._version = self.accepted, -1
            self.undelivered.popleft()

    def _poll(self) -> None:
        polling = handlers.PDB_POLL(
            {
                "console": self._connection.id,
                "cursor": self._cursor,
                "version": self._version,
                "wait": 0.0 if self._connection.is_crowded else 1.0,
                "leaves_hold": self.leaves_hold,
            }
        )
        self.note(self._connection.ask_one(polling, self.rank))

    def _code_of(self, error: DbgextError) -> Code:
        """The first release gives no codes. There, the state of the rank tells why its sidecar refused a poll."""
        if (code := failure_of(error).code) == Code.UNKNOWN:
            with contextlib.suppress(DbgextError):
                state = self._connection.ask_one(handlers.STATUS({}), self.rank)["status"]["state"]
                return _CODE_BY_STATE.get(state, code)
        return code


def _warning(reply: PollReply) -> str:
    parts = []
    if reply["seconds_left"] is not None and reply["seconds_left"] < _NO_HURRY_S:
        parts.append(
            f"An operation in flight cannot be extended: the job times out in {duration(reply['seconds_left'])}."
        )
    if reply["not_held"]:
        parts.append(f"The timeouts of {name_ranks(reply['not_held'])} could not be extended.")
    return " ".join(parts)
