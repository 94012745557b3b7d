"""What a target's logs say, as one account."""

import contextlib
import time
import weakref
from datetime import datetime
from pathlib import Path

from dbgext.analysis.accounts.account import Account
from dbgext.analysis.accounts.runs import LONGEST_JOB_S
from dbgext.gathering.logs import PROGRESS_NOUN, LogVerdict, judge_logs
from dbgext.protocol.failures import Failure, Failures
from dbgext.sources.files import FileSource
from dbgext.sources.inventory import STDIN
from dbgext.views.progress_bar import showing_progress

_NEARLY_HALF_A_YEAR_S = 180 * 24 * 3600.0  # The rest allows for the zone.
_of_streams: weakref.WeakKeyDictionary[FileSource, LogVerdict] = weakref.WeakKeyDictionary()  # They are read once.


def read_logs(source: FileSource, near: float | None) -> tuple[Account, Failures]:
    """`near` is when the job ran by its other files."""
    with showing_progress(PROGRESS_NOUN, hint="") as progress:
        verdict = _of_streams.get(source) or judge_logs(source.logs, progress)
    if source.files.is_stream:
        _of_streams[source] = verdict
    signs, shown = verdict.signs, source.files.shown
    written = _last_written(source.logs)
    began, ended = (_moment(stamp, near, written) for stamp in (signs.first_time, signs.last_time))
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


def _moment(stamp: str | None, near: float | None, written: float) -> float | None:
    """Of `MM-DD HH:MM:SS` in this host's zone. Its year is that of the other files, or the last that it can be."""
    if near and (fitting := _nearest(stamp, near)) and abs(fitting - near) < LONGEST_JOB_S:
        return fitting
    return _nearest(stamp, written - _NEARLY_HALF_A_YEAR_S)


def _nearest(stamp: str | None, near: float) -> float | None:
    moments = []
    for years in (-1, 0, 1):
        with contextlib.suppress(ValueError, OverflowError, OSError):
            year = datetime.fromtimestamp(near).year + years
            moments.append(datetime.fromisoformat(f"{year}-{stamp}").timestamp())
    return min(moments, key=lambda moment: abs(moment - near), default=None)


def _last_written(paths: list[Path]) -> float:
    with contextlib.suppress(OSError):
        return max(path.stat().st_mtime for path in paths)
    return time.time()
