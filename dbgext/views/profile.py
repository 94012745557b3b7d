"""A profile: which rank is slow and in what, then the breakdown, the timeline and the operators."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from dbgext.analysis.explain.findings import sentence, verb
from dbgext.analysis.speed.breakdown import RankTrace
from dbgext.analysis.speed.operators import Change
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import duration, one_line
from dbgext.tables.rows import (
    rows,
)
from dbgext.views import common, terminal
from dbgext.views.terminal import Block

MOST_OPERATORS = 10
_HEADINGS = {
    "compute": "compute",
    "collective": "in collectives",
    "data": "data loading",
    "other": "other",
    "idle": "idle",
}
_LEAST_OVERLAP_PCT = 0.05


class Section(NamedTuple):
    header: Sequence[str]
    rows: common.Cells
    odd: Sequence[bool] = ()

    def block(self) -> Block:
        return terminal.table(self.header, self.rows, self.odd)

    def html(self) -> str:
        return common.table_html(self.header, self.rows, odd=self.odd)


def headline(breakdown: pd.DataFrame, slow: list[int], operators: pd.DataFrame) -> str:
    if breakdown.empty:
        return "No rank gave a trace."
    is_slow = breakdown["rank"].isin(slow)
    if not slow:
        mean = breakdown[["compute_pct", "collective_pct", "data_pct"]].mean()
        subject = "device" if (breakdown["basis"] == "device").all() else "training thread"
        return (
            f"{'No rank holds up the others. ' * (len(breakdown) > 1)}The {subject} computes "
            f"{mean['compute_pct']:.0f}% of the time, and waits {mean['collective_pct']:.0f}% in collectives "
            f"and {mean['data_pct']:.0f}% for data."
        )
    own, others = (breakdown.loc[side, "collective_pct"].mean() for side in (is_slow, ~is_slow))
    text = (
        f"{name_ranks(slow)} {verb(slow, 'holds', 'hold')} up the others: they wait {others:.0f}% of the time "
        f"in collectives, against {own:.0f}%."
    )
    if len(extra := operators[operators["outlier"].isin(slow)]):
        name, excess = one_line(str(extra.index[0]), 80), duration(extra["excess_ms"].iloc[0] / 1000)
        text += (
            f" The extra {excess} are {name.strip('()')}: `sample` names the line."
            if name.startswith("(")
            else f" The most extra time, {excess}, goes to {'the DataLoader' if 'DataLoader' in name else name}."
        )
    return sentence(text)


def breakdown_section(traces: list[RankTrace], slow: list[int]) -> Section:
    """Each moment counts once. The columns of `.breakdown` follow HolisticTraceAnalysis instead, and overlap."""
    has_device = any(trace.activity.basis == "device" for trace in traces)
    names = [name for name in _HEADINGS if has_device or name != "idle"]
    cells = [
        (
            trace.rank,
            duration(trace.activity.span.length / 1e6),
            *(_percent(trace.activity.shares[name]) for name in names),
        )
        for trace in traces
    ]
    return Section(
        ("rank", "span", *(_HEADINGS[name] for name in names)), cells, [trace.rank in slow for trace in traces]
    )


def overlap_note(traces: list[RankTrace]) -> str:
    """The overlap is a share of the collectives' time, and would mislead beside the shares of the span."""
    overlaps = sorted(trace.activity.overlap_pct for trace in traces if not math.isnan(trace.activity.overlap_pct))
    if not overlaps or overlaps[-1] < _LEAST_OVERLAP_PCT:
        return ""
    least, most = _percent(overlaps[0]), _percent(overlaps[-1])
    share = most if least == most else f"{least} to {most}"
    return f"Computation overlaps {share} of a rank's time in collectives. That time counts as compute."


def operator_section(operators: pd.DataFrame, ranks: list[int]) -> Section:
    top = operators.head(MOST_OPERATORS)
    cells = [
        (one_line(str(name), 64), *(f"{row[rank]:,.1f}{' ◀' * (outlier == rank)}" for rank in ranks))
        for (name, row), outlier in zip(top.iterrows(), top["outlier"].fillna(-1).tolist(), strict=True)
    ]
    return Section(("operator, own ms", *(f"rank {rank}" for rank in ranks)), cells, top["outlier"].notna().tolist())


def comparison(table: pd.DataFrame, before: str, after: str) -> tuple[str, Section]:
    cells = [
        (
            *(one_line(row.operator, 64), f"{row.before_ms:,.1f}", f"{row.after_ms:,.1f}", f"{row.change_ms:+,.1f}"),
            f"{row.before_calls:,.0f} → {row.after_calls:,.0f}" if row.before_calls or row.after_calls else "",
        )
        for row in rows(table.head(2 * MOST_OPERATORS), Change)
    ]
    title = f"No operator differs between {before} and {after}."
    if len(table) and abs((first := table.iloc[0])["change_ms"]) >= 0.05:
        title = (
            f"From {before} to {after}, the largest change is in {one_line(first['operator'], 80)}: "
            f"{first['before_ms']:,.1f} ms to {first['after_ms']:,.1f} ms for the same work."
        )
    return title, Section(("operator", "before, ms", "after, ms", "change", "calls"), cells)


def _percent(value: float) -> str:
    return "none" if math.isnan(value) else f"{value:.1f}%"
