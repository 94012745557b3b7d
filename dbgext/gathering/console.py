"""A console on one rank. A thread polls it, which keeps its lease alive even while the kernel is busy."""

import atexit
import contextlib
import getpass
import os
import socket
import threading
import time
from collections.abc import Callable

from dbgext.protocol import handlers
from dbgext.protocol.consoles import LEASE_S, Mode
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.failures import Code, RankError, failure_of
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.messages.code import ConsoleView, PollReply
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import duration, printable
from dbgext.sources.base import Source

_FINAL = (Code.EXITED, Code.CONSOLE_CLOSED)
_CODE_BY_STATE = {"gil_held": Code.GIL_HELD, "running": Code.CONSOLE_CLOSED, "paused": Code.CONSOLE_CLOSED}


def who_am_i() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = "someone"
    return f"{user}@{socket.gethostname()}"


class Console:
    """`run` sends a pdb command and returns its output. Closing it, or losing it, resumes the rank."""

    def __init__(self, source: Source, rank: int, timeout: float, take_over: bool = False) -> None:
        self.rank, self.world_size = rank, 0
        self.mode, self.ready, self.expects_stop = Mode.BREAKING, False, False
        self.view: ConsoleView = {}
        self.warning = ""
        self.on_change: Callable[[], None] = lambda: None
        self._source, self._timeout = source, timeout
        self._id = os.urandom(8).hex()
        self._changed = threading.Condition()
        self._unread = ""
        self._sent = self._cursor = 0
        self.polled = time.monotonic()  # When the rank last answered a poll.
        try:
            self._ask(handlers.PDB_OPEN({"console": self._id, "user": who_am_i(), "take_over": take_over}))
            self._version = -1
            self._poll(wait=0)
        except DbgextError as error:
            raise DbgextError(f"No console on rank {rank}: {error}.".replace("..", ".")) from None
        atexit.register(self.close)
        threading.Thread(target=self._keep_polling, name="dbgext-console", daemon=True).start()

    def __enter__(self) -> "Console":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, command: str, timeout: float | None = None) -> str:
        """Wait for the prompt, send a command, and return the output up to the next prompt or `timeout` seconds."""
        self.wait(timeout)
        self.send(command)
        self.wait(timeout)
        return self.read()

    def send(self, command: str) -> None:
        with self._changed:
            if self.mode == Mode.CLOSED:
                raise DbgextError("The console is closed. Open another with pdb.")
            self._sent += 1
            self.ready = False
        try:
            self._ask(handlers.PDB_SEND({"console": self._id, "number": self._sent, "line": command}))
        except DbgextError as error:
            with self._changed:
                self._sent -= 1
                self._unread += f"*** The command was not sent: {error}.\n"
                self._version = -1

    def wait(self, timeout: float | None = None) -> bool:
        """Until the rank can take a command or the console has closed. False if the time ran out."""
        with self._changed:
            return self._changed.wait_for(lambda: self.ready or self.mode == Mode.CLOSED, timeout)

    def read(self) -> str:
        """The output since the last read."""
        with self._changed:
            text, self._unread = self._unread, ""
        return text

    def interrupt(self) -> None:
        with contextlib.suppress(DbgextError):
            self._ask(handlers.PDB_INTERRUPT({"console": self._id}))

    def complete(self, text: str) -> tuple[int, list[str]]:
        """Where the name that ends `text` starts, and what may replace it."""
        try:
            reply = self._ask(handlers.PDB_COMPLETE({"console": self._id, "text": text}))
        except DbgextError:
            return len(text), []
        return reply["start"], [printable(match) for match in reply["matches"]]

    def close(self) -> None:
        if self.mode != Mode.CLOSED:
            with contextlib.suppress(DbgextError):
                self._ask(handlers.PDB_CLOSE({"console": self._id}))
            self._end("")

    def _ask(self, query: Query[Reply]) -> Reply:
        timeout = self._timeout if query.name == handlers.PDB_OPEN.name else min(max(self._timeout, 3), LEASE_S / 3)
        replies = self._source.ask(query, [self.rank], timeout)
        if replies.interrupted:
            raise Interruption
        if not replies.answers:
            raise RankError(*replies.failures[self.rank])
        self.world_size = replies.world_size
        return replies.answers[0].body

    def _keep_polling(self) -> None:
        heard = time.monotonic()
        while self.mode != Mode.CLOSED:
            try:
                self._poll(wait=1.0)
                heard = time.monotonic()
            except DbgextError as error:
                code = self._code_of(error)
                # A command may hold the GIL for as long as it likes, and the lease waits for it.
                heard = time.monotonic() if code == Code.GIL_HELD else heard
                if code in _FINAL or time.monotonic() - heard > LEASE_S:
                    self._end(f"Lost rank {self.rank}: {error}.\n")
                time.sleep(0.2)
            self.on_change()

    def _code_of(self, error: DbgextError) -> Code:
        """The first release gives no codes. There, the state of the rank tells why its sidecar refused a poll."""
        if (code := failure_of(error).code) == Code.UNKNOWN:
            with contextlib.suppress(DbgextError):
                return _CODE_BY_STATE.get(self._ask(handlers.STATUS({}))["status"]["state"], code)
        return code

    def _poll(self, wait: float) -> None:
        reply = self._ask(
            handlers.PDB_POLL({"console": self._id, "cursor": self._cursor, "version": self._version, "wait": wait})
        )
        with self._changed:
            if self.mode == Mode.CLOSED:
                return
            self.polled = time.monotonic()
            self._unread += printable(reply["output"])
            self._cursor, self._version, self.mode = reply["cursor"], reply["version"], reply["mode"]
            self._sent = max(self._sent, reply["accepted"])
            self.ready, self.expects_stop = reply["ready"] and reply["accepted"] == self._sent, reply["expects_stop"]
            self.view = reply["view"] or self.view
            self.warning = _warning(reply) if self.mode in (Mode.STOPPED, Mode.INSPECTING) else ""
            self._changed.notify_all()
        if self.mode == Mode.CLOSED:
            self._end("")

    def _end(self, message: str) -> None:
        atexit.unregister(self.close)
        with self._changed:
            self._unread += printable(message) if self.mode != Mode.CLOSED else ""
            self.mode, self.ready, self.warning = Mode.CLOSED, False, ""
            self._changed.notify_all()


def _warning(reply: PollReply) -> str:
    parts = []
    if reply["seconds_left"] is not None:
        parts.append(
            f"An operation in flight cannot be extended: the job times out in {duration(reply['seconds_left'])}."
        )
    if reply["not_held"]:
        parts.append(f"The timeouts of {name_ranks(reply['not_held'])} could not be extended.")
    return " ".join(parts)
