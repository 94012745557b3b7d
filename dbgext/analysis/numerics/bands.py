"""A history as bands: the range of all ranks, their median, and the few that stand apart."""

import warnings
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from dbgext.tables.history import Floats, Histories, RankHistory

Measure: TypeAlias = Literal["seconds", "memory", "gpu_memory", "loss"]
_MEASURES: tuple[Measure, ...] = ("seconds", "memory", "gpu_memory", "loss")
_MOST_OUTLIERS = 4
_APART = 0.2  # From the median, as a share of it.
_MORE_THAN_USUAL = 3.0


@dataclass(frozen=True, eq=False)
class Band:
    measure: Measure
    is_by_step: bool  # Otherwise by seconds since the first row.
    x: Floats
    low: Floats  # Without the outliers, as are the next two.
    median: Floats
    high: Floats
    outliers: dict[int, Floats]
    bad_from: int | None  # The step since which a loss is not finite.


def lay_out(histories: Histories, most_points: int) -> list[Band]:
    found = (_band(histories, measure, most_points) for measure in _MEASURES)
    return list(filter(None, found))


def _series(history: RankHistory, measure: Measure, is_by_step: bool) -> tuple[Floats, Floats]:
    if is_by_step:
        values: Floats = getattr(history, measure)
        # The first step holds the job's start, and would flatten the rest.
        shown = history.step > 0 if measure == "seconds" and len(history.step) > 2 else slice(None)
        return history.step[shown], values[shown]
    memories = {"memory": history.resident, "gpu_memory": history.least_on_gpu}
    return history.time, memories.get(measure, np.full_like(history.time, np.nan))


def _band(histories: Histories, measure: Measure, most_points: int) -> Band | None:
    is_by_step = histories.has_steps
    series = {rank: _series(history, measure, is_by_step) for rank, history in histories.of.items()}
    series = {rank: (x[np.isfinite(y)], y[np.isfinite(y)]) for rank, (x, y) in series.items() if np.isfinite(y).any()}
    if not series:
        return None
    start, end = min(x[0] for x, _ in series.values()), max(x[-1] for x, _ in series.values())
    if is_by_step:  # The measures share their axis.
        start, end = 0, max(history.step[-1] for history in histories.of.values() if len(history.step))
    count = int(min(most_points, end - start + 1))
    means = np.array([_means(x, y, start, end, count) for x, y in series.values()])
    is_drawn = np.isfinite(means).any(axis=0)
    x = np.linspace(start, end, count) - (0 if is_by_step else start)
    apart = _outliers(means[:, is_drawn])
    rest = means[:, is_drawn] if len(apart) == len(means) else np.delete(means[:, is_drawn], apart, axis=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # At a point that only an outlier has.
        low, median, high = np.nanmin(rest, axis=0), np.nanmedian(rest, axis=0), np.nanmax(rest, axis=0)
    outliers = {list(series)[row]: means[row, is_drawn] for row in apart}
    bad_from = _bad_from(histories) if measure == "loss" else None
    return Band(measure, is_by_step, x[is_drawn], low, median, high, outliers, bad_from)


def _means(x: Floats, y: Floats, start: float, end: float, count: int) -> Floats:
    bins = np.rint((x - start) / max(end - start, 1e-9) * (count - 1)).astype(int).clip(0, count - 1)
    sizes = np.bincount(bins, minlength=count)
    return np.where(sizes > 0, np.bincount(bins, y, count) / np.maximum(sizes, 1), np.nan)


def _outliers(means: Floats) -> list[int]:
    """Rows that are far from the median for a tenth of the run or more, and further than rows usually are."""
    median = np.nanmedian(means, axis=0)
    distances = np.nan_to_num(np.abs(means - median) / np.maximum(np.abs(median), 1e-30))
    scores = np.quantile(distances, 0.9, axis=1)
    least = _APART / 2 if len(means) == 2 else max(_APART, _MORE_THAN_USUAL * float(np.median(scores)))
    return sorted(int(row) for row in np.argsort(-scores)[:_MOST_OUTLIERS] if scores[row] > least)


def _bad_from(histories: Histories) -> int | None:
    starts = []
    for history in histories.of.values():
        is_good, is_bad = np.isfinite(history.loss), history.is_loss_bad
        after_good = np.flatnonzero(is_good)[-1] + 1 if is_good.any() else 0
        starts += history.step[after_good:][is_bad[after_good:]][:1].tolist()
    return int(min(starts)) if starts else None
