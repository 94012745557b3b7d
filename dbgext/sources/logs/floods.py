"""A cue can flood a log, as the traceback of a warning does that comes at every step.

What ends a job differs from what it printed all along, so of a flood only the rare passages are worth reading.
"""

import heapq
import string
from collections import Counter

import numpy as np

_MOST_IN_A_BLOCK = 4
_RARE_SHARE = 0.2
_BEGINNING_BYTES = 60
_MARK, _FILL = b"\0", b"x"
_WORDS = (string.ascii_letters + string.digits).encode()


def rare_passages(cues: list[bytes], block: bytes) -> list[tuple[int, bytes]]:
    """Where each begins, and with which cue. Passages are alike if their punctuation is, whatever their words."""
    longest_first = sorted(cues, key=len, reverse=True)
    marked = block.replace(_MARK, _FILL)
    for cue in longest_first:
        marked = marked.replace(cue, _MARK.ljust(len(cue), _FILL))
    shapes = marked.translate(None, _WORDS).split(_MARK)[1:]
    offsets = np.flatnonzero(np.frombuffer(marked, np.uint8) == ord(_MARK))
    starts = [int(offsets[shapes.index(shape)]) for shape in _rarest(shapes)]
    return [(start, next(cue for cue in longest_first if block.startswith(cue, start))) for start in starts]


def _rarest(shapes: list[bytes]) -> list[bytes]:
    """A passage runs on to the next cue, through lines that vary, so its beginning counts first."""
    counts = Counter(shapes)
    beginnings: Counter[bytes] = Counter()
    for shape, count in counts.items():
        beginnings[shape[:_BEGINNING_BYTES]] += count
    rare = (shape for shape, count in counts.items() if count <= max(_RARE_SHARE * len(shapes), 1))
    return heapq.nsmallest(_MOST_IN_A_BLOCK, rare, key=lambda each: (beginnings[each[:_BEGINNING_BYTES]], counts[each]))
