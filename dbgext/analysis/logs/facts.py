"""What the logs show of each rank: what first went wrong in it, and how its process ended."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar, cast

from dbgext.analysis.logs.identities import Identities
from dbgext.analysis.logs.last_words import REACH, is_a_launchers, last_words
from dbgext.protocol.places import Frame, Stack, own_frame
from dbgext.tables.error_kinds import ErrorKind, kind_of
from dbgext.tables.logs.events import (
    DEFAULT_GROUP,
    Abort,
    Counts,
    Echo,
    Error,
    Event,
    Exit,
    Log,
    Merge,
    Quote,
    Standing,
    Stood,
    Stop,
    Termination,
    Timeout,
    Who,
)
from dbgext.tables.signals import Signal

Told = TypeVar("Told", bound=Event)
OWN_KINDS: tuple[ErrorKind, ...] = ("own", "out_of_memory")
# Programs catch these all the time, so what happens in their handlers is not their doing.
_ROUTINE = re.compile(r"StopIteration|_?queue\.Empty|AttributeError|ImportError|ModuleNotFoundError")
_OF_THE_WATCHDOG = re.compile(r"NCCL|nccl|(CUDA|HIP) error")
_own_frame_of_many = functools.lru_cache(maxsize=64)(own_frame)  # Thousands of ranks have one stack.


@dataclass(frozen=True, eq=False)
class Trouble:
    """The first thing that went wrong in a process."""

    at: Quote
    rank: int | None
    kind: ErrorKind
    text: str
    stack: Stack = ()
    standing: Standing = Standing.FATAL
    timeout: Timeout | None = None
    group: str = ""  # Of that timeout.

    @property
    def is_certain(self) -> bool:
        """A program may catch its own errors and go on, but hardly those of its group."""
        return self.standing == Standing.FATAL or self.kind not in OWN_KINDS

    @property
    def frame(self) -> Frame | None:
        return _own_frame_of_many(self.stack)


@dataclass(frozen=True, eq=False)
class Death:
    """The end of a process, which its launcher did not bring about."""

    at: Quote
    who: Who
    rank: int | None
    code: int | None
    is_late: bool  # The launcher had begun to stop it, so it may have died of that.

    @property
    def is_by_signal(self) -> bool:
        return self.code is None or self.code < 0


class Earliest:
    """Tells whether any of many lines came before another, without asking each."""

    def __init__(self, quotes: Iterable[Quote]) -> None:
        ordered = sorted(quotes, key=lambda quote: quote.order, reverse=True)
        self._in_file = {quote.file: quote for quote in ordered}
        self._in_time = min((quote for quote in ordered if quote.time), key=lambda quote: quote.time, default=None)

    def precedes(self, other: Quote) -> bool:
        return any(each and each.precedes(other) for each in (self._in_file.get(other.file), self._in_time))


class Facts:
    def __init__(self, logs: list[Log]) -> None:
        self.logs = logs
        self._by_type: dict[type[Event], list[Event]] = defaultdict(list)
        for log in logs:
            for event in log.events:
                self._by_type[type(event)].append(event)
        self.identities = Identities(logs)
        self.ranks = set(range(self.identities.world_size))
        self.cut_lines = {(log.name, log.cut_line) for log in logs}
        self._last_lines = {log.name: log.last_lines[-1].line for log in logs if log.last_lines}
        self.is_merged = bool(self.all(Merge))
        self.terminations = self._terminations()
        terminated = Earliest(each.at for each in self.terminations)
        self.deaths = [death for death in self._deaths() if not terminated.precedes(death.at)]
        dumps = {self.identities.rank(each.at): each.stack for each in self.all(Stood)}
        self.stacks = {rank: stack for rank, stack in dumps.items() if rank is not None and stack}
        errors = [error for log in logs for error in last_words(log, is_job_dead=bool(self.deaths))]
        self.launcher_troubles = [self._trouble(error) for error in errors if is_a_launchers(error.stack)]
        raised = [self._trouble(error) for error in errors if not is_a_launchers(error.stack)]
        troubles = self._first_of_each_rank(self._timeouts(), raised)
        self.troubles = [each for each in troubles if each.kind == "outside" or not terminated.precedes(each.at)]

    def all(self, kind: type[Told]) -> list[Told]:
        return cast(list[Told], self._by_type[kind])

    def of_kind(self, *kinds: ErrorKind) -> list[Trouble]:
        return [trouble for trouble in self.troubles if trouble.kind in kinds]

    def is_near_the_end(self, at: Quote) -> bool:
        return self._last_lines.get(at.file, 0) - at.line <= REACH

    @functools.cached_property
    def lacks_a_beginning(self) -> bool:
        """A log was cut within the job's end, so what came first may be missing. torchrun's summary follows a line."""
        exits = self.all(Exit)
        has_early_entry = any(each.who.rank is not None and each.who.pid and each.at.line <= REACH for each in exits)
        is_in_a_summary = has_early_entry and all(each.launcher is None for each in exits)
        return is_in_a_summary or any(log.begins_late for log in self.logs)

    def echoes_of_a_timeout(self) -> list[Event]:
        """The watchdog says the same after an error of NCCL or of the GPU, so none counts beside such a one."""
        errors = self.of_kind("lost_peer", *OWN_KINDS)
        if any(each.kind == "lost_peer" or _OF_THE_WATCHDOG.search(each.text) for each in errors):
            return []
        return [*self.all(Counts), *self.all(Abort), *self.all(Echo)]

    def _terminations(self) -> list[Termination]:
        """When srun ends a step over a failed task, Slurm and the launchers word it as they word `scancel`."""
        told = self.all(Termination)
        is_by_srun = any(stop.pid is None for stop in self.all(Stop))
        return [] if is_by_srun and not any(each.is_of_the_job for each in told) else told

    def _deaths(self) -> list[Death]:
        stops, exits = self.all(Stop), self.all(Exit)
        stopped = {(stop.at.file, stop.at.speaker.task, stop.pid) for stop in stops if stop.pid}
        forced = {stop.pid for stop in stops if stop.is_forced}
        all_stopped = Earliest(stop.at for stop in stops if stop.pid is None)
        tasks_are_nodes = any(each.who.pid or each.who.local is not None for each in exits)
        deaths: dict[Hashable, Death] = {}
        for each in exits:
            rank = self.identities.rank(each.at, each.who)
            is_late = (each.at.file, each.who.task, each.who.pid) in stopped or all_stopped.precedes(each.at)
            is_forced = each.code == -Signal.SIGKILL and (each.who.pid in forced or each.who.pid is None)
            is_by_launcher = is_late and (each.code == -Signal.SIGTERM or is_forced)
            is_of_a_node = tasks_are_nodes and each.who == Who(task=each.who.task) and each.who.task is not None
            if each.code != 0 and not is_by_launcher and not is_of_a_node:
                key = (each.at.file, each.who) if rank is None else rank
                deaths.setdefault(key, Death(each.at, each.who, rank, each.code, is_late))
        return list(deaths.values())

    def _trouble(self, error: Error) -> Trouble:
        """A chain of exceptions is what it began as. Its last says most, if both are the program's own."""
        first = error.origin if error.origin and not _ROUTINE.match(error.origin.text) else error
        is_last_telling = first is error or (kind_of(first.text) == "own" and kind_of(error.text) in OWN_KINDS)
        telling = error if is_last_telling else first
        rank = self.identities.rank(error.at, error.who)
        stack = telling.stack if telling is error or own_frame(telling.stack) else error.stack + telling.stack
        return Trouble(telling.at, rank, kind_of(telling.text), telling.text, stack, error.standing)

    def _timeouts(self) -> list[Trouble]:
        """Before 2.2 a timeout has only the rank in its group. That is the global one, unless two ranks share it."""
        told = [(self._rank_that_timed_out(each), each) for each in self.all(Timeout)]
        if any(rank is not None for rank, _ in told):
            told = [(rank, each) for rank, each in told if rank is not None]  # The others repeat these.
        else:
            distinct = {(each.group_rank, each.number, each.waited): each for _, each in reversed(told)}
            is_shared = max(Counter(key[:2] for key in distinct).values(), default=0) > 1
            told = [(None if is_shared else each.group_rank, each) for each in reversed(distinct.values())]
        counts = [each for each in reversed(self.all(Counts)) if each.is_of_own_work]
        groups = {self.identities.rank(each.at): each.group for each in counts}
        return [
            Trouble(each.at, rank, "timeout", "", timeout=each, group=each.group or groups.get(rank, ""))
            for rank, each in told
        ]

    def _rank_that_timed_out(self, timeout: Timeout) -> int | None:
        rank = self.identities.rank(timeout.at)
        return timeout.group_rank if rank is None and timeout.group == DEFAULT_GROUP else rank

    def _first_of_each_rank(self, timeouts: list[Trouble], raised: list[Trouble]) -> list[Trouble]:
        """And all those that have no rank, unless they repeat one that has."""
        by_rank: dict[int | None, list[Trouble]] = defaultdict(list)
        for trouble in [*timeouts, *raised]:
            by_rank[trouble.rank].append(trouble)
        said = {headline(trouble.text) for trouble in raised if trouble.rank is not None}
        troubles = [each for each in by_rank[None] if each.timeout or headline(each.text) not in said]
        troubles = [each for each in troubles if not (timeouts and "WorkNCCL" in each.text)]
        troubles += [_first_of(own, self.stacks.get(rank, ())) for rank, own in by_rank.items() if rank is not None]
        return sorted(troubles, key=_position)


def _position(trouble: Trouble) -> tuple[str, int]:
    return trouble.at.file, trouble.at.order


def _first_of(troubles: list[Trouble], dumped: Stack) -> Trouble:
    """Of one rank. If it may have survived them all, the last. C++ has no stack, but Python may raise the same."""
    certain = [each for each in troubles if each.is_certain]
    first = min(certain, key=_position) if certain else max(troubles, key=lambda each: (each.standing, each.at.order))
    kinds = ("timeout", "lost_peer") if first.timeout else (first.kind,)
    stack = first.stack or dumped or next((each.stack for each in certain if each.kind in kinds and each.stack), ())
    return replace(first, stack=stack)


def headline(text: str) -> str:
    """Of an error. Some have nothing after their type but a line break."""
    lines = text.strip().splitlines() or [""]
    return " ".join(" ".join(lines[:2] if lines[0].rstrip().endswith(":") else lines[:1]).split())


def ranks_of(told: Iterable[Trouble | Death]) -> list[int]:
    return sorted({each.rank for each in told if each.rank is not None})
