"""Telling jobs, runs and attempts apart. Only the last is judged, since that is why nothing runs now."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from dbgext.analysis.logs.attempts import cut_before_last, is_uncaught, node_of
from dbgext.tables.logs.events import (
    Error,
    Exit,
    Finish,
    Log,
    SlurmJob,
    Termination,
    minutes_of,
)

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
    parts = {log.name: cut_before_last(log) for log in logs}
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
            elif isinstance(event, Exit) and (node := node_of(event)) is not None:
                yield ("first pid to fail on the node of rank", node), event.who.pid
            elif log.folder and event.at.speaker.rank is not None:
                yield ("folder of rank", event.at.speaker.rank), log.folder
            elif isinstance(event, Error) and is_uncaught(event) and event.at.speaker.rank is not None:
                yield ("last frame of rank", event.at.speaker.rank), event.stack[-1]
