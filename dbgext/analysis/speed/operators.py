"""Time in each operator: across the ranks of one profile, and between two profiles."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from dbgext.analysis.speed.breakdown import RankTrace
from dbgext.arrays import Floats

WAITING = "(waiting in collectives)"
OUTSIDE = "(outside torch operators)"
_OUTLIER_FACTOR = 1.5
_OUTLIER_SHARE = 0.05
_WAITS = ("collective", "in_flight", "sync")


def operator_times(trace: RankTrace) -> pd.DataFrame:
    """By name: `calls`, `ms` without the operators inside, and whether it `is_wait`, a symptom and no cause."""
    events, activity = trace.events, trace.activity
    on_host = events[~events["on_device"] & events["kind"].isin(["compute", "collective", "data"])]
    own = _self_times(on_host, trace)
    work = trace.device_work
    timed = pd.concat([on_host.assign(ms=own / 1000), work.assign(ms=work["duration_us"] / 1000)])
    table = timed.assign(is_wait=timed["kind"].isin(_WAITS)).groupby("name", observed=True)
    times = table.agg(calls=("ms", "size"), ms=("ms", "sum"), is_wait=("is_wait", "any"))
    times.index = times.index.astype(str)
    if activity.basis == "device":
        return times
    parts = [activity.parts[name].length / 1000 for name in ("collective", "other")]
    rest = pd.DataFrame({"calls": 0, "ms": parts, "is_wait": [True, False]}, index=[WAITING, OUTSIDE])
    return pd.concat([times[~times["is_wait"]], rest])


def _self_times(events: pd.DataFrame, trace: RankTrace) -> Floats:
    start = events["start_us"].to_numpy()
    end = start + events["duration_us"].to_numpy()
    if trace.window:
        start, end = start.clip(*trace.window), end.clip(*trace.window)
    own = end - start
    if trace.activity.basis == "thread":  # Waiting has its own row.
        waited = trace.activity.parts["collective"].length_before
        own -= (waited(end) - waited(start)) * events.index.isin(trace.training_thread.index)
    thread = events["thread"].cat.codes.to_numpy()
    order = np.lexsort((-end, start, thread))
    result, whole = own.tolist(), own.tolist()
    enclosing: list[tuple[int, int, float]] = []
    for row, lane, began, ended in zip(
        *(x.tolist() for x in (order, thread[order], start[order], end[order])), strict=True
    ):
        while enclosing and (enclosing[-1][1] != lane or enclosing[-1][2] <= began):
            enclosing.pop()
        if enclosing:
            result[enclosing[-1][0]] -= whole[row]
        enclosing.append((row, lane, ended))
    return np.array(result).clip(min=0)


def by_rank(traces: list[RankTrace]) -> pd.DataFrame:
    """Milliseconds for each operator and rank, outliers first. `outlier` is the rank that takes far longer, if any."""
    if not traces:
        return pd.DataFrame(columns=["outlier", "excess_ms"])
    times = {trace.rank: operator_times(trace) for trace in traces}
    table = pd.DataFrame({rank: each["ms"] for rank, each in times.items()}).fillna(0.0)
    is_wait = pd.concat([each["is_wait"] for each in times.values()]).groupby(level=0).any().reindex(table.index)
    spans = pd.Series({trace.rank: max(trace.activity.span.length / 1000, 1e-9) for trace in traces})
    # Windows differ by up to a step, so ranks are compared as if all were equally long.
    scaled = table / spans * spans.median()
    usual = scaled.quantile(0.4, axis=1, interpolation="lower")
    worst = scaled.max(axis=1)
    excess = worst - usual
    is_outlier = (worst > _OUTLIER_FACTOR * usual) & (excess > _OUTLIER_SHARE * spans.median()) & ~is_wait
    order = pd.DataFrame({"first": excess.where(is_outlier, 0.0), "then": worst})
    table.insert(0, "excess_ms", excess)
    table.insert(0, "outlier", scaled.idxmax(axis=1).astype("Int64").where(is_outlier))
    return table.loc[order.sort_values(["first", "then"], ascending=False).index].rename_axis("operator")


class Change(NamedTuple):
    """A row of `compare`."""

    operator: str
    before_ms: float
    after_ms: float
    change_ms: float
    before_calls: float
    after_calls: float


def compare(before: list[RankTrace], after: list[RankTrace]) -> pd.DataFrame:
    """Each operator's time on an average rank of either side, the largest change first, and waits after causes.

    The sides may differ in length. `after` is scaled to as much work as `before`, by the usual ratio of their calls.
    """
    old, new = (
        pd.concat([operator_times(trace) for trace in side]).groupby(level=0).sum() / len(side)
        for side in (before, after)
    )
    old, new = old.align(new, fill_value=0)
    ratios = (old["calls"] / new["calls"])[(old["calls"] > 0) & (new["calls"] > 0)]
    scale = ratios.median() if len(ratios) else 1.0
    table = pd.DataFrame(
        {
            "before_ms": old["ms"],
            "after_ms": new["ms"] * scale,
            "change_ms": new["ms"] * scale - old["ms"],
            "before_calls": old["calls"],
            "after_calls": new["calls"] * scale,
            "is_wait": (old["is_wait"] + new["is_wait"]) > 0,
        }
    )
    # What one rank loses, another waits for: of two changes that mirror each other, the cause comes first.
    weight = table["change_ms"].abs() * np.where(table["is_wait"], 0.5, 1.0)
    return table.loc[weight.sort_values(ascending=False).index].rename_axis("operator").reset_index()
