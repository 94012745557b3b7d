"""A folder or glob of FlightRecorder dumps, profiler traces, or the stacks that torch's debug server leaves."""

import contextlib
from pathlib import Path

from dbgext.protocol import handlers
from dbgext.protocol.collector import without_collector
from dbgext.protocol.errors import DbgextError, Interruption, SeveralRunsError
from dbgext.protocol.failures import INTERRUPTED, Code, Failure
from dbgext.protocol.fanout import Progress
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.messages.communication import Recorded
from dbgext.protocol.messages.looks import LookParams, LookReply
from dbgext.protocol.ranksets import select_ranks
from dbgext.protocol.replies import Answer, Replies
from dbgext.sources import periodic_stacks
from dbgext.sources.base import replies_to
from dbgext.sources.dump_names import pattern_of, ranks_of
from dbgext.sources.dump_pool import read_dumps
from dbgext.sources.file_kinds import Kind
from dbgext.sources.inventory import Inventory
from dbgext.sources.trace_files import list_traces


class DumpSource:
    is_live = False

    def __init__(self, target: str | Inventory) -> None:
        self._files = files = Inventory(target) if isinstance(target, str) else target
        self.name = files.target
        self._paths, self._trace_paths, self._stack_paths = files[Kind.DUMP], files[Kind.TRACE], files[Kind.STACKS]

    def ask(
        self, query: Query[Reply], ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies[Reply]:
        if query.name == handlers.PROFILE.name:
            traces = list_traces(self._trace_paths, ranks, self.name)
            traces.failures = {self._files.shown(path): why for path, why in traces.failures.items()}
            return replies_to(query, traces)
        params = handlers.look_params(query)
        if params is not None and query.name == handlers.STACKS.name and self._stack_paths:
            return replies_to(query, self._stacks(params, ranks))
        if self._trace_paths and not self._paths:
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
                + " The debug server's stacks_*.txt are for `stacks`." * bool(self._stack_paths)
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
            if answer.body.get("communication") and answer.rank in file.stacks and _last_issued(answer) < file.time:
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
        ranks, shown = ranks_of(self._paths), self._files.shown
        for path in self._paths:
            rank, dump = ranks[path], dumps.get(path, INTERRUPTED)
            if dump == INTERRUPTED and isinstance(rank, int):
                replies.answers.append(Answer(rank, "", None, {"status": {"state": "not_asked"}}))
                replies.unheard += 1
            elif isinstance(dump, Failure):
                unread[path] = dump
            elif isinstance(rank, str):
                unread[path] = Failure(Code.UNREADABLE, rank)
            elif rank in read:
                raise SeveralRunsError(
                    f"There are two dumps for rank {rank}: {shown(read[rank])} and {shown(path)}. "
                    "Move one away, or give a folder or glob that holds one run."
                )
            else:
                read[rank] = path
                body: LookReply = {
                    "communication": {"recorders": [dump]},
                    "status": {"state": "dumped", "path": shown(path)},
                }
                replies.answers.append(Answer(rank, "", None, body))
        # Only a file that is named like the dumps speaks for a rank.
        patterns = set(map(pattern_of, read.values()))
        for path, why in unread.items():
            rank = ranks[path]
            speaks = isinstance(rank, int) and rank not in read and pattern_of(path) in patterns
            replies.failures[rank if speaks else shown(path)] = Failure(why.code, f"{path.name}: {why}")
        return replies


def last_issue_time(replies: Replies[LookReply]) -> float:
    """When any rank last issued an operation, in seconds since 1970, or 0."""
    return max(map(_last_issued, replies.answers), default=0.0)


def _last_issued(answer: Answer[LookReply]) -> float:
    communication = answer.body.get("communication")
    recorders = communication["recorders"] if communication else []
    return max((created for recorded in recorders for created in recorded["created_ns"]), default=0) / 1e9
