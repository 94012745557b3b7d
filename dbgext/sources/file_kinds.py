"""What a file is, by its first bytes. Its name only spares the look, and tells a log from text that quotes one."""

import contextlib
import gzip
import os
import re
import zlib
from enum import Enum, auto
from pathlib import Path

from dbgext.protocol.errors import DbgextError
from dbgext.sources import archives, periodic_stacks
from dbgext.sources.dump_files import as_text
from dbgext.sources.snapshot_file import FORMAT, MANIFEST, REPLIES
from dbgext.sources.trace_files import is_trace


class Kind(Enum):
    ARCHIVE = auto()
    SNAPSHOT = auto()  # As it was saved, or the manifest of one that was unzipped.
    REPACKED = auto()  # A zip that holds a snapshot in a folder, or among other files.
    DUMP = auto()
    TRACE = auto()
    STACKS = auto()
    LOG = auto()
    UNKNOWN = auto()  # A damaged dump or trace, if it is named like the sound ones.
    EMPTY = auto()  # Or unreadable.
    STRAY = auto()


_HEAD_BYTES = 8 << 10
_SAMPLE_BYTES = 64 << 10
_FIRST_NAME_IN_ZIP = 30
_COPY_SUFFIXES = r"(\.(gz|bak|orig|old)|~)*$"
_STRAY_NAME = re.compile(
    r"^(readme|license|licence|notice|changelog|contributing|notes|todo|makefile|dockerfile|requirements|truth)"
    r"([._-].*)?(?<!\.log)(?<!\.out)(?<!\.err)$|^events\.out\.tfevents"
    r"|\.(py[cix]?|ipynb|sh|bash|sbatch|slurm|c|cc|cpp|cu|h|hpp|rs|go|js|ts|css|diff|patch|md|rst|tex|pdf|html?|xml"
    r"|ya?ml|toml|ini|cfg|conf|lock|[ct]sv|png|jpe?g|gif|svg|mp[34]|wav|db|sqlite|so|whl"
    rf"|pth|ckpt|safetensors|distcp|np[yz]|h5|onnx|parquet|arrow|wandb){_COPY_SUFFIXES}",
    re.IGNORECASE,
)
_LOG_NAME = re.compile(rf"(\.(log|out|err|[oe]\d+)|std(out|err)|dmesg(\.txt)?)(\.\d+)?{_COPY_SUFFIXES}", re.IGNORECASE)
_JSON_NAME = re.compile(rf"\.jsonl?{_COPY_SUFFIXES}", re.IGNORECASE)
_ARCHIVE_NAME = re.compile(r"\.(zip|dbgext|tar|tar\.gz|tgz)$", re.IGNORECASE)

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_KEYS_OF_TRACES = re.compile('"(traceEvents|distributedInfo)"')
_KEYS_OF_DUMPS = re.compile(
    "pg_config|pg_status|dump_error|comm_lib_version|nccl_comm_state|collective_seq_id|profiling_name|time_created_ns"
)
_SIGNS_OF_A_LOG = re.compile(
    r"\[rank\d+\]|\[default\d+\]|NCCL|c10d|gloo/|torch[./]distributed|Traceback \(most recent call|slurmstepd|srun: "
    r"|mpirun |NVRM: Xid|Killed process \d|Python v3\.|Job summary|=== Rank \d|\(most recent call first\)"
)
# NCCL's RAS, and torchrun's error.json.
_JSON_OF_TOOLS = re.compile(r'\s*\{.*"(communicators|py_callstack)"\s*:', re.DOTALL)
_CODE_OR_PROSE = re.compile(r"\A#!|^```|^import \w+$|^from [\w.]+ import \w|^#include ", re.MULTILINE)
_OUR_OWN_OUTPUT = re.compile(
    r"(dbgext )?(\[[\d:]+\] )?(HUNG|SLOW|HEALTHY|UNKNOWN|PAUSED|ENDED|FAILED|FINISHED|DIVERGED)\b|dbgext report"
)


