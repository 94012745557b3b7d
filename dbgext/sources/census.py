"""The kinds of ranks that a job's merged digests show, and who should speak for each."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from dbgext.arrays import Bools, Ints, mix
from dbgext.arrays.packed import pack, unpack, unpack_each
from dbgext.arrays.seating import NO_GROUP, Seating
from dbgext.protocol import digests
from dbgext.protocol.messages.peers import Seat
from dbgext.protocol.ranksets import bounds_of
from dbgext.protocol.replies import Body, Replies

NO_KIND = -1
_MOST_SIDES = 512  # Of those that may differ only because their ranks have got differently far.
_RARE = 8  # A kind with no more ranks gives detail from all of them,
_MOST_FURTHER = 64  # the rarest first, up to so many ranks.


class _Stated(NamedTuple):
    """The facts that begin with one word, without it, and the ranks that state each."""

    texts: list[str]
    ranks: list[str]

    def by_rank(self, size: int, values: Ints | None = None) -> Ints:
        ranks, numbers = unpack_each(self.ranks)
        found = np.full(size, -1)
        found[ranks] = numbers if values is None else values[numbers]
        return found


class Census:
    """Within a group whose members' calls differ, each side is a kind of its own."""

    def __init__(self, replies: Replies[Body]) -> None:
        stated = {word: _Stated([], []) for word in ("kind", "group", "idle")}
        for fact, pieces in replies.facts.items():
            word, _, text = fact.partition(" ")
            if word in stated:
                stated[word].texts.append(text)
                stated[word].ranks.append(",".join(pieces))
        self.size = (bounds_of(",".join(replies.digested)) or (0, 0))[1] + 1
        self.moving, self.training = (ranks_that_state(replies, fact) for fact in (digests.MOVING, digests.TRAINING))
        self._idle = stated["idle"].by_rank(self.size, np.array(stated["idle"].texts, int)).clip(0)
        self._read_groups(stated["group"])
        seating = Seating(self.seats, self.size)
        self._group_in = seating.group_in
        self._is_uneven = self._uneven(seating)
        self._facts, self._fact_of = stated["kind"].texts, stated["kind"].by_rank(self.size)
        self.still = np.flatnonzero(self._fact_of != NO_KIND)
        self.kind_of = np.full(self.size, NO_KIND)
        self.kind_of[self.still], kinds = pd.factorize(self._sides()[self.still], size_hint=1024)
        self.count = len(kinds)
        self.sizes = np.bincount(self.kind_of[self.still], minlength=self.count + 1)  # The last is for NO_KIND.

    def _read_groups(self, stated: _Stated) -> None:
        holders: dict[tuple[int, str, str], list[str]] = {}
        by_slot: dict[int, _Stated] = {}
        for text, ranks in zip(*stated, strict=True):
            slot, calls, members, name = text.split(" ", 3)
            holders.setdefault((int(slot), name, members), []).append(ranks)
            own = by_slot.setdefault(int(slot), _Stated([], []))
            own.texts.append(calls)
            own.ranks.append(ranks)
        self.seats: list[Seat] = [(*seat, ",".join(ranks)) for seat, ranks in holders.items()]
        numbers: dict[str, int] = {}
        self._calls_in = {
            slot: own.by_rank(
                self.size, np.array([numbers.setdefault(text, len(numbers)) for text in own.texts])
            ).astype(np.int32)
            for slot, own in by_slot.items()
        }

    def _uneven(self, seating: Seating) -> dict[int, Bools]:
        """By slot, the ranks in whose group there the members' calls differ."""
        # The last item of each is for NO_GROUP.
        some_calls, is_uneven = np.full(seating.count + 1, -1, np.int32), np.zeros(seating.count + 1, bool)
        for slot, group_of in self._group_in.items():
            some_calls[group_of] = self._calls_in[slot]
        for slot, group_of in self._group_in.items():
            is_uneven[group_of[some_calls[group_of] != self._calls_in[slot]]] = True
        is_uneven[NO_GROUP] = False
        return {slot: is_uneven[group_of] for slot, group_of in self._group_in.items()}

    def _sides(self) -> Ints:
        """For each rank, a number that only the ranks of its kind have."""
        sides = self._split_by(self._is_uneven)
        is_first = ~pd.Series(sides).duplicated().to_numpy() & (self._fact_of != NO_KIND)
        counts = pd.Series(self._fact_of[is_first]).value_counts(ascending=True)
        too_many = counts.index[(counts - 1).cumsum() > _MOST_SIDES]
        if too_many.empty:
            return sides
        # Each replica has sizes of its own. Only ranks that are alike in all else surely disagree.
        disputed = self._split_by({slot: self._is_disputed(slot) for slot in self._group_in})
        return np.where(np.isin(self._fact_of, too_many), disputed, sides)

    def _split_by(self, is_split: dict[int, Bools]) -> Ints:
        colours = mix(self._fact_of, 0)
        for slot, is_here in is_split.items():
            if is_here.any():
                colours = np.where(is_here, mix(mix(colours, slot), self._calls_in[slot]), colours)
        return colours.view(np.int64)

    def _is_disputed(self, slot: int) -> Bools:
        ranks = np.flatnonzero(self._is_uneven[slot])
        alike = pd.Series(self._calls_in[slot][ranks]).groupby(
            mix(mix(self._fact_of[ranks], 0), self._group_in[slot][ranks])
        )
        disputed = self._group_in[slot][ranks[alike.transform("min") != alike.transform("max")]]
        return np.isin(self._group_in[slot], disputed)

    def fact_of(self, rank: int) -> str:
        """Empty if it has stated no kind."""
        return f"kind {self._facts[self._fact_of[rank]]}" if rank < self.size and self._fact_of[rank] >= 0 else ""

    def speakers(self) -> list[int]:
        """Of each kind, those that have waited least and longest, which bound the times of the rest.

        Then all of the rarest kinds, since only detail has the sizes of transfers.
        """
        idle = self._idle[self.still]
        rare = self.still[self.sizes[self.kind_of[self.still]] <= _RARE]
        rare = rare[np.lexsort((self.kind_of[rare], self.sizes[self.kind_of[rare]]))]
        return [*self._least(idle), *self._least(idle.max(initial=0) - idle), *rare[:_MOST_FURTHER].tolist()]

    def _least(self, values: Ints) -> list[int]:
        """Of each kind, the lowest rank with the least value. There is a value for each still rank."""
        least = np.full(self.count, np.iinfo(np.int64).max)
        np.minimum.at(least, self.kind_of[self.still], values * self.size + self.still)
        return list((least % self.size).tolist())

    def same_calls(self, ranks: Ints, speakers: Ints) -> list[tuple[int, str]]:
        """By slot, those in a group with differing calls whose own are their speakers'."""
        found = (
            (slot, ranks[self._is_uneven[slot][ranks] & (calls[ranks] == calls[speakers])])
            for slot, calls in self._calls_in.items()
            if self._is_uneven[slot].any()
        )
        return [(slot, pack(alike)) for slot, alike in found if len(alike)]


def ranks_that_state(replies: Replies[Body], fact: str) -> Ints:
    """In order."""
    return in_order(unpack(",".join(replies.facts.get(fact, []))))


def in_order(ranks: Ints) -> Ints:
    """And each once."""
    return np.flatnonzero(np.bincount(ranks)) if len(ranks) > 1000 else np.unique(ranks)
