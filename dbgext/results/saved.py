"""The result of `save`."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from dbgext.protocol.failures import Failures
from dbgext.results.base import Result
from dbgext.results.files import Format, Formats
from dbgext.views import common
from dbgext.views.terminal import Block

SNAPSHOT_FORMATS = Formats("snapshot", {".zip": Format.SNAPSHOT}, otherwise=Format.SNAPSHOT)


class SavedPart(NamedTuple):
    name: str
    time: float
    error: str


class Saved(Result):
    """`.path` is the file, and `.df` has a row for each part of it."""

    def __init__(
        self, path: Path, size: int, parts: list[SavedPart], has_locals: bool, summary: str, failures: Failures
    ) -> None:
        super().__init__(failures)
        self.path, self._size, self._parts = path, size, parts
        self._has_locals, self._summary = has_locals, summary

    def __fspath__(self) -> str:
        return str(self.path)

    def _table(self) -> pd.DataFrame:
        rows = [
            (part.name, pd.Timestamp(part.time, unit="s", tz="UTC").round("ms"), part.error or None)
            for part in self._parts
        ]
        return pd.DataFrame(rows, columns=["part", "time", "missing_because"])

    def _headline(self) -> str:
        kind = "with locals, which may hold secrets" if self._has_locals else "without locals"
        return f"Saved {self.path} ({self._size / 1000:,.0f} kB, {kind}). Read it with --job."

    def _blocks(self) -> list[Block]:
        return [f"{self._headline()}\n{self._summary}"]

    def _html(self) -> str:
        return common.table_html((), (), self._headline()) + common.aside_html(self._summary)
