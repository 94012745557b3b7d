"""Sets of ranks, written as `0-3,7`."""

import array
import bisect
import itertools
import operator
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

from dbgext.protocol.errors import DbgextError

MAX_RANK = 10_000_000
Ranks: TypeAlias = str | int | Iterable[int]

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


if TYPE_CHECKING:
    _Array = array.array[int]
else:
    _Array = array.array  # It takes no subscript before Python 3.12.


class SortedRanks(_Array):
    """In order, and each once. Naming a million of them takes no longer than naming ten."""


def parse_ranks(ranks: Ranks) -> list[int]:
    """The sorted ranks named by text, a number or a collection of numbers."""
    problem = DbgextError(f"Cannot read the ranks {str(ranks)[:60]!r}. Write them like 0-3,7.")
    if isinstance(ranks, str):
        spans = []
        for part in ranks.split(","):
            if not (match := _RANGE.fullmatch(part)):
                raise problem
            spans.append((int(match[1]), int(match[2] or match[1])))
    else:
        try:
            spans = [(operator.index(r),) * 2 for r in (ranks if isinstance(ranks, Iterable) else [ranks])]
        except TypeError:
            raise problem from None
    if not spans or not all(0 <= first <= last <= MAX_RANK for first, last in spans):
        raise problem
    found: list[int] = []
    for first, last in sorted(spans):
        found += range(max(first, found[-1] + 1) if found else first, last + 1)
    return found


def format_ranks(ranks: Iterable[int], most: int | None = None) -> str:
    """`0-3,7`, cut after `most` ranges. Many ranks at even distances are `0,8,…,4088`."""
    ordered = sorted_ranks(ranks)
    if most and len(ordered) > max(most, 3) and _is_strided(ordered):
        return f"{ordered[0]},{ordered[1]},…,{ordered[-1]}"
    spans = _spans(ordered)
    text = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in itertools.islice(spans, most))
    return f"{text},… ({len(ordered):,} in all)" if next(spans, None) else text


def name_ranks(ranks: Iterable[int], most: int = 8) -> str:
    """`rank 2` or `ranks 0-1,3`, short enough for a sentence."""
    ordered = sorted_ranks(ranks)
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {format_ranks(ordered, most)}"


def sorted_ranks(ranks: Iterable[int]) -> SortedRanks:
    return ranks if isinstance(ranks, SortedRanks) else SortedRanks("q", sorted(set(ranks)))


def _is_strided(ordered: Sequence[int]) -> bool:
    even = range(ordered[0], ordered[-1] + 1, ordered[1] - ordered[0])
    return even.step > 1 and len(even) == len(ordered) and all(map(operator.eq, even, ordered))


def _spans(ordered: Sequence[int]) -> Iterator[tuple[int, int]]:
    start = 0
    while start < len(ordered):
        # Within a span, each rank is equally far ahead of its index.
        end = bisect.bisect(
            range(len(ordered)), ordered[start] - start, start, key=lambda index: ordered[index] - index
        )
        yield ordered[start], ordered[end - 1]
        start = end


def select_ranks(wanted: list[int] | None, known: Collection[int], name: str) -> set[int]:
    if unknown := [rank for rank in wanted or [] if rank not in known]:
        raise DbgextError(f"{name} has no {name_ranks(unknown)}. Choose from {format_ranks(known, most=8)}.")
    return set(known if wanted is None else wanted)


def pack_members(members: Iterable[int]) -> str:
    """A group's global ranks, in group order, as `first:count:stride` runs. A strided group of any size is short."""
    runs: list[list[int]] = []
    for rank in members:
        if runs and runs[-1][1] == 1:
            runs[-1][1:] = 2, rank - runs[-1][0]
        elif runs and rank == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][1] += 1
        else:
            runs.append([rank, 1, 1])
    return ",".join(":".join(map(str, run)) for run in runs)


def unpack_members(packed: str) -> tuple[int, ...]:
    runs = _runs(packed)
    if sum(max(count, 0) for _, count, _ in runs) > MAX_RANK:
        raise ValueError("the group is too large")
    spans = (
        range(first, first + count * stride, stride) if stride else [first] * count for first, count, stride in runs
    )
    return tuple(itertools.chain.from_iterable(spans))


def bounds_of(packed: str) -> tuple[int, int] | None:
    """The lowest and the highest member, if any, without unpacking them. Raises ValueError for other text."""
    ends = [end for first, count, stride in _runs(packed) if count > 0 for end in (first, first + (count - 1) * stride)]
    return (min(ends), max(ends)) if ends else None


def has_several(packed: str) -> bool:
    bounds = bounds_of(packed)
    return bounds is not None and bounds[0] < bounds[1]


def member_at(packed: str, index: int) -> int | None:
    for first, count, stride in _runs(packed):
        if 0 <= index < count:
            return first + index * stride
        index -= count
    return None


def _runs(packed: str) -> list[tuple[int, ...]]:
    return [tuple(map(int, run.split(":"))) for run in packed.split(",") if run]
