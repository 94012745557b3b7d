"""Steps, as far as a rank's operations show them. Nothing marks a step: it is what repeats."""

import numpy as np
import pandas as pd

from dbgext.protocol.places import Stack, is_in_torch
from dbgext.tables.arrays import Floats

_SHORTEST_STEP_S = 0.02  # Calls in quicker succession are a burst within one, as over a model's gradients.
_RECURS = 0.75  # For each delay. A rarer call belongs to start-up, or to the odd batch.
_MODEL = ("torch.nn.modules.module", "torch.autograd")


def steps_between(collectives: pd.DataFrame, delays: pd.Series) -> float:
    """How many steps lie between two of these times, on average, by the collectives of one rank.

    A step makes each of its calls at least once, so the rarest call of a kind counts the steps, and buckets and layers
    do not. But a checkpoint has calls of its own, which are rarer still: those of the model count if there are any.
    """
    table = collectives[(collectives["time"] > delays.iloc[0]) & (collectives["time"] <= delays.iloc[-1])]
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
        by_group[group] = max(by_group.get(group, 0.0), count)
    return min(of_model or by_group.values(), default=1.0)


def _repeats(calls: pd.DataFrame, delays: int) -> float:
    """Of the calls from one line, for each delay: those of its rarest size, unless the sizes never recur."""
    counts = [_bursts(times.to_numpy()) / delays for _, times in calls.groupby("size")["time"]]
    recurring = [count for count in counts if count >= _RECURS]
    is_steady = sum(recurring) >= 0.9 * sum(counts)
    return min(recurring) if is_steady else _bursts(calls["time"].to_numpy()) / delays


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
