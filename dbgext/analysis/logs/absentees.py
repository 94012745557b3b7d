"""Which ranks the others timed out waiting for: by their counts, by errors that name them, or by their silence."""

import re
from dataclasses import dataclass, field

from dbgext.analysis.logs.facts import Facts, Trouble, ranks_of
from dbgext.tables.logs.events import DEFAULT_GROUP, Abort, Counts, Frozen, Stop
from dbgext.tables.signals import Signal

# monitored_barrier's message, and the key under which each rank of gloo's default group gives its address.
_NAMES_RANKS = re.compile(
    r"Ranks? (\d{1,7}(?:, \d{1,7}){0,999}) failed to pass|keys: /default_pg/0//cpu//0/(?:rank_)?(\d{1,7})\b"
)
_ENOUGH_WAITERS = 3  # With so many, a gap among their numbers is no accident of where the log was cut.
_MANY_WAITERS = 7  # The same, in a log that stops before the job's end.


@dataclass(frozen=True)
class Absentees:
    ranks: list[int]
    is_proven: bool = False
    counts: list[Counts] = field(default_factory=list)  # Where those prove it.


def absentees(timeouts: list[Trouble], cut_off: list[Trouble], facts: Facts) -> Absentees:
    waits = [*timeouts, *cut_off]
    counts = _counts_of_the_others(timeouts, facts)
    awaited = min((each.timeout.number for each in timeouts if each.timeout and each.group == DEFAULT_GROUP), default=0)
    if behind := {rank: each for rank, each in counts.items() if each.enqueued < awaited}:
        # With timeouts in other groups too, one of these may have waited there for another.
        is_one_group = all(each.group == DEFAULT_GROUP for each in timeouts)
        return Absentees(sorted(behind), len(behind) == 1 or is_one_group, list(behind.values()))
    told = {*ranks_of(waits), *_other_waiters(facts), *(counts if awaited else ())}
    nameless = sum(each.rank is None for each in waits)
    if nameless >= len(facts.ranks):
        return Absentees([])
    silent = facts.ranks - told - _ended_by_themselves(facts)
    if (named := _named_in(timeouts)) and named <= silent:
        # The numbers are those in the group, which the silence of all other ranks would bear out.
        return Absentees(sorted(named), named == silent or all("default_pg" in each.text for each in timeouts))
    # Of several silent ranks, some may have waited too, and been stopped before their own time was up.
    has_ended = bool(facts.deaths or facts.terminations or facts.all(Stop) or facts.all(Abort))
    is_size_sure = facts.identities.is_size_known or len(told) >= (_ENOUGH_WAITERS if has_ended else _MANY_WAITERS)
    have_all_others_told = max(len(told), nameless) == len(facts.ranks) - 1
    breaks_off = not has_ended and any(log.cut_line for log in facts.logs)
    is_silence_real = not (facts.is_merged or facts.lacks_a_beginning or breaks_off)
    return Absentees(sorted(silent), len(silent) == 1 and is_size_sure and have_all_others_told and is_silence_real)


def _counts_of_the_others(timeouts: list[Trouble], facts: Facts) -> dict[int, Counts]:
    """Ranks that did not time out still tell how far the default group had come."""
    timed_out = {*ranks_of(timeouts), *_other_waiters(facts)}
    counts = {facts.identities.rank(each.at): each for each in facts.all(Counts) if each.group == DEFAULT_GROUP}
    return {rank: each for rank, each in counts.items() if rank is not None and rank not in timed_out}


def _other_waiters(facts: Facts) -> set[int]:
    """The line of their timeout is missing, but not those that follow it."""
    events = [*facts.all(Abort), *(each for each in facts.all(Counts) if each.has_waited)]
    return {rank for each in events if (rank := facts.identities.rank(each.at)) is not None}


def _ended_by_themselves(facts: Facts) -> set[int]:
    """Where errors have no rank or are hidden, those that ended without their launcher had one of them."""
    with_other_reasons = {facts.identities.rank(each.at) for each in [*facts.all(Counts), *facts.all(Frozen)]}
    ended = (death for death in facts.deaths if not death.is_late or death.code == -Signal.SIGABRT)
    return set(ranks_of(ended)).difference(with_other_reasons)


def _named_in(timeouts: list[Trouble]) -> set[int]:
    lists = [found[1] or found[2] for each in timeouts if (found := _NAMES_RANKS.search(each.text))]
    return {int(rank) for listed in lists for rank in listed.split(", ")}
