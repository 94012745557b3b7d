"""A step time that has grown.

It goes by steps per stretch of time. Single steps say little where a host runs ahead of its device.
"""

from dataclasses import dataclass

import numpy as np

from dbgext.tables.history import Floats, Histories, RankHistory

_WARM_UP_STEPS = 5
_FEWEST_STEPS = 40
_BASE_SHARE = 0.2  # Of the run: long enough to hold the job's recurring pauses.
_WINDOWS = ((0.1, 1.2), (0.01, 20.0))  # As a share of the run, and the least seconds. The last three must all be slow.
_FEWEST_IN_A_WINDOW = 2
# A busy neighbour also makes a jump, so that must be larger, and more so while it is only seconds old.
_GRADUAL, _SUDDEN, _SUDDEN_AND_NEW = 1.5, 2.0, 4.0
_NEW_S = 10.0
_LEAST_S = 0.005
_SHOWN_STEPS = 10


@dataclass(frozen=True)
class Slowing:
    rank: int
    before: float
    now: float
    last_step: int
    jumped_at: int | None  # The step, if it has grown at once.


def find_slowing(histories: Histories) -> list[Slowing]:
    return list(filter(None, (_slowing(rank, history) for rank, history in histories.of.items())))


def _slowing(rank: int, history: RankHistory) -> Slowing | None:
    is_warm = history.step >= _WARM_UP_STEPS
    step, ended = history.step[is_warm], history.ended[is_warm]
    if len(step) < 2 or step[-1] - step[0] < _FEWEST_STEPS or (run := ended[-1] - ended[0]) <= 0:
        return None

    def pace(start: float, end: float) -> float:
        """Seconds for a step, between two shares of the run. A stretch with too few steps is a pause."""
        made = np.diff(np.interp([ended[0] + start * run, ended[0] + end * run], ended, step))[0]
        return float((end - start) * run / made) if made >= _FEWEST_IN_A_WINDOW else np.nan

    base = pace(0, _BASE_SHARE)
    for share in (share for share, least_s in _WINDOWS if share * run >= least_s):
        latest = np.array([pace(1 - (number + 1) * share, 1 - number * share) for number in range(3)])
        trend = np.array([base, pace(0.2, 0.45), pace(0.45, 0.7), latest.min()])
        is_gradual = bool(np.all(trend[1:] > 1.08 * trend[:-1]))
        factor = _GRADUAL if is_gradual else _SUDDEN if share * run > _NEW_S else _SUDDEN_AND_NEW
        if latest.min() >= max(factor * base, base + _LEAST_S):
            first = min(_first_pace(step, ended), base) if is_gradual else base
            jump = None if is_gradual else _jump(step, ended, (base + latest.min()) / 2)
            return Slowing(rank, first, float(latest[0] if is_gradual else np.median(latest)), int(step[-1]), jump)
    return None


def _first_pace(step: Floats, ended: Floats) -> float:
    last = min(int(np.searchsorted(step, step[0] + _SHOWN_STEPS)), len(step) - 1)
    return float((ended[last] - ended[0]) / (step[last] - step[0]))


def _jump(step: Floats, ended: Floats, middle: float) -> int:
    """Until then the job gains on one that runs at the middle pace, and from then on it loses."""
    return int(step[np.argmin(ended - middle * step)]) + 1
