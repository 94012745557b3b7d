"""A file or standard input, gzipped or not, in blocks of whole lines."""

import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, cast

STANDARD_INPUT = Path("-")
BLOCK_BYTES = 1 << 20
_GZIP = b"\x1f\x8b"


class Block(NamedTuple):
    data: bytes
    is_last: bool


class Blocks:
    """A file that breaks off gives what came before the break, and `damage` then says what was wrong."""

    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        self._path = path
        self._on_read = on_read  # Is told how many of the file's own bytes have been read.
        self.damage = ""

    def __iter__(self) -> Iterator[Block]:
        """A short rest joins the last block, so that it always holds a good part of the log's end."""
        held = b""
        for piece in self._pieces():
            if held and len(piece) >= BLOCK_BYTES:
                end = held.rfind(b"\n") + 1 or held.rfind(b"\r", 0, -1) + 1 or len(held)
                yield Block(held[:end], is_last=False)
                held = held[end:]
            held += piece
        yield Block(held, is_last=True)

    def _pieces(self) -> Iterator[bytes]:
        piece = bytearray()
        try:
            with self._open() as file:
                stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
                total = 0
                while more := stream.read1(BLOCK_BYTES):
                    piece += more
                    total += len(more)
                    if len(piece) >= BLOCK_BYTES:
                        self._on_read(file.tell() if file.seekable() else total)
                        yield bytes(piece)
                        piece.clear()
        except (OSError, EOFError, zlib.error) as error:
            self.damage = getattr(error, "strerror", None) or str(error)
        yield bytes(piece)

    def _open(self) -> contextlib.AbstractContextManager[io.BufferedReader]:
        if self._path == STANDARD_INPUT:
            return contextlib.nullcontext(cast(io.BufferedReader, sys.stdin.buffer))
        return self._path.open("rb")
