"""Steps, as far as a rank's operations show them. Nothing marks a step: it is what repeats."""

import numpy as np
import pandas as pd

from dbgext.arrays import Floats
from dbgext.protocol.places import Stack, is_in_torch

_SHORTEST_STEP_S = 0.02  # Calls in quicker succession are a burst within one, as over a model's gradients.
_WORK_S = 0.01  # A shorter gap between two calls may be only the first one's own time.
_ALIKE_IN_A_LOOP = 4  # So many calls with no work between them count as a step,
_AMONG_OTHERS_IN_A_LOOP = 16  # or so many, if the line goes through tensors of several sizes.
_RECURS = 0.75  # For each delay. A rarer call belongs to start-up, or to the odd batch.
_MODEL = ("torch.nn.modules.module", "torch.autograd")


def occasions(delays: pd.DataFrame) -> pd.Series:
    """The times of a rank's delays, where those in a row count once, as an evaluation and then a checkpoint."""
    between = delays["time"].diff() - delays["own"]
    usual = between.quantile(0.75, interpolation="higher")
    return delays["time"][~(between < usual / 3)] if usual >= 3 * _SHORTEST_STEP_S else delays["time"]


def steps_between(collectives: pd.DataFrame, delays: pd.Series) -> float:
    """How many steps lie between two of these times, on average, by the collectives of one rank.

    A step makes each of its calls at least once, so the rarest call of a kind counts the steps, and buckets and layers
    do not. But a checkpoint has calls of its own, which are rarer still: those of the model count if there are any.
    """
    table = _between(collectives, delays)
    if (table["op"] != "barrier").any():
        table = table[table["op"] != "barrier"]
    table = table.assign(site=table["stack"].map(id))
    of_model: list[float] = []
    by_group: dict[object, float] = {}
    for (group, _, _), calls in table.groupby(["group", "op", "site"], sort=False):
        count = _repeats(calls, len(delays) - 1)
        if count < _RECURS:
            continue
        if _is_of_model(calls["stack"].iloc[0]):
            of_model.append(count)
        else:
            count = min(count, max(_runs(calls) / (len(delays) - 1), 1.0))
        by_group[group] = max(by_group.get(group, 0.0), count)
    return min(of_model or by_group.values(), default=1.0)


def ends_in_a_barrier(collectives: pd.DataFrame, delays: pd.Series) -> bool:
    """Whether one barrier lies between each two delays, and the rank is late to a call that it makes many times.

    After a checkpoint it would be late to the barrier itself, or to a call as rare.
    """
    table = _between(collectives, delays)
    sites = table["stack"].map(id).astype(str) + table["op"]
    repeats = sites.map(sites.value_counts())[table["time"].isin(delays)]
    count = len(delays) - 1
    return bool((table["op"] == "barrier").sum() == count and (repeats > 2 * count).all())


def _between(collectives: pd.DataFrame, delays: pd.Series) -> pd.DataFrame:
    return collectives[collectives["time"].between(delays.iloc[0], delays.iloc[-1], inclusive="right")]


def _repeats(calls: pd.DataFrame, delays: int) -> float:
    """Of the calls from one line, for each delay: those of its rarest size, unless the sizes never recur."""
    counts = [_bursts(times.to_numpy()) / delays for _, times in calls.groupby("size")["time"]]
    recurring = [count for count in counts if count >= _RECURS]
    is_steady = sum(recurring) >= 0.9 * sum(counts)
    return min(recurring) if is_steady else _bursts(calls["time"].to_numpy()) / delays


def _runs(calls: pd.DataFrame) -> float:
    """A loop over a model's gradients calls again and again with no work between. So may a job with tiny steps."""
    gaps, sizes = calls["time"].diff(), calls["size"].nunique()
    if sizes == 1:
        return max((gaps >= _WORK_S).sum() + 1.0, len(calls) / _ALIKE_IN_A_LOOP)
    return max((gaps >= _SHORTEST_STEP_S).sum() + 1.0, len(calls) / sizes / _AMONG_OTHERS_IN_A_LOOP)


def _bursts(times: Floats) -> int:
    count, began = 0, -np.inf
    for time in times:
        if time - began >= _SHORTEST_STEP_S:
            count, began = count + 1, time
    return count


def _is_of_model(stack: Stack) -> bool:
    return any(is_in_torch(frame.file, *_MODEL) for frame in stack)


def cycle(transfers: pd.DataFrame) -> tuple[int, int]:
    """After how many of a rank's transfers their order repeats, and how many of the latest keep to that order."""
    links = transfers.groupby(["group", "op", "peer"], sort=False).ngroup().to_numpy()[::-1]
    length, covered = 0, 0
    for lag in range(1, len(links) // 2 + 1):
        breaks = np.flatnonzero(links[lag:] != links[:-lag])
        matched = int(breaks[0]) if len(breaks) else len(links) - lag
        if matched >= lag and matched + lag > covered:
            length, covered = lag, matched + lag
        if covered == len(links):
            break
    return length, covered
