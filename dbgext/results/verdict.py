"""The result of `diagnose`."""

import copy
import re
import shlex
from collections.abc import Callable

import pandas as pd

from dbgext.analysis.explain.judgement import Judgement
from dbgext.protocol.failures import Failures
from dbgext.results import report
from dbgext.results.base import Result
from dbgext.results.files import OF_ANY_RESULT, FileName, Formats, write_file
from dbgext.views import verdict as view
from dbgext.views.common import aside_html, wrote
from dbgext.views.terminal import Block

REPORT_FORMATS = Formats("report", OF_ANY_RESULT, otherwise=None)
_TROUBLED = ("hung", "failed", "diverged", "unknown")


class Verdict(Result):
    """`state` is hung, slow, diverged, healthy, failed, finished or unknown. `.df` has a row for each finding."""

    def __init__(self, judgement: Judgement, failures: Failures) -> None:
        super().__init__(failures)
        self.judgement, self.saved_as = judgement, ""
        self.state, self.cause, self.summary = judgement.state, judgement.cause, judgement.summary
        self.culprits = list(map(int, judgement.culprits))
        self.suspects = list(map(int, judgement.suspects))
        self.findings = [finding.as_json() for finding in judgement.findings]
        blaming = [finding.as_json() for finding in judgement.faults if finding.culprits]
        # A job can stand still or fail with no rank to blame, and still have lines to look at.
        telling = blaming or (self.findings[:1] if self.state in _TROUBLED else [])
        blamed, shows_all = set(self.culprits), not blaming or self.cause == "mismatch"
        places = (place for finding in telling for place in finding["where"])
        # A log has only the lines of those that waited for an absent rank. They stay in the finding.
        self.where = [place for place in places if shows_all or place["rank"] in blamed]
        self._next_step = next((finding.next_step for finding in judgement.findings if finding.next_step), "")

    def for_the_terminal(self, job_option: str) -> None:
        """Word the next step as a command, and not as a magic."""
        self._next_step = re.sub(r"^%dist_(\w+)", lambda match: f"dbgext {match[1]}{job_option}", self._next_step)

    def name_the_last_job(self, name: str) -> None:
        """For a user who has named none, and may think that theirs still runs."""
        self.summary = self.judgement.summary = f"{self.summary} No job is live: this is the last one, {name}."
        self._next_step = re.sub(r"^%dist_\w+", lambda match: f"{match[0]} --job {name}", self._next_step)

    def to_dict(self) -> dict[str, object]:
        return {
            "state": self.state,
            "culprits": self.culprits,
            "suspects": self.suspects,
            "cause": self.cause,
            "where": self.where,
            "summary": self.summary,
            "findings": self.findings,
            **super().to_dict(),
        }

    def _table(self) -> pd.DataFrame:
        return pd.DataFrame(
            self.findings,
            columns=["cause", "culprits", "summary", "evidence", "remedy", "next_step", "where", "suspects", "step"],
        )

    def _blocks(self) -> list[Block]:
        return [*view.as_blocks(self.judgement, self._next_step), wrote(self.saved_as)]

    def _html(self) -> str:
        return view.as_html(self.judgement, self._next_step) + aside_html(wrote(self.saved_as))


def write_report(path: FileName, job: str, verdict: Verdict, gather_evidence: Callable[[], report.Sections]) -> None:
    """One page for a bug report: the verdict, and the evidence under it. Data files hold the verdict alone."""
    kind = REPORT_FORMATS.choose(path)
    if kind in report.PAGES:
        with_commands = copy.copy(verdict)
        with_commands.for_the_terminal(f" --job {shlex.quote(job)}")
        content = report.page(kind, job, {"Verdict": with_commands, **gather_evidence()})
    else:
        content = report.data(kind, verdict)
    verdict.saved_as = str(write_file(path, content))
