"""Unpacking a zip, tar or tar.gz from anyone into a private folder: its plain files, within limits."""

import gzip
import io
import os
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from dbgext.protocol.errors import DbgextError
from dbgext.protocol.text import one_line

GZIP = b"\x1f\x8b"
MAX_BYTES = 2 << 30  # Unpacked.
MAX_MEMBERS = 20_000
_MOST_READ_BYTES = 4 << 20
_DEEPEST = 100  # Folders. Removing them is recursive.
_CHUNK = 1 << 20
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_PLAIN_MODES = (stat.S_IFREG, 0)  # A zip from Windows has no modes.
_LONG_HEADERS = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)
_LONG_LIST = f"its list of members is over {_MOST_READ_BYTES >> 20} MB"
_UNPACK_IT = "Unpack what matters, and give that folder."


class _Member(NamedTuple):
    name: str
    modified: float  # Which of two traces or logs is the later may depend on it.
    open: Callable[[], IO[bytes] | None]


class _OverLimitError(Exception):
    pass


class _Bounded(io.BufferedReader):
    """zipfile reads its whole directory at once, and tarfile a long name, however large the archive says they are."""

    last_read = b""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > _MOST_READ_BYTES:
            raise _OverLimitError(_LONG_LIST)
        self.last_read = super().read(size)
        return self.last_read


class _BoundedHeader(tarfile.TarInfo):
    """Later releases of tarfile read a long name in pieces, which `_Bounded` lets pass."""

    def _proc_member(self, archive: tarfile.TarFile) -> object:
        if self.type in _LONG_HEADERS and self.size > _MOST_READ_BYTES:
            raise _OverLimitError(_LONG_LIST)
        return super()._proc_member(archive)  # type: ignore[misc]  # tarfile's own hook for subclasses.


def begins_one(head: bytes) -> bool:
    return head.startswith(_ZIP) or head[257:263] in (b"ustar\0", b"ustar ")


def names_in_zip(path: Path) -> list[str]:
    """Raises DbgextError if it has no readable directory."""
    with _explained(path), _Bounded(io.FileIO(path)) as file, zipfile.ZipFile(file) as archive:
        return archive.namelist()


class Unpacker:
    """The limits hold for all that one unpacks, so that archives within archives get no more."""

    def __init__(self, is_wanted: Callable[[str], bool]) -> None:
        self._is_wanted = is_wanted  # Of a file's own name.
        self._members = self._bytes = 0

    def unpack(self, path: Path, folder: Path) -> None:
        with _explained(path), _Bounded(io.FileIO(path)) as file:
            content = _Bounded(gzip.GzipFile(fileobj=file)) if file.peek().startswith(GZIP) else file
            for member in self._in_zip(content) if content.peek().startswith(_ZIP) else self._in_tar(content):
                inside = _safe_path(member.name)
                if inside and self._is_wanted(inside.name) and (data := member.open()):
                    _write(data, folder / inside, member.modified)

    def _in_zip(self, file: _Bounded) -> Iterator[_Member]:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            self._count(len(entries), sum(entry.file_size for entry in entries))
            if any(entry.flag_bits & 1 for entry in entries):
                raise NotImplementedError("it is encrypted")
            # The other methods unpack without bound, whatever size the directory gives.
            if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
                raise NotImplementedError("it is not compressed with deflate")
            for entry in entries:
                if not entry.filename.endswith(("/", "\\")) and stat.S_IFMT(entry.external_attr >> 16) in _PLAIN_MODES:
                    yield _Member(
                        entry.filename, time.mktime((*entry.date_time, 0, 0, -1)), partial(archive.open, entry)
                    )

    def _in_tar(self, file: _Bounded) -> Iterator[_Member]:
        """A header comes before its data, so a member that is too large is refused before it is unpacked."""
        with tarfile.open(fileobj=file, mode="r:", tarinfo=_BoundedHeader) as archive:
            for entry in archive:
                self._count(1, max(entry.size, 0) + entry.offset_data - entry.offset)
                if entry.isfile():
                    yield _Member(entry.name, entry.mtime, partial(archive.extractfile, entry))
        # tarfile takes a cut or damaged header for the end, and a file of zeros for an empty archive.
        if file.last_read != bytes(tarfile.BLOCKSIZE) or not archive.offset:
            raise EOFError
        file.read(_CHUNK)  # To the end of the padding, where gzip checks its sum.

    def _count(self, members: int, size: int) -> None:
        self._members += members
        self._bytes += size
        if self._members > MAX_MEMBERS:
            raise _OverLimitError(f"it has over {MAX_MEMBERS:,} members")
        if self._bytes > MAX_BYTES:
            raise _OverLimitError(f"it unpacks to over {MAX_BYTES >> 20:,} MB")


def _safe_path(name: str) -> PurePosixPath | None:
    inside = PurePosixPath(name.replace("\\", "/"))
    leads_out = inside.is_absolute() or os.path.splitdrive(name)[0] or ".." in inside.parts
    return inside if 0 < len(inside.parts) <= _DEEPEST and not leads_out else None


def _write(data: IO[bytes], path: Path, modified: float) -> None:
    """No link is ever made, so no path can lead out of the folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with data, path.open("wb") as file:
        shutil.copyfileobj(data, file, _CHUNK)
    with suppress(OverflowError, ValueError):
        os.utime(path, (modified, modified))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    damaged = f"The archive {path} is damaged: it is cut short, or some of its bytes have changed. Copy it again."
    try:
        yield
    except _OverLimitError as error:
        raise DbgextError(f"The archive {path} is too large: {error}, which is the limit. {_UNPACK_IT}") from None
    except NotImplementedError as error:
        raise DbgextError(f"Cannot read the archive {path}: {one_line(str(error))}. {_UNPACK_IT}") from None
    except (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError):
        raise DbgextError(damaged) from None
    except OSError as error:
        raise DbgextError(
            f"Cannot unpack {path}: {error.strerror}. Check its permissions and the room in TMPDIR, or unpack it."
        ) from None
