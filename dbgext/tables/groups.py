"""Process groups: who is in which, under a key that means the same group on every rank."""

import functools
import re
from dataclasses import dataclass, field

import pandas as pd

from dbgext.protocol.errors import SeveralRunsError
from dbgext.protocol.messages.communication import Communication, GroupState, RecordedCall
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.ranksets import MAX_RANK, bounds_of, format_ranks, unpack_members
from dbgext.protocol.replies import Answer, Replies
from dbgext.tables.backends import HOST_BACKEND, hook
from dbgext.tables.rows import (
    GroupRow,
)

DEFAULT_DESC = "default_pg"
DEVICE_BACKENDS = ("nccl", "xccl")
_MOST_GLOO_RANKS = 1 << 17  # A longer first dimension is the tensor's own, and not a count of ranks.


@dataclass(eq=False)
class Group:
    name: str
    desc: str
    backend: str
    members: tuple[int, ...]
    is_known: bool = True  # False where the members are only those seen in it.
    key: str = ""
    seen: set[int] = field(default_factory=set)
    size_hint: int = 0

    def member(self, local_rank: int | None) -> int:
        """The global rank, or -1."""
        return self.members[local_rank] if local_rank is not None and 0 <= local_rank < len(self.members) else -1


class Groups:
    def __init__(self, replies: Replies[LookReply]) -> None:
        self.world_size = replies.world_size
        self._all: dict[tuple[str, str, object], Group] = {}
        self._of_answer: dict[int, dict[tuple[str, str], Group]] = {}
        self._unpack = functools.cache(unpack_members)
        self._size_for = functools.cache(_size_for)
        self._parse = functools.cache(_parse_list)
        for answer in replies.answers:
            if communication := answer.body.get("communication"):
                self._of_answer[id(answer)] = self._read(answer, communication)
        self._settle_members(replies)
        self._choose_keys()

    def of(self, answer: Answer[LookReply]) -> dict[tuple[str, str], Group]:
        """One rank's groups, by name and backend."""
        return self._of_answer.get(id(answer), {})

    def members_from(self, packed: str) -> tuple[int, ...]:
        return self._unpack(packed)

    def table(self) -> pd.DataFrame:
        rows = [
            GroupRow(g.key, g.name, g.desc, g.backend, g.members, g.is_known, g.backend in DEVICE_BACKENDS)
            for g in self._all.values()
        ]
        return pd.DataFrame(rows, columns=GroupRow._fields)

    def _read(self, answer: Answer[LookReply], communication: Communication) -> dict[tuple[str, str], Group]:
        # A group can have a backend for each device, and each numbers its own collectives.
        declared: dict[str, tuple[str, tuple[int, ...]]] = {}
        backends: dict[str, dict[str, None]] = {}
        hints: dict[str, int] = {}
        descs: dict[str, str] = {}
        for recorded in communication["recorders"]:
            for name, config in recorded["pg_config"].items():
                members = self._parse(str(config.get("ranks")))
                self.world_size = max(self.world_size, _highest(members) + 1)
                if name:  # gloo writes each new group over the last, under an empty name.
                    declared[name] = str(config.get("desc", "")), members
            for call in recorded["calls"]:
                backends.setdefault(call["group"], {})[backend_of(call)] = None
                descs[call["group"]] = call["desc"]
                if call["name"] == "gloo:all_gather" and len(call["output_sizes"]) == 1 and call["output_sizes"][0]:
                    hints[call["group"]] = call["output_sizes"][0][0] * (call["output_sizes"][0][0] <= _MOST_GLOO_RANKS)
        for creation in communication.get("creations", []):
            self.world_size = max(self.world_size, self._size_for(creation["members"]))
        for transfer in communication.get("transfers", []):
            backends.setdefault(transfer["group"], {})["gloo"] = None
        for live in communication.get("groups", []):
            declared[live["name"]] = live["desc"], self._unpack(live["members"])
            self.world_size = max(self.world_size, self._size_for(live["members"]))
            counts = counts_by_backend(live)
            used = [backend for backend, count in counts.items() if count and "issued_by" in live]
            own = backends.setdefault(live["name"], {})
            own |= dict.fromkeys(used or ([] if own else [max(counts, key=lambda backend: backend != HOST_BACKEND)]))
        found = {}
        for name in {**declared, **backends}:
            desc, members = declared.get(name, (descs.get(name, ""), ()))
            for backend in backends.get(name, [""]):
                group = self._all.setdefault((name, backend, id(members)), Group(name, desc, backend, members))
                group.seen.add(answer.rank)
                group.size_hint = hints.get(name, group.size_hint)
                found[name, backend] = group
        return found

    def _settle_members(self, replies: Replies[LookReply]) -> None:
        worlds = [group for group in self._all.values() if group.desc == DEFAULT_DESC]
        if len({len(group.members) for group in worlds if group.members}) > 1:
            paths = {answer.rank: answer.body["status"].get("path") for answer in replies.answers}
            first, *_, second = sorted((g for g in worlds if g.members), key=lambda g: len(g.members))
            if first.seen and second.seen and paths[min(first.seen)]:
                raise two_runs(paths[min(first.seen)], paths[min(second.seen)], "their jobs differ in size")
        is_live = not any(answer.body["status"].get("path") for answer in replies.answers)
        self.world_size = max([self.world_size, *(group.size_hint for group in worlds)])
        for group in self._all.values():
            if not group.members:
                group.members = tuple(range(self.world_size) if group in worlds else sorted(group.seen))
                group.is_known = group.size_hint == len(group.members) or (
                    group in worlds and (group.backend != "gloo" or is_live)
                )

    def _choose_keys(self) -> None:
        # Members may be spelled in two ways, and a rank that never used a group cannot tell its backend.
        merged: dict[tuple[str, tuple[int, ...]], dict[str, Group]] = {}
        for group in self._all.values():
            merged.setdefault((group.name, group.members), {}).setdefault(group.backend, group)
        for backends in merged.values():
            if len(backends) > 1:
                backends.pop("", None)
        # Hashing the members anew for each rank would be quadratic.
        kept = {
            group: backends.get(group.backend) or next(iter(backends.values()))
            for group in self._all.values()
            for backends in [merged[group.name, group.members]]
        }
        self._of_answer = {at: {key: kept[g] for key, g in own.items()} for at, own in self._of_answer.items()}
        self._all = {(g.name, g.backend, g.members): g for backends in merged.values() for g in backends.values()}
        namesakes = pd.Series([name for name, _ in merged], dtype=object).value_counts().to_dict()
        for (name, members), backends in merged.items():
            for backend, group in backends.items():
                group.key = name if namesakes[name] == 1 else f"{name}[{format_ranks(members, most=4)}]"
                group.key += "/gloo" if len(backends) > 1 and backend == "gloo" else ""


