"""The snapshot's format: a zip of a manifest and raw replies, all JSON. docs/snapshots.md describes it."""

import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import msgspec

from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.messages.peers import Kinds
from dbgext.protocol.recorder import check_range
from dbgext.protocol.replies import Answer, Body, Replies
from dbgext.protocol.seats import SHAPE
from dbgext.protocol.text import one_line
from dbgext.sources.checking import check_kinds, check_seconds, checked

FORMAT = "dbgext-snapshot"
VERSION = 2
MAX_FILE_BYTES = 1 << 30
MAX_PART_BYTES = 256 << 20
MAX_VALUES = 20_000_000  # In one part. Each costs tens of bytes once it is parsed.
MAX_DEPTH = 32
MAX_RANKS = 1_000_000
_MAX_MANIFEST_BYTES = 1 << 20
_MAX_DIRECTORY_BYTES = 64 << 10
MANIFEST = "manifest.json"
REPLIES = "replies/"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_PACKED_RUN = re.compile(rb'[",](\d{1,9}:(\d{1,9}):-?\d{1,9})(?=[",])')

_Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]


class Part(msgspec.Struct, omit_defaults=True):
    time: float  # When it was asked for, in seconds since 1970 on the clock of whoever saved it.
    error: str = ""  # Why there are no replies.


