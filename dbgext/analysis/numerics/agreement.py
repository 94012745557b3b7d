"""Which ranks agree on each entry of a compared value."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from dbgext.protocol.messages.comparing import CompareReply, Entry
from dbgext.protocol.ranksets import unpack_members


@dataclass(frozen=True)
class Side:
    ranks: list[int]
    entry: Entry | None  # None for ranks that lack it.


@dataclass(frozen=True)
class Agreement:
    """On one entry, among ranks that should hold the same."""

    name: str
    sides: list[Side]  # The largest first.
    unread: dict[int, Entry]

    @property
    def differs(self) -> bool:
        return len(self.sides) > 1

    @property
    def is_alone(self) -> bool:
        return sum(len(side.ranks) for side in self.sides) == 1

    @property
    def majority(self) -> Side | None:
        is_clear = len(self.sides) == 1 or (self.differs and len(self.sides[0].ranks) > len(self.sides[1].ranks))
        return self.sides[0] if is_clear else None

    @property
    def is_buffer(self) -> bool:
        return any(side.entry and side.entry.get("is_buffer") for side in self.sides)

    def distance(self, side: Side) -> float:
        """An estimate of the norm of its difference from the first side, or of the first's from the second."""
        if self.majority is side:
            return 0.0
        one, other = side.entry, self.sides[1 if side is self.sides[0] else 0].entry
        if not (
            one
            and other
            and one["form"] == other["form"]
            and len(one.get("sketch", [])) == len(other.get("sketch", ())) > 0
        ):
            return math.nan
        return math.dist(list(map(float, one["sketch"])), list(map(float, other["sketch"])))


def find_agreements(replies: dict[int, CompareReply]) -> list[Agreement]:
    """In the order of the value's entries."""
    entries = {rank: reply["entries"] for rank, reply in replies.items() if "entries" in reply}
    holders: dict[str, dict[str | None, dict[int, Entry]]] = {}
    for rank, own in entries.items():
        for entry in own:
            holders.setdefault(entry["name"], {}).setdefault(entry.get("peers"), {})[rank] = entry
    found = []
    for name, by_peers in holders.items():
        have_it = {rank for held in by_peers.values() for rank in held}
        for peers, held in by_peers.items():
            expected = entries.keys() if peers is None else entries.keys() & set(unpack_members(peers))
            found.append(_agreement(name, held, sorted(expected - have_it)))
    return found


def _agreement(name: str, held: dict[int, Entry], lacking: list[int]) -> Agreement:
    alike: dict[tuple[str, str], list[int]] = {}
    for rank, entry in held.items():
        if "digest" in entry:
            alike.setdefault((entry["form"], entry["digest"]), []).append(rank)
    sides = [Side(ranks, held[ranks[0]]) for ranks in alike.values()] + [Side(lacking, None)] * bool(lacking)
    unread = {rank: entry for rank, entry in held.items() if "digest" not in entry}
    return Agreement(name, sorted(sides, key=lambda side: -len(side.ranks)), unread)


def is_one_moment(replies: Iterable[CompareReply]) -> bool:
    """Whether all were read at one step, having issued the same collectives."""
    read = [reply for reply in replies if "entries" in reply]
    issued: dict[str, set[int]] = {}
    for reply in read:
        for group, count in reply.get("issued", {}).items():
            issued.setdefault(group, set()).add(count)
    places = {(reply.get("unit"), reply.get("count")) for reply in read}
    is_aligned = len(places) <= 1 and all(len(counts) == 1 for counts in issued.values())
    return is_aligned and not any(reply.get("has_moved") for reply in read)
