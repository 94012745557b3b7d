"""Rows for the ranks that gave no detail, copied from the rank that describes each."""

from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
import pandas as pd

from dbgext.arrays import Ints
from dbgext.arrays.seating import NO_GROUP
from dbgext.protocol.messages.stacks import NATIVE_THREADS
from dbgext.protocol.ranksets import format_ranks
from dbgext.tables.calls import UNKNOWN_PARTS
from dbgext.tables.crowd import Crowd
from dbgext.tables.folding.partition import Partition, partition
from dbgext.tables.folding.traits import Traits, bear_on_a_verdict
from dbgext.tables.groups import DEVICE_BACKENDS
from dbgext.tables.likeness import joined, with_copies
from dbgext.tables.look import Look
from dbgext.tables.rows import GroupRow

_MOST_DISPUTED = 4
_SIZES = ("size", "dtype", "root")
_COMPARED = ["rank", "group", "seq", "op", *_SIZES, "peer", "done", "on_device", "is_transfer"]


def unfolded(traits: Traits) -> Look:
    """With rows for every rank, and every group."""
    return _Copier(traits, Partition(np.arange(len(traits.sources)), np.arange(traits.seating.count), {})).look()


def folded(traits: Traits) -> Look:
    """Unfolded where a class cannot stand for its ranks. A lock's holder is told by its host, which no class keeps."""
    if any(wait["via"] == "lock" for wait in traits.look.threads["waits_on"].dropna()):
        return unfolded(traits)
    copier = _Copier(traits, partition(traits))
    return unfolded(traits) if copier.is_ambiguous() else copier.folded_look()


