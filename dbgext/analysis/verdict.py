"""From the evidence that was gathered to a verdict."""

import math
from dataclasses import dataclass, replace

import pandas as pd

from dbgext.analysis.differences import alignment
from dbgext.analysis.endings.exceptions import first_to_raise, have_all_ended
from dbgext.analysis.explain import faults as explain
from dbgext.analysis.explain.arrows import arrows
from dbgext.analysis.explain.findings import Finding, place, verb, where
from dbgext.analysis.explain.judgement import Judgement
from dbgext.analysis.explain.network import network_findings
from dbgext.analysis.explain.slowness import explain_straggler
from dbgext.analysis.explain.stacks_alone import StackJudge
from dbgext.analysis.hangs.assessment import NETWORK_MAY_EXPLAIN, Assessment
from dbgext.analysis.hangs.faults import Fault
from dbgext.analysis.hangs.network import Network
from dbgext.analysis.hangs.stacks_alone import StackAssessment
from dbgext.analysis.phases import locate, quote
from dbgext.analysis.speed.stragglers import Straggler
from dbgext.protocol.collector import without_collector
from dbgext.protocol.places import own_frame
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import duration
from dbgext.tables.look import Look

_MOST_EXPLAINED = 12
_NOTABLE_WAIT_S = 2.0


@dataclass(frozen=True, eq=False)
class Evidence:
    assessment: Assessment | StackAssessment
    look: Look  # The assessed one, with the threads of the culprits' children, and with exact clocks.
    network: Network | None = None
    straggler: Straggler | None = None
    time_spent: pd.DataFrame | None = None  # By the straggler and its peers, on the user's lines.


@without_collector
def judge(evidence: Evidence) -> Judgement:
    if isinstance(evidence.assessment, StackAssessment):
        return StackJudge(evidence.assessment, evidence.look, evidence.network).judge()
    return _Judge(evidence.assessment, evidence).judge()


