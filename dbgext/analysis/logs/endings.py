"""The ends that no rank in the logs has brought about: from outside, of a peer that they do not show, or none."""

from dbgext.analysis.explain.findings import Finding
from dbgext.analysis.logs.facts import Facts, ranks_of
from dbgext.analysis.logs.words import RELAUNCH, Quoter, error_words, grouped, likeness, places, who
from dbgext.protocol.ranksets import name_ranks
from dbgext.tables.logs.events import Error, Finish
from dbgext.tables.signals import Signal

_AFTER_TERMINATION = (
    "If its last lines are much older than its end, it hung until then. If not, give it more time, or have it resume "
    "from a checkpoint."
)
_ADD_LOGS = "Give the logs of all nodes together. Where one just stops, look at dmesg on its host."


def ended_from_outside(facts: Facts, quoter: Quoter) -> Finding | None:
    terminations = sorted(facts.terminations, key=lambda each: not each.is_of_the_job)
    interrupted = facts.of_kind("outside")
    signalled = [death for death in facts.deaths if death.code in (-Signal.SIGTERM, -Signal.SIGINT, -Signal.SIGHUP)]
    if terminations:
        how = terminations[0].how
        quotes = [each.at for each in terminations if each.how == how]
    elif interrupted:
        how, quotes = f"the job was interrupted ({error_words(interrupted[0])})", [each.at for each in interrupted]
    elif signalled and len(signalled) == len(facts.deaths):
        how, quotes = "the job's processes were told to end from outside", [death.at for death in signalled]
    else:
        return None
    summary = f"{how}. The log shows no rank at fault"
    evidence = quoter.alike(quotes) + quoter.last_output(facts, quotes[0])
    # Whoever interrupts a job that hangs gets each rank's stack.
    stood = [each for each in interrupted if each.frame]
    evidence += quoter.troubles(stood, "stood")
    where = places(alike[0] for alike in sorted(grouped(stood, likeness), key=len))
    return Finding(summary, "terminated", [], list(dict.fromkeys(evidence)), _AFTER_TERMINATION, RELAUNCH, where)


def lost_peer(facts: Facts, quoter: Quoter) -> Finding | None:
    if not (victims := facts.of_kind("lost_peer")):
        return None
    ended = ranks_of(death for death in facts.deaths if not death.is_late)
    silent = sorted(facts.ranks.difference(ranks_of(victims), ended)) if len(victims) < len(facts.ranks) else []
    maybe = f"It may be {'one of ' * (len(silent) > 1)}{name_ranks(silent)}" if silent else "It is not in this log"
    return Finding(
        f"{who(victims)} lost the connection to a peer that had ended or could not be reached. {maybe}",
        evidence=quoter.troubles(victims, "lost a peer"),
        remedy=_ADD_LOGS,
        next_step=RELAUNCH,
        where=places(victims[:1]),
        suspects=silent,
    )


def launcher_failure(facts: Facts, quoter: Quoter) -> Finding | None:
    if not (troubles := facts.launcher_troubles):
        return None
    is_cut_off = troubles[0].kind == "lost_peer"
    return Finding(
        f"the launcher raised {error_words(troubles[0])}",
        None if is_cut_off else "raised",
        evidence=quoter.alike([each.at for each in troubles]),
        remedy=_ADD_LOGS if is_cut_off else "Fix the launch command, or what it needs of the host.",
        next_step=RELAUNCH,
    )


def unexplained_deaths(facts: Facts, quoter: Quoter) -> Finding | None:
    if not facts.deaths:
        return None
    ranks = ranks_of(facts.deaths)
    return Finding(
        f"{name_ranks(ranks) if ranks else 'a process'} ended in failure, and the log does not show why",
        evidence=quoter.alike([death.at for death in facts.deaths]),
        remedy=_ADD_LOGS,
        next_step=RELAUNCH,
        suspects=ranks,
    )


def finish(facts: Facts, quoter: Quoter) -> Finding | None:
    """DeepSpeed says it of each rank. Lightning says it of one fit, after which a program may do much more."""
    finishes = facts.all(Finish)
    is_of_all = len(finishes) >= len(facts.ranks) or not all(each.is_of_one_rank for each in finishes)
    if not is_of_all or not any(facts.is_near_the_end(each.at) for each in finishes):
        return None
    return Finding("the job ran to its end", evidence=quoter.alike([each.at for each in finishes]) + _survived(facts))


def no_ending(facts: Facts, quoter: Quoter) -> Finding:
    newest = max(facts.logs, key=lambda log: (bool(log.last_lines), log.modified))
    return Finding(
        "the log shows no failure, and no launcher's word that the job has ended. It may have finished, or still run",
        evidence=[*_survived(facts), "it ends with:", *map(quoter.quote, newest.last_lines)],
        remedy="Errors go to standard error: give that file too, if it is another. A job that hangs prints nothing.",
        next_step=RELAUNCH,
    )


def _survived(facts: Facts) -> list[str]:
    count = sum(not error.origin for error in facts.all(Error))
    at_least = "at least " * any(log.is_thinned for log in facts.logs)
    return [f"the job went on after {at_least}{count:,} printed error{'s' * (count > 1)}"] if count else []
