"""The slow stage of a pipeline.

Stages come to a collective at different times by design, and each waits for its neighbours in turn. So who is late
says nothing. The slow stage is the one that works far longer than the others, step after step.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dbgext.analysis.speed.steps import cycle
from dbgext.analysis.speed.waiting import Basis, Waiting
from dbgext.arrays import Bools, Floats
from dbgext.tables.look import Look
from dbgext.tables.rows import EntryRow, rows

UNEVEN = 1.6  # No model splits evenly: up to this many times the next stage's work is no fault.
_UNEVEN_OF_LATE = 2.0  # Over only the last few steps, a busy host does as much.
_UNEVEN_IN_A_SLICE = 1.4
_MOSTLY = 0.75
_MIN_SLICES = 3
_MOST_SLICES = 24
_STEPS_IN_A_SLICE = 4  # What repeats may be only a microbatch.
_MICROBATCHES = 16  # At most, in a step that a collective ends.
_MICROBATCHES_TO_A_BARRIER = 8  # That may be a checkpoint's.
_LONG_SLICE_S = 1.0
_SHORTEST_SLICE_S: dict[Basis, float] = {"host": 0.1, "issue": 0.1, "device": 0.3}  # The watchdog sees ends late.
_WINDOW_S = 30.0
_IDLE = 0.02  # Of its time. A rank that works less is no stage.
_SHAPING = 0.05  # Of the time. Shorter waits in transfers do not decide who comes last to a collective.


@dataclass(frozen=True)
class SlowStage:
    ranks: list[int]
    basis: Basis
    work: dict[int, float]  # Each rank's share of the time.
    period: float  # Of the order of the transfers.
    span: float
    entry: EntryRow  # A slow rank's last transfer.

    @property
    def own(self) -> float:
        return min(self.work[rank] for rank in self.ranks)

    @property
    def others(self) -> list[int]:
        """The busiest first."""
        return sorted(self.work.keys() - self.ranks, key=lambda rank: -self.work[rank])

    @property
    def usual(self) -> float:
        return self.work[self.others[0]]


def find_slow_stage(waiting: Waiting) -> SlowStage | None:
    found = (_slow_stage(waiting, *_slices(ends, waiting.basis)) for ends in _ends_of_steps(waiting))
    return next(filter(None, found), None)


def _slow_stage(waiting: Waiting, edges: Floats, period: float) -> SlowStage | None:
    """Over the longest run of recent slices in which the same ranks stand out."""
    if len(edges) <= _MIN_SLICES or waiting.end - edges[-1] > 3 * period + 0.5:
        return None
    lengths = np.diff(edges)[:, None]
    least, most = waiting.work(edges) / lengths, waiting.work(edges, at_most=True) / lengths
    for first in range(len(least) - _MIN_SLICES + 1):
        is_long = len(least) - first >= min(len(least) / 2, 2 * _MIN_SLICES + 2)
        low, high = np.median(least[first:], axis=0), np.median(most[first:], axis=0)
        is_slow = _busiest(low, high, UNEVEN if is_long else _UNEVEN_OF_LATE)
        if not is_slow.any() or not _stand_out_steadily(least[first:, is_slow], most[first:, ~is_slow]):
            continue
        ranks = [rank for rank, slow in zip(waiting.ranks, is_slow, strict=True) if slow]
        work = dict(zip(waiting.ranks, np.where(is_slow, low, high).tolist(), strict=True))
        own = waiting.transfers[waiting.transfers["rank"].isin(ranks)]
        if own.empty:
            return None
        stage = SlowStage(ranks, waiting.basis, work, period, edges[-1] - edges[first], rows(own.tail(1), EntryRow)[0])
        return stage if _are_stages(stage, waiting) else None
    return None


def seems_uneven(waiting: Waiting) -> bool:
    """Over all that is known, however few steps that is."""
    edges = np.array([waiting.start, waiting.end])
    return bool(_busiest(waiting.work(edges)[0], waiting.work(edges, at_most=True)[0], UNEVEN).any())


def groups_across_stages(look: Look) -> list[str]:
    """Those whose members pass work to each other, so that the pipeline's shape decides who comes last."""
    transfers = look.entries[look.entries["is_transfer"]]
    if transfers.empty:
        return []
    by_rank = transfers["rank"]
    span = by_rank.map(look.ranks.groupby("rank")["time"].max()) - transfers.groupby("rank")["created"].transform("min")
    share = ((transfers["finished"] - transfers["waited"]) / span).groupby(by_rank).transform("sum")
    shaping = transfers[transfers["on_device"] | (share >= _SHAPING)]
    links = shaping[["rank", "peer"]].drop_duplicates()
    return [key for key in look.collectives["group"].unique() if _has_link(look.group[key].members, links)]


