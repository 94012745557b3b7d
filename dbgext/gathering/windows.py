"""Asking ranks to measure at the same time, and to stop if the user interrupts."""

import contextlib
import os
from collections.abc import Callable
from typing import TypeAlias

from dbgext.gathering.clock_offsets import best_readings
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.limits import MAX_MEASURED_RANKS
from dbgext.protocol.replies import Json, Replies

TimedAsk: TypeAlias = Callable[[str, Json, list[int] | None, float], Replies]

_CANCEL_TIMEOUT_S = 3.0


def measure(ask: TimedAsk, handler: str, params: Json, ranks: list[int] | None, timeout: float) -> Replies:
    """The answers carry their hosts' best clock readings. `params` holds the `duration`."""
    present = ask("ping", {}, ranks, timeout)
    if present.interrupted:
        raise KeyboardInterrupt
    if len(present.answers) > MAX_MEASURED_RANKS:
        raise DbgextError(
            f"{len(present.answers):,} ranks are over the limit of {MAX_MEASURED_RANKS} for one {handler}. "
            "Choose some with --ranks: the culprits of `diagnose`, and a few others."
        )
    if not (reachable := sorted({answer.rank for answer in present.answers})):
        return present
    clocks = best_readings(lambda name, values, some: ask(name, values, some, timeout), present.answers)
    request = params | {"id": os.urandom(8).hex(), "patience": 0.4 * timeout}
    replies = None
    try:
        # Writing a trace can take as long as recording it did.
        replies = ask(handler, request, reachable, 3 * params["duration"] + 2 * timeout)
    finally:
        if replies is None or replies.interrupted:
            with contextlib.suppress(DbgextError):
                ask("cancel", {"id": request["id"]}, reachable, _CANCEL_TIMEOUT_S)
    replies.failures = present.failures | replies.failures
    replies.answers = [
        answer._replace(clock_offset=clock.clock_offset, clock_error=clock.clock_error)
        for answer in replies.answers
        for clock in [clocks.get(answer.host, answer)]
    ]
    return replies
