"""What the ranks' histories add to a verdict: its step, the state `diverged`, and findings that leave the state."""

from dataclasses import replace

from dbgext.analysis.explain.findings import Finding
from dbgext.analysis.explain.judgement import Judgement
from dbgext.analysis.explain.numerics import numerics_findings
from dbgext.analysis.explain.trends import trend_findings
from dbgext.tables.history import Histories

_GRAVER = ("hung", "failed")
_SOON = 2  # Steps.


def at_step(judgement: Judgement, step: int | None) -> Judgement:
    if step is None:
        return judgement
    headline, _, rest = judgement.summary.partition(":")
    findings = [replace(judgement.findings[0], step=step), *judgement.findings[1:]]
    return replace(judgement, summary=f"{headline} at step {step:,}:{rest}", findings=findings)


def with_history(judgement: Judgement, histories: Histories, has_ended: bool) -> Judgement:
    findings = numerics_findings(histories, has_raised=judgement.cause == "raised")
    if judgement.state != "finished":  # Such a job has run out of neither memory nor time.
        findings += trend_findings(histories, has_ended)
    if has_ended:
        findings = [replace(finding, next_step="%dist_history") for finding in findings]
    if len(histories.of) < histories.world_size:
        for finding in findings:
            finding.evidence.append(f"this rests on the histories of {len(histories.of):,} of the ranks")
    faults = [finding for finding in findings if finding.is_divergence]
    notes = [finding for finding in findings if not finding.is_divergence]
    if faults and judgement.state not in _GRAVER:
        return _diverged(judgement, faults, notes)
    summary = judgement.summary
    if told := faults or (notes if judgement.state != "hung" else []):
        opening = "Before that," if judgement.state in _GRAVER else "But" if judgement.state == "healthy" else "Also,"
        summary += f" {opening} {told[0].summary}."
    earlier = [_unless_it_follows(finding, faults) for finding in judgement.findings]
    return replace(judgement, summary=summary, findings=earlier + faults + notes)


def _unless_it_follows(finding: Finding, faults: list[Finding]) -> Finding:
    """Ranks that raise as soon as they meet a NaN have died of the rank that made it."""
    if finding.cause != "raised" or finding.step is None:
        return finding
    origins = [fault for fault in faults if fault.cause == "nonfinite" and finding.step - (fault.step or 0) <= _SOON]
    return replace(finding, culprits=[], remedy="") if origins and origins[0].culprits else finding


def _diverged(judgement: Judgement, faults: list[Finding], notes: list[Finding]) -> Judgement:
    summary = f"DIVERGED: {faults[0].summary}."
    if len(faults) > 1:
        summary += f" Also, {faults[1].summary}."
    elif judgement.state == "finished":
        summary += " The job then ran to its end."
    elif judgement.at_breakpoint and set(judgement.at_breakpoint) <= set(faults[0].culprits):
        summary += " It is held there for a console."
    elif judgement.state == "unknown" and judgement.findings:
        summary += f" It may also be stuck: {judgement.findings[0].summary}."
    return replace(judgement, state="diverged", summary=summary, findings=faults + judgement.findings + notes)
