"""A job that died of a timeout. Each timeout comes from a rank that waited, so the cause is among the silent ones."""

import re
from collections.abc import Hashable, Sequence

from dbgext.analysis.explain.absence import REMEDIES
from dbgext.analysis.explain.findings import Finding, verb
from dbgext.analysis.explain.stuck import CHECK_DEVICES
from dbgext.analysis.logs.absentees import Absentees, absentees
from dbgext.analysis.logs.facts import Earliest, Facts, Trouble, ranks_of
from dbgext.analysis.logs.mismatches import mismatch_in_timeouts
from dbgext.analysis.logs.words import RELAUNCH, Quoter, at_line, grouped, likeness, places, plain, who
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import duration
from dbgext.tables.logs.events import DEFAULT_GROUP, Counts, Event, Frozen, Stop

_AT_STARTUP = re.compile("waiting for clients|client socket has timed out|RendezvousTimeout")
_STARTING = ("init_process_group", "_create_c10d_store", "launch_agent")
_FIND_IT = "Find what kept that rank: its last lines may tell. If it is meant to take this long, raise the timeout."
_CHECK_THE_START = "Check that every rank was started, and can reach MASTER_ADDR and MASTER_PORT."
_SAME_ORDER = "All ranks must make the same calls in the same order, within each group and across groups."
_ADD_OTHER_NODES = "If the job has other nodes, give their logs too."


def hang(facts: Facts, quoter: Quoter) -> Finding | None:
    timeouts = facts.of_kind("timeout") or [each for each in facts.launcher_troubles if each.kind == "timeout"]
    if not timeouts:
        return None
    # The first rank to time out closes its connections, which is how the others' waits end.
    cut_off = facts.of_kind("lost_peer")
    waits = [*timeouts, *cut_off]
    if mismatch := mismatch_in_timeouts(waits, facts, quoter):
        return mismatch
    finding = Finding(
        f"{who(timeouts)} timed out{_waiting_in(timeouts)}",
        evidence=quoter.troubles(timeouts, "timed out") + quoter.troubles(cut_off, "lost a peer"),
        next_step=RELAUNCH,
        where=places(group[0] for group in grouped(waits, likeness)),
    )
    finding.evidence += quoter.last_output(facts, timeouts[0].at)
    if (absent := absentees(timeouts, cut_off, facts)).ranks:
        _blame(finding, absent)
        finding.evidence += _evidence_against(absent, facts, quoter)
    elif not any(map(_is_at_startup, timeouts)):
        _all_waited(finding, timeouts, facts)
    if any(map(_is_at_startup, timeouts)):
        finding.cause, finding.remedy = "startup", REMEDIES["startup"] if finding.culprits else _CHECK_THE_START
    return finding


def frozen_watchdog(facts: Facts, quoter: Quoter) -> Finding | None:
    if not (frozen := facts.all(Frozen)):
        return None
    ranks = _speakers(frozen, facts)
    return Finding(
        f"NCCL's watchdog got stuck on {name_ranks(ranks) if ranks else 'a rank'}, in a call of CUDA or behind the GIL",
        evidence=quoter.alike([each.at for each in frozen]),
        remedy=CHECK_DEVICES,
        next_step=RELAUNCH,
        suspects=ranks,
    )


def timeout_elsewhere(facts: Facts, quoter: Quoter) -> Finding | None:
    """Every rank hears of a timeout. torch sends the same signal when a rank has lost a peer."""
    told = [each for each in facts.all(Counts) if not each.is_of_own_work]
    ended = Earliest(each.at for each in facts.terminations)
    echoes = [each.at for each in told or facts.echoes_of_a_timeout() if not ended.precedes(each.at)]
    if not echoes or facts.of_kind("lost_peer"):
        return None
    least = min((each.enqueued for each in told), default=0)
    return Finding(
        "a collective timed out, but the line that says which is not in this log",
        evidence=quoter.alike(echoes),
        remedy=_ADD_OTHER_NODES,
        next_step=RELAUNCH,
        suspects=_speakers([each for each in told if each.enqueued == least and not each.has_waited], facts),
    )


def _speakers(events: Sequence[Event], facts: Facts) -> list[int]:
    return sorted({rank for each in events if (rank := facts.identities.rank(each.at)) is not None})


def _is_at_startup(trouble: Trouble) -> bool:
    return bool(_AT_STARTUP.search(trouble.text)) or any(frame.function in _STARTING for frame in trouble.stack)


def _calls(timeouts: list[Trouble]) -> list[list[Trouble]]:
    """The ranks in each call, the fewest first. A log that is cut may lack a rank's call, group or stack."""
    timeouts = [each for each in timeouts if each.timeout or each.stack] or timeouts
    has_groups, has_stacks = all(each.group for each in timeouts), all(each.stack for each in timeouts)

    def call_of(trouble: Trouble) -> Hashable:
        if timeout := trouble.timeout:
            return has_groups and trouble.group, timeout.number, timeout.op
        return has_stacks and at_line(trouble.stack)

    return sorted(grouped(timeouts, call_of), key=len)


def _waiting_in(timeouts: list[Trouble]) -> str:
    first = next((each for each in timeouts if each.stack), timeouts[0])
    if any(map(_is_at_startup, timeouts)):
        return f" at start-up{at_line(first.stack)}"
    if (count := len(_calls(timeouts))) > 1:
        return f" in {count:,} different calls"
    if not (timeout := first.timeout):
        return at_line(first.stack)
    group = "" if first.group in ("", DEFAULT_GROUP) else f" of group {plain(first.group, 40)}"
    number = f" #{timeout.number}" if timeout.number else ""
    return f" after {duration(timeout.limit)} in {timeout.op}{number}{group}{at_line(first.stack)}"


def _blame(finding: Finding, absent: Absentees) -> None:
    finding.cause, finding.remedy = "absent", _FIND_IT
    names = name_ranks(absent.ranks)
    if absent.is_proven:
        finding.summary += f", waiting for {names}, which never came"
        finding.culprits = absent.ranks
    else:
        finding.summary += f", perhaps waiting for {verb(absent.ranks, '', 'one of ')}{names}"
        finding.suspects = absent.ranks


def _evidence_against(absent: Absentees, facts: Facts, quoter: Quoter) -> list[str]:
    names = name_ranks(absent.ranks)
    if absent.counts:
        return [f"{names} had not issued it:", *quoter.alike([each.at for each in absent.counts])]
    if not (stops := [each for each in facts.all(Stop) if each.pid]):
        return [f"{names} reported no timeout"]
    ranks = set(absent.ranks)
    own = (each for each in stops if facts.identities.rank(each.at, each.at.speaker._replace(pid=each.pid)) in ranks)
    said = f"{names} reported no timeout. The launcher stopped the ranks that were still alive:"
    return [said, quoter.quote(next(own, stops[0]).at)]


def _all_waited(finding: Finding, timeouts: list[Trouble], facts: Facts) -> None:
    calls = _calls(timeouts)
    if len(calls) > 1:
        finding.summary += ", so the ranks were out of step or waited for each other"
        finding.suspects = ranks_of(calls[0]) if len(calls[0]) < len(calls[1]) else []
        finding.remedy = _SAME_ORDER
    elif timeouts[0].timeout and len(ranks_of(timeouts)) == len(facts.ranks) and facts.identities.is_size_stated:
        finding.summary += ". Every rank had issued it, so a link or a GPU is the likely cause"
        finding.cause, finding.remedy = "transport", CHECK_DEVICES
    else:
        finding.summary += ". The log shows no rank that stayed away"
        finding.remedy = f"{_ADD_OTHER_NODES} {CHECK_DEVICES}"
