"""The result of `save`."""

from pathlib import Path

import pandas as pd

from dbgext.protocol.replies import Failures
from dbgext.results.base import Result
from dbgext.sources.snapshot_file import Manifest
from dbgext.views import common


class Saved(Result):
    """`.path` is the file, and `.df` has a row for each part of it."""

    def __init__(self, path: Path, size: int, manifest: Manifest, failures: Failures) -> None:
        super().__init__(failures)
        self.path, self._size, self._manifest = path, size, manifest

    def __fspath__(self) -> str:
        return str(self.path)

    def _table(self) -> pd.DataFrame:
        rows = [
            (name, pd.Timestamp(part.time, unit="s", tz="UTC").round("ms"), part.error or None)
            for name, part in self._manifest.parts.items()
        ]
        return pd.DataFrame(rows, columns=["part", "time", "missing_because"])

    def _headline(self) -> str:
        kind = "with locals, which may hold secrets" if self._manifest.has_locals else "without locals"
        return f"Saved {self.path} ({self._size / 1000:,.0f} kB, {kind}). Give it to any verb as --job."

    def _text(self) -> str:
        return f"{self._headline()}\n{self._manifest.summary}"

    def _html(self) -> str:
        return common.table_html((), (), self._headline()) + common.aside_html(self._manifest.summary)
