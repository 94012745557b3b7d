"""One look at a job: the tables that every analysis starts from. `rows.py` has their columns."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from dbgext.protocol.messages.stacks import NATIVE_THREADS, Block
from dbgext.protocol.places import Stack, is_in_torch
from dbgext.protocol.ranksets import SortedRanks, format_ranks, name_ranks, sorted_ranks
from dbgext.tables.crowd import Crowd
from dbgext.tables.rows import Error, GroupRow, RankRow, ThreadRow, rows

POSITION = ["group", "seq"]  # The columns that name one collective on all ranks.


@dataclass(frozen=True, eq=False)
class Look:
    ranks: pd.DataFrame
    threads: pd.DataFrame
    groups: pd.DataFrame
    entries: pd.DataFrame
    progress: pd.DataFrame
    transfer_counts: pd.DataFrame
    creations: pd.DataFrame
    is_live: bool
    span: float = 0.0  # The ranks answered within this many seconds of each other.
    is_confirmed: bool = False  # It is the second of two that agree.
    blocks: dict[tuple[str, int], list[Block]] = field(default_factory=dict)  # Around a file's line.
    # If it is folded: see `folding`. Its ranks and its groups' members are then stand-ins.
    crowd: Crowd | None = None
    unfold: "Callable[[], Look] | None" = None

    @property
    def size(self) -> int:
        return len(self.crowd.stand_ins if self.crowd else self.rank)

    def count(self, ranks: Collection[int]) -> int:
        """How many real ranks these stand for."""
        return sum(map(self.crowd.sizes.__getitem__, ranks)) if self.crowd else len(ranks)

    def all_of(self, ranks: Iterable[int]) -> SortedRanks:
        """The real ranks that these stand for."""
        return self.crowd.all_of(set(ranks)) if self.crowd else sorted_ranks(ranks)

    def stand_in(self, rank: int) -> int:
        """The rank whose rows hold for a real one."""
        return int(self.crowd.stand_ins[rank]) if self.crowd and rank < self.size else rank

    def members_of(self, key: str) -> tuple[int, ...]:
        """The real members of a group, or of the first of a family."""
        return self.crowd.members[key] if self.crowd else self.group[key].members

    def siblings(self, key: str) -> int:
        """How many real groups this one stands for."""
        return self.crowd.siblings.get(key, 1) if self.crowd else 1

    @cached_property
    def hosts(self) -> dict[int, str]:
        """Of every real rank."""
        if self.crowd:
            return {rank: host or "" for rank, host in enumerate(self.crowd.hosts)}
        return {rank: row.host for rank, row in self.rank.items()}

    @cached_property
    def pids(self) -> dict[int, int]:
        """Of every real rank that has one."""
        pids = enumerate(self.crowd.pids) if self.crowd else ((rank, row.pid) for rank, row in self.rank.items())
        return {rank: pid for rank, pid in pids if pid is not None}

    @cached_property
    def rank(self) -> dict[int, RankRow]:
        return {row.rank: row for row in rows(self.ranks, RankRow)}

    @cached_property
    def group(self) -> dict[str, GroupRow]:
        return {row.group: row for row in rows(self.groups, GroupRow)}

    @cached_property
    def main_thread(self) -> dict[int, ThreadRow]:
        return {row.rank: row for row in rows(self.threads[self.threads["main"] & ~self.threads["child"]], ThreadRow)}

    @cached_property
    def training_thread(self) -> dict[int, ThreadRow]:
        """The main thread. On a GPU it sleeps through backward, and a hook on autograd's thread continues its stack."""
        found = dict(self.main_thread)
        if self.groups["on_device"].any() or self.ranks["has_cuda"].any():
            is_native = self.threads["thread"].astype(str).str.startswith(NATIVE_THREADS) & ~self.threads["child"]
            for thread in rows(self.threads[is_native & ~self.threads["main"]], ThreadRow):
                main = self.main_thread.get(thread.rank)
                if main and is_in_torch(main.stack[-1].file, "torch.autograd"):
                    found[thread.rank] = thread._replace(stack=main.stack + thread.stack)
        return found

    @cached_property
    def errors(self) -> dict[int, Error]:
        """Of ranks that still run. In an `atexit` function, the exception has been printed and is no longer handled."""
        found = {rank: thread.error for rank, thread in self.main_thread.items() if thread.error}
        for row in rows(self.ranks[self.ranks["exception"].notna() & (self.ranks["state"] == "running")], RankRow):
            found[row.rank] = Error(row.exception or "", row.exception_stack, is_caught=False)
        return found

    @cached_property
    def collectives(self) -> pd.DataFrame:
        return self.entries[~self.entries["is_transfer"]]

    @cached_property
    def last_seq(self) -> dict[str, dict[int, int]]:
        """By group and rank, the last collective that was issued."""
        found: dict[str, dict[int, int]] = {}
        for rank, group, seq in zip(*(self.progress[name].tolist() for name in self.progress), strict=True):
            found.setdefault(group, {})[rank] = seq
        return found

    def stack_of(self, rank: int) -> Stack:
        """Where a rank is now, or where it raised."""
        row, thread = self.rank[rank], self.training_thread.get(rank)
        present = thread.stack if thread else ()
        return (present or row.exception_stack) if row.state == "running" else (row.exception_stack or present)

    def group_name(self, key: str) -> str:
        group = self.group[key]
        return {"default_pg": "default", "undefined": group.name, "": group.name}.get(group.desc, group.desc)

    def group_label(self, key: str) -> str:
        """`tp [2-3]`: the user's name for a group, and its members."""
        members = format_ranks(self.members_of(key), most=4)
        return f"{self.group_name(key)} [{members}]{', …' * (self.siblings(key) > 1)}"

    def name(self, ranks: Iterable[int]) -> str:
        """`rank 2` or `ranks 0-1,3`, with all that they stand for."""
        return name_ranks(self.all_of(ranks))

    def verb(self, ranks: Collection[int], singular: str, plural: str) -> str:
        return singular if self.count(ranks) == 1 else plural
