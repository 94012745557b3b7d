"""All that a verdict says."""

from dataclasses import dataclass, field

from dbgext.analysis.explain.arrows import Arrow
from dbgext.analysis.explain.findings import Finding


@dataclass
class Judgement:
    state: str
    summary: str
    findings: list[Finding] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    outlook: str = ""
    at_breakpoint: list[int] = field(default_factory=list)  # Ranks that wait for a console.
    paused: list[int] = field(default_factory=list)  # Those, and ranks that a console has stopped.
    settles_in: float | None = None  # Seconds after which a verdict that is not yet `hung` would be.

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.is_advice]

    @property
    def culprits(self) -> list[int]:
        return sorted({rank for finding in self.faults for rank in finding.culprits})

    @property
    def suspects(self) -> list[int]:
        return sorted({rank for finding in self.findings for rank in finding.suspects}.difference(self.culprits))

    @property
    def cause(self) -> str | None:
        return next((finding.cause for finding in self.faults if finding.cause), None)
