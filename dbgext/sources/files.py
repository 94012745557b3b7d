"""Whatever a job left: logs, dumps, traces and snapshots. Each question goes to the files that answer it best."""

import contextlib
from functools import cached_property
from pathlib import Path

from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError, SeveralRunsError
from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.fanout import Progress
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.replies import Replies
from dbgext.protocol.text import one_line
from dbgext.sources.base import Source
from dbgext.sources.dumps import DumpSource, last_issue_time
from dbgext.sources.file_kinds import Kind
from dbgext.sources.inventory import STDIN, Inventory
from dbgext.sources.logs.spy_source import SpySource
from dbgext.sources.snapshot import SnapshotSource
from dbgext.sources.snapshot_file import MANIFEST

_MOST_NAMED = 4


def snapshot_in(source: Source) -> SnapshotSource | None:
    """The snapshot that gives a source's answers, if one does."""
    if isinstance(source, FileSource):
        return source.snapshot if source.is_snapshot_latest else None
    return source if isinstance(source, SnapshotSource) else None


class FileSource:
    def __init__(self, target: str) -> None:
        self.name = target
        self.files = files = Inventory(target)
        self.notes, self.failures = list(files.notes), dict(files.failures)
        self.dumps = DumpSource(files) if files[Kind.DUMP] or files[Kind.TRACE] or files[Kind.STACKS] else None
        # Beside dumps, the debug server's stacks are part of the look at those.
        self.logs = files[Kind.LOG] + ([] if files[Kind.DUMP] else files[Kind.STACKS])
        try:
            self.snapshot = self._newest_snapshot()
            if not (self.snapshot or self.dumps or self.logs):
                raise self._nothing_to_read()
        except BaseException:
            files.close()
            raise

    @property
    def contents(self) -> str:
        """Like `dumps and logs`."""
        kinds = {"dumps": Kind.DUMP, "traces": Kind.TRACE, "stacks": Kind.STACKS, "logs": Kind.LOG}
        *first, last = ["snapshot"] * bool(self.snapshot) + [word for word, kind in kinds.items() if self.files[kind]]
        return f"{', '.join(first)} and {last}" if first else last

    @cached_property
    def is_live(self) -> bool:
        return bool(self.snapshot and self.snapshot.is_live and self.is_snapshot_latest)

    @cached_property
    def is_snapshot_latest(self) -> bool:
        """A snapshot holds more than dumps do, so they come first only if the job had gone on by then."""
        if self.snapshot and self.dumps:
            with contextlib.suppress(DbgextError):
                return last_issue_time(self.dumps.ask(handlers.STATUS({"last": 1}), None, 0)) <= self.snapshot.time
        return bool(self.snapshot)

    def ask(
        self, query: Query[Reply], ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies[Reply]:
        best = self._best_for(query)
        replies = best.ask(query, ranks, timeout, progress)
        replies.failures |= self.failures
        if best is self.snapshot and not self.is_snapshot_latest:
            replies.failures[best.name] = Failure(Code.NO_RECORD, f"This is from {best.name}, and the dumps are later.")
        return replies

    def _best_for(self, query: Query[Reply]) -> Source:
        if self.dumps and query.name == handlers.PROFILE.name and self.files[Kind.TRACE]:
            return self.dumps
        dumps_have_it = handlers.look_params(query) is not None and query.name != handlers.STACKS.name
        if self.snapshot and (not dumps_have_it or self.is_snapshot_latest):
            return self.snapshot
        # A pipe is kept for `diagnose`, since it can be read only once.
        may_spy = query.name == handlers.STACKS.name and not self.files[Kind.STACKS] and not self.files.is_stream
        if may_spy and (of_py_spy := SpySource(self.name, self.logs)):
            return of_py_spy
        if self.dumps:
            return self.dumps
        name = "Standard input" if self.name == STDIN else self.name
        raise DbgextError(
            f"{name} is read as a log, which gives only `diagnose`. "
            "The other verbs need a live job, a snapshot, recorder dumps or traces."
        )

    def _newest_snapshot(self) -> SnapshotSource | None:
        """The watcher saves one at each hang."""
        has_dumps = bool(self.files[Kind.DUMP])
        newest: dict[str, SnapshotSource] = {}
        count = 0
        for snapshot in filter(None, map(self._open_snapshot, self.files[Kind.SNAPSHOT])):
            if snapshot.is_live or not has_dumps:  # One that was saved from dumps adds nothing to them.
                count, job = count + 1, snapshot.file.manifest.job
                newest[job] = max(snapshot, newest.get(job, snapshot), key=lambda each: each.time)
        by_age = sorted(newest.values(), key=lambda each: -each.time)
        if len(by_age) > 1:
            named = [f"{each.name} ({one_line(each.file.manifest.job, 80)})" for each in by_age[:_MOST_NAMED]]
            said = f"{self.name} holds snapshots of {len(by_age)} jobs. Name one, such as {' or '.join(named)}."
            if not has_dumps:
                raise SeveralRunsError(said)
            self.notes.append(f"No snapshot is read: {said}")
            return None
        if count > 1:
            self.notes.append(f"Of {count} snapshots, only the newest is read: {by_age[0].name}. For another, name it.")
        return by_age[0] if by_age else None

    def _open_snapshot(self, path: Path) -> SnapshotSource | None:
        name = self.files.shown(path.parent if path.name == MANIFEST else path)
        try:
            return SnapshotSource(str(path), name)
        except DbgextError as error:
            self.failures[name] = Failure(Code.UNREADABLE, str(error))
            return None

    def _nothing_to_read(self) -> DbgextError:
        if self.failures:
            return DbgextError(next(iter(self.failures.values())).text)
        return DbgextError(
            f"There are no files of a job in {self.name}: no log, recorder dump, profiler trace or snapshot. "
            "If a log is among them, name it alone."
        )
