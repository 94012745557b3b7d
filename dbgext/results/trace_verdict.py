"""What `diagnose` can say from profiler traces: who is slow, but not whether the job hangs."""

from dbgext.analysis.explain.findings import Finding
from dbgext.analysis.explain.judgement import Judgement
from dbgext.results.profile import Profile
from dbgext.views.profile import headline


def judge_traces(profile: Profile) -> Judgement:
    said = headline(profile.breakdown, profile.slow, profile.operators)
    clause = f"{said[0].lower()}{said[1:]}"
    if profile.slow:
        finding = Finding(clause, "straggler", profile.slow, next_step="%dist_profile")
        return Judgement("slow", f"SLOW: {clause}", [finding])
    finding = Finding(
        "profiler traces do not show whether a job hangs",
        remedy="The recorder's dumps, or a run under `dbgext run`, would settle it.",
        next_step="%dist_profile",
    )
    return Judgement("unknown", f"UNKNOWN: {finding.summary}. {said}", [finding])