def backend_of(call: RecordedCall) -> str:
    backend, colon, _ = call["name"].partition(":")
    return _main_backend(backend) if colon and not hook.wrote(call) else "nccl"  # nccl2 and nccl-lazy are NCCL too.


def counts_by_backend(live: GroupState) -> dict[str, int]:
    """An agent of the first release tells only one count."""
    told = live.get("issued_by") or {live["backend"]: live["issued"]}
    return {_main_backend(backend): count for backend, count in told.items()}


def two_runs(first: str | None, second: str | None, how: str) -> SeveralRunsError:
    return SeveralRunsError(f"{first} and {second} are from two runs: {how}. Give a folder or glob that holds one run.")


@functools.lru_cache(64)
def _main_backend(config: str) -> str:
    return next(
        (name for name in DEVICE_BACKENDS if name in config),
        "gloo" if config == "undefined" else config.rpartition(":")[2],
    )


def _parse_list(text: str) -> tuple[int, ...]:
    return tuple(rank for rank in map(int, re.findall(r"\d{1,9}", text)) if rank <= MAX_RANK)


def _size_for(packed: str) -> int:
    """The smallest job that has these members."""
    return bounds[1] + 1 if (bounds := bounds_of(packed)) else 0


def _highest(members: tuple[int, ...]) -> int:
    return max(members[0], members[-1]) if members else -1
