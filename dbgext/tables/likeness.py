"""Rows for the ranks that gave only a digest, copied from a rank of their kind that gave detail."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from dbgext.protocol.messages.stacks import NATIVE_THREADS
from dbgext.protocol.ranksets import unpack_members
from dbgext.protocol.replies import Body, Replies
from dbgext.tables.look import Look

_MOST_DISPUTED = 4  # Positions for each kind of group.


def alike_ranks(replies: Replies[Body]) -> dict[int, tuple[int, ...]]:
    """For each rank that gave detail, the others that it speaks for."""
    return {rank: unpack_members(others) for rank, others in replies.likeness.get("like", [])}


class Likeness:
    def __init__(self, replies: Replies[Body]) -> None:
        self._described = replies.likeness
        self.others = {rank: np.array(others, int) for rank, others in alike_ranks(replies).items()}

    @cached_property
    def _pairs(self) -> pd.DataFrame:
        speakers = np.repeat(np.array(list(self.others), int), [len(others) for others in self.others.values()])
        return pd.DataFrame({"rank": speakers, "other": np.concatenate([np.empty(0, int), *self.others.values()])})

    def copied(self, table: pd.DataFrame, wanted: pd.Series | None = None) -> pd.DataFrame:
        """The table, and its wanted rows again for each alike rank, in rank order."""
        if not self.others:
            return table
        copies = (table if wanted is None else table[wanted]).merge(self._pairs, on="rank")
        copies["rank"] = copies.pop("other")
        for name, by_rank in (("host", self._described["hosts"]), ("pid", self._described["pids"])):
            if name in table:
                copies[name] = np.array(by_rank, object)[copies["rank"].to_numpy()]
        return _joined(table, copies)

    def expanded(self, look: Look, links: pd.DataFrame) -> Look:
        """`links` has, for each `group` of a `rank` with detail, each `other` rank and its `other_group`."""
        threads = look.threads
        is_native = threads["thread"].astype(str).str.startswith(NATIVE_THREADS)
        counts = look.transfer_counts.astype({"rank": int, "group": object, "peer": int})
        is_telling = _telling_entries(look.entries, look.groups)
        # Where only the detailed ranks have an entry, each votes for its whole kind.
        alike = links[links["group"] == links["other_group"]].groupby(["rank", "group"]).size().rename("alike")
        votes = look.entries.join(alike, on=["rank", "group"])["alike"].fillna(0).astype(int).mask(is_telling, 0) + 1
        detailed = look.entries.assign(votes=votes)
        entries = _joined(detailed, _in_own_groups(detailed[is_telling], links))
        return replace(
            look,
            ranks=self.copied(look.ranks),
            threads=self.copied(threads, (threads["main"] | threads["awaits_handle"] | is_native) & ~threads["child"]),
            creations=self.copied(look.creations, _telling_creations(look.creations)),
            transfer_counts=_joined(counts, _in_own_groups(counts, links)),
            entries=entries,
            progress=_progress(look.progress, detailed, entries, look.groups, links),
        )


def _joined(table: pd.DataFrame, copies: pd.DataFrame) -> pd.DataFrame:
    both = pd.concat([table, copies.astype(table.dtypes)], ignore_index=True)
    return both.sort_values("rank", kind="stable", ignore_index=True)


def _in_own_groups(table: pd.DataFrame, links: pd.DataFrame) -> pd.DataFrame:
    copies = table.assign(row=range(len(table))).astype({"group": object}).merge(links, on=["rank", "group"])
    copies = copies.sort_values("row", kind="stable")
    if "peer" in table:
        copies["peer"] = (copies["peer"] + copies["other"] - copies["rank"]).where(copies["peer"] >= 0, -1)
    if "size" in table:  # Ranks of one kind may differ in these from group to group.
        is_elsewhere = (copies["group"] != copies["other_group"]) | copies["is_transfer"]
        nothing: pd.Series = pd.Series([[]] * len(copies), index=copies.index, dtype=object)
        for name, unknown in {
            "size": -1,
            "root": -1,
            "dtype": "",
            "input_sizes": nothing,
            "output_sizes": nothing,
        }.items():
            copies[name] = copies[name].mask(is_elsewhere, unknown)
    return copies.assign(rank=copies["other"], group=copies["other_group"])[list(table.columns)]


def _telling_entries(entries: pd.DataFrame, groups: pd.DataFrame) -> pd.Series:
    """The few entries that can bear on a verdict: where some rank waits, and where ranks first disagree."""
    families = dict(zip(groups["group"], groups["desc"] + groups["members"].map(len).astype(str), strict=True))
    table = entries.assign(family=entries["group"].map(families))
    collectives = table[~table["is_transfer"]]
    queues = collectives[~collectives["done"]].groupby(["rank", "group"])
    lasts = queues.tail(1)
    variants = collectives[collectives["op"] != "?"].drop_duplicates(["group", "seq", "op", "size", "dtype", "root"])
    disputed = variants[variants.duplicated(["group", "seq"])].drop_duplicates(["family", "seq"]).sort_values("seq")
    positions = pd.concat([queues.head(1), lasts[~lasts["on_device"]], disputed.groupby("family").head(_MOST_DISPUTED)])
    at = pd.MultiIndex.from_frame(table[["family", "seq"]]).isin(pd.MultiIndex.from_frame(positions[["family", "seq"]]))
    times = entries[["created", "finished"]].max(axis=1)
    is_newest = times == times.groupby(entries["rank"]).transform("max")  # It tells how long the rank has been idle.
    is_newest &= ~entries["rank"].where(is_newest).duplicated(keep="last")
    telling: pd.Series = (~entries["is_transfer"] & at) | (entries["is_transfer"] & ~entries["done"]) | is_newest
    return telling


def _telling_creations(creations: pd.DataFrame) -> pd.Series:
    """Those that some rank is still in, and the first on whose members ranks differ."""
    names = creations["name"].astype(str)
    is_numbered = names.str.isdecimal()
    variants = creations["members"].map(id).groupby(names).transform("nunique")
    first_disputed = sorted(set(names[is_numbered & (variants > 1)]), key=int)[:_MOST_DISPUTED]
    return ~creations["done"] | (is_numbered & names.isin([*names[~creations["done"]], *first_disputed]))


def _progress(
    progress: pd.DataFrame, detailed: pd.DataFrame, entries: pd.DataFrame, groups: pd.DataFrame, links: pd.DataFrame
) -> pd.DataFrame:
    # On gloo, a count without entries includes transfers, and is only a bound. What a peer still waits in is past it.
    recorded = pd.MultiIndex.from_frame(detailed.loc[~detailed["is_transfer"], ["rank", "group"]])
    is_bound = ~pd.MultiIndex.from_frame(progress[["rank", "group"]]).isin(recorded)
    marked = progress.assign(
        is_bound=is_bound & progress["group"].isin(groups.loc[groups["backend"] == "gloo", "group"])
    )
    table = _joined(marked, _in_own_groups(marked, links))
    first_pending = entries[~entries["done"] & ~entries["is_transfer"]].groupby("group")["seq"].min()
    bound = (table["group"].map(first_pending).astype(float) - 1).where(table.pop("is_bound"))
    return table.assign(last_seq=np.fmin(table["last_seq"], bound).astype(int))
