"""Samples, wait counters and shares of time as frames."""

import math
from typing import NamedTuple

import pandas as pd

from dbgext.protocol.messages.measurements import CountersReply, SampleReply, TimeSpentReply
from dbgext.protocol.messages.stacks import StackFrame
from dbgext.protocol.places import Frame, Owner, Stack, own_frame, owner_of
from dbgext.protocol.replies import Replies

_COUNTER_PREFIX = "pytorch.wait_counter."
_GC = Frame("garbage collection", "", 0)


def _frame(described: StackFrame) -> Frame:
    return Frame(described["function"], described["file"], described["line"], described.get("code", ""))


def sample_table(replies: Replies[SampleReply]) -> pd.DataFrame:
    """A row for each distinct stack of each thread. `share` is of that thread's samples."""
    rows = []
    for answer in replies.answers:
        frames = [_frame(frame) for frame in answer.body["frames"]]
        for sampled in answer.body["stacks"]:
            stack: Stack = tuple(frames[n] for n in sampled["frames"] if owner_of(frames[n].file) != Owner.DBGEXT)
            if stack:
                place = own_frame(stack) or stack[-1]
                rows.append((answer.rank, sampled["thread"], sampled["main"], *place, sampled["count"], stack))
    table = pd.DataFrame(rows, columns=["rank", "thread", "main", *Frame._fields, "samples", "stack"])
    table = table.astype({"rank": int, "main": bool, "samples": int})
    table.insert(8, "share", table["samples"] / table.groupby(["rank", "thread"])["samples"].transform("sum"))
    return table


def time_spent_table(replies: Replies[TimeSpentReply]) -> pd.DataFrame:
    """Each rank's share of time on each of the user's lines, and, in a row with no file, in garbage collection.

    `stood_in` is the innermost frame, or None where the thread ran Python.
    """
    rows = [
        (
            answer.rank,
            *_frame(place),
            place["share"],
            _frame(inner) if (inner := place.get("stood_in", place)) else None,
        )
        for answer in replies.answers
        for place in answer.body["places"]
    ]
    rows += [(a.rank, *_GC, a.body["gc_share"], None) for a in replies.answers if "gc_share" in a.body]
    table = pd.DataFrame(rows, columns=["rank", *Frame._fields, "share", "stood_in"])
    return table.astype({"rank": int, "share": float})


class WatchedRow(NamedTuple):
    """One stack of one thread, over a watch."""

    rank: int
    thread: str
    main: bool
    stack: Stack
    share: float  # Of the time.
    cpu: float  # The same, for the time that it ran.
    wakes_main: (
        Stack  # Each time that the thread had just run when the main one woke, the line at which that had slept.
    )
    gil_share: float  # Of the rank: the time for which one more thread would have waited to run.


def watched_rows(replies: Replies[TimeSpentReply]) -> list[WatchedRow]:
    """Empty for older ranks."""
    rows = []
    for answer in replies.answers:
        frames = dict(enumerate(map(_frame, answer.body.get("frames", []))))
        gil_share = answer.body.get("gil_share", 0.0)
        for thread in answer.body.get("threads", []):
            whose = answer.rank, thread["name"], thread["main"]
            wakes_main = tuple(frames[index] for index in thread["wakes_main"] if index in frames)
            for each in thread["stacks"]:
                if stack := tuple(frames[index] for index in each["frames"] if index in frames):
                    rows.append(WatchedRow(*whose, stack, each["share"], each["cpu"], wakes_main, gil_share))
    return rows


class CounterRow(NamedTuple):
    rank: int
    counter: str
    active: int
    calls: int
    total_s: float
    max_s: float
    calls_per_s: float
    waiting_pct: float


def counter_table(first: Replies[CountersReply], second: Replies[CountersReply]) -> pd.DataFrame:
    """The counters at the second look, with their rates since the first."""
    earlier = {(answer.rank, answer.pid): answer.body for answer in first.answers}
    rows = []
    for answer in second.answers:
        before = earlier.get((answer.rank, answer.pid), answer.body)
        elapsed = answer.body["time"] - before["time"]
        per_second = 1 / elapsed if elapsed > 0 else math.nan
        for name, now in answer.body["counters"].items():
            then = before["counters"].get(name)
            calls = now["total_calls"] - (then["total_calls"] if then else 0)
            waited_us = now["total_time_us"] - (then["total_time_us"] if then else 0)
            rows.append(
                CounterRow(
                    answer.rank,
                    name.removeprefix(_COUNTER_PREFIX),
                    now["active_count"],
                    now["total_calls"],
                    total_s=now["total_time_us"] / 1e6,
                    max_s=now["max_time_us"] / 1e6,
                    calls_per_s=calls * per_second,
                    waiting_pct=waited_us * per_second / 1e4,
                )
            )
    return pd.DataFrame(rows, columns=CounterRow._fields).sort_values(["rank", "counter"], ignore_index=True)
