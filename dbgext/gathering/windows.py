"""Asking ranks to measure at the same time, and to stop if the user interrupts."""

import contextlib
import os
from dataclasses import replace
from typing import cast

from dbgext.gathering.asking import Asker
from dbgext.gathering.clock_offsets import best_readings
from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.limits import MAX_MEASURED_RANKS
from dbgext.protocol.messages.measurements import MeasureParams
from dbgext.protocol.replies import Replies

_CANCEL_TIMEOUT_S = 3.0


def measure(ask: Asker, query: Query[Reply], ranks: list[int] | None) -> Replies[Reply]:
    """A profile or a sample. The answers carry their hosts' best clock readings."""
    if not ask.is_running:
        return ask(query, ranks)
    present = ask.whole(handlers.PING({}), ranks)
    if len(present.answers) > MAX_MEASURED_RANKS:
        raise DbgextError(
            f"{len(present.answers):,} ranks are over the limit of {MAX_MEASURED_RANKS} for one {query.name}. "
            "Choose some with --ranks: the culprits of `diagnose`, and a few others."
        )
    if not (reachable := sorted({answer.rank for answer in present.answers})):
        return present.with_answers([])
    clocks = best_readings(ask, present.answers)
    params = cast(MeasureParams, query.params).copy()
    params.update({"id": os.urandom(8).hex(), "patience": 0.4 * ask.timeout})
    replies = None
    try:
        # Writing a trace can take as long as recording it did.
        replies = ask.within(3 * params["duration"] + 2 * ask.timeout)(replace(query, params=params), reachable)
    finally:
        if replies is None or replies.interrupted:
            with contextlib.suppress(DbgextError):
                ask.within(_CANCEL_TIMEOUT_S)(handlers.CANCEL({"id": params["id"]}), reachable)
    replies.failures = present.failures | replies.failures
    for answer in replies.answers:
        if clock := clocks.get(answer.host):
            answer.clock_offset, answer.clock_error = clock.offset, clock.error
    return replies
