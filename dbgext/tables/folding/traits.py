"""What the ranks that gave detail show, as far as it can tell ranks or groups apart."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from dbgext.arrays import Bools, Ints
from dbgext.arrays.packed import unpack
from dbgext.arrays.seating import Seating
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.messages.peers import Kinds, Seat
from dbgext.protocol.replies import Replies
from dbgext.protocol.seats import SHAPE, seats_of
from dbgext.tables.groups import Group, Groups
from dbgext.tables.look import Look

_MOST_DISPUTED = 4  # Positions for each kind of group.


class OwnGroup(NamedTuple):
    rank: int
    slot: int
    group: Group


class SeatState(NamedTuple):
    """How a rank stands in one of its groups."""

    calls: tuple[object, ...]
    sizes: tuple[object, ...]  # They hold only for the ranks that are known to share them.
    is_pending: bool
    stands_at: int  # The collective that it has got to and not ended, or 0.


def seats_in(replies: Replies[LookReply], groups: Groups) -> tuple[list[OwnGroup], list[Seat]]:
    """The groups of the ranks that gave detail, and all seats. A rank that moves has stated none in its digest."""
    seats = list(replies.likeness.get("groups", []))
    by_shape = any(members.startswith(SHAPE) for _, _, members, _ in seats)
    own_groups = []
    for answer in replies.answers:
        communication = answer.body.get("communication")
        live = communication.get("groups", []) if communication else []
        slots = {group["name"]: slot for slot, group in enumerate(live)}
        seats += [(slot, *seat, f"{answer.rank}:1:1") for slot, seat in enumerate(seats_of(live, by_shape))]
        own = {group: slots[name] for (name, _), group in groups.of(answer).items() if name in slots}
        own_groups += [OwnGroup(answer.rank, slot, group) for group, slot in own.items()]
    return own_groups, seats


def bear_on_a_verdict(entries: pd.DataFrame, roles: pd.Series) -> pd.Series:
    """Each rank's last, its pending transfers, and the collectives at which ranks of a role wait or first disagree."""
    role, distinct = pd.factorize(roles)
    table = entries[["rank", "seq", "size", "root", "peer", "done", "on_device"]].assign(
        **{name: pd.factorize(entries[name])[0] for name in ("group", "op", "dtype")},
        role=role,
        position=role + entries["seq"] * len(distinct),
        is_named=entries["op"] != "?",
    )
    collectives = table[~entries["is_transfer"]]
    pending = collectives[~collectives["done"]]
    firsts = pending.drop_duplicates(["rank", "group"])
    lasts = pending[~pending["on_device"]].drop_duplicates(["rank", "group"], keep="last")
    variants = collectives[collectives["is_named"]].drop_duplicates(["group", "seq", "op", "size", "dtype", "root"])
    disputed = variants[variants.duplicated(["group", "seq"])].drop_duplicates("position").sort_values("seq")
    positions = np.concatenate(
        [each["position"] for each in (firsts, lasts, disputed.groupby("role").head(_MOST_DISPUTED))]
    )
    is_last = ~entries["rank"].duplicated(keep="last")
    transfers = table[entries["is_transfer"] & ~entries["done"]]
    is_queued = transfers["on_device"] & transfers.duplicated(["rank", "group", "op", "peer"])
    is_foremost = pd.Series(table.index.isin(transfers.index[~is_queued]), table.index)
    telling: pd.Series = table["position"].isin(positions).where(~entries["is_transfer"], is_foremost) | is_last
    return telling


