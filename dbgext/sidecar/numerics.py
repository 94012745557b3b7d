"""What the checks of `--numerics` have shown so far, in bounded space."""

import hashlib
import zlib
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from dbgext.protocol.messages.history import Check, Episode, Flaw, Numerics, Piece, PieceHistory, Reading
from dbgext.protocol.numerics import is_of_the_forward_pass, ticks_passed
from dbgext.protocol.ranksets import has_several
from dbgext.sidecar.thinning import Thinning

_KEPT_EPISODES = 16
_KEPT_BATCHES = 128
_FIRST_LOSSES, _BLOWN_UP = 2, 1000
_FIRST_READINGS = 6  # Of each piece. They show which ranks began as replicas.
_ALL_READINGS, _FEW_READINGS = 4096, 512  # Recent ones, of all pieces together.
_DIGEST_TICKS = 16  # Ranks that are asked within so many steps digest the same readings.


@dataclass
class _Record:
    piece: Piece
    later: Thinning[Reading]
    first: list[Reading] = field(default_factory=list)
    latest: Reading | None = None
    spoiling: tuple[Reading, ...] = ()  # The last that was finite, and the next.


class NumericsLog:
    def __init__(self) -> None:
        self._latest: Check | None = None
        self._episodes: deque[Episode] = deque(maxlen=_KEPT_EPISODES)
        self._batches: deque[tuple[int, int]] = deque(maxlen=_KEPT_BATCHES)
        self._records: dict[tuple[str, int], _Record] = {}
        self._first_losses: list[float] = []
        self._last_loss = 0.0
        self._share = _ALL_READINGS

    def note(self, check: Check) -> None:
        if self._latest and check["plan"] != self._latest["plan"]:
            self._records.clear()
        self._latest = check
        if check["flaw"]:
            self._note_flaw(check["flaw"], check)
        elif self._episodes and check["step"] == 0:  # Without an optimizer, all passes are in that step.
            self._episodes[-1] |= {"steps": 0, "bad_losses": 0}
        if isinstance(check["loss"], float):
            self._last_loss = abs(check["loss"])
            self._first_losses += [self._last_loss] * (len(self._first_losses) < _FIRST_LOSSES)
        if check["batch"]:
            self._batches.append(check["batch"])
        for piece, reading in check["readings"]:
            self._note_reading(piece, reading)

    def _note_flaw(self, flaw: Flaw, check: Check) -> None:
        if not self._episodes or flaw["step"] > self._episodes[-1]["last_step"] + 1:
            self._episodes.append({"first": flaw, "last_step": 0, "steps": 0, "bad_losses": 0, "is_held": False})
            self._episodes[-1]["had_blown_up"] = self._last_loss > _BLOWN_UP * max(self._first_losses, default=0.0) > 0
        episode, is_forward = self._episodes[-1], is_of_the_forward_pass(flaw)
        if is_forward and flaw["is_scaled"] and not episode["bad_losses"] and episode["steps"] < _KEPT_EPISODES:
            episode["first"] = flaw  # The overflows before it were the scaler's.
        episode["last_step"] = flaw["step"]
        episode["steps"] += 1
        episode["bad_losses"] += is_forward
        episode["is_held"] |= check["is_held"]

    def _note_reading(self, piece: Piece, reading: Reading) -> None:
        if (key := (piece["name"], piece["part"])) not in self._records:
            self._records[key] = _Record(piece, Thinning(self._share, self._share, _scrambled_tick))
            self._fit_records()
        record = self._records[key]
        if record.latest and isinstance(reading[2], str) and not isinstance(record.latest[2], str):
            record.spoiling = record.latest, reading
        record.piece, record.latest = piece, reading
        (record.first.append if len(record.first) < _FIRST_READINGS else record.later.add)(reading)

    def _fit_records(self) -> None:
        """How many pieces there are shows only as their turns come."""
        share = self._share
        while share > 4 and share * len(self._records) > _ALL_READINGS:
            share //= 2
        if share < self._share:
            self._share = share
            for record in self._records.values():
                readings, record.later = record.later.items(), Thinning(share, share, _scrambled_tick)
                for reading in readings:
                    record.later.add(reading)

    def describe(self, readings: Literal["none", "few", "all"]) -> Numerics | None:
        if (latest := self._latest) is None:
            return None
        return {
            "checked_step": latest["step"],
            "episodes": [episode.copy() for episode in self._episodes],
            "pieces": []
            if readings == "none"
            else [self._history(r, readings == "all") for r in self._records.values()],
            "data_groups": latest["data_groups"],
            "batches": list(self._batches),
            "learning_rates": latest["learning_rates"],
        }

    def _history(self, record: _Record, is_whole: bool) -> PieceHistory:
        most = max(_FEW_READINGS // len(self._records), 3)
        later = record.later.items() if is_whole else list(record.later.recent)[-most:]
        by_tick = {reading[0]: reading for reading in (*record.first, *record.spoiling, *later)}
        return {**record.piece, "readings": [by_tick[tick] for tick in sorted(by_tick)]}

    def facts(self) -> list[str]:
        """For a large job: what tells the ranks that are worth asking."""
        facts = [f"flaw {e['first']['step']} {e['first']['phase']}" for e in list(self._episodes)[-1:]]
        series = [(r.piece["replicas"], [*r.first, *r.later.recent]) for r in self._records.values()]
        horizon = max((ticks_passed(readings[-1][0]) for _, readings in series), default=0) // _DIGEST_TICKS
        sums: dict[str, list[object]] = {}
        for replicas, readings in series:
            before = (reading for reading in reversed(readings) if ticks_passed(reading[0]) < horizon * _DIGEST_TICKS)
            sums.setdefault(replicas, []).append(next((reading[2] for reading in before), None))
        digests = {
            ranks: hashlib.blake2b(repr(each).encode(), digest_size=6).hexdigest() for ranks, each in sums.items()
        }
        return facts + [
            f"weights {horizon}/{ranks} {digest}" for ranks, digest in digests.items() if has_several(ranks)
        ]


def _scrambled_tick(reading: Reading) -> int:
    """A piece is read at only some ticks, which may all be odd."""
    return zlib.crc32(b"%d" % reading[0])
