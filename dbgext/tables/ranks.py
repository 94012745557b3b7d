"""A row for each process, and for each rank that has none."""

import math

import pandas as pd

from dbgext.protocol.places import Frame
from dbgext.protocol.ranksets import unpack_members
from dbgext.protocol.replies import Answer, Failures, Json, Replies
from dbgext.tables.likeness import alike_ranks
from dbgext.tables.stacks import StackPool

_UNKNOWN: Json = {
    "host": "",
    "pid": None,
    "state": "missing",
    "issued": None,
    "idle": math.nan,
    "silent": 0.0,
    "cpu": math.nan,
    "time": math.nan,  # On the rank's own clock, as all of its times are.
    "clock_offset": 0.0,
    "clock_error": 0.0,
    "place": None,
    "paused": None,
    "pauses": (),
    "exit_status": None,
    "exit_time": math.nan,
    "exception": None,
    "exception_time": math.nan,
    "exception_stack": (),
    "path": None,
    "has_record": False,
    "attached": False,
    "clock_known": True,
    "last_poll": 0.0,
    "init": "unknown",  # Or before, in, or after init_process_group.
    "init_started": math.nan,
    "init_timeout": math.nan,
}


def rank_table(replies: Replies, world_size: int) -> pd.DataFrame:
    pool = StackPool()
    rows = [_UNKNOWN | _describe(answer, pool) for answer in replies.answers]
    moving = set(unpack_members(replies.likeness.get("moving", "")))
    absent = set(range(world_size)).difference(
        (answer.rank for answer in replies.answers), *alike_ranks(replies).values()
    )
    for rank in absent:
        was_asked = replies.selected is None or rank in replies.selected
        rows.append(
            _UNKNOWN | {"rank": rank, "state": "moving" if rank in moving else "missing" if was_asked else "not_asked"}
        )
    table = pd.DataFrame(rows, columns=["rank", *_UNKNOWN], dtype=object).sort_values("rank", kind="stable")
    table["like"] = table["rank"].astype(int)  # The rank whose detail this row is of.
    floats = {name: float for name, default in _UNKNOWN.items() if isinstance(default, float)}
    return table.astype({"rank": int, "has_record": bool, "attached": bool, "clock_known": bool, **floats}).reset_index(
        drop=True
    )


def _describe(answer: Answer, pool: StackPool) -> Json:
    status = answer.body["status"]
    row = {name: value for name, value in status.items() if name in _UNKNOWN and value is not None}
    row |= {"rank": answer.rank, "host": answer.host, "pid": answer.pid, "clock_offset": answer.clock_offset}
    row["clock_error"] = answer.clock_error
    if place := status.get("place"):
        row["place"] = Frame(place[1], place[0], place[2])
    if exception := status.get("exception"):
        stack = pool.add(exception["frames"])
        row |= {"exception": exception["text"], "exception_time": exception["time"], "exception_stack": stack}
    if communication := answer.body.get("communication"):
        row["has_record"] = True
        if "init" in communication:
            init = communication["init"]
            is_up = init.get("finished") or (communication["groups"] and not init)
            row |= {
                "time": communication["time"],
                "last_poll": communication["last_poll"],
                "init": "after" if is_up else "in" if init else "before",
                "init_started": init.get("started"),
                "init_timeout": init.get("timeout"),
            }
    return row


def failures(replies: Replies, *parts: str, world_size: int = 0) -> Failures:
    """Why each rank lacks one of these parts of its answer."""
    found = dict(replies.failures)
    alike = alike_ranks(replies)
    for answer in replies.answers:
        problems = answer.body.get("problems", {})
        if reasons := [problems[part] for part in parts if part in problems]:
            for rank in (answer.rank, *alike.get(answer.rank, ())):
                found.setdefault(rank, reasons[0])
    expected = set(range(world_size)) if replies.selected is None else replies.selected
    for rank in () if replies.likeness else expected - {answer.rank for answer in replies.answers}:
        found.setdefault(rank, "it has no dump")
    return dict(sorted(found.items(), key=lambda item: (isinstance(item[0], str), item[0])))
