"""Reading one FlightRecorder dump: a pickle or JSON, gzipped or not, whatever its name says."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias, cast

from dbgext.protocol import recorder
from dbgext.protocol.messages.communication import Recorded
from dbgext.protocol.pickles import load_plain
from dbgext.protocol.text import one_line
from dbgext.sources.dump_tail import load_ends

MAX_DUMP_BYTES = 256 * 1024 * 1024
MAX_RANKS = 1 << 20
EXPANDS = "it takes far more memory or time than a dump of its size: it is damaged or no dump"


# The dump without its stacks, or why it is damaged; those stacks; and what went wrong in the worker, if neither.
WorkerReply: TypeAlias = tuple[Recorded | str | None, list[bytes], str]


class DamagedDumpError(Exception):
    pass


def try_to_read(path: Path, last: int | None, raw: bool, allow: Callable[[int], None]) -> Recorded | str:
    """The dump in compact form, or why it cannot be read. `allow` is told its size before it is decoded."""
    try:
        return _read_dump(path, last, raw, allow)
    except MemoryError:
        return EXPANDS
    except DamagedDumpError as error:
        return str(error)


def _read_dump(path: Path, last: int | None, raw: bool, allow: Callable[[int], None]) -> Recorded:
    try:
        data = _read_bytes(path)
        allow(len(data))
        dump: object = (last and load_ends(data, last)) or _decode(data)
    except OSError as error:
        raise DamagedDumpError(error.strerror or one_line(str(error))) from None
    except (EOFError, zlib.error):
        raise DamagedDumpError("it is cut short or damaged") from None
    if isinstance(dump, dict) and "dump_error" in dump and "entries" not in dump:
        raise DamagedDumpError(f"the rank could not dump: {one_line(str(dump['dump_error']))}")
    if isinstance(dump, dict) and "traceEvents" in dump:
        raise DamagedDumpError("it is a profiler trace, which `profile` reads")
    if not isinstance(dump, dict) or not (
        {"pg_config", "pg_status"} & dump.keys() or {"version", "entries"} <= dump.keys()
    ):
        raise DamagedDumpError("it is not a recorder dump")
    try:
        compacted = recorder.compact(cast(recorder.TorchDump, dump), last, raw)
        for config in compacted["pg_config"].values():
            if max(map(int, re.findall(r"\d{7,}", str(config.get("ranks")))), default=0) >= MAX_RANKS:
                raise DamagedDumpError(f"its job is over the limit of {MAX_RANKS:,} ranks")
        if raw:  # A pickle can hold other types than JSON, and one list many times over.
            compacted["raw"] = json.loads(json.dumps(compacted["raw"], default=repr))
        return compacted
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise DamagedDumpError(f"its entries are not the recorder's ({one_line(repr(error), 90)})") from None


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    with gzip.open(path) if is_gzip else path.open("rb") as file:
        start = file.read(4096)
        if start and not start.startswith(b"\x80") and not as_text(start).lstrip().startswith("{"):
            raise DamagedDumpError("it is not a recorder dump")  # Before reading all of a stray checkpoint.
        data = start + file.read(MAX_DUMP_BYTES if is_gzip else min(path.stat().st_size, MAX_DUMP_BYTES))
    if len(data) > MAX_DUMP_BYTES:
        raise DamagedDumpError(f"it is over the limit of {MAX_DUMP_BYTES >> 20} MB")
    return data


def as_text(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def _decode(data: bytes) -> object:
    if not data:
        raise DamagedDumpError("it is empty")
    try:
        return load_plain(data) if data.startswith(b"\x80") else json.loads(as_text(data))
    except MemoryError:
        raise
    except Exception as error:  # Damaged bytes make an unpickler raise nearly anything.
        raise DamagedDumpError(f"it is cut short, damaged or no dump ({one_line(str(error), 90)})") from None
