"""Kineto traces in a folder: which file is whose, and their bytes, gzipped or not."""

import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.limits import MAX_TRACE_BYTES
from dbgext.protocol.messages.measurements import ProfileReply
from dbgext.protocol.ranksets import select_ranks
from dbgext.protocol.replies import Answer, Replies
from dbgext.protocol.text import one_line
from dbgext.sources.dump_names import ranks_of

_CHUNK = 1 << 20
_ANY_RATIO_BYTES = 64 << 20
_MOST_RATIO = 200  # Real traces are at 10 to 30.
_RANK = re.compile(rb'"distributedInfo"\s*:\s*\{[^{}]{0,400}?"rank"\s*:\s*(\d{1,7})\D')
_EVENTS = b'"traceEvents"'
_SEARCHED_CHUNKS = 6
_NO_TRACE = "it is not a profiler trace"


def list_traces(paths: list[Path], ranks: list[int] | None, name: str) -> Replies[ProfileReply]:
    """An answer with the `path` of each rank's trace. Of several for one rank, the newest."""
    replies: Replies[ProfileReply] = Replies()
    claims: dict[Path, int | None] = {}
    named = ranks_of(paths)
    for path in paths:
        try:
            claims[path] = _claimed_rank(path, named[path], len(paths))
        except DbgextError as error:
            replies.failures[str(path)] = Failure(Code.UNREADABLE, f"{path.name}: {error}")
    if not claims:
        first = next((f" {why}." for why in replies.failures.values()), "")
        raise DbgextError(f"No profiler trace can be read in {name}.{first} Traces come from export_chrome_trace.")
    taken = set(claims.values())
    free = (rank for rank in itertools.count() if rank not in taken)
    by_rank: dict[int, list[Path]] = {}
    for path, rank in claims.items():
        by_rank.setdefault(next(free) if rank is None else rank, []).append(path)
    for rank in sorted(select_ranks(ranks, by_rank, name)):
        *older, path = sorted(by_rank[rank], key=lambda path: (path.stat().st_mtime, path.name))
        notes = [f"the newest of {len(older) + 1} traces is shown. A glob picks another"] * bool(older)
        notes += [f"{path.name} names no rank, so it has the next free one"] * (
            claims[path] is None and len(claims) > 1
        )
        replies.answers.append(Answer(rank, "", None, {"path": str(path), "notes": notes}))
    replies.world_size = max(by_rank) + 1
    return replies


def read_trace(trace: Path | bytes) -> bytearray:
    data = bytearray()
    for chunk in _chunks(trace):
        data += chunk
    return data


def is_trace(path: Path) -> bool:
    """By its start alone."""
    try:
        return any(_EVENTS in text or _RANK.search(text) for text in itertools.islice(_texts(path), _SEARCHED_CHUNKS))
    except DbgextError:
        return False


def _texts(path: Path) -> Iterator[bytes]:
    """A JSON object in pieces that overlap, so that no key is cut in two. Nothing of any other file."""
    tail = b""
    for chunk in _chunks(path):
        if not tail and not chunk.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
            return
        yield tail + chunk
        tail = chunk[-1000:]


def _claimed_rank(path: Path, named: int | str, file_count: int) -> int | None:
    has_events = False
    for number, text in enumerate(_texts(path), 1):
        if match := _RANK.search(text):
            return int(match[1])
        has_events = has_events or _EVENTS in text
        if not has_events and number >= _SEARCHED_CHUNKS:  # Before reading all of something else.
            break
    if not has_events:
        raise DbgextError(_NO_TRACE)
    # Other numbers in a trace's name are mostly pids and times.
    is_labelled = "rank" in f"{path.parent.name}{path.name}"
    return named if isinstance(named, int) and (named < file_count or is_labelled) else None


def _chunks(trace: Path | bytes) -> Iterator[bytes]:
    too_large = DbgextError(f"it is over the limit of {MAX_TRACE_BYTES >> 20} MB. Profile fewer steps")
    try:
        with trace.open("rb") if isinstance(trace, Path) else io.BytesIO(trace) as file:
            is_gzip = file.read(2) == b"\x1f\x8b"
            if file.seek(0, io.SEEK_END) > MAX_TRACE_BYTES:
                raise too_large
            file.seek(0)
            with gzip.GzipFile(fileobj=file) if is_gzip else file as unpacked:
                for count in range(MAX_TRACE_BYTES // _CHUNK + 1):
                    if not (chunk := unpacked.read(_CHUNK)):
                        return
                    if count * _CHUNK > max(_ANY_RATIO_BYTES, _MOST_RATIO * file.tell()):
                        raise DbgextError(
                            f"it unpacks to over {_MOST_RATIO} times its packed size, which no trace does"
                        )
                    yield chunk
                raise too_large
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise DbgextError("it is cut short or damaged") from None
    except OSError as error:
        raise DbgextError(error.strerror or one_line(str(error))) from None