def _has_link(members: tuple[int, ...], links: pd.DataFrame) -> bool:
    return bool((links["rank"].isin(members) & links["peer"].isin([*members, -1])).any())


def _ends_of_steps(waiting: Waiting) -> Iterator[Floats]:
    """The latest first: by the order of one rank's transfers, then by its collectives if that was of microbatches."""
    transfers = waiting.transfers[waiting.transfers["time"].between(waiting.start, waiting.end)]
    if transfers.empty:
        return
    own = transfers[transfers["rank"] == transfers["rank"].mode().iloc[0]]
    length, covered = cycle(own)
    if covered < len(own) / 2:  # No order shows, so only long slices are fair.
        length, covered = max(len(own) // (_MIN_SLICES + 1), 1), len(own)
    times = np.sort(own["time"].to_numpy())
    yield times[::-1][:covered:length]
    firsts = np.flatnonzero(own["after"].notna() & ~own["after"].isin(["send", "recv"]))[::-1]
    if len(firsts) > _MIN_SLICES:
        most = _MICROBATCHES_TO_A_BARRIER if own["after"].iloc[firsts[0]] == "barrier" else _MICROBATCHES
        if length < np.median(-np.diff(firsts)) <= most * length:
            yield times[firsts]


def _slices(ends: Floats, basis: Basis) -> tuple[Floats, float]:
    """Times with whole steps between them, so that no stage gains by the pipeline's filling. And one step's length."""
    if len(ends) <= _MIN_SLICES:
        return np.empty(0), 0.0
    period = _pace(ends)
    steps = min(len(ends) // (_MIN_SLICES + 2), _STEPS_IN_A_SLICE, int(_LONG_SLICE_S / period))
    steps = max(steps, math.ceil(_SHORTEST_SLICE_S[basis] / period))
    edges = ends[::steps][: _MOST_SLICES + 1]
    recent = max(int((edges >= edges[0] - _WINDOW_S).sum()), _MIN_SLICES + 2)
    return np.unique(edges[:recent]), period


def _pace(ends: Floats) -> float:
    """A mean, since microbatches come in bursts."""
    latest = ends[: 2 * _STEPS_IN_A_SLICE + 1]
    return max(float(latest[0] - latest[-1]) / (len(latest) - 1), 1e-4)


def _busiest(least: Floats, most: Floats, ratio: float) -> Bools:
    """The fewest ranks, and at most half, that surely work this many times as long as any other may."""
    order = np.argsort(-least)
    most_of_rest = np.maximum.accumulate(most[order][::-1])[::-1]
    half = len(order) // 2
    gaps = np.flatnonzero(least[order][:half] > ratio * most_of_rest[1 : half + 1])
    return np.isin(np.arange(len(order)), order[: gaps[0] + 1 if len(gaps) else 0])


def _stand_out_steadily(slow: Floats, others: Floats) -> bool:
    leads = slow.min(axis=1) > _UNEVEN_IN_A_SLICE * others.max(axis=1)
    return bool(leads[0] and leads[-2:].any() and leads.sum() >= _MIN_SLICES and leads.mean() >= _MOSTLY)


def _are_stages(stage: SlowStage, waiting: Waiting) -> bool:
    """A rank that only feeds or listens to a trainer is idle by design.

    So seems a device that receives ahead, beside its work.
    """
    if stage.usual >= _IDLE or stage.basis == "issue":
        return True
    if stage.basis == "device":
        return False
    others = waiting.transfers[~waiting.transfers["rank"].isin(stage.ranks)]
    is_one_way = (others.groupby("rank")["op"].nunique() == 1).all()
    return not (is_one_way and others["op"].nunique() == 1)
