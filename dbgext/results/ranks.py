"""The result of `ranks`."""

import math

import pandas as pd

from dbgext.analysis.explain.devices import device_evidence, odd_devices
from dbgext.protocol.failures import Failures
from dbgext.protocol.places import own_frame, short_place
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.text import duration
from dbgext.results.base import Table
from dbgext.results.rank_devices import device_cells, device_columns
from dbgext.tables.devices import Devices
from dbgext.tables.look import Look
from dbgext.tables.rows import (
    ListedRank,
    RankRow,
    rows,
)

_MOST_ROWS = 64


def ranks_result(look: Look, failures: Failures, devices: Devices) -> Table:
    table = look.ranks[look.ranks["state"] != "not_asked"]
    issued = table["issued"] if look.is_live else table["rank"].map(look.progress.groupby("rank")["last_seq"].sum())
    frame = table[["rank", "host", "pid", "state"]].assign(
        progress=issued,
        idle_s=table["idle"].round(1),
        at=[_place(row) for row in rows(table, RankRow)],
        exit_status=table["exit_status"],
        exception=table["exception"],
        reason=table["rank"].map({rank: failure.text for rank, failure in failures.items()}),
    )
    frame = frame.astype(dict.fromkeys(("pid", "progress", "exit_status"), "Int64")).reset_index(drop=True)
    if frame.empty:
        return Table(frame, failures, "No rank gave its state.", (), ())
    frame = frame.join(device_columns(devices, frame["rank"]))
    by_state = sorted(frame.groupby("state")["rank"].agg(list).items(), key=lambda item: len(item[1]))
    headline = "; ".join(f"{name_ranks(ranks)}: {state}" for state, ranks in by_state)
    sentences = [f"{text[0].upper()}{text[1:]}." for text in (headline, *device_evidence(devices))]
    is_odd = (frame["state"] != by_state[-1][0]) | frame["rank"].isin(odd_devices(devices))
    header = ["rank", "host", "pid", "state", "progress", "idle", "at"]
    cells: list[tuple[object, ...]]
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
            for r in rows(frame, ListedRank)
        ]
        odd = list(is_odd)
        if of_gpu := device_cells(devices):
            header.append("gpu")
            cells = [(*row, of_gpu.get(rank, "")) for row, rank in zip(cells, frame["rank"], strict=True)]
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
            for r in rows(some.head(1), ListedRank)
        ]
        odd = [bool(is_odd[some.index].all()) for some in alike]
    return Table(frame, failures, " ".join(sentences), header, cells, odd)


def _place(rank: RankRow) -> str:
    is_place_known = rank.state in ("running", "paused") or rank.kept is not None
    frame = own_frame(rank.exception_stack) or (rank.place if is_place_known else None)
    return short_place(frame.file, frame.line) if frame else ""


def _text(value: int | None) -> str:
    return "" if pd.isna(value) else str(value)
