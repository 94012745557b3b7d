"""Picks the lines that hold a cue, and those after them that the reader asks for. No other line is even decoded.

A cue can itself flood a log, as the traceback of a warning does that comes at every step. Each cue is therefore
followed up a limited number of times. Past that, a block gives only the passages that are rarest in it, since what
ends a job differs from what it printed all along. The end of a log is always read whole.
"""

import re
import string
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import accumulate

from dbgext.protocol.log_lines import Line, LineReader
from dbgext.sources.logs.blocks import Block
from dbgext.sources.logs.cue_index import CueIndex

MOST_PASSAGES = 20_000  # For one cue in one file.
_MOST_HINTS = 500
_RAREST = 4
_PASSAGE_BYTES, _SHAPE_BYTES = 600, 60
_LONGEST_LINE = 4000
_OPENING_BYTES = 200
_BEFORE_BYTES = 2000
_MOST_COLOURS = 5000  # In a block. With more, only the lines that are picked lose them.
_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_WORDS = (string.ascii_letters + string.digits).encode()


class Sieve:
    """For one file. A hint is a cue that tells nothing new after its first few times."""

    def __init__(self, index: CueIndex, hints: Collection[bytes], reader: LineReader) -> None:
        self._index, self._hints, self._reader = index, hints, reader
        self._followed: Counter[bytes] = Counter()
        self.line_feeds = 0
        self.has_skipped = False

    def sift(self, block: Block) -> None:
        data = block.data
        if b"\x1b" in data and (block.is_last or data.count(b"\x1b") <= _MOST_COLOURS):
            data = _COLOUR.sub(b"", data)
        hits = [
            (offset, cue.decode())
            for cue in self._index.candidates(data)
            for offset in self._offsets(cue, data, block.is_last)
        ]
        self._read(data, sorted(hits, reverse=True))

    def _offsets(self, cue: bytes, data: bytes, is_last: bool) -> Iterable[int]:
        if cue in self._hints and self._followed[cue] >= _MOST_HINTS and not is_last:
            return ()
        before, *passages = data.split(cue)
        if not passages:
            return ()
        offsets = list(accumulate((len(cue) + len(each) for each in passages[:-1]), initial=len(before)))
        if is_last or self._followed[cue] < MOST_PASSAGES:
            self._followed[cue] += len(offsets)
            return offsets
        self.has_skipped = True
        return _rarest(offsets, passages)

    def _read(self, data: bytes, hits: list[tuple[int, str]]) -> None:
        """`hits` has the next one last."""
        unread = counted = 0
        while unread < len(data) and (hits or self._reader.wants_next):
            start = unread if self._reader.wants_next else _start_of_line(data, unread, hits[-1][0])
            end = _end_of_line(data, start)
            cues = []
            while hits and hits[-1][0] < end:
                cues.append(hits.pop()[1])
            self.line_feeds += data.count(b"\n", counted, start)
            opening = _opening(data, start) if start and data[start - 1] != ord("\n") else ""
            before = decoded(data[max(unread, start - _BEFORE_BYTES) : start])
            self._reader.read(Line(self.line_feeds + 1, decoded(data[start:end]), tuple(cues), opening, before))
            counted = start
            unread = end + 2 if data.startswith(b"\r\n", end) else end + data.startswith((b"\r", b"\n"), end)
        self.line_feeds += data.count(b"\n", counted)


def decoded(data: bytes) -> str:
    return (_COLOUR.sub(b"", data) if b"\x1b" in data else data).decode(errors="replace")


def _rarest(offsets: list[int], passages: list[bytes]) -> list[int]:
    """Passages are alike if their punctuation is, whatever names and numbers they hold."""
    shapes = [passage[:_PASSAGE_BYTES].translate(None, _WORDS)[:_SHAPE_BYTES] for passage in passages]
    counts = Counter(shapes)
    return [offsets[shapes.index(shape)] for shape in sorted(counts, key=counts.__getitem__)[:_RAREST]]


def _start_of_line(data: bytes, earliest: int, inside: int) -> int:
    earliest = max(earliest, inside - _LONGEST_LINE // 2)
    return max(data.rfind(b"\n", earliest, inside) + 1, data.rfind(b"\r", earliest, inside) + 1, earliest)


def _end_of_line(data: bytes, start: int) -> int:
    end = min(start + _LONGEST_LINE, len(data))
    for ending in (b"\n", b"\r"):
        if (found := data.find(ending, start, end)) >= 0:
            end = found
    return end


def _opening(data: bytes, inside: int) -> str:
    start = data.rfind(b"\n", 0, inside) + 1
    return decoded(data[start : min(start + _OPENING_BYTES, inside)])
