"""A row for each process, and for each rank that has none."""

import math

import pandas as pd

from dbgext.protocol.failures import Code, Failure, Failures
from dbgext.protocol.messages.communication import Communication
from dbgext.protocol.messages.looks import LookReply, Part, Place, Status
from dbgext.protocol.places import Frame
from dbgext.protocol.replies import Answer, Replies
from dbgext.tables.likeness import alike_ranks
from dbgext.tables.rows import CrashRow, ExitCall, RankRow, Signs
from dbgext.tables.stacks import StackPool

_NO_DUMP = Failure(Code.NO_RECORD, "it has no dump")
_NO_SIGNS = Signs()
_TYPES = {name: type(default) for name, default in RankRow._field_defaults.items() if type(default) in (float, bool)}


def without_answer(replies: Replies[LookReply], world_size: int) -> list[RankRow]:
    return [
        RankRow(rank, rank, "missing" if replies.selected is None or rank in replies.selected else "not_asked")
        for rank in set(range(world_size)).difference(answer.rank for answer in replies.answers)
    ]


def rank_table(replies: Replies[LookReply], blanks: list[RankRow]) -> pd.DataFrame:
    pool = StackPool()
    rows = [_describe(answer, pool) for answer in replies.answers] + blanks
    table = pd.DataFrame(rows, columns=RankRow._fields, dtype=object).sort_values("rank", kind="stable")
    return table.astype({"rank": int, "like": int, **_TYPES}).reset_index(drop=True)


def _describe(answer: Answer[LookReply], pool: StackPool) -> RankRow:
    status = answer.body["status"]
    kept = answer.body.get("kept")
    last_told = kept["status"] if kept else status
    place, raised = last_told.get("place"), status.get("exception")
    row = RankRow(
        answer.rank,
        answer.rank,
        status["state"],
        answer.host,
        answer.pid,
        issued=last_told.get("issued"),
        idle=status.get("idle", math.nan),
        silent=status.get("silent", 0.0),
        still=math.nan if (still := status.get("still")) is None else still,
        cpu=status.get("cpu", math.nan),
        time=status.get("time", math.nan),
        clock_offset=answer.clock_offset,
        clock_error=answer.clock_error,
        clock_known=status.get("clock_known", True),
        place=_frame(place) if place else None,
        recent_places=tuple(map(_frame, status.get("recent_places", ()))),
        file_work=status.get("file_work"),
        paused=status.get("paused"),
        pauses=tuple(status.get("pauses", ())),
        exit_status=status.get("exit_status"),
        exit_time=status.get("exit_time") or math.nan,
        exception=raised["text"] if raised else None,
        exception_time=raised["time"] if raised else math.nan,
        exception_stack=pool.add(raised["frames"]) if raised else (),
        signs=_signs(status, pool),
        kept=kept,
        path=status.get("path"),
        attached=status.get("attached", False),
        has_cuda=last_told.get("cuda", False),
    )
    communication = answer.body.get("communication")
    return _with_record(row, communication) if communication else row


def _signs(status: Status, pool: StackPool) -> Signs:
    if (ending := status.get("ending")) is None:
        return _NO_SIGNS
    raised, call, crash = status.get("exception"), ending.get("exit_call"), ending.get("crash")
    origin = last.get("origin") if (last := raised or call) else None
    return Signs(
        has_box=True,
        origin=(origin["text"], pool.add(origin["frames"])) if origin else None,
        farewell=ending.get("farewell", math.nan),
        exit_call=ExitCall(call["text"], pool.add(call["frames"]), call["time"]) if call else None,
        crash=CrashRow(crash["signal"], crash["time"], pool.add(crash["frames"])) if crash else None,
        signalled=ending.get("signalled", math.nan),
        oom_kill=ending.get("oom_kill", False),
        last_heard=ending.get("last_heard", math.nan),
    )


def _frame(place: Place) -> Frame:
    file, function, line = place
    return Frame(function, file, line)


def _with_record(row: RankRow, communication: Communication) -> RankRow:
    if (init := communication.get("init")) is None:
        return row._replace(has_record=True)
    is_up = init.get("finished") or (communication.get("groups") and not init)
    return row._replace(
        has_record=True,
        time=communication.get("time", row.time),
        last_poll=communication.get("last_poll", 0.0),
        init="after" if is_up else "in" if init else "before",
        init_started=init.get("started", math.nan),
        init_timeout=init.get("timeout") or math.nan,
    )


def lacking(replies: Replies[LookReply], part: Part | None = None, world_size: int = 0) -> Failures:
    """Why each rank lacks its answer, or this part of it."""
    found = dict(replies.failures)
    alike = alike_ranks(replies.likeness) if part else {}
    for answer in replies.answers:
        if part and (reason := answer.body.get("problems", {}).get(part)):
            for rank in (answer.rank, *alike.get(answer.rank, ())):
                found.setdefault(rank, Failure(Code.UNABLE, reason))
    if not replies.likeness:
        expected = set(range(world_size)) if replies.selected is None else replies.selected
        found = dict.fromkeys(expected - {answer.rank for answer in replies.answers}, _NO_DUMP) | found
    return dict(sorted(found.items(), key=lambda item: (isinstance(item[0], str), item[0])))
