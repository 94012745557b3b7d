"""From the evidence that was gathered to a verdict."""

import math
from dataclasses import dataclass, field, replace

from dbgext.analysis.aftermath import Aftermath
from dbgext.analysis.explain import faults as explain
from dbgext.analysis.explain import outside
from dbgext.analysis.explain.activity import activity
from dbgext.analysis.explain.arrows import arrows
from dbgext.analysis.explain.devices import device_evidence, odd_devices
from dbgext.analysis.explain.findings import MOST_PLACES, Finding, pdb_step, where
from dbgext.analysis.explain.health import not_stuck
from dbgext.analysis.explain.judgement import Judgement
from dbgext.analysis.explain.network import network_findings
from dbgext.analysis.explain.over_time import at_step, with_history
from dbgext.analysis.hangs.assessment import NETWORK_MAY_EXPLAIN, Assessment
from dbgext.analysis.hangs.network import Network
from dbgext.analysis.hangs.pace import FIRST_COLLECTIVES, FLOOR_S, Standstill
from dbgext.analysis.speed.causes import TimeSpent
from dbgext.analysis.speed.stragglers import Straggler
from dbgext.protocol.collector import without_collector
from dbgext.protocol.limits import MAX_CONSOLE_RANKS
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import duration, one_line
from dbgext.tables.devices import Devices
from dbgext.tables.history import Histories
from dbgext.tables.look import Look

_MOST_EXPLAINED = 12


@dataclass(frozen=True, eq=False)
class Evidence:
    assessment: Assessment
    look: Look  # The assessed one, with the threads of the culprits' children, and with exact clocks.
    network: Network | None = None
    straggler: Straggler | None = None
    time_spent: TimeSpent | None = None
    devices: Devices = field(default_factory=Devices)
    ended: Look | None = None  # How the ranks ended, if they have. The rest is then how they last stood.
    histories: Histories = field(default_factory=Histories)


@without_collector
def judge(evidence: Evidence) -> Judgement:
    judgement = _judge_ended(evidence, evidence.ended) if evidence.ended else _judge_running(evidence)
    if judgement.state in ("hung", "failed") and judgement.findings:
        judgement = at_step(judgement, _step_of(judgement, evidence))
    return with_history(judgement, evidence.histories, has_ended=evidence.ended is not None)


def _step_of(judgement: Judgement, evidence: Evidence) -> int | None:
    """That of the operation which stands. A host may have run many steps ahead of it."""
    of, assessment = evidence.histories.of, evidence.assessment
    operations = [operation for each in assessment.settled[:1] for operation in each.fault.operations[:1]]
    waits = [wait for operation in operations for wait in operation.waits if math.isfinite(wait.since)]
    if judgement.state == "hung" and waits:
        look = assessment.look
        began = {wait.rank: wait.since - look.rank[wait.rank].clock_offset for wait in waits}
        moments = {rank: began[look.stand_in(rank)] for rank in of if look.stand_in(rank) in began}
    else:
        moments = dict.fromkeys(judgement.findings[0].culprits or of, math.inf)
    # A rank that holds the GIL has not told its last steps.
    steps = (of[rank].step_at(moments[rank]) for rank in of if rank in moments)
    return max((step for step in steps if step is not None), default=None)


def _judge_running(evidence: Evidence) -> Judgement:
    judgement = _Judge(evidence).judge()
    for finding in judgement.findings[:1]:
        finding.evidence += device_evidence(evidence.devices)
        if not judgement.culprits:
            finding.suspects = sorted({*finding.suspects, *odd_devices(evidence.devices)})
    if evidence.look.ranks["attached"].any():
        judgement.summary += " This is from the stacks alone."
    standstills = evidence.assessment.standstills
    lefts = [each.allowance.limit - each.stood for each in standstills if FLOOR_S <= each.stood < each.allowance.limit]
    paused = evidence.look.all_of(_paused_ranks(evidence.look)).tolist()
    return replace(judgement, paused=paused, settles_in=min(lefts, default=None))


def _judge_ended(evidence: Evidence, ended: Look) -> Judgement:
    if evidence.network and (found := network_findings(ended, evidence.network)):
        return Judgement("failed", f"FAILED: {found[0].summary}.", found)
    aftermath = Aftermath(evidence.assessment, ended)
    before = Evidence(evidence.assessment.after_timeout_of(aftermath.timed_out), evidence.look, ended=ended)
    return aftermath.judge(_Judge(before, has_timed_out=bool(aftermath.timed_out)).judge())


