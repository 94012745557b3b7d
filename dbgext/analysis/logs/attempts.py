"""Where the last run begins in a file that holds several: restarts, requeues, and runs that were appended."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from dbgext.analysis.logs.last_words import is_a_launchers
from dbgext.tables.error_kinds import kind_of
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
    Timeout,
    minutes_of,
)

_WENT_ON = 30  # Lines after torchrun's word of a failure, with no other, which show that it started over.
_WORDS_OF_ONE_LAUNCHER = 2  # On a signal: its warning, and its exception.
_MINUTES_TO_DIE = 10  # Of a job that is ended from outside.


def cut_before_last(log: Log) -> tuple[Log | None, Log]:
    """A restart keeps the job's size. A new launch may not."""
    events = log.events
    launch = max([0, *_starts_after_an_end(events), *_second_deaths(events), *_relaunches(events), *_requeues(log)])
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
    """A node has one summary in a run, and by then all of its ranks have ended."""
    end = 0
    roots: dict[int, int | None] = {}
    ended: set[int | None] = set()
    stopped: dict[Hashable, set[int | None]] = defaultdict(set)
    workers: dict[int | None, int] = {}  # At least, by the pid of the first to fail.
    for index, event in enumerate(events):
        node = node_of(event)
        is_summarised_again = isinstance(event, Exit) and node in roots and roots[node] != event.who.pid
        if end and (is_summarised_again or (_is_a_first_word(event) and event.at.speaker.rank in ended)):
            yield end
            end, roots, ended = 0, {}, set()
        if isinstance(event, Stop):
            stopped[event.at.speaker, event.launcher].add(event.pid)
        elif isinstance(event, Exit) and event.launcher is not None:
            # Before 2.3 torchrun does not give its pid, so the stops may be those of several nodes.
            stops = stopped.pop((event.at.speaker, event.launcher), set())
            workers[event.who.pid] = len(stops) + 1 if event.launcher else 0
        elif isinstance(event, Exit) and node is not None:
            end, roots[node] = index + 1, event.who.pid
            ended.update([event.who.rank], range(node, node + workers.get(event.who.pid, 0)))


def _relaunches(events: list[Event]) -> Iterator[int]:
    """A launcher has ended of a signal, and then a rank fails of something that this cannot have caused.

    Where several were told of it, as by a scheduler, other nodes still run and may fail in any way.
    """
    end = told = 0
    for index, event in enumerate(events):
        if isinstance(event, Termination):
            told += 1
            is_its_exception = index and _is_a_launchers(events[index - 1])
            end = index + 1 if is_its_exception else end
        elif isinstance(event, Error) and kind_of(event.text) in ("outside", "lost_peer"):
            end = 0
        elif end and told <= _WORDS_OF_ONE_LAUNCHER and (_is_a_first_word(event) or isinstance(event, Exit)):
            yield end
            end = told = 0


def _requeues(log: Log) -> Iterator[int]:
    """Slurm starts the job over with no word, and the program's own lines then bear later times."""
    ends = [index for index, event in enumerate(log.events) if isinstance(event, Termination | Stop) and event.at.time]
    if not any(isinstance(event := log.events[index], Termination) and event.may_requeue for index in ends):
        return
    dead_by = minutes_of(log.events[ends[-1]].at.time) + _MINUTES_TO_DIE
    has_no_later_end = not any(isinstance(event, Exit) and event.at.time for event in log.events[ends[-1] :])
    if has_no_later_end and any(line.time and minutes_of(line.time) > dead_by for line in log.last_lines):
        yield max(index for index, event in enumerate(log.events) if _is_of_an_end(event)) + 1


def lines_after_the_end(log: Log) -> int:
    """After a launcher's last words, if they are more than a script would print. They may be standard output too."""
    if not log.last_lines or not any(isinstance(each, GiveUp) or _is_a_launchers(each) for each in log.events):
        return 0
    end = max(event.at.line for event in log.events if _is_of_an_end(event))
    lines = log.last_lines[-1].line - end
    has_failed_since = any(_is_a_first_word(event) and event.at.line > end for event in log.events)
    return lines if lines > _WENT_ON or has_failed_since else 0


def _is_of_an_end(event: Event) -> bool:
    is_in_a_summary = isinstance(event, Error) and event.who.pid is not None and event.at.speaker.pid is None
    return isinstance(event, Exit | GiveUp | Stop | Termination) or is_in_a_summary or _is_a_launchers(event)


def _is_a_launchers(event: Event) -> bool:
    return isinstance(event, Error) and is_a_launchers(event.stack)


def _is_a_first_word(event: Event) -> bool:
    """Of a rank that fails, as the rank itself prints it."""
    return event.at.speaker.rank is not None and (is_uncaught(event) or isinstance(event, Timeout))


def node_of(event: Event) -> int | None:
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
    summaries = sum(node_of(event) is not None for event in events)
    if sum(map(len, by_launcher.values())) <= summaries:
        return  # In containers, the launchers of several nodes have one pid.
    has_given_up = summaries or any(isinstance(event, GiveUp) for event in events)
    for by_worker in by_launcher.values():
        *earlier, last = sorted(by_worker.values())
        ends = (event.at for event in events[last + 1 :] if isinstance(event, Error | Exit | Termination))
        next_line = next(ends, log.last_lines[-1] if log.last_lines else events[last].at).line
        went_on = not has_given_up and next_line - events[last].at.line > _WENT_ON
        yield from (index + 1 for index in ([last] if went_on else earlier))


def is_uncaught(event: Event) -> bool:
    return isinstance(event, Error) and event.standing == Standing.FATAL and bool(event.stack)
