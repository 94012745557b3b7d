"""Telling jobs, runs and attempts apart. Only the last is judged, since that is why nothing runs now."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from dbgext.tables.logs.events import (
    Error,
    Event,
    Exit,
    Finish,
    GiveUp,
    Log,
    Quote,
    Size,
    SlurmJob,
    Standing,
    Start,
    Termination,
)

_WENT_ON = 30  # Lines after torchrun's word of a failure, with no summary, which show that it started over.


@dataclass(frozen=True)
class Signs:
    """What identifies a job, where its logs tell it."""

    world_size: int | None  # At least.
    slurm_jobs: frozenset[int]
    hosts: frozenset[str]
    first_time: str | None  # `MM-DD HH:MM:SS`. torch writes local time, and no year.
    last_time: str | None


@dataclass(frozen=True)
class Run:
    logs: list[Log]
    earlier_ends: list[Quote]  # For each file with earlier runs, the line at which the one before the last failed.
    earlier_attempts: int  # Folders of torchrun's.
    other_jobs: list[str]  # Files.


def last_run(logs: list[Log]) -> Run:
    cut = [_last_in(log) for log in logs]
    kept, others = _last_job([log for log, _ in cut])
    attempt = max((log.attempt or 0 for log in kept), default=0)
    latest = [log for log in kept if log.attempt in (None, attempt)]
    names = {log.name for log in latest}
    earlier = {log.attempt for log in kept} - {None, attempt}
    return Run(latest, [end for _, end in cut if end and end.file in names], len(earlier), others)


def signs_of(logs: list[Log], world_size: int | None = None) -> Signs:
    events = [event for log in logs for event in log.events]
    quotes = [*(event.at for event in events), *(line for log in logs for line in log.last_lines)]
    times = sorted(quote.time for quote in quotes if quote.time)
    return Signs(
        world_size,
        frozenset(event.number for event in events if isinstance(event, SlurmJob)),
        frozenset(event.host for event in events if isinstance(event, Exit) and event.host),
        times[0] if times else None,
        times[-1] if times else None,
    )


def _last_in(log: Log) -> tuple[Log, Quote | None]:
    """A restart keeps the job's size. A new launch may not."""
    launch = max(_new_launches(log.events), default=0)
    start = launch + max(_restarts(log.events[launch:], log), default=0)
    if not start:
        return log, None
    earlier = log.events[:start]
    ends = [event for event in earlier if isinstance(event, Exit) and event.launcher is not None]
    ends_otherwise = [event for event in earlier if isinstance(event, Exit | Termination | Finish)]
    lasting = [event for event in log.events[launch:start] if isinstance(event, Size | SlurmJob)]
    return replace(log, events=lasting + log.events[start:]), (ends or ends_otherwise or earlier)[-1].at


def _new_launches(events: list[Event]) -> Iterator[int]:
    """After an end, a launcher starts, or a rank that has ended fails again."""
    end = 0
    ended: set[int | None] = set()
    for index, event in enumerate(events):
        if end and (isinstance(event, Start) or _rank_that_fails(event) in ended):
            yield end
            end, ended = 0, set()
        if isinstance(event, Exit) and event.who.rank is not None:
            ended.add(event.who.rank)
        if isinstance(event, GiveUp | Termination | Finish) or (end and isinstance(event, Exit) and not event.launcher):
            end = index + 1


def _rank_that_fails(event: Event) -> int | None:
    if isinstance(event, Exit):
        return event.who.rank
    is_uncaught = isinstance(event, Error) and event.standing == Standing.FATAL
    return event.at.speaker.rank if is_uncaught else None


def _restarts(events: list[Event], log: Log) -> Iterator[int]:
    """torchrun says nothing of a restart by default. It reports a failure, and then does not give up."""
    by_launcher: dict[Hashable, list[int]] = defaultdict(list)
    for index, event in enumerate(events):
        if isinstance(event, Exit) and event.launcher is not None:
            by_launcher[event.at.speaker, event.launcher].append(index)
    given_up = [index for index, event in enumerate(events) if isinstance(event, GiveUp)]
    summaries = sum("Root Cause" in events[index].at.text for index in given_up)
    if sum(map(len, by_launcher.values())) <= summaries:
        return  # In containers, the launchers of several nodes have one pid.
    for failures in by_launcher.values():
        is_followed = not given_up and log.last_lines[-1].line - events[failures[-1]].at.line > _WENT_ON
        yield from (index + 1 for index in (failures if is_followed else failures[:-1]))


def _last_job(logs: list[Log]) -> tuple[list[Log], list[str]]:
    """Files are of two jobs if they claim different things of one: its id, or how one of its nodes ended."""
    claims: dict[Hashable, Hashable] = {}
    others: set[str] = set()
    for log in sorted(logs, key=lambda log: (signs_of([log]).last_time or "", log.modified), reverse=True):
        own = dict(_claims(log))
        if any(claims.get(key, value) != value for key, value in own.items()):
            others.add(_stem(log))
        else:
            claims |= own
    return [log for log in logs if _stem(log) not in others], [log.name for log in logs if _stem(log) in others]


def _stem(log: Log) -> str:
    """The same for the files of one launcher."""
    return log.folder or log.name.removesuffix(".gz").removesuffix(".out").removesuffix(".err")


def _claims(log: Log) -> Iterator[tuple[Hashable, Hashable]]:
    for event in log.events:
        if isinstance(event, SlurmJob):
            yield "id", event.number
        elif isinstance(event, Exit) and event.who.rank is not None and event.who.local is not None:
            yield ("last pid in the summary of the node from rank", event.who.rank - event.who.local), event.who.pid
        elif log.folder and event.at.speaker.rank is not None:
            yield ("folder of rank", event.at.speaker.rank), log.folder
