"""What one kind of file says of a job."""

from dataclasses import dataclass
from posixpath import commonpath
from typing import Literal, TypeAlias

from dbgext.analysis.explain.judgement import Judgement

Witness: TypeAlias = Literal["snapshot", "dumps", "log", "traces"]


@dataclass(frozen=True, eq=False)
class Account:
    witness: Witness
    judgement: Judgement
    files: tuple[str, ...]
    fewest_ranks: int = 0
    world_size: int | None = None  # Where the files state it.
    span: tuple[float, float] | None = None  # When the job is known to have run, in seconds since 1970.
    is_of_running_job: bool = False  # Then the job may have gone on.

    @property
    def state(self) -> str:
        return self.judgement.state

    @property
    def tells_of_fault(self) -> bool:
        """That the job stood still or died. A slow job does neither."""
        return self.state in ("hung", "failed") or (self.state == "unknown" and bool(self.named))

    @property
    def culprits(self) -> set[int]:
        return set(self.judgement.culprits)

    @property
    def suspects(self) -> set[int]:
        return set(self.judgement.suspects)

    @property
    def named(self) -> set[int]:
        return self.culprits | self.suspects

    @property
    def waiting(self) -> set[int]:
        """The ranks that it shows to wait, and does not blame."""
        return {rank for arrow in self.judgement.arrows for rank in arrow.waiters} - self.named

    @property
    def clause(self) -> str:
        findings = self.judgement.findings
        return findings[0].summary if findings else self.judgement.summary.partition(": ")[2].removesuffix(".")

    @property
    def label(self) -> str:
        """Like `the dumps (4 files in run/node0)`."""
        if len(self.files) < 2:
            return f"the {self.witness} ({''.join(self.files)})"
        return f"the {self.witness} ({len(self.files):,} files in {commonpath(self.files)})"
