"""A saved snapshot, which answers as the job did."""

from dataclasses import replace

from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import Code, Failure, Failures
from dbgext.protocol.fanout import Progress
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.messages.looks import LookParams, LookReply
from dbgext.protocol.messages.network import StoreReply
from dbgext.protocol.ranksets import name_ranks, select_ranks, unpack_members
from dbgext.protocol.replies import Answer, Replies
from dbgext.protocol.text import one_line
from dbgext.sources.base import replies_to
from dbgext.sources.snapshot_file import SnapshotFile

NEEDS_LIVE_JOB = (
    "That needs a live job. A snapshot gives `ranks`, `stacks`, `collectives`, `heatmap`, `diagnose`, `env`, `store`, "
    "`counters`, `history` and `net`."
)
_MAY_BE_MISSING = {
    handlers.PROBES.variant: "This snapshot holds no probes of the network.",
    handlers.HISTORY.name: "This snapshot holds no history. One that this dbgext saves of a live job does.",
}
_NOT_SAVED = Failure(Code.NO_RECORD, "the snapshot does not hold this for it")
_CHILDREN = handlers.STACKS({"children": True})


def part_name(query: Query[Reply]) -> str:
    """Under which name the replies to a query are kept."""
    look = handlers.look_params(query) or {}
    options = {"children": look.get("children"), "locals": look.get("locals"), "raw": look.get("raw")}
    return next(filter(options.get, options), query.variant or query.name)


class SnapshotSource:
    def __init__(self, path: str, name: str | None = None) -> None:
        self.name = name or path
        self.file = SnapshotFile(path, self.name)
        self.is_live = self.file.manifest.is_live  # Its looks are judged as they were then.
        self.time = max((part.time for part in self.file.manifest.parts.values()), default=0.0)

    def ask(
        self, query: Query[Reply], ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies[Reply]:
        if (of_store := handlers.STORE.params_in(query)) is not None:  # Whichever rank read it, and every key.
            return replies_to(query, _filtered_store(self._read(handlers.STORE({})), of_store.get("filter", "")))
        of_stacks = handlers.STACKS.params_in(query)
        replies = self._read(query) if of_stacks is None else replies_to(query, self._stacks(of_stacks))
        if ranks is not None:
            return self._narrowed(replies, ranks, query)
        if query.name != handlers.NETWORK.name and replies.selected is not None:
            only = f"The snapshot holds this only for {name_ranks(replies.selected)}."
            replies.failures["snapshot"] = Failure(Code.NO_RECORD, only)
        return replies

    def _read(self, query: Query[Reply]) -> Replies[Reply]:
        if not (part := self.file.manifest.parts.get(name := part_name(query))):
            raise DbgextError(_MAY_BE_MISSING.get(name, NEEDS_LIVE_JOB))
        if part.error:
            raise DbgextError(f"The snapshot lacks that. When it was saved: {one_line(part.error, 400)}")
        return self.file.read(name, query.reply)

    def _stacks(self, params: LookParams) -> Replies[LookReply]:
        if params.get("native"):
            raise DbgextError("A snapshot holds no native frames. That needs a live job.")
        if params.get("locals") and not self.file.manifest.has_locals:
            raise DbgextError("This snapshot holds no locals. `save --locals` makes one that does.")
        replies = self._read(handlers.STACKS({"locals": params.get("locals", False)}))
        if params.get("children"):
            searched = self._read(_CHILDREN).answers if part_name(_CHILDREN) in self.file.manifest.parts else []
            found = {(answer.rank, answer.pid): answer for answer in searched}
            for answer in replies.answers:
                if (answer.rank, answer.pid) not in found and "stacks" in answer.body:
                    answer.body["stacks"]["notes"].append("the snapshot does not hold its children")
            # A rank that stands for others cannot lend them its children.
            speakers = {rank for rank, _ in replies.likeness.get("like", [])}
            replies.answers = [a if a.rank in speakers else found.get((a.rank, a.pid), a) for a in replies.answers]
        return replies

    def _narrowed(self, replies: Replies[Reply], ranks: list[int], query: Query[Reply]) -> Replies[Reply]:
        known = {*range(replies.world_size), *(answer.rank for answer in replies.answers)}
        wanted = select_ranks(ranks, known, f"The snapshot {self.name}")
        answers = [answer for answer in replies.answers if answer.rank in wanted]
        failures: Failures = {rank: why for rank, why in replies.failures.items() if rank in wanted}
        is_of_stacks = query.name == handlers.STACKS.name
        if is_of_stacks:
            answers += _alike_stacks(replies, wanted)
        unsaved = wanted - {answer.rank for answer in answers} - failures.keys()
        # Taken for silent, such a rank would be blamed.
        if unsaved and query.reply is LookReply and not is_of_stacks and (replies.likeness or replies.selected):
            raise DbgextError(f"The snapshot holds no detail of {name_ranks(unsaved)}. Leave out --ranks.")
        failures |= dict.fromkeys(unsaved if self.is_live else (), _NOT_SAVED)
        return replace(replies, answers=answers, failures=failures, selected=wanted, likeness={})


def _alike_stacks(replies: Replies[Reply], wanted: set[int]) -> list[Answer[Reply]]:
    bodies, described = {answer.rank: answer.body for answer in replies.answers}, replies.likeness
    return [
        Answer(rank, described["hosts"][rank] or "", described["pids"][rank], bodies[speaker])
        for speaker, others in described.get("like", [])
        for rank in sorted(wanted.intersection(unpack_members(others)))
    ]


def _filtered_store(replies: Replies[StoreReply], containing: str) -> Replies[StoreReply]:
    for answer in replies.answers if containing else []:
        items = [item for item in answer.body["items"] if containing in item[0]]
        answer.body.update({"items": items, "count": len(items)})
    return replies
