"""The rank's one console, and the requests that drive it."""

import threading
import time

from dbgext.agent.group_console import GroupConsole
from dbgext.agent.notices import notice
from dbgext.protocol.consoles import LEASE_S, Mode
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import Code, RankError
from dbgext.protocol.messages.code import (
    CompleteParams,
    CompleteReply,
    ConsoleParams,
    ConsoleState,
    InterruptParams,
    OpenParams,
    PollParams,
    SendParams,
)
from dbgext.protocol.messages.common import Empty, Params
from dbgext.protocol.messages.walking import WalkParams, Whereabouts
from dbgext.protocol.text import duration, one_line

opened = threading.Condition()
waiting_threads: set[int] = set()  # Those that have stopped by themselves, and wait for a console.
_console: GroupConsole | None = None


def current() -> GroupConsole | None:
    return _console if _console and _console.mode != Mode.CLOSED else None


def open_console(params: OpenParams) -> Empty:
    global _console
    is_in_group = params.get("is_in_group", False)
    with opened:
        if (other := current()) and other.id != params["console"]:
            if not params.get("take_over"):
                raise DbgextError(
                    f"{other.user} has had a console on it for {duration(time.monotonic() - other.opened)}. "
                    f"Close that one or add --take-over. One whose client is gone closes within {LEASE_S:g} s"
                )
            other.id, other.user = params["console"], one_line(params["user"])  # A stopped rank stays stopped.
            other.take_over(is_in_group)
        if not other:
            _console = GroupConsole(params["console"], one_line(params["user"]), is_in_group)
            _console.peers_are_safe = params["peers_are_safe"]
            _console.start(break_in=not waiting_threads)
            opened.notify_all()
    notice(f"{one_line(params['user'])} opens a pdb console on rank {params['rank']}")
    return {}


def _find(params: ConsoleParams) -> GroupConsole:
    if _console is None or _console.id != params["console"]:
        raise RankError(Code.CONSOLE_CLOSED, "this console has been closed, or taken over by another")
    return _console


def send(params: SendParams) -> Empty:
    _find(params).submit(params["number"], params["line"])
    return {}


def poll(params: PollParams) -> ConsoleState:
    return _find(params).poll(params["cursor"], params["version"], min(params["wait"], 1.0))


def complete(params: CompleteParams) -> CompleteReply:
    return _find(params).complete(params["text"])


def interrupt(params: InterruptParams) -> Empty:
    console = _find(params)
    (console.break_in if params.get("only_stops") else console.interrupt)()
    return {}


def walk(params: WalkParams) -> Whereabouts:
    return _find(params).follow(params["orders"].get(str(params["rank"])), min(params["wait"], 1.0))


def close(params: ConsoleParams) -> Empty:
    _find(params).close()
    return {}


def mark_peers_safe(_params: Params) -> Empty:
    if console := current():
        console.peers_are_safe = True
    return {}
