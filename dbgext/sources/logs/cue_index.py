"""Which of many strings a block may hold, in one pass over it.

A search for each string in turn, or one regular expression for all, reads some tens of megabytes a second. Here the
eight bytes at every fourth offset are hashed. A string is there only if, for one of the four ways in which it can lie,
all of its own such words were seen.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

_WORD, _STRIDE = 8, 4
_SHORTEST_CUE = _WORD + _STRIDE - 1
_BITS = 22
_PIECE_BYTES = 1 << 16  # Its hashes stay in the processor's cache.
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing.


def _slots(data: bytes, room: NDArray[np.uint64] | None = None) -> NDArray[np.int64]:
    count = max((len(data) - _WORD) // _STRIDE + 1, 0)
    words: NDArray[np.uint64] = np.ndarray((count,), np.uint64, data, strides=(_STRIDE,))
    mixed: NDArray[np.uint64] = np.multiply(words, _MIXER, out=None if room is None else room[:count])
    mixed >>= np.uint64(64 - _BITS)
    return mixed.view(np.int64)


class CueIndex:
    def __init__(self, cues: Sequence[bytes]) -> None:
        if short := [cue for cue in cues if len(cue) < _SHORTEST_CUE]:
            raise ValueError(f"These cues are too short to index: {short}")
        self._cues = cues
        ways = [_slots(cue[shift:]) for cue in cues for shift in range(_STRIDE)]
        self._slots = np.concatenate(ways)
        self._starts = np.cumsum([0, *map(len, ways[:-1])])
        # Both are used again and again, since fresh pages would cost as much as the hashing.
        self._seen = np.zeros(1 << _BITS, np.bool_)
        self._room = np.empty(_PIECE_BYTES // _STRIDE + _WORD, np.uint64)

    def candidates(self, block: bytes) -> list[bytes]:
        """Every cue that the block holds, and rarely one that it does not."""
        self._seen[self._slots] = False
        for start in range(0, len(block), _PIECE_BYTES):
            self._seen[_slots(block[start : start + _PIECE_BYTES + _WORD], self._room)] = True
        fits = np.logical_and.reduceat(self._seen[self._slots], self._starts)
        return list(compress(self._cues, fits.reshape(-1, _STRIDE).any(axis=1).flat))
