"""What a target's logs say, as one account."""

import contextlib
import time
import weakref
from datetime import datetime
from pathlib import Path

from dbgext.analysis.accounts.account import Account
from dbgext.gathering.logs import PROGRESS_NOUN, LogVerdict, judge_logs
from dbgext.protocol.failures import Failure, Failures
from dbgext.sources.files import FileSource
from dbgext.sources.inventory import STDIN
from dbgext.views.progress_bar import showing_progress

_of_streams: weakref.WeakKeyDictionary[FileSource, LogVerdict] = weakref.WeakKeyDictionary()  # They are read once.


def read_logs(source: FileSource, near: float | None) -> tuple[Account, Failures]:
    """`near` is when the job ran by its other files, which gives a log's times their year."""
    with showing_progress(PROGRESS_NOUN, hint="") as progress:
        verdict = _of_streams.get(source) or judge_logs(source.logs, progress)
    if source.files.is_stream:
        _of_streams[source] = verdict
    signs, shown = verdict.signs, source.files.shown
    began, ended = (_moment(stamp, near or time.time()) for stamp in (signs.first_time, signs.last_time))
    account = Account(
        "log",
        verdict.judgement,
        files=_names(source),
        fewest_ranks=signs.world_size or 0,
        span=(min(began, ended), max(began, ended)) if began and ended else None,
    )
    failures = verdict.failures.items()
    return account, {shown(path): Failure(why.code, f"{Path(str(path)).name}: {why}") for path, why in failures}


def _names(source: FileSource) -> tuple[str, ...]:
    if source.name == STDIN:
        return ("standard input",)
    is_named = source.logs == [Path(source.name).absolute()]
    return (source.name,) if is_named else tuple(map(source.files.shown, source.logs))


def _moment(stamp: str | None, near: float) -> float | None:
    """Of `MM-DD HH:MM:SS`, taken to be in this host's zone, and in the year that brings it nearest."""
    moments = []
    for years in (-1, 0, 1):
        with contextlib.suppress(ValueError, OverflowError, OSError):
            year = datetime.fromtimestamp(near).year + years
            moments.append(datetime.fromisoformat(f"{year}-{stamp}").timestamp())
    return min(moments, key=lambda moment: abs(moment - near), default=None)
