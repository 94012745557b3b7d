"""A closer look at a job that moves: exact clocks, and where its stragglers spend their time."""

import contextlib
from dataclasses import replace

from dbgext.analysis.speed.causes import TimeSpent, find_causes
from dbgext.analysis.speed.stragglers import (
    Straggler,
    borne_out,
    find_straggler,
    may_show_in_more,
    without_waits_for_device,
)
from dbgext.gathering.asking import Asker
from dbgext.gathering.clock_offsets import best_readings
from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.messages.measurements import TimeSpentParams
from dbgext.protocol.replies import Replies
from dbgext.tables.look import Look
from dbgext.tables.measurements import time_spent_table, watched_rows
from dbgext.tables.reading import read_look
from dbgext.tables.rows import ThreadRow, rows
from dbgext.tables.stacks import thread_table

_LONGEST_WATCH_S = 1.2
_SHORTEST_WATCH_S = 0.4
_MOST_WATCHED = 8
_MOST_SEARCHED = 2
_PAST_STEPS = 24
_MANY_ENTRIES = 128  # A look with so many of one rank may have left some out.
_ENOUGH_HISTORY_S = 30.0
_MOST_ASKED_FOR_ALL = 32  # Ranks.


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
) -> tuple[Straggler | None, TimeSpent | None]:
    """The straggler, and where it and its peers spend their time. On a GPU, that decides whether it is one."""
    straggler = _find(ask, look) if look.ranks["clock_known"].all() else None
    if straggler is None or straggler.part == "device":
        return straggler, None
    on_device = straggler.entry.on_device
    if straggler.is_occasional:  # Too seldom to watch. On a GPU, only timing shows that it cost anything.
        return straggler if straggler.entry.is_timed or not on_device else None, None
    if not (with_reason or on_device):
        return straggler, None
    spent = _watch_time_spent(ask, look, straggler, seconds_left)
    if on_device:
        spent = spent and replace(spent, lines=without_waits_for_device(spent.lines))
        straggler = borne_out(straggler, spent.lines if spent else None, straggler.ranks[:_MOST_WATCHED])
    if straggler is None or spent is None or straggler.moves or straggler.part == "device":
        return straggler, spent
    causes = find_causes(spent, straggler.ranks, straggler.share)
    if causes and not straggler.is_at_each_step and all(cause.is_periodic for cause in causes):
        return replace(straggler, is_occasional=True), spent
    parents = [cause.rank for cause in causes if cause.may_await_child]
    return straggler, _with_children(ask, spent, parents[:_MOST_SEARCHED], _peers(look, straggler)[:1])


def _find(ask: Asker, look: Look) -> Straggler | None:
    """Where a step has many operations, a look holds too few steps, and the ranks' whole records are read."""
    straggler = find_straggler(look)
    if straggler or not _is_cut_short(look) or not may_show_in_more(look):
        return straggler
    with contextlib.suppress(DbgextError):
        whole = read_look(ask.whole(handlers.COLLECTIVES({}), sorted(look.rank)), is_live=True)
        if whole.ranks["has_record"].all() and whole.group.keys() == look.group.keys():
            times = look.ranks["rank"].map(whole.ranks.groupby("rank")["time"].max())
            return find_straggler(replace(look, entries=whole.entries, ranks=look.ranks.assign(time=times)))
    return None


def _is_cut_short(look: Look) -> bool:
    if look.size > _MOST_ASKED_FOR_ALL or not look.ranks["has_record"].all():
        return False
    times = look.entries.groupby(["rank", "is_transfer"])["created"].agg(["size", "min", "max"])
    return bool(((times["size"] >= _MANY_ENTRIES) & (times["max"] - times["min"] < _ENOUGH_HISTORY_S)).any())


def _peers(look: Look, straggler: Straggler) -> list[int]:
    """Those that share the group run the same code. A slow stage has only other stages to compare with."""
    others = straggler.stage.others if straggler.stage else look.group[straggler.entry.group].members
    late = set(straggler.ranks)
    return [rank for rank in others if rank not in late and look.rank[rank].has_record][:_MOST_WATCHED]


def _watch_time_spent(ask: Asker, look: Look, straggler: Straggler, seconds_left: float) -> TimeSpent | None:
    """Watch whole steps now. Where a step is too long for that, the heartbeats of past ones tell the line."""
    watched = straggler.ranks[: 8 * _MOST_WATCHED] if straggler.moves else straggler.ranks[:_MOST_WATCHED]
    available = min(max(seconds_left, _SHORTEST_WATCH_S), _LONGEST_WATCH_S)
    params: TimeSpentParams = {"duration": max(available // straggler.period, 1) * straggler.period}
    if straggler.period > _LONGEST_WATCH_S:
        params = {"past": min(straggler.span, _PAST_STEPS * straggler.period), "duration": available}
    with contextlib.suppress(DbgextError):  # Not every source can tell, and the verdict stands without it.
        replies = ask.whole(handlers.TIME_SPENT(params), sorted(watched + _peers(look, straggler)))
        return TimeSpent(time_spent_table(replies), watched_rows(replies))
    return None


def _with_children(ask: Asker, spent: TimeSpent, parents: list[int], peers: list[int]) -> TimeSpent:
    """A child that holds up its rank is at work nearly all the time, so one look finds its line."""
    if parents:
        with contextlib.suppress(DbgextError):
            threads = thread_table(ask.whole(handlers.STACKS({"children": True}), sorted(parents + peers)))
            return replace(spent, children=rows(threads[threads["child"]], ThreadRow))
    return spent
