"""The text of `py-spy dump`, as a source of stacks."""

from collections.abc import Sequence
from pathlib import Path

from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.fanout import Progress
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.log_lines import Process
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.ranksets import select_ranks
from dbgext.protocol.replies import Answer, Replies
from dbgext.sources.base import replies_to
from dbgext.sources.logs import reports
from dbgext.sources.logs.blocks import Blocks

_NOTE = "py-spy shows no ranks: these are by the order of the pids, as torchrun starts them"


class SpySource:
    """It is false if no file holds such text."""

    is_live = False

    def __init__(self, name: str, paths: Sequence[Path]) -> None:
        self.name = name
        latest = {each.pid: each for path in sorted(paths) for each in _processes_in(path) if each.pid}
        self._processes = sorted(latest.values(), key=lambda each: each.pid or 0)

    def __bool__(self) -> bool:
        return bool(self._processes)

    def ask(
        self, query: Query[Reply], ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies[Reply]:
        if query.name != handlers.STACKS.name:
            raise DbgextError(f"{self.name} holds py-spy's stacks, which give only `stacks` and `diagnose`.")
        wanted = select_ranks(ranks, range(len(self._processes)), self.name)
        replies = Replies[LookReply](world_size=len(self._processes), selected=None if ranks is None else wanted)
        for rank in sorted(wanted):
            process = self._processes[rank]
            body: LookReply = {
                "status": {"state": "dumped"},
                "stacks": {"threads": process.threads, "source": "py-spy", "notes": [_NOTE]},
            }
            replies.answers.append(Answer(rank, "", process.pid, body))
        return replies_to(query, replies)


def _processes_in(path: Path) -> list[Process]:
    collector = reports.Collector()
    for block in Blocks(path, lambda _: None):
        if not collector.add(block.data):
            break
    return reports.processes_in(collector.lines())
