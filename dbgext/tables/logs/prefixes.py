"""Who wrote a line, by the prefixes that torch, launchers and collectors of logs stack before it."""

import functools
import re
from collections.abc import Iterator

from dbgext.tables.logs.events import Who

_TIME = r"(?:\[?\d{4}-\d\d-\d\d[T\ ][\d:.,]{8,18}(?:Z|[+-]\d\d:?\d\d)?\]?\ (?:std(?:out|err)\ [FP]\ )?)?"
_PREFIXES = re.compile(
    rf"""{_TIME}
    (?: \[(?P<pod>pod/[^\]\s]{{1,200}}|[a-z\d]{{1,60}}(?:-[a-z\d]{{1,60}}){{1,12}}-\d{{1,4}})\][ ]
      | (?P<service>[a-z][\w.-]{{0,60}}[-_]\d{{1,4}})\ {{1,40}}\|\ )? {_TIME}
    (?: \ {{0,5}}(?P<task>\d{{1,6}}):(?:\ |$)
      | \[[^\],\s]{{1,80}},(?:mpirank:)?(?P<mpi>\d{{1,7}})(?:,[\w-]{{1,40}})?\]<std(?:out|err)>:
      | (?=[a-z.-]{{0,60}}\d)(?P<host>[a-z\d][a-z\d.-]{{1,80}}):(?:\ |$) )?
    (?: \((?:[^()]{{1,80}}\ )?pid=(?P<pid>\d{{1,9}})(?:,\ ip=(?P<ip>[\w.:]{{1,45}}))?\)\ ? )?
    (?: \[(?:rank(?=\d+\]:\[rank\d)|(?!rank\d)[a-zA-Z_]{{1,30}})(?P<local>\d{{1,4}})\]: )?
    (?: \[rank(?P<rank>\d{{1,7}})\]: )?
    """,
    re.VERBOSE,
)
_RANK_TAG = re.compile(r"\[rank(\d{1,7})\]:")
# What torch itself writes after a rank's tag: a space before a traceback's lines, or the head of a log record.
_AFTER_TORCHS_TAG = re.compile(r" |\[?[DIWEFCV][\d ]|\[\d{4}-")
_STAMP = re.compile(r"(?:\b[IWEF](\d\d?)(\d\d) |\b\d{4}-(\d\d)-(\d\d)[T_ ])(\d\d:\d\d:\d\d)")
_STAMP_WITHIN = 120


def messages_in(line: str, opening: str) -> Iterator[tuple[Who, str]]:
    """Several, where a rank has written into another's unfinished line."""
    who, end = _prefixes_of(line)
    if opening and not end:
        who = _prefixes_of(opening)[0]._replace(rank=None)
    if "[rank" not in (text := line[end:]):
        yield who, text
        return
    first, *tagged = _RANK_TAG.split(text)
    yield who, first
    for rank, rest in zip(tagged[::2], tagged[1::2], strict=True):
        yield who._replace(rank=int(rank)), rest


def author(who: Who, message: str) -> Who:
    """Under `--role rank --tee`, torchrun's tag of the local rank looks just like torch's tag of the global one."""
    if who.rank is None or who.local is not None or _AFTER_TORCHS_TAG.match(message):
        return who
    return who._replace(rank=None, local=who.rank)


def time_in(line: str) -> str:
    if not (stamp := _STAMP.search(line, 0, _STAMP_WITHIN)):
        return ""
    month, day = stamp[1] or stamp[3], stamp[2] or stamp[4]
    return f"{month:0>2}-{day} {stamp[5]}"


def _prefixes_of(line: str) -> tuple[Who, int]:
    found = _PREFIXES.match(line)
    assert found  # Every part is optional.
    return _who(*found.groups()), found.end()


@functools.lru_cache(maxsize=1024)
def _who(*parts: str | None) -> Who:
    pod, service, task, mpi, host, pid, address, local, rank = parts
    origin = pod or service or host or address or ""
    return Who(number(rank), number(local), number(task or mpi), number(pid), origin)


def number(digits: str | None) -> int | None:
    return int(digits) if digits else None
