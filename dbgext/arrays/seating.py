"""Every group of a large job as a number, and for each rank the group in each of its slots."""

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbgext.arrays import Ints
from dbgext.arrays.packed import unpack, unpack_each
from dbgext.protocol.messages.peers import Seat
from dbgext.protocol.ranksets import unpack_members
from dbgext.protocol.seats import SHAPE, Shape

NO_GROUP = -1


class Block(NamedTuple):
    """Groups of one size, with a row of members for each."""

    groups: Ints
    members: Ints


class _Siblings(NamedTuple):
    """All groups of one shape and description. They have the numbers from `start` on."""

    start: int
    shape: Shape

    def groups_of(self, ranks: Ints) -> Ints:
        size, stride, phase = self.shape
        lines = ranks // stride
        groups: Ints = self.start + ((lines - phase) // size).clip(0) * stride + ranks - lines * stride
        return groups

    def members_of(self, groups: Ints) -> Ints:
        size, stride, phase = self.shape
        rows, lanes = np.divmod(groups - self.start, stride)
        members: Ints = ((rows * size + phase) * stride + lanes)[:, None] + np.arange(size) * stride
        return members


class Seating:
    """Groups with a name have the lowest numbers. Not every number is a group."""

    def __init__(self, seats: Iterable[Seat], size: int) -> None:
        self.size = size
        named: dict[tuple[str, str], int] = {}
        in_named: dict[int, tuple[list[int], list[str]]] = {}
        in_shaped: dict[tuple[str, str], dict[int, list[str]]] = {}
        for slot, name, members, ranks in seats:
            if members.startswith(SHAPE):
                in_shaped.setdefault((name, members), {}).setdefault(slot, []).append(ranks)
            else:
                groups, holders = in_named.setdefault(slot, ([], []))
                groups.append(named.setdefault((name, members), len(named)))
                holders.append(ranks)
        slots = {*in_named, *(slot for by_slot in in_shaped.values() for slot in by_slot)}
        self.group_in: dict[int, NDArray[np.int32]] = {
            slot: np.full(size, NO_GROUP, np.int32) for slot in sorted(slots)
        }
        self._named, self.count = list(named), len(named)
        for slot, (groups, holders) in in_named.items():
            seated, of_seat = unpack_each(holders)
            self.group_in[slot][seated] = np.array(groups)[of_seat]
        self._siblings = [self._seat_siblings(Shape.parse(shape), own) for (_, shape), own in in_shaped.items()]

    def _seat_siblings(self, shape: Shape, by_slot: dict[int, list[str]]) -> _Siblings:
        siblings = _Siblings(self.count, shape)
        self.count += (self.size // (shape.size * shape.stride) + 1) * shape.stride
        for slot, holders in by_slot.items():
            seated = unpack(",".join(holders))
            self.group_in[slot][seated] = siblings.groups_of(seated)
        return siblings

    def name_of(self, group: int) -> str:
        """Empty if its members have stated only its shape."""
        return self._named[group][0] if group < len(self._named) else ""

    def members_of(self, group: int) -> tuple[int, ...]:
        if group < len(self._named):
            return unpack_members(self._named[group][1])
        siblings = self._siblings[bisect.bisect(self._siblings, group, key=lambda each: each.start) - 1]
        return tuple(siblings.members_of(np.array([group]))[0].clip(0, self.size - 1).tolist())

    def blocks(self) -> Iterator[Block]:
        """One at a time, since each may have every rank."""
        members, groups = unpack_each([members for _, members in self._named])
        sizes = np.bincount(groups, minlength=len(self._named))
        for size in np.unique(sizes[sizes > 0]).tolist():
            yield Block(np.flatnonzero(sizes == size), members[sizes[groups] == size].reshape(-1, size))
        exists = np.zeros(self.count + 1, bool)  # The last is for NO_GROUP.
        for group_of in self.group_in.values():
            exists[group_of] = True
        ends = [each.start for each in self._siblings[1:]] + [self.count]
        for siblings, end in zip(self._siblings, ends, strict=False):
            own = siblings.start + np.flatnonzero(exists[siblings.start : end])
            yield Block(own, siblings.members_of(own).clip(0, self.size - 1))
