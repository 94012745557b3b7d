"""The `first:count:stride` runs of `protocol.ranksets`, to and from arrays, without a Python object for each rank."""

from collections.abc import Sequence

import numpy as np

from dbgext.arrays import Ints
from dbgext.protocol.ranksets import MAX_RANK, SortedRanks


def unpack(packed: str) -> Ints:
    return _expanded(_runs(packed))


def unpack_each(packed: Sequence[str]) -> tuple[Ints, Ints]:
    """The ranks of all, and for each rank the index of the text that it came from."""
    runs = _runs(",".join(packed))
    of_runs = np.repeat(np.arange(len(packed)), [text.count(":") // 2 for text in packed])
    return _expanded(runs), np.repeat(of_runs, runs[:, 1])


def pack(ranks: Ints) -> str:
    if not len(ranks):
        return ""
    steps = np.diff(ranks)
    goes_on = np.append(False, steps[1:] == steps[:-1])[: len(steps)]  # It is the same step as the one before.
    is_in_a_run = goes_on | np.append(goes_on[1:], False)[: len(steps)]
    # Two runs cannot share a rank, so the first step of the later one is cut.
    is_kept = goes_on | (is_in_a_run & ~np.append(False, is_in_a_run[:-1])[: len(steps)])
    starts = np.flatnonzero(np.append(True, ~is_kept))
    counts = np.diff(np.append(starts, len(ranks)))
    strides = np.where(counts > 1, np.append(steps, 1)[starts], 1)
    return ",".join(map("{}:{}:{}".format, ranks[starts].tolist(), counts.tolist(), strides.tolist()))


def as_sorted(ranks: Ints) -> SortedRanks:
    """Of ranks that are in order and distinct."""
    return SortedRanks("q", ranks.astype(np.int64, copy=False).tobytes())


def _runs(packed: str) -> Ints:
    numbers = ":".join(filter(None, packed.split(",")))
    runs = np.fromstring(numbers, np.int64, sep=":").reshape(-1, 3) if numbers else np.empty((0, 3), np.int64)
    runs[:, 1] = runs[:, 1].clip(0, MAX_RANK + 1)
    if runs[:, 1].sum() > MAX_RANK:
        raise ValueError("a set of ranks is too large")
    return runs


def _expanded(runs: Ints) -> Ints:
    firsts, counts, strides = runs[runs[:, 1] > 0].T
    steps = np.repeat(strides, counts)
    lasts = firsts + (counts - 1) * strides
    steps[counts.cumsum() - counts] = firsts - np.append(0, lasts[:-1])[: len(firsts)]
    return np.cumsum(steps, out=steps)