def is_stray_name(name: str) -> bool:
    return bool(_STRAY_NAME.search(name))


def kind_of_named(path: Path) -> Kind:
    """Of the one file that the user has named. Whatever it is not, it is a log."""
    head = _head(path, _HEAD_BYTES)
    is_text = bool(head) and b"\0" not in head
    if archives.begins_one(head) or (_ARCHIVE_NAME.search(path.name) and not is_text):
        return Kind.SNAPSHOT if _archive_kind(path, head) == Kind.SNAPSHOT else Kind.ARCHIVE
    if _PICKLE.match(head):
        return Kind.DUMP
    return _record_kind(path, head) or Kind.LOG


def kind_of_found(path: Path) -> Kind:
    """Of one file among many. It is a log only if something says so."""
    if is_stray_name(path.name):
        return Kind.STRAY
    head = _head(path, _HEAD_BYTES)
    if archives.begins_one(head):
        return _archive_kind(path, head)
    if kind := _record_kind(path, head):
        return kind
    if _is_log(path, head):
        return Kind.LOG
    return Kind.UNKNOWN if head else Kind.EMPTY


def _archive_kind(path: Path, head: bytes) -> Kind:
    names = _names_in_zip(path, head)
    if {"".join(name.partition("/")[:2]) for name in names} == {MANIFEST, REPLIES}:
        return Kind.SNAPSHOT
    if any(name.endswith(MANIFEST) for name in names) and any(REPLIES in name for name in names):
        return Kind.REPACKED
    return Kind.ARCHIVE if _ARCHIVE_NAME.search(path.name) else Kind.STRAY  # torch.save writes a zip.


def _names_in_zip(path: Path, head: bytes) -> list[str]:
    """A snapshot that is cut short has lost its directory, but still starts with its manifest."""
    try:
        return archives.names_in_zip(path) if head.startswith(b"PK") else []
    except DbgextError:
        return [MANIFEST, REPLIES] if head.startswith(MANIFEST.encode(), _FIRST_NAME_IN_ZIP) else []


def _record_kind(path: Path, head: bytes) -> Kind | None:
    if periodic_stacks.is_stack_file(path):
        return Kind.STACKS
    text = as_text(head).lstrip()
    is_json = re.match(r'\{\s*"', text) and path.suffix != ".jsonl"
    if is_json and path.name == MANIFEST and f'"{FORMAT}"' in text:
        return Kind.SNAPSHOT
    if is_json and _KEYS_OF_TRACES.search(text):  # They have a `pg_config` too.
        return Kind.TRACE
    if (is_json or _PICKLE.match(head)) and _KEYS_OF_DUMPS.search(text):
        return Kind.DUMP
    return Kind.TRACE if is_json and is_trace(path) else None


def _is_log(path: Path, head: bytes) -> bool:
    text = as_text(head)
    if _LOG_NAME.search(path.name) or _JSON_OF_TOOLS.match(text):
        return True
    if _JSON_NAME.search(path.name):
        return False
    if _PICKLE.match(head) or "\0" in text or _CODE_OR_PROSE.search(text) or _OUR_OWN_OUTPUT.match(text):
        return False
    # Only its ends, since a data set is text too.
    return bool(_SIGNS_OF_A_LOG.search(as_text(_head(path, _SAMPLE_BYTES) + _tail(path))))


def _head(path: Path, size: int) -> bytes:
    """Unpacked, if it is gzipped. Whoever reads all of a damaged or forbidden file says what is wrong with it."""
    head = b""
    with contextlib.suppress(OSError, EOFError, zlib.error), path.open("rb") as file:
        if not file.peek(2).startswith(archives.GZIP):
            return file.read(size)
        unpacked = gzip.GzipFile(fileobj=file)
        while len(head) < size and (piece := unpacked.read1(size - len(head))):
            head += piece
    return head


def _tail(path: Path) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _SAMPLE_BYTES, 0))
        return file.read(_SAMPLE_BYTES)
    return b""
