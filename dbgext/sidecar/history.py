"""The rank's pace so far, from heartbeats. It outlasts the recorder's ring, and the rank's ability to answer."""

import threading
import time
from collections import deque

from dbgext.protocol.messages.channel import Beat, PauseChange
from dbgext.protocol.messages.looks import Pause, Place

MIN_PAUSE_S = 0.9
_KEPT_PAUSES = 24
_KEPT_PLACES = 12
_KEPT_BEATS = 600
_MIN_BEAT_GAP_S = 0.4
_RECENT_S = 2.0


def bare_beat(issued: int) -> Beat:
    """For a rank of which nothing else is known."""
    return {
        "issued": issued,
        "place": None,
        "init": "unknown",
        "importing": False,
        "held": False,
        "paused": None,
        "debugged": False,
    }


_NO_BEAT = bare_beat(0)


def _hashable(place: Place) -> Place:
    """JSON has made a list of it."""
    file, function, line = place
    return file, function, line


class History:
    def __init__(self) -> None:
        self.last_beat = _NO_BEAT
        self.heard = time.time()
        self.pause_began = time.monotonic()
        self._pauses: list[Pause] = []  # The longest times without communication, and where they were spent.
        self._samples: list[Beat] = []
        self._was_held = False
        self._noting = threading.Lock()
        self._places: deque[tuple[float, Place, Place | None]] = deque(maxlen=_KEPT_BEATS)

    def note_pause_change(self, change: PauseChange) -> None:
        with self._noting:
            self.last_beat = {**self.last_beat, "paused": change["paused"], "pause_changes": change["number"]}

    def note(self, beat: Beat) -> None:
        """A heartbeat that was on its way while a pause began or ended must not undo that."""
        with self._noting:
            known = self.last_beat.get("pause_changes", 0)
            is_older = beat.get("pause_changes", 0) < known
            self._note({**beat, "paused": self.last_beat["paused"], "pause_changes": known} if is_older else beat)

    def _note(self, beat: Beat) -> None:
        now = time.monotonic()
        # Looks add beats out of turn, which would weigh their moment too much.
        if beat["place"] and (not self._places or now - self._places[-1][0] > _MIN_BEAT_GAP_S):
            innermost = beat.get("innermost")
            self._places.append((now, _hashable(beat["place"]), innermost and _hashable(innermost)))
        is_first = self.last_beat is _NO_BEAT
        if is_first or beat["issued"] != self.last_beat["issued"] or beat["paused"]:
            self._end_pause(now - self.pause_began, beat["issued"])
            self.pause_began, self._samples, self._was_held = now, [], False
        elif len(self._samples) < 200:
            self._samples.append(beat)
        self._was_held |= beat["held"]
        self.last_beat, self.heard = beat, time.time()

    def _end_pause(self, seconds: float, issued: int) -> None:
        # Imports happen once, and a debugger's pause is not the job's: neither says what is normal.
        is_import = 2 * sum(sample["importing"] for sample in self._samples) > len(self._samples)
        if seconds >= MIN_PAUSE_S and self.last_beat["issued"] and not self._was_held and not is_import:
            places = list(dict.fromkeys(_hashable(sample["place"]) for sample in self._samples if sample["place"]))
            longest = sorted(self._pauses, key=lambda pause: -pause["seconds"])[: _KEPT_PAUSES - 1]
            self._pauses = [*longest, {"seconds": seconds, "places": places[:_KEPT_PLACES], "ended_at": issued}]

    def idle_for(self) -> float:
        """At least this long since the rank last communicated."""
        return time.monotonic() - self.pause_began

    def places_since(self, seconds: float) -> list[tuple[Place, Place | None]]:
        """The user's line and the innermost one, at each heartbeat."""
        return [(own, inner) for when, own, inner in list(self._places) if when >= time.monotonic() - seconds]

    def stayed_for(self, lines: tuple[int, int] | None = None) -> float:
        """For how long, in the present pause, the heartbeats have come from one line, or from within these."""
        places, since = list(self._places), time.monotonic()
        for when, (file, function, line), _ in reversed(places):
            is_inside = lines is not None and lines[0] <= line <= lines[1]
            if (file, function, line) != places[-1][1] and not is_inside:
                return min(time.monotonic() - since, self.idle_for())
            since = when
        return self.idle_for()

    def recent_places(self) -> list[Place]:
        return list(dict.fromkeys(own for own, _ in self.places_since(min(self.idle_for(), _RECENT_S))))

    def longest_pause_here(self) -> float:
        """Of the earlier ones in the function of the last heartbeat, or at its line if that is in none."""
        place = self.last_beat["place"]
        depth = 3 if place and place[1] == "<module>" else 2
        here = _hashable(place)[:depth] if place else None
        alike = (each for each in self._pauses if not each["places"] or any(p[:depth] == here for p in each["places"]))
        return max((pause["seconds"] for pause in alike), default=0.0)

    def pauses(self) -> list[Pause]:
        return self._pauses