@dataclass(eq=False)
class Traits:
    look: Look  # With rows for the sources alone, and groups with their real members.
    likeness: Kinds
    own_groups: list[OwnGroup]
    seating: Seating
    sources: Ints  # For each rank, the one whose row describes it.
    has_answered: Bools
    stated: dict[int, str]  # The kind that each source has stated with its detail.

    @cached_property
    def is_telling(self) -> pd.Series:
        """The entries that could bear on a verdict in any group of the same role."""
        entries = self.look.entries
        roles = {key: f"{group.desc} {len(group.members)}" for key, group in self.look.group.items()}
        return bear_on_a_verdict(entries, entries["group"].map(roles))

    @cached_property
    def may_be_stood_in(self) -> pd.Series:
        """The pending entries that are not queued behind another."""
        entries = self.look.entries
        is_queued = ~entries["done"] & entries["on_device"] & ~entries["overtaken"]
        heads = entries["created"].where(is_queued).groupby(entries["rank"]).transform("min")
        return ~entries["done"] & ~(is_queued & (entries["created"] > heads) & ~entries["started"])

    @cached_property
    def seat_states(self) -> dict[tuple[int, int], SeatState]:
        """By source and slot."""
        entries = self.look.entries.assign(stands=self.may_be_stood_in)
        columns = ["rank", "group", "seq", "op", "done", "stands", "size", "dtype"]
        telling = entries.loc[self.is_telling & ~entries["is_transfer"], columns]
        calls: dict[tuple[int, str], list[tuple[int, str, bool, bool, int, str]]] = {}
        for rank, key, *call in zip(*(telling[name].tolist() for name in columns), strict=True):
            calls.setdefault((rank, key), []).append(tuple(call))
        found: dict[tuple[int, int], SeatState] = {}
        for rank, slot, group in self.own_groups:
            own, last = calls.get((rank, group.key), []), self.look.last_seq.get(group.key, {}).get(rank, 0)
            other_backend = found.get((rank, slot), SeatState((slot, group.desc), (), False, 0))
            found[rank, slot] = SeatState(
                (*other_backend.calls, group.backend, last, *(call[:4] for call in own)),
                (*other_backend.sizes, *(call[4:] for call in own)),
                other_backend.is_pending or not all(done for _, _, done, *_ in own),
                max([other_backend.stands_at, *(seq for seq, _, _, stands, *_ in own if stands)]),
            )
        return found

    @cached_property
    def shares_sizes(self) -> dict[int, Bools]:
        """By slot, the ranks whose calls there are known to have the sizes of their sources'."""
        found = {slot: groups == groups[self.sources] for slot, groups in self.seating.group_in.items()}
        for slot, ranks in self.likeness.get("same_calls", []):
            found[slot][unpack(ranks)] = True
        return found

    @cached_property
    def distances(self) -> dict[int, Ints]:
        """For each distance at which some rank has a peer, the ranks that have."""
        entries = self.look.entries
        pending = entries.loc[entries["is_transfer"] & ~entries["done"], ["rank", "peer"]]
        return self._by_distance(pd.concat([pending, self.look.transfer_counts[["rank", "peer"]]]))

    @cached_property
    def awaited_distances(self) -> dict[int, Ints]:
        entries = self.look.entries
        return self._by_distance(entries.loc[entries["is_transfer"] & self.may_be_stood_in, ["rank", "peer"]])

    def _by_distance(self, links: pd.DataFrame) -> dict[int, Ints]:
        links = links[links["peer"] >= 0].astype(int).drop_duplicates()
        with_copies = set(self.look.ranks["rank"][self.source_sizes > 1])
        found = {}
        by_distance: dict[int, list[int]] = {}
        for rank, peer in zip(links["rank"].tolist(), links["peer"].tolist(), strict=True):
            by_distance.setdefault(peer - rank, []).append(rank)
        for distance, own in by_distance.items():
            ranks = np.array(own) if with_copies.isdisjoint(own) else self.described_by(np.array(own))
            found[distance] = ranks[(ranks + distance >= 0) & (ranks + distance < len(self.sources))]
        return found

    @cached_property
    def source_sizes(self) -> Ints:
        """For each row of the look's ranks, how many it describes."""
        return np.bincount(self.sources, minlength=len(self.sources))[self.look.ranks["rank"].to_numpy()]

    def described_by(self, sources: Ints) -> Ints:
        is_wanted = np.zeros(len(self.sources), bool)
        is_wanted[sources] = True
        return np.flatnonzero(is_wanted[self.sources])
