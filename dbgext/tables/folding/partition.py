"""The classes of ranks and the families of groups. Each has a colour: a hash of all that sets it apart."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dbgext.arrays import Bools, Hashes, Ints, mix
from dbgext.arrays.seating import NO_GROUP, Block
from dbgext.tables.folding import wait_chains
from dbgext.tables.folding.traits import Traits
from dbgext.tables.folding.wait_chains import Edges

_MOST_KEPT_APART = 256
_NEIGHBOURS = 3  # A rank, and its peers on both sides.


class Partition(NamedTuple):
    stand_ins: Ints  # For each rank, the lowest of its class.
    families: Ints  # For each group, the first of its family.
    members: dict[int, tuple[int, ...]]  # By family, the stand-ins in it.


class _Seats(NamedTuple):
    """For each member of a block's groups."""

    states: Ints  # Numbers from 1 for those who have stated the group, and below 0 for the others.
    is_pending: Bools
    stands_at: Ints


def partition(traits: Traits) -> Partition:
    return _Painter(traits).partition()


class _Painter:
    def __init__(self, traits: Traits) -> None:
        self._traits, self._seating, self._size = traits, traits.seating, len(traits.sources)
        entries = traits.look.entries
        self._is_free = ~traits.look.ranks["rank"].isin(entries.loc[~entries["done"], "rank"]).to_numpy()  # By source.
        self._is_apart = traits.has_answered | self._may_be_roots()
        self._edges: list[Edges] = []
        self._state_numbers: dict[object, int] = {}
        self._unstated: list[tuple[Ints, Ints]] = []  # Ranks and groups.

    def partition(self) -> Partition:
        colours, group_colours = self._own_colours(), np.zeros(self._seating.count, np.uint64)
        nodes = np.concatenate([self._chain_colours(colours), group_colours])
        states = [self._read_block(block, nodes) for block in self._seating.blocks()]
        for distance, ranks in self._traits.awaited_distances.items():
            self._edges.append(Edges(ranks, ranks + distance, np.full(len(ranks), distance)))
        chains = wait_chains.refined(nodes, self._edges)
        colours = mix(colours, chains[: self._size]) + self._peer_colours(colours)
        for (groups, members), own in zip(self._seating.blocks(), states, strict=True):
            # A group with a rank that is kept apart is a family of its own. So each speaker has its real groups.
            is_single = self._is_apart[members].any(axis=1)
            group_colours[groups] = mix(chains[self._size + groups], np.where(is_single, groups, -members.shape[1]))
            np.add.at(colours, members.ravel(), mix(group_colours[groups, None], own).ravel())
        stand_ins, families = _lowest_alike(colours), _lowest_alike(group_colours)
        return Partition(stand_ins, families, self._members(stand_ins, families))

    def _may_be_roots(self) -> Bools:
        """The rarest of those with nothing pending. A verdict by elimination has to count them one by one."""
        traits, look = self._traits, self._traits.look
        sizes = pd.Series(traits.source_sizes, look.ranks["rank"])[
            self._is_free & (traits.source_sizes > 1)
        ].sort_values()
        found = np.zeros(self._size, bool)
        found[traits.described_by(sizes.index[sizes.cumsum() <= _MOST_KEPT_APART].to_numpy())] = True
        return found

    def _own_colours(self) -> Hashes:
        traits, ranks = self._traits, np.arange(self._size)
        colours = mix(np.where(self._is_apart, ranks + self._size, traits.sources), 0)
        # A class must not be its own peer, nor have one class on both sides.
        strides = np.zeros(self._size, int)
        for distance in sorted(filter(None, traits.distances), key=abs, reverse=True):
            strides[traits.distances[distance]] = abs(distance)
        linked = np.flatnonzero(strides)
        colours[linked] = mix(colours[linked], linked // strides[linked] % _NEIGHBOURS)
        creations = traits.look.creations
        for number, needs in enumerate({id(each): each for each in creations["needs"][~creations["done"]]}.values()):
            needed = np.array(needs, int).clip(0, self._size - 1)
            colours[needed] = mix(colours[needed], number)
        return colours

    def _chain_colours(self, own: Hashes) -> Hashes:
        """To those behind it, a rank that waits is only one of its kind. Else each speaker would set its own apart."""
        traits, numbers = self._traits, np.zeros(self._size, np.uint64)
        waiting = [rank for rank in traits.look.ranks["rank"][~self._is_free].tolist() if rank in traits.stated]
        numbers[waiting] = pd.factorize(np.array([traits.stated[rank] for rank in waiting], object))[0] + 1
        kinds = numbers[traits.sources]
        return np.where(kinds > 0, kinds, own)

    def _read_block(self, block: Block, nodes: Hashes) -> NDArray[np.int32]:
        """Notes the colours and edges of its groups in the graph of waits, and returns their members' states."""
        groups, members = block
        seats = self._seats(block)
        nodes[self._size + groups] = _signatures(seats)
        rows, columns = np.nonzero(seats.states < 0)
        self._unstated.append((members[rows, columns], groups[rows]))
        rows, columns = np.nonzero(seats.stands_at < seats.stands_at.max(axis=1, keepdims=True))
        self._edges.append(Edges(self._size + groups[rows], members[rows, columns], np.zeros(len(rows), int)))
        rows, columns = np.nonzero(seats.stands_at)
        self._edges.append(Edges(members[rows, columns], self._size + groups[rows], seats.states[rows, columns]))
        return seats.states.astype(np.int32)

    def _seats(self, block: Block) -> _Seats:
        traits, sources = self._traits, self._traits.sources[block.members]
        seats = _Seats(-1 - sources, np.zeros(sources.shape, bool), np.zeros(sources.shape, int))
        for slot, group_of in self._seating.group_in.items():
            if not (is_here := group_of[block.members] == block.groups[:, None]).any():
                continue
            # Each source has two rows: the second is for the ranks that share its sizes.
            row_of, table = np.zeros(self._size, np.int32), [(-1, 0, 0)] * 2
            for (source, own_slot), state in traits.seat_states.items():
                if own_slot == slot:
                    row_of[source] = len(table)
                    for key in (state.calls, (state.calls, state.sizes)):
                        number = self._state_numbers.setdefault(key, len(self._state_numbers) + 1)
                        table.append((number, state.is_pending, state.stands_at))
            rows = row_of[sources] + traits.shares_sizes[slot][block.members]
            for column, values in zip(seats, np.array(table).T, strict=True):
                np.copyto(column, values.astype(column.dtype)[rows], where=is_here)
        return seats

    def _peer_colours(self, own: Hashes) -> Hashes:
        colours = np.zeros_like(own)
        for distance, ranks in self._traits.distances.items():
            colours[ranks] += mix(own[ranks + distance], 2 * distance)
            colours[ranks + distance] += mix(own[ranks], 2 * distance + 1)
        return colours

    def _members(self, stand_ins: Ints, families: Ints) -> dict[int, tuple[int, ...]]:
        shown = np.flatnonzero(stand_ins == np.arange(self._size))
        seats = [(shown, group_of[shown].astype(int)) for group_of in self._seating.group_in.values()]
        for ranks, groups in self._unstated:
            is_shown = stand_ins[ranks] == ranks
            seats.append((ranks[is_shown], groups[is_shown]))
        found: dict[int, set[int]] = {}
        for ranks, groups in seats:
            is_seated = groups != NO_GROUP
            for rank, family in zip(ranks[is_seated].tolist(), families[groups[is_seated]].tolist(), strict=True):
                found.setdefault(family, set()).add(rank)
        return {family: tuple(sorted(ranks)) for family, ranks in found.items()}


def _signatures(seats: _Seats) -> Hashes:
    """For each group, a hash of its members' states.

    Counts are part of it only where they could decide a vote, and silent members only where something is pending.
    Otherwise a few silent hosts would set nearly every group apart.
    """
    states = np.sort(seats.states, axis=1)
    starts = np.flatnonzero(np.diff(states, axis=1, prepend=0))
    rows, states, counts = starts // states.shape[1], states.ravel()[starts], np.diff(starts, append=states.size)
    is_heard, is_pending = states > 0, np.asarray(seats.is_pending.any(axis=1))[rows]
    is_minority = is_heard & (2 * counts <= np.bincount(rows, counts * is_heard)[rows])
    sums = np.zeros(len(seats.states), np.uint64)
    np.add.at(sums, rows, mix(mix(states, 0), counts * (is_minority & is_pending)) * (is_heard | is_pending))
    return sums


def _lowest_alike(colours: Hashes) -> Ints:
    numbers, distinct = pd.factorize(colours, size_hint=1024)
    lowest = np.full(len(distinct), len(colours))
    np.minimum.at(lowest, numbers, np.arange(len(colours)))
    return lowest[numbers]
