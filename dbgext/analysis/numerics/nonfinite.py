"""Where values that are not finite began.

A flaw counts only once it has lasted: it has reached the weights, or the loss stays bad, or every step is skipped for
it. An overflow that a scaler handles does none of these, nor does a batch that the job itself leaves out.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dbgext.protocol.messages.history import Episode, Flaw, Numerics, Phase, PieceHistory
from dbgext.protocol.numerics import LASTING_LOSSES
from dbgext.protocol.ranksets import unpack_members
from dbgext.tables.history import Histories

_LASTING_OVERFLOWS = 100  # By then a scaler has tried every scale.
# Within a step, each can cause the later ones on other ranks.
_ORDER: dict[Phase, int] = {"input": 0, "output": 1, "loss": 2, "gradient": 3, "received": 4}
_OF_WEIGHTS = 5


class Spoiled(NamedTuple):
    """A weight that was finite, and no longer is."""

    name: str
    step: int
    last_good_step: int
    was_changed_outside: bool  # The optimizer had left it finite.
    replicas: str


class _Onset(NamedTuple):
    step: int  # Or the pass, in a job that has no optimizer.
    order: int
    rank: int
    what: Flaw | Spoiled
    had_blown_up: bool = False


@dataclass(frozen=True)
class Nonfinite:
    step: int
    is_step_a_pass: bool  # The job has no optimizer.
    first: dict[int, Flaw | Spoiled]  # By rank: those that went wrong before any other.
    is_proven: bool  # None of them can have it from another.
    is_everywhere: bool  # All ranks went wrong at once.
    had_blown_up: bool  # Their losses, in the step before. The weights that all share can cause that.
    clean: list[int]  # Seen to be finite in that step.
    affected: list[int]
    spoiled: Spoiled | None  # The first weight that is known to be.
    held: list[int]


def find_nonfinite(histories: Histories, has_raised: bool = False) -> Nonfinite | None:
    """If the job `has_raised`, a flaw in its last step has lasted long enough."""
    checked = histories.numerics
    spoiled = {rank: found for rank, numerics in checked.items() if (found := _first_spoiled(numerics))}
    lasting = {rank: each["episodes"][-1] for rank, each in checked.items() if _has_lasted(each, has_raised)}
    if not spoiled and not lasting:
        return None
    first_spoiled = min(spoiled.values(), key=lambda each: each.step, default=None)
    starts = [episode["first"]["step"] - 1 for episode in lasting.values()]
    since = min([*starts, first_spoiled.last_good_step + 1] if first_spoiled else starts)
    onsets = [_Onset(each.step, _OF_WEIGHTS, rank, each) for rank, each in spoiled.items()]
    for rank, numerics in checked.items():
        episodes = (each for each in numerics["episodes"] if each is lasting.get(rank) or _may_have_led_to(each, since))
        onsets += [_onset(rank, episode, histories.has_steps) for episode in episodes]
    step, order = min((onset.step, onset.order) for onset in onsets)
    earliest = [onset for onset in onsets if (onset.step, onset.order) == (step, order)]
    first = {onset.rank: onset.what for onset in earliest}
    flawed_then = {onset.rank for onset in onsets if onset.step == step and onset.order <= max(order, _OF_WEIGHTS - 1)}
    held = sorted(rank for rank, episode in lasting.items() if episode["is_held"])
    seen_then = [rank for rank, each in checked.items() if each["checked_step"] >= step or not histories.has_steps]
    is_everywhere = 1 < len(first) == len(checked)
    had_blown_up = order != _ORDER["input"] and any(onset.had_blown_up for onset in earliest)
    others_are_seen = len(seen_then) == len(checked) > 1 or histories.world_size == 1
    stands_out = order == _ORDER["input"] or others_are_seen or first.keys() <= set(held)
    return Nonfinite(
        step=step,
        is_step_a_pass=not histories.has_steps and step > 0,
        first=first,
        is_proven=stands_out and not is_everywhere and not had_blown_up and _is_their_own(first, order, checked),
        is_everywhere=is_everywhere,
        had_blown_up=had_blown_up,
        clean=[rank for rank in seen_then if rank not in flawed_then],
        affected=sorted({onset.rank for onset in onsets}),
        spoiled=first_spoiled,
        held=held,
    )


def _onset(rank: int, episode: Episode, has_steps: bool) -> _Onset:
    flaw = episode["first"]
    step = flaw["step"] if has_steps else flaw.get("backward", flaw["step"])
    return _Onset(step, _ORDER[flaw["phase"]], rank, flaw, episode.get("had_blown_up", False))


def _may_have_led_to(episode: Episode, since: int) -> bool:
    return episode["last_step"] >= since and not episode["first"]["is_scaled"]


def _has_lasted(numerics: Numerics, has_raised: bool) -> bool:
    if not numerics["episodes"] or (episode := numerics["episodes"][-1])["last_step"] < numerics["checked_step"]:
        return False
    if episode["is_held"] or episode["bad_losses"] >= LASTING_LOSSES:
        return True
    if has_raised and not episode["first"]["is_scaled"]:
        return True
    is_frozen = all(len({repr(each[2]) for each in piece["readings"][-2:]}) <= 1 for piece in numerics["pieces"])
    return episode["steps"] >= _LASTING_OVERFLOWS and is_frozen


def _first_spoiled(numerics: Numerics) -> Spoiled | None:
    return min(filter(None, map(_spoiled, numerics["pieces"])), key=lambda each: each.step, default=None)


def _spoiled(piece: PieceHistory) -> Spoiled | None:
    """One that was never finite may be a mask, or unused."""
    readings = piece["readings"]
    good = [number for number, reading in enumerate(readings) if math.isfinite(float(reading[2]))]
    if not good or good[-1] == len(readings) - 1:
        return None
    _, step, _, _, has_changed = readings[good[-1] + 1]
    return Spoiled(piece["name"], step, readings[good[-1]][1], has_changed, piece["replicas"])


def _is_their_own(first: dict[int, Flaw | Spoiled], order: int, checked: dict[int, Numerics]) -> bool:
    """Tensor and pipeline parallelism pass values on within a step. Data parallelism does not."""
    if order == _OF_WEIGHTS:
        return all(
            isinstance(each, Spoiled) and _is_spoiled_here(each, checked.keys() - first) for each in first.values()
        )
    if order == _ORDER["received"]:
        return False
    if order == _ORDER["input"] or len(first) == 1:
        return True
    groups = checked[min(first)]["data_groups"]
    return any(first.keys() <= set(unpack_members(group)) for group in groups)


def _is_spoiled_here(weight: Spoiled, unspoiled: set[int]) -> bool:
    """A shard's gradient comes from all ranks, so only a replica that is still finite clears the others."""
    return weight.was_changed_outside or not unspoiled.isdisjoint(unpack_members(weight.replicas))
