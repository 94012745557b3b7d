"""What a rank's device, or else its training thread, does at each moment of a trace."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from dbgext.analysis.speed.intervals import Intervals

ACTIVITIES = ("compute", "collective", "data", "other", "idle")
COLUMNS = [
    *("rank", "basis", "span_ms", "idle_pct", "compute_pct"),
    *("collective_pct", "data_pct", "other_pct", "overlap_pct"),
]


@dataclass(frozen=True, eq=False)
class Activity:
    basis: str  # device or thread
    span: Intervals
    parts: dict[str, Intervals]  # They divide the span among ACTIVITIES.
    overlap_pct: float  # Of the time with a collective in flight, how much has computation too.

    @property
    def shares(self) -> dict[str, float]:
        """In percent, in the order of ACTIVITIES. They add up to 100."""
        span = self.span.length
        return {name: 100 * self.parts[name].length / span if span else math.nan for name in ACTIVITIES}


@dataclass(frozen=True, eq=False)
class RankTrace:
    """One rank's events, on the clock that all ranks of a profile share."""

    rank: int
    events: pd.DataFrame
    thread: str | None = None  # The one that trains, and when the profiler ran, where the rank has told.
    window: tuple[float, float] | None = None
    all_steps: bool = False

    @cached_property
    def device_work(self) -> pd.DataFrame:
        events = self.events
        work = events[events["on_device"] & (events["kind"] != "annotation")]
        steps = events.loc[events["kind"] == "step", "step"]
        if self.all_steps or steps.nunique() < 2:
            return work
        # The profiler usually stops before the last step's kernels have run.
        earlier = work[(work["step"] != steps.max()).fillna(True)]
        return earlier if len(earlier) else work

    @cached_property
    def training_thread(self) -> pd.DataFrame:
        host = self.events[~self.events["on_device"]]
        if self.thread is not None or host.empty:
            return host[host["thread"] == self.thread]
        for kinds in (["step"], ["data"], ["compute", "collective"], list(host["kind"].unique())):
            if len(marks := host[host["kind"].isin(kinds)]):
                break
        return host[host["thread"] == marks.groupby("thread", observed=True)["duration_us"].sum().idxmax()]

    @cached_property
    def activity(self) -> Activity:
        return self._on_device() if len(self.device_work) else self._on_thread()

    def _on_device(self) -> Activity:
        work = self.device_work
        span, busy = _span(work), Intervals.of(work)
        compute, collective = _of_kind(work, "compute"), _of_kind(work, "collective")
        parts = {
            "compute": compute,
            "collective": collective - compute,
            "data": _of_kind(self.training_thread, "data") & (span - busy),
            "other": busy - compute - collective,
        }
        parts["idle"] = span - busy - parts["data"]
        return Activity("device", span, parts, _overlap(collective, compute))

    def _on_thread(self) -> Activity:
        own = self.training_thread
        span = Intervals.covering(self.window[:1], self.window[1:]) if self.window else _span(own)
        data = _of_kind(own, "data") & span
        in_flight = _of_kind(self.events, "in_flight") & span
        # An outer operator, such as a node of backward, may only be waiting. An aten operator works.
        names = own["name"].cat.categories
        arithmetic = Intervals.of(own[own["name"].isin(names[names.str.startswith("aten::")])])
        collective = ((_of_kind(own, "collective") & span) | (in_flight - arithmetic)) - data
        compute = (_of_kind(own, "compute") & span) - data - collective
        parts = {"compute": compute, "collective": collective, "data": data, "idle": Intervals.covering([], [])}
        parts["other"] = span - compute - collective - data
        return Activity("thread", span, parts, _overlap(in_flight, compute))


def _of_kind(events: pd.DataFrame, kind: str) -> Intervals:
    return Intervals.of(events[events["kind"] == kind])


def _span(events: pd.DataFrame) -> Intervals:
    return Intervals.covering([events["start_us"].min()], [(events["start_us"] + events["duration_us"]).max()])


def _overlap(collective: Intervals, compute: Intervals) -> float:
    return 100 * (collective & compute).length / collective.length if collective.length else math.nan


def breakdown(traces: list[RankTrace]) -> pd.DataFrame:
    rows = []
    for trace in traces:
        activity = trace.activity
        compute, collective, data, other, idle = activity.shares.values()
        if activity.basis == "device":  # As HolisticTraceAnalysis has it: idle, compute and other make the whole.
            idle, other = idle + data, other + collective
        else:
            idle = collective + data
        shares = idle, compute, collective, data, other, activity.overlap_pct
        rows.append((trace.rank, activity.basis, activity.span.length / 1000, *shares))
    return pd.DataFrame(rows, columns=COLUMNS)


@dataclass
class Timeline:
    ranks: list[int]
    edges_ms: list[float]
    cells: list[list[int | None]]  # For each rank and slice of time, the index of its main activity.


def timeline(traces: list[RankTrace], slices: int) -> Timeline:
    """As large for a million events as for a hundred."""
    traces = [trace for trace in traces if trace.activity.span.length]
    spans = [trace.activity.span for trace in traces]
    edges = np.linspace(
        min((s.starts[0] for s in spans), default=0), max((s.ends[0] for s in spans), default=1), slices + 1
    )
    cells = []
    for trace in traces:
        spent = np.array([np.diff(trace.activity.parts[name].length_before(edges)) for name in ACTIVITIES])
        cells.append(
            [int(most) if total > 1e-6 else None for most, total in zip(spent.argmax(0), spent.sum(0), strict=True)]
        )
    return Timeline([trace.rank for trace in traces], ((edges - edges[0]) / 1000).tolist(), cells)
