"""A folder or glob of FlightRecorder dumps, profiler traces, or the stacks that torch's debug server leaves."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from dbgext.protocol import handlers
from dbgext.protocol.collector import without_collector
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.failures import INTERRUPTED, Code, Failure
from dbgext.protocol.fanout import Progress
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.messages.communication import Recorded
from dbgext.protocol.messages.looks import LookParams, LookReply
from dbgext.protocol.ranksets import select_ranks
from dbgext.protocol.replies import Answer, Replies
from dbgext.sources import periodic_stacks
from dbgext.sources.base import replies_to
from dbgext.sources.dump_files import rank_of
from dbgext.sources.dump_pool import read_dumps
from dbgext.sources.trace_files import is_trace, list_traces

_MAX_FILES = 1_000_000
_MOST_OPENED = 16  # To tell what kinds of file there are.
_STRAY = re.compile(r"\.(log|txt|out|err|md|py|sh|ya?ml|csv|html|png|ini|db)$", re.IGNORECASE)


class DumpSource:
    is_live = False

    def __init__(self, target: str) -> None:
        self.name = target
        roots = [target] if os.path.exists(target) else sorted(glob.glob(target, recursive=True))
        self._paths = list(dict.fromkeys(path.absolute() for root in roots for path in _files_in(Path(root))))
        self._stack_paths = list(filter(periodic_stacks.is_stack_file, self._paths))
        self._paths = [path for path in self._paths if not _STRAY.search(path.name)]
        if not self._paths and not self._stack_paths:
            raise DbgextError(f"There are no files in {target}. Give a folder of recorder dumps or profiler traces.")

    @cached_property
    def contents(self) -> str:
        """`dumps`, `traces`, both, or `stacks`, by one file of each pattern of names."""
        if not self._paths:
            return "stacks"
        patterns = {re.sub(r"\d+", "", path.name): path for path in self._paths}
        opened = list(patterns.values())[:_MOST_OPENED]
        others = [path for path in opened if not is_trace(path)]
        if len(others) == len(opened):
            return "dumps"
        may_have_dumps = len(opened) < len(patterns) and bool(others)
        may_have_dumps |= any(rank_of(path) is not None for path in others)
        return "dumps and traces" if may_have_dumps else "traces"

    @property
    def has_only_traces(self) -> bool:
        return self.contents == "traces"

    def ask(
        self, query: Query[Reply], ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies[Reply]:
        if query.name == handlers.PROFILE.name:
            return replies_to(query, list_traces(self._paths, ranks, self.name))
        params = handlers.look_params(query)
        if params is not None and query.name == handlers.STACKS.name and self._stack_paths:
            return replies_to(query, self._stacks(params, ranks))
        if self.has_only_traces:
            raise DbgextError(f"{self.name} holds profiler traces, which give only `profile` and `diagnose`.")
        if params is None or query.name == handlers.STACKS.name:
            raise DbgextError(
                "That needs a live job. Dumps give `ranks`, `collectives`, `heatmap` and `diagnose`, traces `profile`."
            )
        replies = self._read_all(params, progress)
        if replies.interrupted and replies.is_empty:
            raise Interruption
        if not replies.answers:
            damaged = next((f" {why}." for why in replies.failures.values()), "")
            raise DbgextError(
                f"No recorder dump can be read in {self.name}.{damaged} Dumps have names like nccl_trace_rank_0."
                " Profiler traces are for `profile`, and the debug server's stacks_*.txt for `stacks`."
            )
        if query.name == handlers.LOOK.name:
            self._add_stacks(replies)
        replies.world_size = max(answer.rank for answer in replies.answers) + 1
        while replies.world_size in replies.failures:
            replies.world_size += 1
        if ranks is not None:
            wanted = replies.selected = select_ranks(ranks, range(replies.world_size), self.name)
            replies.answers = [answer for answer in replies.answers if answer.rank in wanted]
            replies.failures = {rank: why for rank, why in replies.failures.items() if rank in wanted}
            replies.unheard = sum(answer.body["status"]["state"] == "not_asked" for answer in replies.answers)
        return replies_to(query, replies)

    def _stacks(self, params: LookParams, ranks: list[int] | None) -> Replies[LookReply]:
        if params.get("native") or params.get("children") or params.get("locals"):
            raise DbgextError("That needs a live job. The debug server's files hold only the ranks' Python frames.")
        if not (file := periodic_stacks.read_newest(self._stack_paths)):
            raise DbgextError(f"None of the files stacks_*.txt in {self.name} holds a rank's stacks.")
        world_size = max([*file.stacks, *file.failures]) + 1
        wanted = select_ranks(ranks, range(world_size), self.name)
        replies: Replies[LookReply] = Replies(world_size=world_size, selected=None if ranks is None else wanted)
        for rank in sorted(wanted & file.stacks.keys()):
            body: LookReply = {"status": {"state": "dumped"}, "stacks": file.stacks[rank]}
            replies.answers.append(Answer(rank, "", None, body))
        replies.failures |= {rank: why for rank, why in file.failures.items() if rank in wanted}
        return replies

    def _add_stacks(self, replies: Replies[LookReply]) -> None:
        """Only where the rank has issued nothing since they were taken: it no longer stands where an older one says."""
        if not (file := periodic_stacks.read_newest(self._stack_paths)):
            return
        for answer in replies.answers:
            communication = answer.body.get("communication")
            if not communication or answer.rank not in file.stacks:
                continue
            issued_ns = [created for recorded in communication["recorders"] for created in recorded["created_ns"]]
            if max(issued_ns, default=0) / 1e9 < file.time:
                answer.body["stacks"] = file.stacks[answer.rank]

    @without_collector
    def _read_all(self, params: LookParams, progress: Progress | None) -> Replies[LookReply]:
        replies: Replies[LookReply] = Replies()
        read: dict[int, Path] = {}
        unread: dict[Path, Failure] = {}
        dumps: dict[Path, Recorded | Failure] = {}
        try:
            with contextlib.closing(read_dumps(self._paths, params.get("last"), bool(params.get("raw")))) as reading:
                for path, dump in reading:
                    dumps[path] = dump
                    if progress:
                        progress(len(dumps), len(self._paths))
        except KeyboardInterrupt:
            replies.interrupted, replies.failures[self.name] = True, INTERRUPTED
        for path in self._paths:
            rank, dump = rank_of(path), dumps.get(path, INTERRUPTED)
            if dump == INTERRUPTED and rank is not None:
                replies.answers.append(Answer(rank, "", None, {"status": {"state": "not_asked"}}))
                replies.unheard += 1
            elif isinstance(dump, Failure):
                unread[path] = dump
            elif rank is None:
                unread[path] = Failure(
                    Code.UNREADABLE, "its name holds no rank. Rename it to end in its rank, like rank_3"
                )
            elif rank in read:
                raise DbgextError(
                    f"There are two dumps for rank {rank}: {read[rank]} and {path}. "
                    "Move one away, or give a folder or glob that holds one run."
                )
            else:
                read[rank] = path
                body: LookReply = {
                    "communication": {"recorders": [dump]},
                    "status": {"state": "dumped", "path": str(path)},
                }
                replies.answers.append(Answer(rank, "", None, body))
        # Only a file that is named like the dumps speaks for a rank.
        prefixes = {_prefix(path) for path in read.values()}
        for path, why in unread.items():
            rank = rank_of(path) if _prefix(path) in prefixes else None
            replies.failures[str(path) if rank is None or rank in read else rank] = Failure(
                why.code, f"{path.name}: {why}"
            )
        return replies


def _prefix(path: Path) -> str:
    return path.name.partition(".")[0].rstrip("0123456789")


def _files_in(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    count = 0
    for folder, subfolders, names in os.walk(root):
        # Jupyter and macOS leave copies and stubs under such names.
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        if (count := count + len(names)) > _MAX_FILES:
            raise DbgextError(f"{root} holds over {_MAX_FILES:,} files. Give the folder of the dumps or traces itself.")
        yield from filter(Path.is_file, (Path(folder, name) for name in sorted(names) if not name.startswith(".")))
