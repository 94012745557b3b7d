"""Bringing the ranks to one step for `compare`. Each is read as it gets there, so none waits for another."""

import math

from dbgext.gathering.asking import Asker
from dbgext.gathering.console_opening import who_am_i
from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.limits import MAX_MEASURED_RANKS, MAX_PAUSE_S
from dbgext.protocol.messages.comparing import Appointment, CompareReply, Pace
from dbgext.protocol.replies import Replies

_LEADS_S = (0.5, 2.0)  # For the request to reach every rank. A rank that misses the first gets the second.
_LONGEST_STEP_S = 60.0
_SHORTEST_STALL_S = 2.0
_STALLED_AFTER = 4  # Steps that have not come.


def read_digests(ask: Asker, expression: str, frame: str | None, ranks: list[int] | None) -> Replies[CompareReply]:
    paces = _paces(ask, ranks)
    present, failures = sorted(answer.rank for answer in paces.answers), paces.failures
    if not present:
        return paces.with_answers([])

    def read(at: Appointment | None) -> Replies[CompareReply]:
        patient = ask.within(ask.timeout + MAX_PAUSE_S + (at["wait"] if at else 0))
        query = handlers.COMPARE({"expression": expression, "user": who_am_i(), "frame": frame, "at": at})
        replies = patient.whole(query, present)
        replies.failures = failures | replies.failures
        return replies

    for lead in _LEADS_S:
        if (at := _appointment([answer.body for answer in paces.answers], lead, ask.timeout)) is None:
            break
        replies = read(at)
        if not any(answer.body.get("missed") for answer in replies.answers):
            return replies
        paces = ask.whole(handlers.PACE({}), present)
    return read(None)


def _paces(ask: Asker, ranks: list[int] | None) -> Replies[Pace]:
    count = len(ranks) if ranks else ask.world_size()
    if count > MAX_MEASURED_RANKS:
        raise DbgextError(
            f"{count:,} ranks are over the limit of {MAX_MEASURED_RANKS} for one compare. "
            "Choose some with --ranks: the culprits of `diagnose`, and a few of their replicas."
        )
    return ask.whole(handlers.PACE({}), ranks)


def _appointment(paces: list[Pace], lead: float, timeout: float) -> Appointment | None:
    """None if a rank stands still, or would not get there in time."""
    units = {pace["unit"] for pace in paces}
    if len(units) != 1 or (unit := units.pop()) is None:
        return None
    period = max(pace["period"] for pace in paces)
    if period > _LONGEST_STEP_S or any(p["since"] > max(_STALLED_AFTER * period, _SHORTEST_STALL_S) for p in paces):
        return None
    fastest = max(min(pace["period"] for pace in paces), 1e-4) if period else lead
    count = max(pace["count"] for pace in paces) + math.ceil(lead / fastest)
    way = (count + 1 - min(pace["count"] for pace in paces)) * period
    if way > timeout + 2 * period:
        return None
    return {"unit": unit, "count": count, "wait": 2 * way + _SHORTEST_STALL_S}
