"""A closer look at a job that moves: exact clocks, and where its stragglers spend their time."""

import contextlib
from dataclasses import replace

import pandas as pd

from dbgext.analysis.speed.stragglers import Straggler, borne_out, find_straggler, without_waits_for_device
from dbgext.gathering.asking import Asker
from dbgext.gathering.clock_offsets import best_readings
from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.messages.measurements import TimeSpentParams
from dbgext.protocol.replies import Replies
from dbgext.tables.look import Look
from dbgext.tables.measurements import time_spent_table

_LONGEST_WATCH_S = 1.2
_SHORTEST_WATCH_S = 0.4
_MOST_WATCHED = 8
_PAST_STEPS = 24


def with_exact_clocks(ask: Asker, look: Look, replies: Replies[LookReply]) -> Look:
    """An error in a rank's clock looks just like being late."""
    if not look.ranks["clock_error"].any():
        return look
    best = best_readings(ask, (answer for answer in replies.answers if "time" in answer.body["status"]))
    hosts = look.ranks["host"]
    offsets = hosts.map({host: reading.offset for host, reading in best.items()}).fillna(0.0)
    errors = hosts.map({host: reading.error for host, reading in best.items()}).fillna(0.0)
    return replace(look, ranks=look.ranks.assign(clock_offset=offsets, clock_error=errors))


def find_and_watch(
    ask: Asker, look: Look, seconds_left: float, with_reason: bool
) -> tuple[Straggler | None, pd.DataFrame | None]:
    """The straggler, and where it and its peers spend their time. On a GPU, that decides whether it is one."""
    straggler = find_straggler(look) if look.ranks["clock_known"].all() else None
    if straggler is None or straggler.part == "device":
        return straggler, None
    if not straggler.entry.on_device:
        is_wanted = with_reason and not straggler.is_occasional
        return straggler, _watch_time_spent(ask, look, straggler, seconds_left) if is_wanted else None
    if straggler.is_occasional:  # Too seldom to watch. Only a timed device shows that it cost anything.
        return straggler if straggler.entry.is_timed else None, None
    spent = _watch_time_spent(ask, look, straggler, seconds_left)
    work = None if spent is None else without_waits_for_device(spent)
    return borne_out(straggler, work, straggler.ranks[:_MOST_WATCHED]), work


def _watch_time_spent(ask: Asker, look: Look, straggler: Straggler, seconds_left: float) -> pd.DataFrame | None:
    """Watch whole steps now. Where a step is too long for that, the heartbeats of past ones tell."""
    # Peers that share the group run the same code, which those in another stage of a pipeline do not.
    members = look.group[straggler.entry.group].members
    late = set(straggler.ranks)
    peers = [rank for rank in members if rank not in late and look.rank[rank].has_record]
    watched = straggler.ranks[: 8 * _MOST_WATCHED] if straggler.moves else straggler.ranks[:_MOST_WATCHED]
    available = min(max(seconds_left, _SHORTEST_WATCH_S), _LONGEST_WATCH_S)
    params: TimeSpentParams = {"past": min(straggler.span, _PAST_STEPS * straggler.period)}
    if straggler.period <= _LONGEST_WATCH_S:
        params = {"duration": max(available // straggler.period, 1) * straggler.period}
    with contextlib.suppress(DbgextError):  # Not every source can tell, and the verdict stands without it.
        return time_spent_table(ask.whole(handlers.TIME_SPENT(params), sorted(watched + peers[:_MOST_WATCHED])))
    return None
