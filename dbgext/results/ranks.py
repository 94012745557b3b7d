"""The results of `ranks` and `jobs`."""

import math
import time

import pandas as pd

from dbgext.protocol.places import own_frame, short_place
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.replies import Failures
from dbgext.protocol.text import duration
from dbgext.results.base import Table
from dbgext.sources.discovery import Listing
from dbgext.tables.look import Look, Row, rows

_MOST_ROWS = 64


def ranks_result(look: Look, failures: Failures) -> Table:
    table = look.ranks[look.ranks["state"] != "not_asked"]
    issued = table["issued"] if look.is_live else table["rank"].map(look.progress.groupby("rank")["last_seq"].sum())
    frame = table[["rank", "host", "pid", "state"]].assign(
        progress=issued,
        idle_s=table["idle"].round(1),
        at=[_place(row) for row in rows(table)],
        exit_status=table["exit_status"],
        exception=table["exception"],
        reason=table["rank"].map(failures),
    )
    frame = frame.astype(dict.fromkeys(("pid", "progress", "exit_status"), "Int64")).reset_index(drop=True)
    by_state = sorted(frame.groupby("state")["rank"].agg(list).items(), key=lambda item: len(item[1]))
    headline = "; ".join(f"{name_ranks(ranks)}: {state}" for state, ranks in by_state)
    is_odd = frame["state"] != by_state[-1][0]
    if len(frame) <= _MOST_ROWS:
        cells = [
            (
                r.rank,
                r.host,
                _text(r.pid),
                r.state,
                _text(r.progress),
                "" if math.isnan(r.idle_s) else duration(r.idle_s),
                r.at,
            )
            for r in rows(frame)
        ]
        odd = list(is_odd)
    else:
        alike = sorted((some for _, some in frame.groupby(["state", "at"])), key=len)[:_MOST_ROWS]
        cells = [
            (
                format_ranks(some["rank"], most=4),
                some["host"].iloc[0] if some["host"].nunique() == 1 else f"{some['host'].nunique():,} hosts",
                "",
                r.state,
                _text(some["progress"].min()),
                "",
                r.at,
            )
            for some in alike
            for r in rows(some.head(1))
        ]
        odd = [bool(is_odd[some.index[0]]) for some in alike]
    header = ("rank", "host", "pid", "state", "progress", "idle", "at")
    return Table(frame, failures, f"{headline[0].upper()}{headline[1:]}.", header, cells, odd)


def _place(rank: Row) -> str:
    frame = own_frame(rank.exception_stack) or (rank.place if rank.state in ("running", "paused") else None)
    return short_place(frame.file, frame.line) if frame else ""


def _text(value: Row) -> str:
    return "" if pd.isna(value) else str(value)


def jobs_result(listings: list[Listing]) -> Table:
    records = [
        {
            "name": listing.name,
            "state": listing.state,
            "script": listing.processes[0].script,
            "ranks": sum(process.may_be_alive() for process in listing.processes),
            "world_size": max(process.world_size for process in listing.processes),
            "hosts": len({process.host for process in listing.processes}),
            "attempt": max(process.attempt for process in listing.processes),
            "started": pd.Timestamp(listing.started, unit="s", tz="UTC").round("s"),
        }
        for listing in listings
    ]
    columns = ["name", "state", "script", "ranks", "world_size", "hosts", "attempt", "started"]
    cells = [
        (
            r["name"],
            r["state"],
            r["script"],
            f"{r['ranks']} of {r['world_size']}",
            r["hosts"],
            f"{duration(time.time() - listing.started)} ago",
        )
        for r, listing in zip(records, listings, strict=True)
    ]
    headline = "" if listings else "No live job. Start one with `dbgext run -- torchrun …`, or try `dbgext demo`."
    return Table(
        pd.DataFrame(records, columns=columns),
        {},
        headline,
        ("name", "state", "script", "ranks", "hosts", "started"),
        cells,
    )
