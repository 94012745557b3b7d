"""Keeping a verdict current at little cost: poll the pulse, and diagnose only when that gives a reason."""

from collections.abc import Callable
from dataclasses import dataclass

from dbgext.analysis.hangs.pace import FIRST_COLLECTIVES, FLOOR_S
from dbgext.gathering.asking import Asker
from dbgext.gathering.clock import Clock
from dbgext.gathering.pulse import Beat, Pulse
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.text import one_line
from dbgext.results.verdict import Verdict
from dbgext.views.markup import without_backticks

_SHORTEST_POLL_S = 0.5
_LONGEST_POLL_S = 4.0
_STALLED_POLL_S = 1.0
_BACK_OFF = 1.5  # A pause that was found harmless is looked at again when it has grown by this factor.
_SHORT_TIMEOUT_S = 3.0
_RATION = 10  # Routine diagnoses of a large job are this many times as far apart as one takes.
_WITNESSES = 2
_NUMERICS_ROUTINE_S = 10.0  # No pulse shows that replicas have drifted.


@dataclass(eq=False)
class Stall:
    """One hang, from the first verdict that shows it until the ranks that waited move again."""

    clock: Clock
    began: float
    has_history: bool
    waiting: dict[int, Beat]
    standing: dict[int, Beat]  # All sampled ranks that stood still: they speak for a waiter whose host falls silent.

    @property
    def seconds(self) -> float:
        return self.clock.monotonic() - self.began


class Monitor:
    """`phase` is live, ended or lost. A diagnosis dumps every rank's recorder, which is why it is rationed."""

    def __init__(self, ask: Asker, diagnose: Callable[[float], Verdict], patience: float, routine: float) -> None:
        self.phase, self.problem = "live", ""
        self.verdict: Verdict | None = None
        self.stall: Stall | None = None
        self.looks = self.restarts = 0
        self.routine = routine  # Seconds between diagnoses of a job that moves: a hang may spare the sampled ranks.
        self._diagnose, self._patience, self._timeout = diagnose, patience, ask.timeout
        self.clock = ask.clock
        self._pulse = Pulse(ask.within(min(ask.timeout, _SHORT_TIMEOUT_S)))
        self._latest: dict[int, Beat] = {}
        self._judged: dict[int, Beat] = {}
        self._looked, self._look_took = self.clock.monotonic(), 0.0
        self._asked_for = float("inf")

    @property
    def state(self) -> str:
        """The verdict's, while the job is there to be judged. A pause is no fault, but neither does the job move."""
        if self.phase != "live":
            return self.phase
        state = self.verdict.state if self.verdict else "unknown"
        return "paused" if self.paused and state == "healthy" else state

    @property
    def paused(self) -> list[int]:
        return self.verdict.judgement.paused if self.verdict else []

    @property
    def summary(self) -> str:
        if self.phase == "lost":
            return f"LOST: {self.problem}"
        if not self.verdict:
            return "Looking at the job…"
        return f"ENDED. {self.verdict.summary}" if self.phase == "ended" else self.verdict.summary

    @property
    def outcome(self) -> dict[str, str]:
        """The `state` and `summary` of the verdict on a job that has ended, as plain text. Until then it is empty."""
        if not self.verdict or self.phase != "ended":
            return {}
        return {"state": self.verdict.state, "summary": one_line(without_backticks(self.summary), 600)}

    @property
    def timeout(self) -> float:
        """Shorter once a host is known to be silent, or each request would wait it out while the evidence ages."""
        is_silent = any(beat.state == "unreachable" for beat in self._latest.values())
        is_silent |= self.verdict is not None and self.verdict.cause == "unreachable"
        return min(self._timeout, _SHORT_TIMEOUT_S) if is_silent else self._timeout

    def look_in(self, seconds: float) -> None:
        self._asked_for = self.clock.monotonic() + seconds

    def poll(self) -> float:
        """Returns how many seconds may pass before the next poll."""
        try:
            beats = self._pulse.take(self.stall.waiting if self.stall and self.phase == "live" else ())
            if any(beat.pid != self._latest.get(rank, beat).pid for rank, beat in beats.items()):
                self.restarts += 1
                self.stall, self._judged, self._latest = None, {}, {}
                self.look_in(0)
            self._latest |= beats
            phase = "ended" if all(beat.state == "exited" for beat in beats.values()) else "live"
            if phase != self.phase or (phase == "live" and self._has_reason_to_look(beats)):
                self._look(beats)
            self.phase = phase
        except DbgextError as error:
            self.phase, self.problem = "lost", str(error)
            return _LONGEST_POLL_S
        if self.stall or phase == "ended":
            return _STALLED_POLL_S
        # The sidecar knows how long its rank has stood, so nothing is lost by sleeping until it could be too long.
        soonest = min(self._suspicious_at(rank, beat) - beat.idle for rank, beat in beats.items())
        return min(max(soonest, _SHORTEST_POLL_S), _LONGEST_POLL_S)

    def _suspicious_at(self, rank: int, beat: Beat) -> float:
        judged = self._judged.get(rank)
        harmless = judged.idle * _BACK_OFF if judged and judged.issued == beat.issued else 0.0
        return max(self._patience, beat.usual_pause + 1, harmless)

    def _has_reason_to_look(self, beats: dict[int, Beat]) -> bool:
        is_checked = any(beat.checks_numerics for beat in beats.values())
        routine = min(self.routine, _NUMERICS_ROUTINE_S if self.verdict else 0.0) if is_checked else self.routine
        if self.clock.monotonic() >= min(self._looked + max(routine, _RATION * self._look_took), self._asked_for):
            return True
        is_open = self.verdict is not None and self.verdict.state in ("hung", "unknown")
        for rank, beat in beats.items():
            then = self._judged.get(rank, beat)
            has_resumed = is_open and then.idle >= FLOOR_S and then.issued != beat.issued
            has_changed = then.state != beat.state and "gil_held" not in (then.state, beat.state)
            is_newly_paused = beat.state == "paused" and rank not in self._judged
            if has_resumed or has_changed or is_newly_paused or beat.idle >= self._suspicious_at(rank, beat):
                return True
        return False

    def _look(self, beats: dict[int, Beat]) -> None:
        began = self.clock.monotonic()
        verdict = self._diagnose(self.timeout)
        if verdict.is_interrupted:
            raise Interruption
        self.verdict = verdict
        self._look_took = self.clock.monotonic() - began
        self.looks, self._looked, self._asked_for = self.looks + 1, self.clock.monotonic(), float("inf")
        if (settles_in := verdict.judgement.settles_in) is not None:
            self.look_in(max(settles_in, _STALLED_POLL_S))
        self._judged = dict(beats)
        if self.stall and _is_over(self.stall, verdict, beats):
            self.stall = None
        # The sidecars' idle times lag, so a stall that is seen early gets its witnesses at a later look.
        has_ended = all(beat.state == "exited" for beat in beats.values())
        if verdict.state == "hung" and not has_ended and not (self.stall and self.stall.waiting):
            waiters = [arrow.waiters[0] for arrow in verdict.judgement.arrows[:_WITNESSES]]
            self._judged = self._pulse.take(waiters)
            seen = _stall(self.clock, verdict, self._judged, waiters)
            self.stall = self.stall or seen
            self.stall.waiting, self.stall.standing = seen.waiting, seen.standing


