"""A verdict from logs, with no dbgext in the job."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dbgext.analysis.explain.judgement import Judgement
from dbgext.analysis.logs.runs import Signs
from dbgext.analysis.logs.verdict import judge
from dbgext.protocol.collector import without_collector
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.failures import Code, Failure, Failures
from dbgext.protocol.fanout import Progress
from dbgext.protocol.log_lines import Report
from dbgext.protocol.text import one_line
from dbgext.sidecar import ras, ras_text
from dbgext.sources.logs import reports
from dbgext.sources.logs.blocks import STANDARD_INPUT, Blocks
from dbgext.sources.logs.sieve import Sieve, decoded
from dbgext.tables.logs.events import Log
from dbgext.tables.logs.reader import CUES, LogReader

PROGRESS_NOUN = "MB of logs"
_MB = 1_000_000
_GLANCE_BYTES = 1 << 18
_END_BYTES = 1 << 13


class NotALogError(DbgextError):
    """No file has a sign of a distributed job."""


@dataclass
class LogVerdict:
    judgement: Judgement
    failures: Failures  # Files that could not be read, or not to their end.
    signs: Signs


def judge_logs(paths: Sequence[Path], progress: Progress | None = None) -> LogVerdict:
    """`paths` are the logs of one job, and `-` is standard input. `progress` is told in `PROGRESS_NOUN`."""
    try:
        return _judge(list(dict.fromkeys(paths)), progress)
    except KeyboardInterrupt:
        raise Interruption from None


@without_collector
def _judge(paths: list[Path], progress: Progress | None) -> LogVerdict:
    sizes = [_size_of(path) for path in paths]
    total, done = sum(sizes), 0

    def on_read(count: int) -> None:
        if progress:
            progress((done + count) // _MB, max(total, done + count) // _MB)

    sieve = Sieve(CUES, files=len(paths))
    logs: list[Log] = []
    found: list[Report] = []
    failures: Failures = {}
    for path, name, size in zip(paths, _names(paths), sizes, strict=True):
        blocks = Blocks(path, on_read)
        log, report = _read(blocks, path, name, sieve)
        logs.append(log)
        found += [report] if report else []
        if blocks.damage:
            failures[str(path)] = Failure(Code.UNREADABLE, f"reading it failed: {one_line(blocks.damage)}")
        on_read(size)
        done += size
    if not found and not any(log.is_distributed for log in logs):
        raise _nothing_to_judge(logs, failures)
    judgement, signs = judge(logs, found)
    return LogVerdict(judgement, failures, signs)


def _read(blocks: Blocks, path: Path, name: str, sieve: Sieve) -> tuple[Log, Report | None]:
    reader = LogReader(name, path.absolute().as_posix())
    sieve.begin_file()
    glance = min(sieve.end_bytes, _GLANCE_BYTES)
    collector = reports.Collector()
    for position, block in enumerate(blocks):
        collector.add(block.data)
        if not position:
            reader.begin_with(decoded(block.data[:_END_BYTES]))
            reader.glance_at(decoded(block.data[:glance]))
        sieve.sift(block, reader)
        if block.is_last:
            if position or len(block.data) > glance:
                reader.glance_at(decoded(block.data[-glance:]))
            reader.end_with(decoded(block.data[-_END_BYTES:]), sieve.line_feeds)
    reader.log.is_thinned = sieve.has_skipped
    with contextlib.suppress(OSError):
        reader.log.modified = path.stat().st_mtime
    return reader.log, _report(name, collector.lines())


def _report(name: str, lines: list[str]) -> Report | None:
    if processes := reports.processes_in(lines):
        return Report(name, lines, processes, [])
    # The sidecar's parsers raise for whatever is not an answer of NCCL's.
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        text = "\n".join(lines).strip()
        if text.startswith("{"):
            return Report(name, lines, [], ras.parse_json(text))
        if "\nCommunicators..." in text:
            return Report(name, lines, [], ras_text.parse(text))
    return None


def _size_of(path: Path) -> int:
    with contextlib.suppress(OSError):
        return 0 if path == STANDARD_INPUT else path.stat().st_size
    return 0


def _names(paths: Sequence[Path]) -> list[str]:
    """Short, and still distinct."""
    folders = [path.absolute().parent for path in paths if path != STANDARD_INPUT]
    common = os.path.commonpath(folders) if folders else ""
    return ["standard input" if path == STANDARD_INPUT else os.path.relpath(path, common) for path in paths]


def _nothing_to_judge(logs: list[Log], failures: Failures) -> DbgextError:
    if failures and not any(log.last_lines for log in logs):
        path, failure = next(iter(failures.items()))
        return DbgextError(f"Cannot read {one_line(str(path))}: {failure.text.partition(': ')[2]}. Check the file.")
    subject = f"{one_line(logs[0].name)} has no" if len(logs) == 1 else f"None of the {len(logs):,} files has a"
    return NotALogError(
        f"{subject} sign of a distributed job: no line from torch.distributed, a launcher, Slurm, NCCL or py-spy. "
        "Give the job's standard error, where those go."
    )
