"""A job that died of a timeout. Each timeout comes from a rank that waited, so the cause is among the silent ones."""

import re

from dbgext.analysis.explain.absence import REMEDIES
from dbgext.analysis.explain.findings import Finding, verb
from dbgext.analysis.explain.stuck import CHECK_DEVICES
from dbgext.analysis.logs.facts import Facts, Trouble, ranks_of
from dbgext.analysis.logs.mismatches import mismatch_in_timeouts
from dbgext.analysis.logs.words import RELAUNCH, Quoter, at_line, grouped, likeness, places, plain, who
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import duration
from dbgext.tables.logs.events import DEFAULT_GROUP, Counts, Frozen, Stop

_AT_STARTUP = re.compile("waiting for clients|client socket has timed out|store based barrier|RendezvousTimeout")
_STARTING = ("init_process_group", "_create_c10d_store", "launch_agent")
_ENOUGH_WAITERS = 3  # With so many, a gap among their numbers is no accident of where the log was cut.
_FIND_IT = "Find what kept that rank: its last lines may tell. If it is meant to take this long, raise the timeout."
_CHECK_THE_START = "Check that every rank was started, and can reach MASTER_ADDR and MASTER_PORT."
_SAME_ORDER = "All ranks must make the same calls in the same order, within each group and across groups."


def hang(facts: Facts, quoter: Quoter) -> Finding | None:
    timeouts = facts.of_kind("timeout") or [each for each in facts.launcher_troubles if each.kind == "timeout"]
    if not timeouts:
        return _frozen(facts, quoter)
    # The first rank to time out closes its connections, which is how the others' waits end.
    waits = [*timeouts, *facts.of_kind("lost_peer")]
    if mismatch := mismatch_in_timeouts(waits, facts, quoter):
        return mismatch
    behind, ahead = _by_their_counts(timeouts, facts)
    silent = facts.ranks - _waiters(waits, facts) - ahead | behind.keys()
    finding = Finding(
        f"{who(timeouts)} timed out{_waiting_in(timeouts)}",
        evidence=quoter.troubles(timeouts, "timed out") + quoter.troubles(waits[len(timeouts) :], "lost a peer"),
        next_step=RELAUNCH,
        where=places(group[0] for group in grouped(waits, likeness)),
    )
    if behind:
        _blame(finding, sorted(behind), is_proven=len(behind) == 1 or _are_in_one_call(timeouts))
        finding.evidence += [f"{name_ranks(behind)} had not issued it:", *quoter.alike([c.at for c in behind.values()])]
    elif silent:
        _blame(finding, sorted(silent), _is_proven(silent, waits, facts))
        finding.evidence += _still_alive(silent, facts, quoter)
    else:
        _all_waited(finding, timeouts, facts)
    if any(map(_is_at_startup, timeouts)):
        finding.cause, finding.remedy = "startup", REMEDIES["startup"] if finding.culprits else _CHECK_THE_START
    return finding


def _is_at_startup(trouble: Trouble) -> bool:
    return bool(_AT_STARTUP.search(trouble.text)) or any(frame.function in _STARTING for frame in trouble.stack)


def _waiting_in(timeouts: list[Trouble]) -> str:
    first = timeouts[0]
    if any(map(_is_at_startup, timeouts)):
        return f" at start-up{at_line(first.stack)}"
    if (kinds := len(grouped(timeouts, _call_of))) > 1:
        return f" in {kinds:,} different calls"
    if not (timeout := first.timeout):
        return at_line(first.stack)
    group = "" if first.group in ("", DEFAULT_GROUP) else f" of group {plain(first.group, 40)}"
    number = f" #{timeout.number}" if timeout.number else ""
    return f" after {duration(timeout.limit)} in {timeout.op}{number}{group}{at_line(first.stack)}"


def _call_of(trouble: Trouble) -> object:
    timeout = trouble.timeout
    return (trouble.group, timeout.number, timeout.op) if timeout else at_line(trouble.stack)


def _are_in_one_call(timeouts: list[Trouble]) -> bool:
    return len(grouped(timeouts, _call_of)) == 1


