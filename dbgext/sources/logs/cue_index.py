"""Which of many strings a block may hold, in one pass over it.

A search for each string in turn, or one regular expression for all, reads some tens of megabytes a second. Here the
eight bytes at every fourth offset are hashed. A string is there only if, for one of the four ways in which it can lie,
all of its own such words were seen.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from dbgext.protocol.log_lines import SHORTEST_CUE

_WORD, _STRIDE = 8, 4
_BITS = 22
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing.


def _slots(data: bytes) -> NDArray[np.int64]:
    count = max((len(data) - _WORD) // _STRIDE + 1, 0)
    words: NDArray[np.uint64] = np.ndarray((count,), np.uint64, data, strides=(_STRIDE,))
    mixed = words * _MIXER
    mixed >>= np.uint64(64 - _BITS)
    return mixed.view(np.int64)


class CueIndex:
    def __init__(self, cues: Sequence[bytes]) -> None:
        if short := [cue for cue in cues if len(cue) < SHORTEST_CUE]:
            raise ValueError(f"These cues are too short to index: {short}")
        self._cues = cues
        ways = [_slots(cue[shift:]) for cue in cues for shift in range(_STRIDE)]
        self._slots = np.concatenate(ways)
        self._starts = np.cumsum([0, *map(len, ways[:-1])])

    def candidates(self, block: bytes) -> list[bytes]:
        """Every cue that the block holds, and rarely one that it does not."""
        seen = np.zeros(1 << _BITS, np.bool_)
        seen[_slots(block)] = True
        fits = np.logical_and.reduceat(seen[self._slots], self._starts)
        return list(compress(self._cues, fits.reshape(-1, _STRIDE).any(axis=1).flat))