class Manifest(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = 1
    dbgext: str
    job: str
    saved: str
    is_live: bool
    has_locals: bool
    summary: str  # For a person who unzips it. `diagnose` judges anew.
    parts: dict[str, Part]


class _Replies(msgspec.Struct):
    answers: list[tuple[_Rank, str, int | None, object, float, float]]
    failures: list[tuple[_Rank | str, str]]
    world_size: Annotated[int, msgspec.Meta(ge=0, le=MAX_RANKS)]
    selected: list[_Rank] | None
    span: float
    likeness: Kinds


class OverLimitError(ValueError):
    pass


def encode(replies: Replies[Body]) -> bytes:
    """Raises OverLimitError for what no reader would take."""
    saved = _Replies(
        answers=[answer.packed() for answer in replies.answers],
        failures=[(subject, failure.text) for subject, failure in replies.failures.items()],
        world_size=replies.world_size,
        selected=None if replies.selected is None else sorted(replies.selected),
        span=replies.span,
        likeness=replies.likeness,
    )
    data = json.dumps(msgspec.structs.asdict(saved), separators=(",", ":")).encode()
    _check_limits(data, MAX_PART_BYTES)
    return data


def version_for(parts: Iterable[Replies[Body]]) -> int:
    """Only groups by shape need the second. Without them, an older dbgext can read the file."""
    seats = (seat for replies in parts for seat in replies.likeness.get("groups", []))
    return 2 if any(members.startswith(SHAPE) for _, _, members, _ in seats) else 1


def pack(manifest: Manifest, parts: dict[str, bytes]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(MANIFEST, json.dumps(msgspec.to_builtins(manifest), indent=2))
        for name, data in parts.items():
            archive.writestr(f"{REPLIES}{name}.json", data)
    return content.getvalue()


class SnapshotFile:
    """A zip, or the manifest of one that was unzipped.

    It keeps a zip in memory, so the file may be moved or replaced meanwhile, and unpacks a part when asked.
    """

    def __init__(self, path: str, name: str | None = None) -> None:
        self._folder, self._name = Path(path).parent, name or path
        with self._reading():
            self._archive = None if Path(path).name == MANIFEST else _load_zip(path)
            described = self._parse(MANIFEST, _MAX_MANIFEST_BYTES)
            if not isinstance(described, dict) or described.get("format") != FORMAT:
                raise ValueError("its manifest is not that of a snapshot of dbgext")
            if isinstance(version := described.get("version"), int) and version > VERSION:
                raise DbgextError(
                    f"{self._name} is a snapshot of version {version}, newer than the {VERSION} that this dbgext "
                    "reads. Upgrade dbgext."
                )
            self.manifest = msgspec.convert(described, Manifest)

    def read(self, name: str, kind: type[Body]) -> Replies[Body]:
        with self._reading():
            saved = checked(self._parse(f"{REPLIES}{name}.json", MAX_PART_BYTES), _Replies)
            check_range(pid or 0 for _, _, pid, *_ in saved.answers)
            check_seconds(
                [saved.span, *(seconds for *_, offset, error in saved.answers for seconds in (offset, error))]
            )
            answers = [
                Answer(rank, host, pid, checked(body, kind), offset, error)
                for rank, host, pid, body, offset, error in saved.answers
            ]
            check_kinds(saved.likeness, saved.world_size, answers)
        return Replies(
            answers,
            {subject: Failure(Code.UNKNOWN, text) for subject, text in saved.failures},
            saved.world_size,
            None if saved.selected is None else set(saved.selected),
            saved.span,
            likeness=saved.likeness,
        )

    def damaged(self, error: Exception) -> DbgextError:
        why = one_line(str(error) if isinstance(error, (ValueError, zipfile.BadZipFile)) else repr(error), 160)
        return DbgextError(f"The snapshot {self._name} is damaged: {why}. Copy it again, or save a new one.")

    def _parse(self, member: str, most: int) -> object:
        data = _unzipped(self._archive, member, most) if self._archive else _read(self._folder, member, most)
        _check_limits(data, most)
        return json.loads(data.decode())

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OverLimitError as error:
            raise DbgextError(
                f"The snapshot {self._name} is too large: {error}, which is the limit. Save fewer ranks with --ranks."
            ) from None
        except OSError as error:
            raise DbgextError(f"Cannot read {self._name}: {error.strerror}. Check the file's permissions.") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, RuntimeError, OverflowError) as error:
            raise self.damaged(error) from None


def _load_zip(path: str) -> zipfile.ZipFile:
    if (size := os.path.getsize(path)) > MAX_FILE_BYTES:
        raise OverLimitError(f"its size is over {MAX_FILE_BYTES >> 20} MB")
    with open(path, "rb") as file:
        content = file.read(size)
    _check_directory(content)
    return zipfile.ZipFile(io.BytesIO(content))


def _unzipped(archive: zipfile.ZipFile, member: str, most: int) -> bytes:
    entry = archive.getinfo(member)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # The others unpack without bound.
        raise ValueError(f"{member} is not compressed with deflate")
    if entry.file_size > most:
        raise OverLimitError(f"{member} unpacks to over {most >> 20} MB")
    with archive.open(entry) as file:
        return file.read(entry.file_size + 1)


def _read(folder: Path, member: str, most: int) -> bytes:
    if not (folder / member).is_file():
        raise ValueError(f"it lacks {member}")
    if (folder / member).stat().st_size > most:
        raise OverLimitError(f"{member} has over {most >> 20} MB")
    return (folder / member).read_bytes()


def _check_directory(content: bytes) -> None:
    """zipfile would first make an object for each of millions of entries."""
    end = content.rfind(b"PK\x05\x06", -(1 << 16) - 22)
    if end < 0:
        raise ValueError("it is cut short, or is no zip file")
    size = int.from_bytes(content[end + 12 : end + 16], "little")
    if size > _MAX_DIRECTORY_BYTES or content[end - 20 : end - 16] == b"PK\x06\x07":
        raise ValueError("it has too many entries for a snapshot")


def _check_limits(data: bytes, most: int) -> None:
    """Before parsing, and at the speed of a scan."""
    import numpy as np

    if len(data) > most:
        raise OverLimitError(f"a part has over {most >> 20} MB")
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if len(structure) > 4 * MAX_VALUES:
        raise OverLimitError(f"a part has over {MAX_VALUES:,} values")
    marks = np.frombuffer(structure, np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # Those outside of strings.
    steps = np.isin(marks, list(b"[{")).astype(np.int8) - np.isin(marks, list(b"]}"))
    if np.count_nonzero(marks == ord(",")) + np.count_nonzero(steps > 0) > MAX_VALUES:
        raise OverLimitError(f"a part has over {MAX_VALUES:,} values")
    if np.cumsum(steps[steps != 0], dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise OverLimitError(f"its JSON is nested over {MAX_DEPTH} deep")
    # A few bytes of `first:count:stride` name any number of ranks.
    if sum(int(count) for _, count in set(_PACKED_RUN.findall(data))) > MAX_VALUES:
        raise OverLimitError(f"its groups have over {MAX_VALUES:,} members")
