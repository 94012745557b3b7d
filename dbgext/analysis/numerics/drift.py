"""Replicas that should be equal, and are not.

DDP and DTensor declare which ranks hold the same weight. Where nothing does, ranks count as replicas if all of their
weights moved alike in the first steps.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dbgext.protocol.messages.history import Numerics, PieceHistory, Reading, Tie
from dbgext.protocol.ranksets import has_several
from dbgext.tables.history import Histories

# A difference counts from this share of the weight's norm. Even equal weights may be summed in another order.
_TOLERANCE: dict[Tie, float] = {"exact": 1e-5, "loose": 1e-5, "close": 2e-2}
_LEARNED_TOLERANCE = _NORM_TOLERANCE = 1e-3
_LEARNING_READINGS = 4
MOST_SPEAKERS = 4
# Local SGD lets its replicas part, and averages them now and then.
_LEARNED_PATIENCE, _LOOSE_PATIENCE = 32, 128

Sides = list[list[int]]  # Ranks that agree, the largest side first.


class Parting(NamedTuple):
    """Of one weight, in one set of replicas."""

    name: str
    step: int  # After which it was first seen.
    last_equal_step: int | None
    sides: Sides
    changers: list[int]  # Those alone on which it was changed outside the optimizer.
    distance: float  # Roughly, as a share of its norm.
    is_loose: bool

    @property
    def culprits(self) -> list[int]:
        has_majority = len(self.sides[0]) > len(self.sides[1])
        return self.changers or (sorted(rank for side in self.sides[1:] for rank in side) if has_majority else [])

    @property
    def ranks(self) -> list[int]:
        return sorted(rank for side in self.sides for rank in side)


@dataclass(frozen=True)
class _Replicas:
    name: str
    readings: dict[int, dict[int, Reading]]  # By rank and tick.
    tolerance: float
    patience: int  # Steps.
    is_loose: bool = False


def find_partings(histories: Histories) -> list[Parting]:
    """The earliest first."""
    checked = histories.numerics
    found = [_examine(replicas) for replicas in (*_declared(checked), *_learned(checked))]
    are_averaged = any(has_met_again for _, has_met_again in found)
    partings = [parting for parting, _ in found if parting and not (are_averaged and parting.is_loose)]
    return sorted(partings, key=lambda parting: parting.step)


def _is_declared(piece: PieceHistory) -> bool:
    return has_several(piece["replicas"])


def _by_tick(piece: PieceHistory) -> dict[int, Reading]:
    return {reading[0]: reading for reading in piece["readings"]}


def _declared(checked: dict[int, Numerics]) -> Iterator[_Replicas]:
    alike: dict[tuple[str, int, str], dict[int, PieceHistory]] = {}
    for rank, numerics in checked.items():
        for piece in filter(_is_declared, numerics["pieces"]):
            alike.setdefault((piece["name"], piece["part"], piece["replicas"]), {})[rank] = piece
    for (name, _, _), pieces in alike.items():
        ties = {piece["tie"] for piece in pieces.values()}
        readings, is_loose = {rank: _by_tick(piece) for rank, piece in pieces.items()}, "loose" in ties
        yield _Replicas(name, readings, max(map(_TOLERANCE.__getitem__, ties)), _LOOSE_PATIENCE * is_loose, is_loose)


def _learned(checked: dict[int, Numerics]) -> Iterator[_Replicas]:
    alike: dict[str, dict[int, list[PieceHistory]]] = {}
    for rank, numerics in checked.items():
        pieces = [piece for piece in numerics["pieces"] if not _is_declared(piece)]
        starts = [[each[:3] for each in piece["readings"][:_LEARNING_READINGS]] for piece in pieces]
        if any(len({total for _, _, total in start}) == _LEARNING_READINGS for start in starts):
            alike.setdefault(repr([[piece["name"] for piece in pieces], starts]), {})[rank] = pieces
    for by_rank in alike.values():
        for copies in zip(*by_rank.values(), strict=True):
            readings = dict(zip(by_rank, map(_by_tick, copies), strict=True))
            yield _Replicas(copies[0]["name"], readings, _LEARNED_TOLERANCE, _LEARNED_PATIENCE)


def _examine(replicas: _Replicas) -> tuple[Parting | None, bool]:
    """The parting, if it lasts; and whether the replicas have come together again after an earlier one."""
    common = set.intersection(*map(set, replicas.readings.values()))
    latest = {rank: readings[max(common)] for rank, readings in replicas.readings.items()} if common else {}
    if len(latest) < 2 or not all(math.isfinite(float(reading[3])) for reading in latest.values()):
        return None, False
    sides = _sides(latest, replicas.tolerance)
    if len(sides) == 1 and not replicas.is_loose:
        return None, False
    series = _series(replicas, sides, max(common))
    apart = [len(_sides(readings, replicas.tolerance)) > 1 for readings in series]
    first = len(apart) - apart[::-1].index(False) if False in apart else 0
    has_met_again = any(apart[:first])
    if first == len(series) or (has_met_again and replicas.patience):
        return None, has_met_again
    if _step_of(latest) - _step_of(series[first]) < replicas.patience:
        return None, False
    changers = [side for side in sides if _is_changed_outside(replicas, side, series[first][sides[0][0]][0])]
    parting = Parting(
        replicas.name,
        _step_of(series[first]),
        _step_of(series[first - 1]) if first else None,
        sides,
        sorted(rank for side in changers for rank in side) if len(changers) < len(sides) else [],
        max(_distance(latest[sides[0][0]], latest[side[0]]) for side in sides[1:]),
        replicas.is_loose,
    )
    return parting, has_met_again


def _series(replicas: _Replicas, sides: Sides, last_tick: int) -> list[dict[int, Reading]]:
    """By time, the readings of one rank for each side. Only those are asked for all that they have."""
    speakers = [side[0] for side in sides[:MOST_SPEAKERS]] if len(sides) > 1 else sides[0]
    ticks = set.intersection(*(set(replicas.readings[rank]) for rank in speakers))
    return [{rank: replicas.readings[rank][tick] for rank in speakers} for tick in sorted(ticks) if tick <= last_tick]


def _is_changed_outside(replicas: _Replicas, side: list[int], since: int) -> bool:
    return any(reading[4] for tick, reading in replicas.readings[side[0]].items() if tick >= since)


def _step_of(readings: dict[int, Reading]) -> int:
    return max(reading[1] for reading in readings.values())


def _sides(readings: dict[int, Reading], tolerance: float) -> Sides:
    sides: Sides = []
    for rank, reading in sorted(readings.items(), key=lambda item: float(item[1][2])):
        if sides and _are_equal(readings[sides[-1][0]], reading, tolerance):
            sides[-1].append(rank)
        else:
            sides.append([rank])
    return sorted(map(sorted, sides), key=lambda side: (-len(side), side))


def _are_equal(one: Reading, other: Reading, tolerance: float) -> bool:
    total, norm = float(one[2]), float(one[3])
    # A sum has the rounding of its partial sums, which are four times as large where the weights are all alike.
    sums_agree = abs(total - float(other[2])) <= tolerance * norm + _TOLERANCE["exact"] * abs(total)
    return one[2:4] == other[2:4] or (
        sums_agree and abs(norm - float(other[3])) <= max(tolerance, _NORM_TOLERANCE) * norm
    )


def _distance(one: Reading, other: Reading) -> float:
    """Random differences add up to about their own norm."""
    difference = max(abs(float(one[column]) - float(other[column])) for column in (2, 3))
    return difference / max(float(one[3]), float(other[3]), 1e-30)
