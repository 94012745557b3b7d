"""Where some ranks spend time that the others do not, from shares of time on the user's lines."""

from collections.abc import Collection
from dataclasses import dataclass

import pandas as pd

from dbgext.analysis.phases import BACKWARD, locate, phase
from dbgext.protocol.places import Frame, Stack, is_in_torch

_PLACE = list(Frame._fields)
_WAITING_MODULES = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")
_MIN_GAP = 0.15
MIN_EXCESS = 0.05


@dataclass
class HotLine:
    frame: Frame
    share: float  # Of the slow ranks' time.
    usual: float  # Of the others'.

    @property
    def excess(self) -> float:
        return self.share - self.usual

    @property
    def name(self) -> str:
        return f"{self.frame.function} ({locate(self.frame)})"


def hot_lines(spent: pd.DataFrame, slow: Collection[int]) -> list[HotLine]:
    """Every line, by how much more of their time the slow ranks spend on it."""
    shares = spent[spent["file"] != ""].groupby([*_PLACE, "rank"])["share"].sum().unstack(fill_value=0)
    is_slow = shares.columns.isin(slow)
    own, usual = (shares.loc[:, side].mean(axis=1).fillna(0.0) for side in (is_slow, ~is_slow))
    lines = [HotLine(Frame(*place), a, b) for place, a, b in zip(shares.index, own, usual, strict=True)]
    return sorted(lines, key=lambda line: -line.excess)


def is_waiting(stack: Stack) -> bool:
    """In a collective, or in backward, where DDP waits for its own."""
    return phase(stack) == BACKWARD or any(is_in_torch(frame.file, *_WAITING_MODULES) for frame in stack)


def least_waiting(waiting: pd.Series) -> list[int]:
    """From each rank's share of time spent waiting, those that wait far less than all the others."""
    ordered = waiting.dropna().sort_values()
    # The first wide gap, not the widest: a rank that waits a little less than the rest is not the slowest.
    for count in range(1, len(ordered) // 2 + 1):
        low, high = ordered.iloc[count - 1], ordered.iloc[count]
        if high - low >= _MIN_GAP and high >= 2 * low:
            return sorted(map(int, ordered.index[:count]))
    return []
