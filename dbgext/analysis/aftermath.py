"""The verdict on a job that has ended: how its ranks ended, beside the verdict on how they last stood."""

from collections.abc import Sequence
from dataclasses import replace

from dbgext.analysis.endings.ends import End, Way, ends_of
from dbgext.analysis.endings.first_failure import find_outcome
from dbgext.analysis.explain import endings
from dbgext.analysis.explain.faults import explain
from dbgext.analysis.explain.findings import Finding
from dbgext.analysis.explain.judgement import Judgement
from dbgext.analysis.hangs.assessment import Assessment
from dbgext.analysis.hangs.facts import Strength
from dbgext.analysis.hangs.faults import Fault
from dbgext.analysis.hangs.pace import FLOOR_S
from dbgext.protocol.ranksets import name_ranks
from dbgext.tables.look import Look
from dbgext.tables.signals import Signal

_SLACK_S = 1.5  # A kept look is brought up to date each second.


class Aftermath:
    """`before` is the assessment of the kept looks, and `ended` the look that has the ranks' ends."""

    def __init__(self, before: Assessment, ended: Look) -> None:
        self._before, self._ended = before, ended
        self._ends = ends_of(ended, self._deadlines())
        self._outcome = find_outcome(self._ends)

    @property
    def timed_out(self) -> set[int]:
        """The ranks that did, if that is what the job died of."""
        return {end.rank for end in self._outcome.first} if self._outcome.kind == "timeout" else set()

    def judge(self, standing: Judgement) -> Judgement:
        """`standing` is the verdict that the kept looks would have got while the job ran."""
        outcome = self._outcome
        if outcome.kind == "finished":
            return Judgement("finished", f"FINISHED: {self._everyone()} to the end, and none failed.")
        if outcome.kind == "timeout" and standing.state == "hung":
            return self._told(replace(standing, summary=f"{standing.summary} The job then died of its timeout."))
        if outcome.kind == "timeout":
            return self._told(self._unexplained_timeout(standing), outcome.first)
        if mismatches := self._fatal_mismatches():
            findings = [self._among_the_seen(fault) for fault in mismatches]
            return self._told(_failed(findings))
        if standing.state == "hung" and (ending := self._end_of_hang()):
            return self._told(replace(standing, summary=f"{standing.summary} {ending}"))
        if outcome.kind == "own":
            return self._told(_failed(self._own_failures() + self._earlier_hang(standing)), outcome.first)
        finding = endings.explain_other(outcome)
        if standing.state == "unknown" and any(each.stood >= FLOOR_S for each in self._before.standstills):
            finding.evidence.append(f"before that, {standing.findings[0].summary}")
        if outcome.kind == "unknown":
            return self._told(Judgement("unknown", f"UNKNOWN: the job has ended, but {finding.summary}.", [finding]))
        return self._told(_failed([finding]), [] if outcome.kind == "terminated" else outcome.first)

    def _everyone(self) -> str:
        return f"all {len(self._ends):,} ranks ran" if len(self._ends) > 1 else "its one rank ran"

    def _deadlines(self) -> dict[int, float]:
        found: dict[int, float] = {}
        for rank, waits in self._before.graph.waits.items():
            now = self._before.look.rank[rank].time
            # Only NCCL's watchdog is silent. A wait on the host ends with an exception, unless its timeout was raised.
            deadlines = (wait.since + wait.timeout for wait in waits if wait.is_stream and wait.timeout > 0)
            if passed := [deadline for deadline in deadlines if deadline < now + _SLACK_S]:
                found[rank] = min(passed)
        return found

    def _unexplained_timeout(self, standing: Judgement) -> Judgement:
        finding = endings.explain_other(self._outcome)
        finding.suspects = standing.suspects
        unclear = standing.findings[:1] if standing.state == "unknown" else []
        finding.evidence += [line for each in unclear for line in (each.summary, *each.evidence)]
        awaited = f" {name_ranks(finding.suspects).capitalize()} may be at fault." if finding.suspects else ""
        return Judgement("hung", f"HUNG until its timeout: {finding.summary}.{awaited}", [finding], standing.arrows)

    def _fatal_mismatches(self) -> list[Fault]:
        """gloo aborts or raises at once when sizes differ, so there is no hang that would have to last."""
        outcome = self._outcome
        may_follow = outcome.kind in ("mismatch", "lost") or (outcome.kind == "own" and self._library_aborts())
        faults = (each.fault for each in self._before.standstills)
        return [fault for fault in faults if may_follow and fault.disagreement and self._is_on_host(fault)]

    def _is_on_host(self, fault: Fault) -> bool:
        return not fault.operations[0].is_on_device

    def _library_aborts(self) -> list[End]:
        """The first failures, if they are aborts from threads that run no Python."""
        first = self._outcome.first
        return first if all(end.signal == Signal.SIGABRT and not end.stack for end in first) else []

    def _among_the_seen(self, fault: Fault) -> Finding:
        """The smaller side is at fault only if the ranks that left no record could not have made it the larger."""
        finding, look = explain(self._before.graph, fault), self._before.look
        sides = fault.disagreement.sides if fault.disagreement else []
        members = look.group[sides[0].entry.group].members if sides else ()
        unseen = [rank for rank in members if not look.rank[rank].has_record]
        if unseen and len(sides[0].ranks) + len(unseen) >= len(sides[-1].ranks):
            finding.culprits, finding.suspects = [], sorted(rank for side in sides for rank in side.ranks)
            finding.evidence.append(f"{name_ranks(unseen)} left no record, so the majority is not known")
        return finding

    def _end_of_hang(self) -> str:
        """A sentence, if the hang was the first that went wrong and lasted until the end."""
        outcome, rows = self._outcome, self._ended.rank
        faults = [each.fault for each in self._before.settled]
        waiters = {rank for fault in faults for operation in fault.operations for rank in operation.waiters}
        if any((kept := rows[rank].kept) and kept["has_moved"] for rank in waiters):
            return ""
        if outcome.kind == "unknown":
            return "That is from the black boxes: the ranks no longer answer."
        began = min((self._before.graph.began(op) for fault in faults for op in fault.operations), default=0.0)
        if outcome.kind not in ("terminated", "own") or outcome.first[0].time < began:
            return ""
        if outcome.kind == "terminated":
            return f"The job was then {endings.how_terminated(outcome)}."
        aborted = {end.rank for end in self._library_aborts()}
        # torch aborts a rank whose watchdog is stuck too.
        return f"torch then aborted {name_ranks(aborted)}." if aborted and aborted <= waiters else ""

    def _own_failures(self) -> list[Finding]:
        aborted = self._library_aborts()
        look = self._before.look
        is_on_gloo = not self._before.facts.uses_gpus
        may_have_waited = all(
            not look.rank[end.rank].has_record or self._before.graph.strength(end.rank) > Strength.LOOSE
            for end in aborted
        )
        has_unseen = any(end.way in (Way.UNSEEN, Way.VANISHED) for end in self._ends)
        if aborted and len(self._ends) > 1 and (may_have_waited if is_on_gloo else has_unseen):
            return [endings.explain_doubtful_abort(aborted, is_on_gloo)]
        return endings.explain_own(self._outcome.first)

    def _earlier_hang(self, standing: Judgement) -> list[Finding]:
        """A hang for another rank, in which the failure came. It may have been only a long step."""
        first = self._outcome.first
        others = sorted(set(standing.culprits) - {end.rank for end in first})
        graph, settled = self._before.graph, self._before.settled
        began = min((graph.began(op) for each in settled for op in each.fault.operations), default=first[0].time)
        if standing.state != "hung" or not others or began >= first[0].time:
            return []
        return [Finding(f"before that, {standing.findings[0].summary}", suspects=others)]

    def _told(self, judgement: Judgement, named: Sequence[End] = ()) -> Judgement:
        """With how the ranks ended that it has not `named`, and with no advice that needs a live job."""
        first = judgement.findings[0]
        first.evidence += endings.how_all_ended(self._ends, named)
        first.evidence += self._other_files()
        for finding in judgement.findings:
            if finding.next_step and not finding.next_step.startswith("%dist_collectives"):
                finding.next_step = "%dist_stacks" if self._ended.main_thread else "%dist_ranks"
        return replace(judgement, outlook="", at_breakpoint=[])

    def _other_files(self) -> list[str]:
        kept = [row.kept for row in self._ended.rank.values() if row.kept]
        snapshots = [f"the watcher saved this hang in {each['snapshot']}" for each in kept if "snapshot" in each]
        dumps = [f"torch's own dumps are in {each['dump'].rpartition('/')[0]}" for each in kept if "dump" in each]
        return snapshots[:1] + dumps[:1]


def _failed(findings: list[Finding]) -> Judgement:
    also = f" Also, {findings[1].summary}." if len(findings) > 1 and findings[1].culprits else ""
    return Judgement("failed", f"FAILED: {findings[0].summary}.{also}", findings)