class _Judge:
    def __init__(self, assessment: Assessment, evidence: Evidence) -> None:
        self.look, self.network = evidence.look, evidence.network
        self.straggler, self.time_spent = evidence.straggler, evidence.time_spent
        self.graph = assessment.graph.seen_in(evidence.look)
        self.faults, self.settled = assessment.faults, assessment.settled

    def judge(self) -> Judgement:
        look = self.look
        if look.is_live and have_all_ended(look):
            return self._ended()
        settled = self.settled
        # Whoever waits while a rank is paused may do so because of it, in ways that we cannot see.
        paused = [rank for rank, row in look.rank.items() if row.paused in ("breakpoint", "console")]
        if self.network and not paused and (findings := network_findings(look, self.network)):
            return self._cut_off(findings, settled)
        if named := [
            fault for fault in settled if fault.cause not in (None, "paused") and (fault.is_proven or not paused)
        ]:
            return self._hung(named, [fault for fault in settled if fault.cause is None])
        if paused:
            return self._paused(paused)
        if settled:
            finding = explain.explain(self.graph, settled[0])
            drawn = arrows(self.graph, set(), settled[0].suspects)
            return Judgement(
                "unknown", f"UNKNOWN: {finding.summary}.", [finding], drawn, explain.outlook(self.graph, settled)
            )
        for fault in self.faults:
            if fault.stood >= max(fault.allowance.usual, _NOTABLE_WAIT_S) and not fault.is_ripe:
                return self._too_early(fault)
        return self._not_stuck()

    def _hung(self, faults: list[Fault], unexplained: list[Fault]) -> Judgement:
        told, untold = faults[:_MOST_EXPLAINED], faults[_MOST_EXPLAINED:]
        findings = [explain.explain(self.graph, fault) for fault in told + unexplained[:_MOST_EXPLAINED]]
        for cause in dict.fromkeys(fault.cause for fault in untold):
            alike = [fault for fault in untold if fault.cause == cause]
            blamed = sorted({rank for fault in alike for rank in fault.culprits})
            on = f", on {name_ranks(blamed)}" if blamed else ""
            findings.append(Finding(f"{len(alike):,} more with the cause `{cause}`{on}", cause, blamed))
        stood = max(fault.stood for fault in faults)
        has_history = any(fault.is_proven or self._has_history(fault) for fault in faults)
        how_long = "" if math.isinf(stood) else f" for {'' if has_history else 'at least '}{duration(stood)}"
        summary = f"HUNG{how_long}: {findings[0].summary}."
        if len(faults) > 1:
            more = f", and {len(faults) - 2} more" if len(faults) > 2 else ""
            summary += f" Also, {findings[1].summary}{more}."
        elif not has_history and self.look.is_live:
            summary += " With no history to judge by, it may only be a long step."
        for fault, finding in zip(told, findings, strict=False):
            if self.look.is_live and not fault.is_proven and self._has_history(fault):
                usual = fault.allowance.usual
                finding.evidence.append(
                    f"earlier waits like it took up to {duration(usual)}"
                    if usual
                    else "no earlier wait like it took over a second"
                )
        culprits = {rank for fault in faults for rank in fault.culprits}
        drawn = arrows(self.graph, culprits, {rank for fault in unexplained for rank in fault.suspects})
        return Judgement("hung", summary, findings, drawn, explain.outlook(self.graph, faults))

    def _cut_off(self, findings: list[Finding], settled: list[Fault]) -> Judgement:
        """The network's findings take the place of the faults that are only their signs."""
        for finding in findings:
            finding.where = [each for rank in finding.culprits[:256] for each in where(self.look, rank)]
        # A rank that is seen to be elsewhere is a fault of its own.
        own = [f for f in settled if f.culprits and (f.cause not in NETWORK_MAY_EXPLAIN or f.cause == "startup")]
        own = [fault for fault in own if self.look.rank[min(fault.culprits)].state != "missing"]
        findings = findings + [explain.explain(self.graph, fault) for fault in own]
        summary = f"HUNG for {duration(max(fault.stood for fault in settled))}: {findings[0].summary}."
        summary += f" Also, {findings[1].summary}." if len(findings) > 1 else ""
        is_lost = (self.look.ranks["state"] == "exited").any()
        outlook = "" if is_lost else explain.outlook(self.graph, [f for f in settled if not f.culprits])
        return Judgement("hung", summary, findings, [], outlook)

    def _has_history(self, fault: Fault) -> bool:
        witness = self.look.rank[fault.operations[0].waiters[0]]
        return bool(isinstance(witness.issued, int) and witness.issued > 3)

    def _paused(self, ranks: list[int]) -> Judgement:
        clause = f"{name_ranks(ranks)} {explain.activity(self.look, ranks)}"
        finding = Finding(clause, next_step=f"%dist_pdb --rank {ranks[0]}")
        faults = [fault for fault in self.faults if fault.cause == "paused"]
        outlook = explain.outlook(self.graph, faults) if faults else ""
        drawn = arrows(self.graph, set(), set(ranks))
        at_breakpoint = [rank for rank in ranks if self.look.rank[rank].paused == "breakpoint"]
        return Judgement("healthy", f"PAUSED: {clause}. That is no fault.", [finding], drawn, outlook, at_breakpoint)

    def _too_early(self, fault: Fault) -> Judgement:
        finding = replace(explain.explain(self.graph, fault), cause=None, culprits=[], where=[], remedy="")
        allowance = fault.allowance
        why = (
            f"{allowance.reason} can take that long"
            if allowance.reason
            else f"earlier waits took up to {duration(allowance.usual)}"
        )
        finding.next_step = f"%dist_diagnose again in {duration(allowance.limit - fault.stood)}, which will settle it"
        summary = f"UNKNOWN: for {duration(fault.stood)}, {finding.summary}. It is too early to call it hung: {why}."
        return Judgement("unknown", summary, [finding], arrows(self.graph, set(), fault.culprits | fault.suspects))

    def _ended(self) -> Judgement:
        look = self.look
        if self.network and (found := network_findings(look, self.network)):
            return Judgement("unknown", f"ENDED: all ranks have exited, since {found[0].summary}.", found)
        findings = [
            Finding(
                f"rank {row.rank} {explain.activity(look, [row.rank])}", where=[place(row.rank, frame)] if frame else []
            )
            for row in first_to_raise(look)[:8]
            for frame in [own_frame(row.exception_stack)]
        ]
        first = f" First, {findings[0].summary}." if findings else " No rank raised an exception."
        return Judgement("unknown", f"ENDED: all ranks have exited.{first}", findings)

    def _not_stuck(self) -> Judgement:
        look = self.look
        idle = min(self.graph.waits.idle.values())
        unseen = [r for r, row in look.rank.items() if not (row.has_record or row.state == "moving") or row.exception]
        notes = self._harmless_mismatch()
        if unseen:
            notes.insert(0, Finding(f"{name_ranks(unseen)} {explain.activity(look, unseen)}", next_step="%dist_ranks"))
            if idle > _NOTABLE_WAIT_S:
                note, waits = notes[0], verb(unseen, "waits", "wait")
                note.remedy = f"Whether {name_ranks(unseen)} {waits} for another would settle it."
                seen = "no wait is sure to be a hang yet" if self.faults else "no rank that can be seen is waiting"
                return Judgement("unknown", f"UNKNOWN: {seen}, but {note.summary}.", notes)
        if not look.is_live:
            return self._nothing_pending(notes)
        if straggler := self.straggler:
            finding = explain_straggler(look, straggler, self.time_spent)
            if not straggler.is_occasional:
                return Judgement("slow", f"SLOW: {finding.summary}.", [finding, *notes])
            notes.append(replace(finding, cause=None, culprits=[], where=[]))
        if waiting := next(
            (f for f in self.faults if f.operations and f.operations[0].age >= _NOTABLE_WAIT_S / 2), None
        ):
            operation = waiting.operations[0]
            awaited = f" for {name_ranks(operation.awaited)}" if operation.awaited else ""
            why = "earlier pauses were as long" if waiting.allowance.usual > operation.age else "the job still moves"
            has = verb(operation.waiters, "has", "have")
            summary = (
                f"HEALTHY: {name_ranks(operation.waiters)} {has} waited {duration(operation.age)}{awaited}, but {why}."
            )
        elif idle > _NOTABLE_WAIT_S:
            frame = own_frame(look.stack_of(min(look.rank)))
            at = f" Rank {min(look.rank)} is at {locate(frame)}." if frame else ""
            summary = f"HEALTHY: no rank has communicated for {duration(idle)}, but none is waiting for another.{at}"
        else:
            summary = (
                f"HEALTHY: all {len(look.rank):,} ranks move, and none holds up the others."
                if not unseen
                else "HEALTHY: the job moves."
            )
        return Judgement("healthy", summary, notes)

    def _nothing_pending(self, notes: list[Finding]) -> Judgement:
        look = self.look
        if look.progress["last_seq"].max() > 0 or not look.entries.empty:
            blind = (
                " gloo does not record sends, receives and new_group." if "gloo" in set(look.groups["backend"]) else ""
            )
            return Judgement(
                "healthy", f"HEALTHY: nothing is pending in the dumps of {len(look.rank)} ranks.{blind}", notes
            )
        finding = Finding(
            "the dumps are empty", remedy="Dumps written with TORCH_FR_BUFFER_SIZE above 0 would settle it."
        )
        return Judgement("unknown", f"UNKNOWN: {finding.summary}.", [finding])

    def _harmless_mismatch(self) -> list[Finding]:
        conflicts = alignment.conflicts(self.look)
        if conflicts.empty:
            return []
        group, seq = conflicts.sort_values("created").iloc[0][["group", "seq"]]
        sides = alignment.sides(self.look, conflicts[(conflicts["group"] == group) & (conflicts["seq"] == seq)])
        return [
            Finding(
                f"the ranks disagreed at #{seq} of group {self.look.group_label(group)} and went on, "
                "so its result may be garbage",
                evidence=[f"{name_ranks(side.ranks)}: {side.call} at {quote(side.site)}" for side in sides[:4]],
                next_step="%dist_collectives",
                position=(group, seq),
            )
        ]
