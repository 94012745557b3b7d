"""The one decision: which of the things that the logs show came first."""

from collections.abc import Callable
from dataclasses import replace

from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding
from dbgext.analysis.explain.judgement import Judgement
from dbgext.analysis.logs import deaths, endings
from dbgext.analysis.logs.attempts import lines_after_the_end
from dbgext.analysis.logs.facts import Facts
from dbgext.analysis.logs.failures import first_failures
from dbgext.analysis.logs.machines import gpu_errors, memory_kills
from dbgext.analysis.logs.mismatches import reported_mismatch
from dbgext.analysis.logs.ras import lagging_members
from dbgext.analysis.logs.runs import Run, Signs, last_run, signs_of
from dbgext.analysis.logs.stacks import odd_stacks
from dbgext.analysis.logs.timeouts import frozen_watchdog, hang, timeout_elsewhere
from dbgext.analysis.logs.words import Quoter, blind_spots, plain
from dbgext.protocol.log_lines import Report
from dbgext.protocol.ranksets import name_ranks
from dbgext.tables.logs.events import Log, MemoryKill


def _killed_for_memory(facts: Facts, quoter: Quoter) -> Finding | None:
    """The kernel's log is of the whole host, so alone it does not show that this job has ended."""
    is_of_the_job = any(kill.pid is None for kill in facts.all(MemoryKill)) or facts.deaths or facts.troubles
    return memory_kills(facts, quoter) if is_of_the_job else None


# After a rank's own failure. Each can cause those below it, so the first that the logs show is the answer.
_ENDS: tuple[tuple[str, Callable[[Facts, Quoter], Finding | None]], ...] = (
    ("failed", reported_mismatch),
    ("hung", hang),
    ("hung", frozen_watchdog),
    ("hung", timeout_elsewhere),
    ("failed", _killed_for_memory),
    ("failed", endings.ended_from_outside),
    ("failed", endings.lost_peer),
    ("failed", endings.launcher_failure),
    ("failed", endings.unexplained_deaths),
    ("failed", deaths.crash),
    ("finished", endings.finish),
)


def judge(logs: list[Log], reports: list[Report]) -> tuple[Judgement, Signs]:
    run = last_run(logs)
    facts, quoter = Facts(run.logs), Quoter(has_several_files=len(logs) > 1)
    state, findings = _end_of(facts, quoter)
    in_stacks = odd_stacks(reports, facts.identities, quoter)
    seen = [finding for finding in (in_stacks, *_seen_by_other_tools(reports, facts, quoter)) if finding]
    if findings:
        findings = _joined(state, findings, seen)
    elif seen:
        # Only stacks can show, in one look, that a rank is blocked.
        state, findings = "hung" if in_stacks and in_stacks.cause else "unknown", seen
    else:
        findings = [endings.no_ending(facts, quoter)]
    summary = f"{state.upper()}: {findings[0].summary}.{_also(findings)}{_which_run(run)}"
    notes = [*(blind_spots(facts) if state in ("failed", "hung") else []), *_left_out(run, quoter)]
    return Judgement(state, summary, findings, outlook=" ".join(notes)), signs_of(run.logs, len(facts.ranks) or None)


def _end_of(facts: Facts, quoter: Quoter) -> tuple[str, list[Finding]]:
    if findings := first_failures(facts, quoter):
        return "failed", findings
    for state, find in _ENDS:
        if finding := find(facts, quoter):
            return state, [finding]
    return "unknown", []


def _seen_by_other_tools(reports: list[Report], facts: Facts, quoter: Quoter) -> list[Finding | None]:
    of_ras = [report for report in reports if not report.processes]
    lagging = [lagging_members(report, facts.identities, quoter) for report in of_ras[-1:]]
    return [*lagging, gpu_errors(facts, quoter), memory_kills(facts, quoter)]


def _joined(state: str, findings: list[Finding], seen: list[Finding]) -> list[Finding]:
    """The tools looked at another moment, so they blame nobody. They can show where a rank stood that is blamed."""
    first = findings[0]
    if state == "hung":
        blamed = {*first.culprits, *first.suspects}
        first.where[:0] = [place for finding in seen for place in finding.where if place["rank"] in blamed]
    new = [finding for finding in seen if not finding.cause or finding.cause != first.cause or state == "hung"]
    return findings + [
        replace(each, cause=None, culprits=[], suspects=[] if first.culprits else each.culprits + each.suspects)
        for each in new
    ]


def _also(findings: list[Finding]) -> str:
    others = {rank for finding in findings[1:] for rank in finding.culprits}.difference(findings[0].culprits)
    return f" {name_ranks(others).capitalize()} failed too." if others else ""


def _which_run(run: Run) -> str:
    if run.other_jobs:
        return " The files are of several jobs, and this is the last."
    said = " This is the last of several attempts or runs." if run.earlier else ""
    if lines := max(map(lines_after_the_end, run.logs), default=0):
        said += f" The log goes on for about {lines:,} lines after that, which may be of another run."
    return said


def _left_out(run: Run, quoter: Quoter) -> list[str]:
    """A restart often fails of what the attempt before it left behind, so that one's end is told too."""
    notes = []
    if run.earlier:
        state, findings = _end_of(Facts(last_run(run.earlier).logs), quoter)
        notes += [f"The one before it {state}: {finding.summary}." for finding in findings[:1]]
    if run.other_jobs:
        names = ", ".join(plain(name, 80) for name in run.other_jobs[:MOST_EXAMPLES])
        notes.append(f"Left out: {names}{', …' * (len(run.other_jobs) > MOST_EXAMPLES)}.")
    if any(log.is_thinned for log in run.logs):
        notes.append("A message came so often that only some of its repeats were read.")
    return notes
