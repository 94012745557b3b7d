"""A saved snapshot, which answers as the job did."""

from dataclasses import replace

from dbgext.protocol.errors import DbgextError
from dbgext.protocol.fanout import Progress
from dbgext.protocol.ranksets import name_ranks, unpack_members
from dbgext.protocol.replies import Answer, Failures, Json, Replies
from dbgext.protocol.text import one_line
from dbgext.sources.base import select_ranks
from dbgext.sources.snapshot_file import SnapshotFile

NEEDS_LIVE_JOB = (
    "That needs a live job. A snapshot gives `ranks`, `stacks`, `collectives`, `heatmap`, `diagnose`, `env`, `store`, "
    "`counters` and `net`."
)
_NOT_SAVED = "the snapshot does not hold this for it"


def part_name(handler: str, params: Json) -> str:
    """Under which name the replies to a request are kept."""
    variants = {"children": "children", "locals": "locals", "raw": "raw", "probe": "probes"}
    variants["earlier"] = f"{handler}-earlier"
    return next((name for flag, name in variants.items() if params.get(flag)), handler)


class SnapshotSource:
    def __init__(self, path: str) -> None:
        self.file = SnapshotFile(path)
        self.name, self.is_live = path, self.file.manifest.is_live  # Its looks are judged as they were then.

    def ask(
        self, handler: str, params: Json, ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies:
        if params.get("native"):
            raise DbgextError("A snapshot holds no native frames. That needs a live job.")
        if params.get("locals") and not self.file.manifest.has_locals:
            raise DbgextError("This snapshot holds no locals. `save --locals` makes one that does.")
        if handler == "store":  # Whichever rank read it, and every key: the filter is applied here.
            return _filtered_store(self._read("store"), params.get("filter", ""))
        replies = self._stacks(params) if handler == "stacks" else self._read(part_name(handler, params))
        if ranks is not None:
            return self._narrowed(replies, ranks, handler)
        if handler != "network" and replies.selected is not None:
            replies.failures["snapshot"] = f"The snapshot holds this only for {name_ranks(replies.selected)}."
        return replies

    def _read(self, name: str) -> Replies:
        if not (part := self.file.manifest.parts.get(name)):
            raise DbgextError(NEEDS_LIVE_JOB if name != "probes" else "This snapshot holds no probes of the network.")
        if part.error:
            raise DbgextError(f"The snapshot lacks that. When it was saved: {one_line(part.error, 400)}")
        return self.file.read(name)

    def _stacks(self, params: Json) -> Replies:
        replies = self._read("locals" if params.get("locals") else "stacks")
        if params.get("children"):
            searched = self._read("children").answers if "children" in self.file.manifest.parts else []
            found = {(answer.rank, answer.pid): answer for answer in searched}
            for answer in replies.answers:
                if (answer.rank, answer.pid) not in found and "stacks" in answer.body:
                    answer.body["stacks"]["notes"].append("the snapshot does not hold its children")
            # A rank that stands for others cannot lend them its children.
            speakers = {rank for rank, _ in replies.likeness.get("like", [])}
            replies.answers = [a if a.rank in speakers else found.get((a.rank, a.pid), a) for a in replies.answers]
        return replies

    def _narrowed(self, replies: Replies, ranks: list[int], handler: str) -> Replies:
        known = {*range(replies.world_size), *(answer.rank for answer in replies.answers)}
        wanted = select_ranks(ranks, known, f"The snapshot {self.name}")
        answers = [answer for answer in replies.answers if answer.rank in wanted]
        failures: Failures = {rank: why for rank, why in replies.failures.items() if rank in wanted}
        if handler == "stacks":
            answers += _alike_stacks(replies, wanted)
        unsaved = wanted - {answer.rank for answer in answers} - failures.keys()
        # Taken for silent, such a rank would be blamed.
        if unsaved and handler in ("look", "collectives", "status") and (replies.likeness or replies.selected):
            raise DbgextError(f"The snapshot holds no detail of {name_ranks(unsaved)}. Leave out --ranks.")
        failures |= dict.fromkeys(unsaved if self.is_live else (), _NOT_SAVED)
        return replace(replies, answers=answers, failures=failures, selected=wanted, likeness={})


def _alike_stacks(replies: Replies, wanted: set[int]) -> list[Answer]:
    bodies, described = {answer.rank: answer.body for answer in replies.answers}, replies.likeness
    return [
        Answer(rank, described["hosts"][rank], described["pids"][rank], bodies[speaker])
        for speaker, others in described.get("like", [])
        for rank in sorted(wanted.intersection(unpack_members(others)))
    ]


def _filtered_store(replies: Replies, containing: str) -> Replies:
    for answer in replies.answers if containing else []:
        items = [item for item in answer.body["items"] if containing in item[0]]
        answer.body.update(items=items, count=len(items))
    return replies
