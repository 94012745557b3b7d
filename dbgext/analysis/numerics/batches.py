"""Ranks of a data-parallel group that are given the same batches."""

from typing import NamedTuple

from dbgext.protocol.ranksets import unpack_members
from dbgext.tables.history import Histories

_FEWEST_STEPS, _MOST_STEPS = 8, 64
_FEWEST_DISTINCT = 4  # A benchmark feeds one made-up batch for ever.


class Twins(NamedTuple):
    ranks: list[int]
    group: str
    steps: int  # The latest, in all of which they had equal inputs.


def find_twins(histories: Histories) -> list[Twins]:
    checked = histories.numerics
    groups = sorted({group for numerics in checked.values() for group in numerics["data_groups"]})
    found = []
    for group in groups:
        batches = {rank: dict(checked[rank]["batches"]) for rank in unpack_members(group) if rank in checked}
        batches = {rank: by_tick for rank, by_tick in batches.items() if by_tick}
        ticks = sorted(set.intersection(*map(set, batches.values())))[-_MOST_STEPS:] if batches else []
        alike: dict[tuple[int, ...], list[int]] = {}
        for rank, by_tick in batches.items():
            alike.setdefault(tuple(by_tick[tick] for tick in ticks), []).append(rank)
        found += [
            Twins(ranks, group, len(ticks))
            for hashes, ranks in alike.items()
            if len(ranks) > 1 and len(hashes) >= _FEWEST_STEPS and len(set(hashes)) >= _FEWEST_DISTINCT
        ]
    return found
