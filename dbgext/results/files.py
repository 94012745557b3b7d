"""Which format a file's name asks for, and writing it whole."""

import errno
import os
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import TypeAlias

from dbgext.protocol.errors import DbgextError

FileName: TypeAlias = str | os.PathLike[str]


class Format(Enum):
    HTML = auto()
    MARKDOWN = auto()
    TEXT = auto()
    JSON = auto()  # As --json prints.
    CSV = auto()  # Of .df.
    TRACE = auto()
    GZIPPED_TRACE = auto()
    SNAPSHOT = auto()


OF_ANY_RESULT = {
    ".json": Format.JSON,
    ".csv": Format.CSV,
    ".txt": Format.TEXT,
    ".html": Format.HTML,
    ".md": Format.MARKDOWN,
}
_SPELLINGS = {".htm": ".html", ".markdown": ".md"}
_PICTURES = ".png .jpg .jpeg .gif .svg .webp .bmp .tif .tiff .eps .ps .pdf"
_DOCUMENTS = ".doc .docx .odt .rtf .ppt .pptx .tex .rst .xhtml .ipynb .py"
_DATA = ".tsv .xls .xlsx .ods .parquet .feather .arrow .jsonl .ndjson .yaml .yml .toml .xml .sqlite .db"
_BINARY = ".pkl .pickle .pt .npy .npz .h5 .hdf5 .pb .pftrace .perfetto-trace"
_ARCHIVES = ".zip .tar .tgz .gz .bz2 .xz .zst .7z .rar"
# Not the mimetypes module, whose answers differ from host to host.
_KNOWN = {*OF_ANY_RESULT, *f"{_PICTURES} {_DOCUMENTS} {_DATA} {_BINARY} {_ARCHIVES}".split()}


@dataclass(frozen=True)
class Formats:
    """What one kind of result can be written as."""

    noun: str
    by_extension: Mapping[str, Format]
    otherwise: Format | None  # For a name whose extension says nothing.

    def choose(self, path: FileName) -> Format:
        """It also checks the folder, so that a verb can refuse before it asks the job."""
        extension = _known_extension(Path(path))
        chosen = self.by_extension.get(extension) if extension else self.otherwise
        if chosen is None:
            raise DbgextError(self._refusal(path, extension))
        _check_writable(Path(path).expanduser())
        return chosen

    def _refusal(self, path: FileName, extension: str) -> str:
        *others, last = self.by_extension
        offered = f"{', '.join(others)} or {last}" if others else last
        if extension:
            return f"Cannot write a {self.noun} as {extension}. End the name in {offered}."
        return f"Cannot tell the kind of {self.noun} from {os.fspath(path)!r}. End its name in {offered}."


def _known_extension(path: Path) -> str:
    """In lower case, and with what a .gz holds: `.json.gz`."""
    extension = _SPELLINGS.get(path.suffix.lower(), path.suffix.lower())
    if extension == ".gz":
        return _known_extension(Path(path.stem)) + extension
    return extension if extension in _KNOWN else ""


def _check_writable(target: Path) -> None:
    if os.path.isdir(target):
        raise _cannot_write(target, os.strerror(errno.EISDIR))
    if not os.path.isdir(target.parent):
        raise _cannot_write(target, os.strerror(errno.ENOENT))
    if not os.access(target if _is_special(target) else target.parent, os.W_OK):
        raise _cannot_write(target, os.strerror(errno.EACCES))


def _is_special(target: Path) -> bool:
    """Such as /dev/stdout, which cannot be replaced."""
    return os.path.exists(target) and not os.path.isfile(target)


def _cannot_write(target: Path, reason: str | None) -> DbgextError:
    return DbgextError(f"Cannot write {target}: {reason}. Choose a file in a folder that you can write.")


def write_file(path: FileName, content: bytes) -> Path:
    """All of it or nothing: a failure leaves an earlier file as it was."""
    target = Path(path).expanduser()
    draft = target.parent / f".{target.name}.{os.urandom(4).hex()}"
    try:
        if _is_special(target):
            target.write_bytes(content)
        else:
            draft.write_bytes(content)
            draft.replace(target)
    except OSError as error:
        raise _cannot_write(target, error.strerror) from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()
    return target
