"""Choosing the ranks of a console, and opening it on them."""

import getpass
import socket

from dbgext.gathering.asking import Asker
from dbgext.gathering.rank_console import Connection
from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.failures import Failures
from dbgext.protocol.limits import MAX_CONSOLE_RANKS
from dbgext.protocol.messages.code import OpenParams, PollReply
from dbgext.protocol.ranksets import Ranks, name_ranks, parse_ranks

_OLDER = "they run an older dbgext, whose consoles cannot be joined. Open one with --rank"


def who_am_i() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = "someone"
    return f"{user}@{socket.gethostname()}"


def is_all(ranks: Ranks) -> bool:
    return isinstance(ranks, str) and ranks.strip().lower() == "all"


def rank_or_ranks(rank: Ranks, ranks: Ranks | None) -> Ranks:
    """Whichever of the two options is given."""
    if ranks is not None and rank != 0:
        raise DbgextError("Both --rank and --ranks are given. Drop one of them.")
    chosen = rank if ranks is None else ranks
    return chosen if is_all(chosen) else parse_ranks(chosen)


def choose_ranks(asker: Asker, ranks: Ranks) -> list[int]:
    chosen = list(range(max(asker.world_size(), 1))) if is_all(ranks) else parse_ranks(ranks)
    if len(chosen) > MAX_CONSOLE_RANKS:
        raise DbgextError(
            f"A console takes at most {MAX_CONSOLE_RANKS} ranks, and these are {len(chosen):,}. "
            "Choose one of each kind with --ranks: `stacks` shows which are alike, and `diagnose` who is at fault."
        )
    return chosen


def open_on(connection: Connection, ranks: list[int], take_over: bool) -> tuple[dict[int, PollReply], str]:
    """The first state of each rank that has a console now, and why the others have none."""
    try:
        states, failures = _open_on(connection, ranks, take_over)
        if len(ranks) > 1 and any("group_stops" not in state for state in states.values()):
            raise DbgextError(_OLDER)
    except DbgextError as error:
        if connection.world_size:
            connection.ask(handlers.PDB_CLOSE({"console": connection.id}), ranks)
        raise DbgextError(_refusal(ranks, str(error))) from None
    by_reason: dict[str, list[int]] = {}
    for rank, failure in failures.items():
        by_reason.setdefault(failure.text, []).append(int(rank))
    refusals = [_refusal(alike, reason) for reason, alike in by_reason.items()]
    if not states:
        raise DbgextError(" ".join(refusals[:3]))
    return states, "".join(f"*** {refusal}\n" for refusal in refusals)


def _open_on(connection: Connection, ranks: list[int], take_over: bool) -> tuple[dict[int, PollReply], Failures]:
    params: OpenParams = {"console": connection.id, "user": who_am_i(), "take_over": take_over}
    params["is_in_group"] = len(ranks) > 1
    # One rank first: its sidecar extends the timeouts of all, before any other stops.
    first = connection.ask(handlers.PDB_OPEN(params), ranks[:1])
    if first.interrupted:
        raise Interruption
    rest = connection.ask(handlers.PDB_OPEN({**params, "leaves_hold": bool(first.answers)}), ranks[1:])
    opened = [answer.rank for answer in first.answers + rest.answers]
    polling = handlers.PDB_POLL({"console": connection.id, "cursor": 0, "version": -1, "wait": 0, "leaves_hold": True})
    polled = connection.ask(polling, opened)
    if rest.interrupted or polled.interrupted:
        raise Interruption
    return {answer.rank: answer.body for answer in polled.answers}, first.failures | rest.failures | polled.failures


def _refusal(ranks: list[int], reason: str) -> str:
    return f"No console on {name_ranks(ranks)}: {reason}.".replace("..", ".")
