"""A job that died of one of its ranks: which failed first, and which only followed."""

from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding
from dbgext.analysis.logs import deaths, raised
from dbgext.analysis.logs.facts import OWN_KINDS, Death, Earliest, Facts, ranks_of
from dbgext.analysis.logs.words import Quoter, grouped, likeness, who
from dbgext.tables.logs.events import Counts, Frozen
from dbgext.tables.signals import Signal


def first_failures(facts: Facts, quoter: Quoter) -> list[Finding]:
    """What ended ranks of their own, unless the job had hung before."""
    frozen = [each.at for each in facts.all(Frozen)]
    echoes = [each.at for each in facts.echoes_of_a_timeout()]
    waited = Earliest(frozen + echoes + [each.at for each in facts.of_kind("timeout", "mismatch")])
    unexplained = [death for death in _without_an_error(facts) if not waited.precedes(death.at)]
    killed = deaths.killed_of_their_own(unexplained, facts)
    errors = [each for each in facts.of_kind(*OWN_KINDS) if not waited.precedes(each.at)]
    kinds = grouped(raised.fatal_errors(errors, unexplained, bool(killed), facts), likeness)
    if facts.lacks_a_beginning:  # The traceback that was cut has lost the program's frames.
        kinds.sort(key=lambda kind: kind[0].frame is None)
    if kinds:  # A process can crash as it goes down after a peer. Nothing in it raises SIGKILL.
        killed = [death for death in killed if death.code == -Signal.SIGKILL and not death.is_late]

    findings = [raised.explain_raised(kind, len(kinds) == 1, facts, quoter) for kind in kinds[:MOST_EXAMPLES]]
    if rest := [each for kind in kinds[MOST_EXAMPLES:] for each in kind]:
        summary = f"{who(rest)} raised {len(kinds) - MOST_EXAMPLES:,} other errors"
        findings.append(Finding(summary, "raised", ranks_of(rest), quoter.alike([each.at for each in rest])))
    findings += [deaths.explain_killed(alike, facts, quoter) for alike in grouped(killed, lambda death: death.code)]
    if not findings and (exited := deaths.exited_of_their_own(unexplained, facts)):
        findings = [deaths.explain_exited(exited, facts, quoter)]
    for first in findings[:1]:
        first.evidence += quoter.troubles(facts.of_kind("lost_peer"), "then lost a peer")
        first.evidence += quoter.troubles(facts.of_kind("timeout"), "then timed out")
    return findings


def _without_an_error(facts: Facts) -> list[Death]:
    """An error ends its process with a status or an abort, and so does the news of another rank's timeout."""
    explained = set(ranks_of(each for each in facts.troubles if each.is_certain))
    told_of_a_timeout = Earliest(each.at for each in facts.all(Counts) if not each.is_of_own_work)

    def is_explained(death: Death) -> bool:
        is_abort = death.code == -Signal.SIGABRT
        if is_abort and told_of_a_timeout.precedes(death.at):
            return True
        if death.rank is None:  # DeepSpeed does not say which.
            return bool(explained) and (is_abort or not death.is_by_signal)
        return death.rank in explained

    return [death for death in facts.deaths if not is_explained(death)]
