"""The verdict on what a job left, which also says which files it rests on."""

from dbgext.analysis.accounts.merging import Combined
from dbgext.protocol.failures import Failures
from dbgext.protocol.text import one_line
from dbgext.results.profile import Profile
from dbgext.results.verdict import Verdict


class FileVerdict(Verdict):
    """`files` lists those that it rests on, by kind. `notes` says what was left out, and why."""

    def __init__(self, combined: Combined, failures: Failures, profile: Profile | None) -> None:
        super().__init__(combined.judgement, failures)
        self.files = {account.witness: list(account.files) for account in combined.rests_on}
        self.notes = combined.notes
        self.profile = profile  # Of the traces among the files.
        self._basis = f"This rests on {', and on '.join(account.label for account in combined.rests_on)}."

    def add_notice(self, text: str) -> None:
        """`notes` has it already."""

    def to_dict(self) -> dict[str, object]:
        return {**super().to_dict(), "files": self.files, "notes": self.notes}

    def _remarks(self) -> list[str]:
        return [*(one_line(text, 600) for text in (self._basis, *self.notes)), *super()._remarks()]