def _by_their_counts(timeouts: list[Trouble], facts: Facts) -> tuple[dict[int, Counts], set[int]]:
    """Ranks that did not time out still tell how far the default group had come: those behind, and those not."""
    numbers = [each.timeout.number for each in timeouts if each.timeout and each.group == DEFAULT_GROUP]
    timed_out = set(ranks_of(timeouts))
    counts = {facts.identities.rank(each.at): each for each in facts.all(Counts) if each.group == DEFAULT_GROUP}
    others = {rank: each for rank, each in counts.items() if rank is not None and rank not in timed_out and numbers}
    behind = {rank: each for rank, each in others.items() if each.enqueued < min(numbers)}
    return behind, others.keys() - behind.keys()


def _waiters(waits: list[Trouble], facts: Facts) -> set[int]:
    """Where errors have no rank or are hidden, a rank that ended before its launcher stepped in had one of them."""
    return {*ranks_of(waits), *ranks_of(death for death in facts.deaths if not death.is_late)}


def _is_proven(silent: set[int], waits: list[Trouble], facts: Facts) -> bool:
    """Of several silent ranks, some may have waited too, and been stopped before their own time was up."""
    named = ranks_of(waits)
    is_size_sure = facts.identities.is_size_known or len(named) >= _ENOUGH_WAITERS
    is_all_told = max(len(named), len(waits) - len(named)) == len(facts.ranks) - 1
    return len(silent) == 1 and is_size_sure and is_all_told and not any(log.is_thinned for log in facts.logs)


def _blame(finding: Finding, ranks: list[int], is_proven: bool) -> None:
    finding.cause, finding.remedy = "absent", _FIND_IT
    if is_proven:
        finding.summary += f", waiting for {name_ranks(ranks)}, which never came"
        finding.culprits = ranks
    else:
        finding.summary += (
            f". {name_ranks(ranks).capitalize()} did not, and {verb(ranks, '', 'one of them ')}may be why"
        )
        finding.suspects = ranks


def _still_alive(silent: set[int], facts: Facts, quoter: Quoter) -> list[str]:
    stops = [each for each in facts.all(Stop) if each.pid]
    own = [
        each.at for each in stops if facts.identities.rank(each.at, each.at.speaker._replace(pid=each.pid)) in silent
    ]
    if not stops:
        return [f"{name_ranks(silent)} reported no timeout"]
    said = f"{name_ranks(silent)} reported no timeout, and the launcher stopped those that were still alive:"
    return [said, quoter.quote(own[0] if own else stops[0].at)]


def _all_waited(finding: Finding, timeouts: list[Trouble], facts: Facts) -> None:
    finding.remedy = _SAME_ORDER
    if not _are_in_one_call(timeouts):
        finding.summary += ", so the ranks were out of step or waited for each other"
        sides = sorted(grouped(timeouts, _call_of), key=len)
        finding.suspects = ranks_of(sides[0]) if len(sides[0]) < len(sides[1]) else []
    elif timeouts[0].timeout and len(ranks_of(timeouts)) == len(facts.ranks) and facts.identities.is_size_stated:
        finding.summary += ". Every rank had issued it, so a link or a GPU is the likely cause"
        finding.cause, finding.remedy = "transport", CHECK_DEVICES
    else:
        finding.summary += ". The log shows no rank that stayed away"
        finding.remedy = (
            f"Add the logs of any other nodes. If there are none: {CHECK_DEVICES[0].lower()}{CHECK_DEVICES[1:]}"
        )


def _frozen(facts: Facts, quoter: Quoter) -> Finding | None:
    if not (frozen := facts.all(Frozen)):
        return None
    ranks = sorted({rank for each in frozen if (rank := facts.identities.rank(each.at)) is not None})
    return Finding(
        f"NCCL's watchdog got stuck{f' on {name_ranks(ranks)}' * bool(ranks)}, in a call of CUDA or behind the GIL",
        evidence=quoter.alike([each.at for each in frozen]),
        remedy=CHECK_DEVICES,
        next_step=RELAUNCH,
        suspects=ranks,
    )