def _stall(clock: Clock, verdict: Verdict, beats: dict[int, Beat], waiters: list[int]) -> Stall:
    witnesses = {rank: beat for rank, beat in beats.items() if rank in waiters or not waiters}
    standing = {rank: beat for rank, beat in beats.items() if beat.idle >= FLOOR_S}
    waiting = {rank: beat for rank, beat in witnesses.items() if rank in standing}
    has_history = verdict.cause in ("mismatch", "deadlock", "stopped", "exited") or any(
        (beat.issued or 0) > FIRST_COLLECTIVES for beat in witnesses.values()
    )
    # Before the first collective, the idle time is mostly imports.
    stood = max((beat.idle for beat in waiting.values() if beat.issued), default=0.0)
    return Stall(clock, clock.monotonic() - stood, has_history, waiting, standing)


def _is_over(stall: Stall, verdict: Verdict, beats: dict[int, Beat]) -> bool:
    """A rank that timed out, or that someone has paused to find out why, has not recovered."""
    witnesses = stall.waiting
    reachable = {rank for rank, beat in beats.items() if beat.state != "unreachable"}
    if not witnesses.keys() <= reachable:
        witnesses = {rank: then for rank, then in stall.standing.items() if rank in reachable} or witnesses
    if not all(rank in beats and beats[rank].is_well for rank in witnesses):
        return False
    if witnesses:
        return all(beats[rank].issued != then.issued for rank, then in witnesses.items())
    return verdict.state in ("healthy", "slow", "diverged") and all(beat.is_well for beat in beats.values())
