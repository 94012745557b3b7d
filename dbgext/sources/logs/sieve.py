"""Picks the lines that hold a cue, and those after them that the reader asks for. No other line is even decoded.

The work is bounded: a cue that has come too often counts as a flood. The end of a log is always read whole.
"""

import re
from collections import Counter

import numpy as np

from dbgext.protocol.log_lines import Cues, Line, LineReader
from dbgext.sources.logs.blocks import Block
from dbgext.sources.logs.cue_index import CueIndex
from dbgext.sources.logs.floods import rare_passages

MOST_PASSAGES = 20_000  # For one cue.
_FEW_PASSAGES = 1000  # For a hint, and for any cue once so many lines have been read:
_MANY_LINES = 150_000
_SHORT_LEASH = 10  # Lines that the reader gets after a cue, once it has had twice as many.
_ENDS_BYTES = 1 << 20  # Of all files together.
_SHORTEST_END_BYTES = 1 << 13
_WORTH_NUMPY_BYTES = 1 << 13
_LONGEST_LINE = 4000
_OPENING_BYTES = 200
_BEFORE_BYTES = 2000
_MOST_COLOURS = 5000  # In a block. With more, only the lines that are picked lose them.
_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")


class Sieve:
    """For all files of a job, one after the other, since the limits are on their sum."""

    def __init__(self, cues: Cues, files: int) -> None:
        self._index = CueIndex([cue.encode() for cue in cues.all])
        self._hints = {cue.encode() for cue in cues.hints}
        self._heading = cues.heading
        heading = re.escape(cues.heading.encode())
        self._indented = re.compile(rb"(.{0,200}?)" + heading + rb".{0,20}\n((?:\1  .{0,4000}\n){1,1000})")
        self.end_bytes = max(_ENDS_BYTES // max(files, 1), _SHORTEST_END_BYTES)  # Read whole in each file.
        self._followed: Counter[bytes] = Counter()
        self._lines_read = self._lines_since_a_cue = 0
        self.line_feeds = 0  # In the present file.
        self.has_skipped = False

    def begin_file(self) -> None:
        self.line_feeds, self.has_skipped = 0, False

    def sift(self, block: Block, reader: LineReader) -> None:
        data = block.data
        if not block.is_last:
            self._sift(data, reader, is_whole=False)
            return
        if end := data.rfind(b"\n", 0, max(len(data) - self.end_bytes, 0)) + 1:
            self._sift(data[:end], reader, is_whole=False)
        self._sift(data[end:], reader, is_whole=True)

    def _sift(self, data: bytes, reader: LineReader, is_whole: bool) -> None:
        if b"\x1b" in data and (is_whole or _count(b"\x1b", data) <= _MOST_COLOURS):
            data = _COLOUR.sub(b"", data)
        hits: list[tuple[int, bytes]] = []
        floods = []
        for cue in self._index.candidates(data):
            if is_whole or not self._is_worn(cue):
                found = [(each.start(), cue) for each in re.finditer(re.escape(cue), data)]
                self._followed[cue] += len(found)
                hits += found
            elif cue not in self._hints:
                floods.append(cue)
        if floods:
            self.has_skipped = True
            hits += rare_passages(floods, data)
        self._read(data, sorted(hits, reverse=True), reader, is_whole)

    def _is_worn(self, cue: bytes) -> bool:
        is_cheap = cue not in self._hints and self._lines_read < _MANY_LINES
        return self._followed[cue] >= (MOST_PASSAGES if is_cheap else _FEW_PASSAGES)

    def _follows_on(self, reader: LineReader, is_whole: bool) -> bool:
        is_allowed = is_whole or self._lines_read < 2 * _MANY_LINES or self._lines_since_a_cue < _SHORT_LEASH
        return is_allowed and reader.wants_next

    def _read(self, data: bytes, hits: list[tuple[int, bytes]], reader: LineReader, is_whole: bool) -> None:
        """`hits` has the next one last."""
        unread = counted = 0
        while unread < len(data) and ((follows_on := self._follows_on(reader, is_whole)) or hits):
            start = unread if follows_on else _start_of_line(data, unread, hits[-1][0])
            before = decoded(data[max(unread, start - _BEFORE_BYTES) : start]) if start > unread else ""
            end, unread = _end_of_line(data, start)
            cues = []
            while hits and hits[-1][0] < end:
                cues.append(hits.pop()[1].decode())
            text, indented = decoded(data[start:end]), ""
            if cues and self._heading in text:
                limit = hits[-1][0] if hits else len(data)
                if (found := self._indented.match(data, start, limit)) and found.start(2) == unread:
                    indented, unread = decoded((b"\n" + found[2]).replace(b"\n" + found[1], b"\n")), found.end()
            opening = _opening(data, start) if start and data[start - 1] != ord("\n") else ""
            self.line_feeds += _count(b"\n", data, counted, start)
            reader.read(Line(self.line_feeds + 1, text, tuple(cues), opening, before, indented))
            self._lines_read += 1
            self._lines_since_a_cue = 0 if cues else self._lines_since_a_cue + 1
            counted = start
        self.line_feeds += _count(b"\n", data, counted)


def _count(byte: bytes, data: bytes, start: int = 0, end: int | None = None) -> int:
    """numpy is ten times as fast, once it has begun."""
    part = memoryview(data)[start:end]
    if len(part) < _WORTH_NUMPY_BYTES:
        return data.count(byte, start, end)
    return int(np.count_nonzero(np.frombuffer(part, np.uint8) == ord(byte)))


def decoded(data: bytes) -> str:
    return (_COLOUR.sub(b"", data) if b"\x1b" in data else data).decode(errors="replace")


def _start_of_line(data: bytes, earliest: int, inside: int) -> int:
    earliest = max(earliest, inside - _LONGEST_LINE // 2)
    return max(data.rfind(b"\n", earliest, inside) + 1, data.rfind(b"\r", earliest, inside) + 1, earliest)


def _end_of_line(data: bytes, start: int) -> tuple[int, int]:
    """And the start of the next. A very long line goes on as another."""
    feed = data.find(b"\n", start, start + _LONGEST_LINE)
    end = start + _LONGEST_LINE if feed < 0 else feed
    if (back := data.find(b"\r", start, end)) >= 0:
        return back, back + 1 + (back + 1 == feed)
    return end, end + (feed >= 0)


def _opening(data: bytes, inside: int) -> str:
    start = data.rfind(b"\n", 0, inside) + 1
    return decoded(data[start : min(start + _OPENING_BYTES, inside)])
