"""Memory that keeps growing.

Only the least use in each stretch of time counts, which a sawtooth leaves flat. It must have risen all through the
latest part of the run, at a pace that has not eased off, and to above all that the rank has held before.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from dbgext.tables.history import Floats, Histories, RankHistory

_SHARES_OF_THE_RUN = (2, 4, 8)  # The latest half, quarter and eighth. The first half holds the warm-up.
_STRETCHES = 6
_SHORTEST_WINDOW_S = 8.0
_LEAST_WORK = 12  # Steps in a window, or else operations.
_LEAST_BYTES = 24 << 20
_LEAST_SHARE = 0.01  # Of the memory in use.
_EVEN = 0.25  # The least rise in a stretch, as a share of the mean one.
_STEADY = 0.7  # The pace at the end of a window, as a share of that at its start.


@dataclass(frozen=True)
class Leak:
    rank: int
    is_on_gpu: bool
    rate: float  # Bytes a second.
    per_step: float  # NaN without steps.
    size: float
    span: float  # Seconds over which it was seen.
    seconds_left: float = math.nan


def find_leaks(histories: Histories) -> list[Leak]:
    found = (_leak(rank, history, on_gpu) for rank, history in histories.of.items() for on_gpu in (False, True))
    leaks = list(filter(None, found))
    rate_by_host: Counter[str] = Counter()
    for leak in leaks:
        rate_by_host[histories.of[leak.rank].host] += 0 if leak.is_on_gpu else round(leak.rate) + 1

    def seconds_left(leak: Leak) -> float:
        history = histories.of[leak.rank]
        if leak.is_on_gpu:
            return (history.device_size - leak.size) / leak.rate
        return history.host_room / rate_by_host[history.host]

    return [replace(leak, seconds_left=seconds_left(leak)) for leak in leaks]


def _leak(rank: int, history: RankHistory, is_on_gpu: bool) -> Leak | None:
    used = history.least_on_gpu if is_on_gpu else history.least_private
    has_steps = len(history.step) > 0
    is_at_work = np.isfinite(used) & (history.time >= history.ended[0] if has_steps else history.work > 0)
    time, used, work = history.time[is_at_work], used[is_at_work], history.work[is_at_work]
    if len(time) < 4 * _STRETCHES:
        return None
    run = time[-1] - time[0]
    for span in (run / share for share in _SHARES_OF_THE_RUN if run / share >= _SHORTEST_WINDOW_S):
        first = int(np.searchsorted(time, time[-1] - span))
        if _keeps_rising(used[:first], used[first:], work[first:]):
            rate = float(np.polyfit(time[first:] - time[first], used[first:], 1)[0])
            steps = (work[-1] - work[first]) / (time[-1] - time[first]) if has_steps else math.nan
            size = used[-1] if is_on_gpu else history.resident[-1]
            return Leak(rank, is_on_gpu, rate, rate / steps, size, span) if rate > 0 else None
    return None


def _keeps_rising(before: Floats, used: Floats, work: Floats) -> bool:
    if len(used) < 2 * _STRETCHES or work[-1] - work[0] < _LEAST_WORK:
        return False
    stretches = np.array_split(np.arange(len(used)), _STRETCHES)
    floors = np.array([used[stretch].min() for stretch in stretches])
    rises, growth = np.diff(floors), floors[-1] - floors[0]
    is_large = growth >= max(_LEAST_BYTES, _LEAST_SHARE * floors[-1])
    is_even = rises.min() >= _EVEN * rises.mean()
    is_steady = rises[-2:].sum() >= _STEADY * rises[:2].sum()
    is_at_work = bool(np.all(np.diff(work[[stretch[0] for stretch in stretches]]) > 0))
    return bool(is_large and is_even and is_steady and is_at_work) and not _is_another_tooth(before, floors)


def _is_another_tooth(before: Floats, floors: Floats) -> bool:
    """The rank has risen as far before, and has let go of it again. A peak at its start is the warm-up's."""
    settled = before[len(before) // 8 :]
    peaks = np.maximum.accumulate(settled)
    freed = peaks - settled
    growth = floors[-1] - floors[0]
    return bool(len(settled) and freed.max() > growth / 2 and floors[-1] < peaks[-1] + growth / 2)