def _paused_ranks(look: Look) -> list[int]:
    return look.ranks["rank"][look.ranks["paused"].isin(("breakpoint", "console"))].tolist()


class _Judge:
    def __init__(self, evidence: Evidence, has_timed_out: bool = False) -> None:
        self.has_timed_out = has_timed_out
        self.evidence, self.look, self.network = evidence, evidence.look, evidence.network
        self.graph = evidence.assessment.graph.seen_in(evidence.look)
        self.standstills, self.settled = evidence.assessment.standstills, evidence.assessment.settled

    def judge(self) -> Judgement:
        look, settled = self.look, self.settled
        # Whoever waits while a rank is paused may do so because of it, in ways that we cannot see.
        paused = _paused_ranks(look)
        if self.network and not paused and (findings := network_findings(look, self.network)):
            return self._cut_off(findings)
        named = [each for each in settled if each.fault.cause not in (None, "paused")]
        if named := [each for each in named if each.fault.is_proven or not paused]:
            return self._hung(named, [each for each in settled if each.fault.cause is None])
        if paused:
            return self._paused(paused)
        for each in self.standstills:
            if each.fault.is_stall and each.stood >= max(each.allowance.usual, FLOOR_S):
                return self._stalled(each)
        if settled:
            return self._unclear()
        for each in self.standstills:
            if each.stood >= max(each.allowance.usual, FLOOR_S) and not each.is_ripe:
                return self._too_early(each)
        return not_stuck(self.evidence.assessment, look, self.evidence.straggler, self.evidence.time_spent)

    def _hung(self, named: list[Standstill], unclear: list[Standstill]) -> Judgement:
        faults = [each.fault for each in named]
        told, untold = named[:_MOST_EXPLAINED], faults[_MOST_EXPLAINED:]
        findings = [explain.explain(self.graph, each.fault) for each in told + unclear[:_MOST_EXPLAINED]]
        for standstill, finding in zip(told, findings, strict=False):
            finding.evidence += self._why_it_counts(standstill)
        for cause in dict.fromkeys(fault.cause for fault in untold):
            alike = [fault for fault in untold if fault.cause == cause]
            blamed = self.look.all_of(rank for fault in alike for rank in fault.culprits).tolist()
            on = f", on {name_ranks(blamed)}" if blamed else ""
            findings.append(Finding(f"{len(alike):,} more with the cause `{cause}`{on}", cause, blamed))
        culprits = {rank for fault in faults for rank in fault.culprits}
        suspects = {rank for each in unclear for rank in each.fault.suspects} - culprits
        summary = self._headline(named, findings, sorted(suspects))
        drawn = arrows(self.graph, culprits, suspects)
        return Judgement("hung", summary, findings, drawn, explain.outlook(self.graph, faults))

    def _headline(self, named: list[Standstill], findings: list[Finding], suspects: list[int]) -> str:
        stood = max(each.stood for each in named)
        has_history = self.has_timed_out or any(each.fault.is_final or self._has_history(each) for each in named)
        # A sidecar that was killed with its rank has told of the stall only as of its last write.
        is_open_ended = (ended := self.evidence.ended) is not None and bool(ended.ranks["exit_time"].isna().all())
        at_least = "at least " * (is_open_ended or not has_history)
        how_long = "" if math.isinf(stood) else f" for {at_least}{duration(stood)}"
        summary = f"HUNG{how_long}: {findings[0].summary}."
        if len(named) > 1:
            more = f", and {len(named) - 2} more" if len(named) > 2 else ""
            summary += f" Also, {findings[1].summary}{more}."
        if suspects:
            doing = activity(self.look, suspects)
            summary += f" That may not be all: {self.look.name(suspects)} {doing}, and may be at fault too."
        elif len(named) == 1 and not has_history and self.look.is_live and not named[0].allowance.is_cut_short:
            summary += " With no history to judge by, it may only be a long step."
        return summary

    def _has_history(self, standstill: Standstill) -> bool:
        witness = self.look.rank[standstill.fault.operations[0].waiters[0]]
        return isinstance(witness.issued, int) and witness.issued > FIRST_COLLECTIVES and not witness.attached

    def _why_it_counts(self, standstill: Standstill) -> list[str]:
        allowance = standstill.allowance
        if allowance.is_cut_short:
            return [f"{self._excuse(standstill)}, but the timeout is near"]
        if (
            self.has_timed_out
            or not self.look.is_live
            or standstill.fault.is_final
            or not self._has_history(standstill)
        ):
            return []
        if allowance.usual:
            return [f"earlier waits like it took up to {duration(allowance.usual)}"]
        return ["no earlier wait like it took over a second"]

    def _excuse(self, standstill: Standstill) -> str:
        allowance, fault = standstill.allowance, standstill.fault
        if allowance.work in ("compiling", "importing"):
            return f"it is {allowance.work}"
        if allowance.work == "helpers":
            return "another thread or a child process is at work there, and may end the wait"
        files = (self.look.rank[rank].file_work for rank in sorted(fault.culprits | fault.suspects))
        if allowance.work == "files" and (work := next(filter(None, files), None)):
            name = one_line(work["path"].rpartition("/")[2], 80) or "its files"
            return f"it gets on with {name} ({work['size'] / 1e6:,.1f} MB so far)"
        return f"earlier waits took up to {duration(allowance.usual)}"

    def _cut_off(self, findings: list[Finding]) -> Judgement:
        """The network's findings take the place of the faults that are only their signs."""
        for finding in findings:
            finding.where = [each for rank in finding.culprits[:MOST_PLACES] for each in where(self.look, rank)]
        faults = [each.fault for each in self.settled]
        # A rank that is seen to be elsewhere is a fault of its own.
        own = [f for f in faults if f.culprits and (f.cause not in NETWORK_MAY_EXPLAIN or f.cause == "startup")]
        own = [fault for fault in own if self.look.rank[min(fault.culprits)].state != "missing"]
        findings = findings + [explain.explain(self.graph, fault) for fault in own]
        stood = max(each.stood for each in self.settled)
        summary = f"HUNG{'' if math.isinf(stood) else f' for {duration(stood)}'}: {findings[0].summary}."
        summary += f" Also, {findings[1].summary}." if len(findings) > 1 else ""
        is_lost = (self.look.ranks["state"] == "exited").any()
        outlook = "" if is_lost else explain.outlook(self.graph, [fault for fault in faults if not fault.culprits])
        return Judgement("hung", summary, findings, [], outlook)

    def _paused(self, ranks: list[int]) -> Judgement:
        clause = f"{self.look.name(ranks)} {activity(self.look, ranks)}"
        finding = Finding(clause, next_step=pdb_step(self.look.all_of(ranks)[:MAX_CONSOLE_RANKS].tolist()))
        faults = [each.fault for each in self.standstills if each.fault.cause == "paused"]
        outlook = explain.outlook(self.graph, faults) if faults else ""
        drawn = arrows(self.graph, set(), set(ranks))
        at_breakpoint = self.look.all_of(rank for rank in ranks if self.look.rank[rank].paused == "breakpoint").tolist()
        return Judgement("healthy", f"PAUSED: {clause}. That is no fault.", [finding], drawn, outlook, at_breakpoint)

    def _stalled(self, stall: Standstill) -> Judgement:
        finding, how_long = explain.explain(self.graph, stall.fault), duration(stall.stood)
        if stall.is_ripe and outside.is_for_good(self.graph, stall.fault):
            outlook = "No timeout of torch's will end this."
            return Judgement("hung", f"HUNG for {how_long}: {finding.summary}.", [finding], outlook=outlook)
        summary = f"UNKNOWN: for {how_long}, {finding.summary}. Nothing shows whether that will end."
        return Judgement("unknown", summary, [finding])

    def _unclear(self) -> Judgement:
        faults = [each.fault for each in self.settled]
        finding = explain.explain(self.graph, faults[0])
        finding.suspects = self.look.all_of(rank for fault in faults for rank in fault.suspects).tolist()
        drawn = arrows(self.graph, set(), faults[0].suspects)
        return Judgement(
            "unknown", f"UNKNOWN: {finding.summary}.", [finding], drawn, explain.outlook(self.graph, faults)
        )

    def _too_early(self, standstill: Standstill) -> Judgement:
        fault, awaited = standstill.fault, standstill.fault.culprits | standstill.fault.suspects
        finding = explain.explain(self.graph, fault)
        suspects = self.look.all_of(awaited).tolist()
        finding = replace(finding, cause=None, culprits=[], suspects=suspects, where=[], remedy="")
        finding.next_step = f"%dist_diagnose again in {duration(standstill.allowance.limit - standstill.stood)}"
        finding.next_step += ", which will settle it"
        timeout = explain.time_left(self.graph)
        summary = f"UNKNOWN: for {duration(standstill.stood)}, {finding.summary}. "
        summary += (
            f"It is too early to call it hung: {self._excuse(standstill)}{f', and the job {timeout}' * bool(timeout)}."
        )
        return Judgement("unknown", summary, [finding], arrows(self.graph, set(), awaited))