class _Copier:
    def __init__(self, traits: Traits, parts: Partition) -> None:
        self._traits, self._look, self._parts = traits, traits.look, parts
        self._sizes = np.bincount(parts.stand_ins)
        shown = np.flatnonzero(self._sizes)
        copies = shown[traits.sources[shown] != shown]
        self._pairs = pd.DataFrame({"rank": traits.sources[copies], "other": copies})
        self._groups = dict(self._look.group)
        self._family_of: dict[str, int] = {}  # By key.
        self._links = self._link_groups()

    def is_ambiguous(self) -> bool:
        """Whether a class has two of its peers in one class, or two of its used groups in one family."""
        progress = self._look.progress
        used = self._links.merge(progress.loc[progress["last_seq"] > 0, ["rank", "group"]].astype({"group": object}))
        peers = self._peers
        is_own_peer = (peers["other"] == peers["other_peer"]) & (peers["distance"] != 0)
        is_twice = peers.duplicated(["other", "other_peer"]).any() or used.duplicated(["other", "other_group"]).any()
        return bool(is_twice or is_own_peer.any())

    def folded_look(self) -> Look:
        traits, parts, look = self._traits, self._parts, self.look()
        siblings = np.bincount(parts.families)
        crowd = Crowd(
            parts.stand_ins,
            traits.likeness.get("hosts", []),
            traits.likeness.get("pids", []),
            {key: group.members for key, group in self._groups.items()},
            {key: int(siblings[family]) for key, family in self._family_of.items()},
        )

        @cache
        def stand_ins_of(ranks: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(np.unique(parts.stand_ins.take(np.array(ranks, int), mode="clip")).tolist())

        members = [
            parts.members[self._family_of[key]] if key in self._family_of else stand_ins_of(group.members)
            for key, group in self._groups.items()
        ]
        pending = look.creations["needs"][~look.creations["done"]]
        needs = {identity: stand_ins_of(ranks) for identity, ranks in {id(each): each for each in pending}.items()}
        return replace(
            look,
            groups=look.groups.assign(members=pd.Series(members, dtype=object)),
            creations=look.creations.assign(needs=look.creations["needs"].map(lambda each: needs.get(id(each), each))),
            crowd=crowd,
            unfold=partial(unfolded, traits),
        )

    def look(self) -> Look:
        look, threads, likeness = self._look, self._look.threads, self._traits.likeness
        is_native = threads["thread"].astype(str).str.startswith(NATIVE_THREADS)
        is_training = (threads["main"] | threads["awaits_handle"] | is_native) & ~threads["child"]
        counts = look.transfer_counts.astype({"rank": int, "group": object, "peer": int})
        entries = self._entries()
        groups = pd.DataFrame(list(self._groups.values()), columns=GroupRow._fields)
        return replace(
            look,
            ranks=self._ranks(),
            threads=with_copies(threads, self._pairs, likeness, is_training),
            groups=groups,
            creations=with_copies(look.creations, self._pairs, likeness, _telling_creations(look.creations)),
            transfer_counts=joined(counts, self._with_own_peers(self._in_own_groups(counts))),
            entries=entries,
            progress=self._progress(entries),
        )

    def _ranks(self) -> pd.DataFrame:
        table = with_copies(self._look.ranks, self._pairs, self._traits.likeness)
        is_copy = self._traits.has_answered[table["like"].to_numpy()]
        return table.assign(like=table["like"].where(is_copy, table["rank"]))

    def _link_groups(self) -> pd.DataFrame:
        """For each `group` of a `rank` with detail, each `other` rank that it describes, and its `other_group`."""
        traits, families = self._traits, self._parts.families
        group_in = traits.seating.group_in
        keys: dict[tuple[int, str], str] = {}  # By family and backend.
        for rank, slot, group in traits.own_groups:
            self._family_of[group.key] = int(families[group_in[slot][rank]])
            keys.setdefault((self._family_of[group.key], group.backend), group.key)
        columns = ["rank", "slot", "group", "desc", "backend"]
        own = pd.DataFrame([(r, s, g.key, g.desc, g.backend) for r, s, g in traits.own_groups], columns=columns)
        links = own.astype({"rank": int, "slot": int} | dict.fromkeys(columns[2:], object)).merge(self._pairs)
        numbers, shares_sizes = np.full(len(links), NO_GROUP), np.zeros(len(links), bool)
        for slot, group_of in group_in.items():
            others = links["other"].to_numpy()[is_here := (links["slot"] == slot).to_numpy()]
            numbers[is_here], shares_sizes[is_here] = group_of[others], traits.shares_sizes[slot][others]
        links = links.assign(number=numbers, shares_sizes=shares_sizes)[numbers != NO_GROUP]
        links["family"] = families[links["number"].to_numpy()]
        # The device's backend first, since it has the plain key.
        new = links.drop_duplicates(["family", "backend"]).sort_values(
            "backend", key=lambda each: each == "gloo", kind="stable"
        )
        for family, backend, desc in zip(new["family"].tolist(), new["backend"], new["desc"], strict=True):
            if (family, backend) not in keys:
                keys[family, backend] = self._add_group(family, backend, desc)
        other_groups = [keys[each] for each in zip(links["family"].tolist(), links["backend"].tolist(), strict=True)]
        links["other_group"] = pd.Series(other_groups, links.index, dtype=object)
        return pd.DataFrame(links[["rank", "group", "other", "other_group", "shares_sizes"]])

    def _add_group(self, family: int, backend: str, desc: str) -> str:
        seating = self._traits.seating
        name, members = seating.name_of(family), seating.members_of(family)
        key = name
        if not name or name in self._groups:
            is_twin = self._family_of.get(name) == family
            key = f"{name}/{backend}" if is_twin else f"{name or desc}[{format_ranks(members, most=4)}]"
        key += f"/{backend}/{family}" * (key in self._groups)
        self._groups[key] = GroupRow(key, name, desc, backend, members, True, backend in DEVICE_BACKENDS)
        self._family_of[key] = family
        return key

    @cached_property
    def _peers(self) -> pd.DataFrame:
        """Each `other_peer` that a class has at a `distance`. Its ranks' peers are alike, but need not be one class."""
        stand_ins, size = self._parts.stand_ins, len(self._parts.stand_ins)
        found: list[Ints] = [np.empty((0, 3), int)]
        for distance, ranks in self._traits.distances.items():
            pairs = pd.unique(stand_ins[ranks] * size + stand_ins[ranks + distance])
            found.append(np.column_stack([pairs // size, np.full(len(pairs), distance), pairs % size]))
        return pd.DataFrame(np.concatenate(found), columns=["other", "distance", "other_peer"])

    def _in_own_groups(self, table: pd.DataFrame) -> pd.DataFrame:
        """Copies, with their sources' `rank` and `group` as `source` and `source_group`."""
        copies = table.assign(row=range(len(table))).astype({"group": object}).merge(self._links, on=["rank", "group"])
        names = {"rank": "source", "group": "source_group", "other": "rank", "other_group": "group"}
        return copies.sort_values("row", kind="stable").rename(columns=names)

    def _with_own_peers(self, copies: pd.DataFrame) -> pd.DataFrame:
        has_peer, distance = copies["peer"] >= 0, copies["peer"] - copies["source"]
        copies = copies.assign(distance=distance, named_peer=(copies["rank"] + distance).where(has_peer, -1))
        copies = copies.merge(self._peers.rename(columns={"other": "rank"}), on=["rank", "distance"], how="left")
        return copies.assign(peer=copies["other_peer"].where(copies["peer"] >= 0).fillna(-1))

    def _entries(self) -> pd.DataFrame:
        entries, links = self._look.entries, self._links
        copies = self._in_own_groups(entries.loc[self._traits.is_telling, _COMPARED].assign(entry=lambda t: t.index))
        is_unknown = ~copies["shares_sizes"] | copies["is_transfer"]
        copies = copies.assign(**{name: copies[name].mask(is_unknown, UNKNOWN_PARTS[name]) for name in _SIZES})
        is_moved = (copies["root"] >= 0) & (copies["group"] != copies["source_group"])
        moved = copies.loc[is_moved, ["root", "source_group", "group"]].itertuples(index=False)
        copies.loc[is_moved, "root"] = np.array([self._root_in(*each) for each in moved], int)
        # Most of what tells in some group of a role tells nothing in the copy's own.
        both = pd.concat([entries[_COMPARED], copies[_COMPARED]], ignore_index=True)
        copies = copies[bear_on_a_verdict(both, both["group"]).to_numpy()[len(entries) :]]
        # Where only the detailed ranks have an entry, each votes for all that it describes in that group.
        beside = links[links["group"] == links["other_group"]]
        alike = beside.assign(alike=self._sizes[beside["other"].to_numpy()]).groupby(["rank", "group"])["alike"].sum()
        votes = entries[["rank", "group"]].join(alike, on=["rank", "group"])["alike"].fillna(0).astype(int)
        is_copied = entries.index.isin(copies.loc[copies["group"] == copies["source_group"], "entry"])
        return joined(entries.assign(votes=votes.mask(is_copied, 0) + 1), self._in_full(copies))

    def _in_full(self, copies: pd.DataFrame) -> pd.DataFrame:
        copies = self._with_own_peers(copies.join(self._look.entries.drop(columns=_COMPARED), on="entry"))
        is_unknown = ~copies["shares_sizes"] | copies["is_transfer"]
        nothing: pd.Series = pd.Series([[]] * len(copies), index=copies.index, dtype=object)
        shapes = {name: copies[name].mask(is_unknown, nothing) for name in ("input_sizes", "output_sizes")}
        return copies.assign(votes=self._sizes[copies["rank"].to_numpy()], **shapes)

    def _root_in(self, root: int, source_group: str, group: str) -> int:
        """The member that has the root's place."""
        theirs, ours = self._groups[source_group].members, self._groups[group].members
        return ours[theirs.index(root)] if len(theirs) == len(ours) else -1

    def _progress(self, entries: pd.DataFrame) -> pd.DataFrame:
        # On gloo, a count without entries includes transfers, and is only a bound. What a peer waits in is past it.
        look, progress = self._look, self._look.progress
        is_bound = progress["group"].isin(look.groups.loc[look.groups["backend"] == "gloo", "group"])
        if is_bound.any():
            recorded = pd.MultiIndex.from_frame(look.collectives[["rank", "group"]])
            is_bound &= ~pd.MultiIndex.from_frame(progress[["rank", "group"]]).isin(recorded)
        marked = progress.assign(is_bound=is_bound)
        table = joined(marked, self._in_own_groups(marked))
        first_pending = entries.loc[~entries["done"] & ~entries["is_transfer"], ["group", "seq"]].groupby("group")[
            "seq"
        ]
        bound = (table["group"].map(first_pending.min()).astype(float) - 1).where(table.pop("is_bound"))
        return table.assign(last_seq=np.fmin(table["last_seq"], bound).astype(int))


def _telling_creations(creations: pd.DataFrame) -> pd.Series:
    """Those that some rank is still in, and the first on whose members ranks differ."""
    names = creations["name"].astype(str)
    is_numbered = names.str.isdecimal()
    variants = creations["members"].map(id).groupby(names).transform("nunique")
    first_disputed = sorted(set(names[is_numbered & (variants > 1)]), key=int)[:_MOST_DISPUTED]
    return ~creations["done"] | (is_numbered & names.isin([*names[~creations["done"]], *first_disputed]))
