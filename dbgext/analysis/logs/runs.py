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
    Size,
    SlurmJob,
    Standing,
    Start,
    Stop,
    Termination,
    minutes_of,
)

_WENT_ON = 30  # Lines after torchrun's word of a failure, with no other, which show that it started over.
_MINUTES_TO_DIE = 10  # Of a job that is ended from outside.
_MINUTES_BETWEEN_NODES = 180  # The others may wait for a dead node as long as their timeout.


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
    earlier: list[Log]  # The same job's earlier attempts, or the runs that this one was appended to.
    other_jobs: list[str]  # Files.


def last_run(logs: list[Log]) -> Run:
    parts = {log.name: _cut_before_last(log) for log in logs}
    kept, others = _last_job([last for _, last in parts.values()])
    attempt = max((log.attempt or 0 for log in kept), default=0)
    latest = [log for log in kept if log.attempt in (None, attempt)]
    earlier = [log for log in kept if log.attempt not in (None, attempt)]
    return Run(latest, earlier + [before for log in latest if (before := parts[log.name][0])], others)


def signs_of(logs: list[Log], world_size: int | None = None) -> Signs:
    events = [event for log in logs for event in log.events]
    quotes = [*(event.at for event in events), *(line for log in logs for line in log.last_lines)]
    times = [quote.time for quote in quotes if quote.time]
    return Signs(
        world_size,
        frozenset(event.number for event in events if isinstance(event, SlurmJob)),
        frozenset(event.host for event in events if isinstance(event, Exit) and event.host),
        min(times, default=None),
        max(times, default=None),
    )


def _cut_before_last(log: Log) -> tuple[Log | None, Log]:
    """A restart keeps the job's size. A new launch may not."""
    launch = max([0, *_starts_after_an_end(log.events), *_second_deaths(log.events)])
    start = launch + max(_restarts(log.events[launch:], log), default=0)
    if not start:
        return None, log
    lasting = [event for event in log.events[launch:start] if isinstance(event, Size | SlurmJob)]
    before = replace(log, events=log.events[:start], last_lines=[log.events[start - 1].at])
    return before, replace(log, events=[*lasting, *log.events[start:]])


def _starts_after_an_end(events: list[Event]) -> Iterator[int]:
    """A launcher begins again, or anything happens long after the job was ended from outside."""
    end, dead_by = 0, None
    for index, event in enumerate(events):
        is_long_after = dead_by is not None and event.at.time and minutes_of(event.at.time) > dead_by
        if end and (isinstance(event, Start) or is_long_after):
            yield end
            end, dead_by = 0, None
        if isinstance(event, Termination) and event.at.time:
            dead_by = minutes_of(event.at.time) + _MINUTES_TO_DIE
        if isinstance(event, GiveUp | Termination | Finish) or (end and isinstance(event, Exit | Stop)):
            end = index + 1


def _second_deaths(events: list[Event]) -> Iterator[int]:
    """A node has one summary in a run, and a rank that it lists raises nothing afterwards."""
    end = 0
    roots: dict[int, int | None] = {}
    listed: set[int | None] = set()
    for index, event in enumerate(events):
        node = _node_of(event)
        is_summarised_again = isinstance(event, Exit) and node in roots and roots[node] != event.who.pid
        if end and (is_summarised_again or (_is_uncaught(event) and event.at.speaker.rank in listed)):
            yield end
            end, roots, listed = 0, {}, set()
        if isinstance(event, Exit) and node is not None:
            end, roots[node] = index + 1, event.who.pid
            listed.add(event.who.rank)


def _node_of(event: Event) -> int | None:
    """For the last entry of a summary, the first rank of its node."""
    if not (isinstance(event, Exit) and event.ends_a_summary) or event.who.rank is None:
        return None
    return event.who.rank - (event.who.local or 0)


def _restarts(events: list[Event], log: Log) -> Iterator[int]:
    """torchrun says nothing of a restart by default. It reports a failure, and then does not give up."""
    by_launcher: dict[Hashable, dict[int | None, int]] = defaultdict(dict)
    for index, event in enumerate(events):
        if isinstance(event, Exit) and event.launcher is not None:
            by_launcher[event.at.speaker, event.launcher][event.who.pid] = index
    summaries = sum(_node_of(event) is not None for event in events)
    if sum(map(len, by_launcher.values())) <= summaries:
        return  # In containers, the launchers of several nodes have one pid.
    has_given_up = summaries or any(isinstance(event, GiveUp) for event in events)
    for by_worker in by_launcher.values():
        *earlier, last = sorted(by_worker.values())
        ends = (event.at for event in events[last + 1 :] if isinstance(event, Error | Exit | Termination))
        next_line = next(ends, log.last_lines[-1] if log.last_lines else events[last].at).line
        went_on = not has_given_up and next_line - events[last].at.line > _WENT_ON
        yield from (index + 1 for index in ([last] if went_on else earlier))


def _last_job(logs: list[Log]) -> tuple[list[Log], list[str]]:
    """Files are of two jobs if they claim different things of one, or if their ends lie hours apart."""
    by_launcher: dict[str, list[Log]] = defaultdict(list)
    for log in logs:
        by_launcher[log.folder or log.name.removesuffix(".gz").removesuffix(".out").removesuffix(".err")].append(log)
    claims: dict[Hashable, Hashable] = {}
    ended: int | None = None
    others: set[str] = set()
    for files in _newest_first(list(by_launcher.values())):
        own, own_end = dict(_claims(files)), _end_of(files)
        is_apart = ended is not None and own_end is not None and abs(ended - own_end) > _MINUTES_BETWEEN_NODES
        if is_apart or any(claims.get(key, value) != value for key, value in own.items()):
            others.update(log.name for log in files)
        else:
            claims.update(own)
            ended = ended or own_end
    return [log for log in logs if log.name not in others], [log.name for log in logs if log.name in others]


def _newest_first(launchers: list[list[Log]]) -> list[list[Log]]:
    """By Slurm's ids if all have one, else by the times in them, else by those of the files."""
    signs = [signs_of(files) for files in launchers]
    all_have_ids = all(each.slurm_jobs for each in signs)
    ages = [
        (max(own.slurm_jobs) if all_have_ids else 0, own.last_time or "", max(log.modified for log in files))
        for own, files in zip(signs, launchers, strict=True)
    ]
    return [launchers[index] for index in sorted(range(len(ages)), key=ages.__getitem__, reverse=True)]


def _end_of(files: list[Log]) -> int | None:
    ends = (event.at.time for log in files for event in log.events if isinstance(event, Exit | Termination | Finish))
    return max(map(minutes_of, filter(None, ends)), default=None)


def _claims(files: list[Log]) -> Iterator[tuple[Hashable, Hashable]]:
    for log in files:
        for event in log.events:
            if isinstance(event, SlurmJob):
                yield "id", event.number
            elif isinstance(event, Exit) and (node := _node_of(event)) is not None:
                yield ("first pid to fail on the node of rank", node), event.who.pid
            elif log.folder and event.at.speaker.rank is not None:
                yield ("folder of rank", event.at.speaker.rank), log.folder
            elif isinstance(event, Error) and _is_uncaught(event) and event.at.speaker.rank is not None:
                yield ("last frame of rank", event.at.speaker.rank), event.stack[-1]


def _is_uncaught(event: Event) -> bool:
    return isinstance(event, Error) and event.standing == Standing.FATAL and bool(event.stack)
