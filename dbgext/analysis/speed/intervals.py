"""Sets of moments, as sorted spans that do not touch."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dbgext.arrays import Floats


@dataclass(frozen=True, eq=False)
class Intervals:
    starts: Floats
    ends: Floats

    @classmethod
    def covering(cls, firsts: ArrayLike, lasts: ArrayLike) -> "Intervals":
        starts, ends = np.asarray(firsts, float), np.asarray(lasts, float)
        starts, ends = starts[ends > starts], ends[ends > starts]
        if not len(starts):
            return cls(starts, ends)
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        is_gap = starts[1:] > reach[:-1]
        return cls(starts[np.append(True, is_gap)], reach[np.append(is_gap, True)])

    @classmethod
    def of(cls, events: pd.DataFrame) -> "Intervals":
        return cls.covering(events["start_us"], events["start_us"] + events["duration_us"])

    @property
    def length(self) -> float:
        return float((self.ends - self.starts).sum())

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.covering(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __invert__(self) -> "Intervals":
        starts, ends = np.append(-np.inf, self.ends), np.append(self.starts, np.inf)
        return Intervals(starts[ends > starts], ends[ends > starts])

    def __and__(self, other: "Intervals") -> "Intervals":
        return ~(~self | ~other)

    def __sub__(self, other: "Intervals") -> "Intervals":
        return ~(~self | other)

    def length_before(self, moments: Floats) -> Floats:
        if not len(self.starts):
            return np.zeros(len(moments))
        lengths = self.ends - self.starts
        totals = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()]).ravel()
        before: Floats = np.interp(moments, np.column_stack([self.starts, self.ends]).ravel(), totals)
        return before
