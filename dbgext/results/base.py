"""What every result can do."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from rich.console import Group

from dbgext.protocol.failures import Code, Failures
from dbgext.views import common, markup, terminal
from dbgext.views.surroundings import on_screen
from dbgext.views.terminal import Block


class Result:
    """Shows as HTML in a notebook and as text elsewhere. Both are static, and survive saving the notebook."""

    def __init__(self, failures: Failures, notes: Mapping[str, list[int]] | None = None) -> None:
        self.failures = {subject: failure.text for subject, failure in failures.items()}
        self.is_interrupted = any(failure.code == Code.INTERRUPTED for failure in failures.values())
        self._failures = failures
        self._notes = notes or {}
        self._notice = ""

    def add_notice(self, text: str) -> None:
        """Shown under it on a screen, and not in a file."""
        self._notice = text

    @cached_property
    def df(self) -> pd.DataFrame:
        return self._table()

    def to_dict(self) -> dict[str, object]:
        """What `--json` prints."""
        failures = {str(subject): reason for subject, reason in self.failures.items()}
        return {"rows": plain(self.df.to_dict("records")), "failures": failures}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def __repr__(self) -> str:
        return terminal.plain(self._all_blocks())

    def __rich__(self) -> Group:
        return terminal.group(self._all_blocks())

    def _all_blocks(self) -> list[Block]:
        return [*self._blocks(), terminal.styled("\n".join(self._all_remarks()), terminal.REMARK)]

    def _repr_html_(self) -> str | None:
        return markup.styled(self.bare_html())

    def bare_html(self) -> str:
        """For a page that already has the style."""
        return self._html() + markup.render("remarks", remarks=self._all_remarks())

    def _all_remarks(self) -> list[str]:
        return list(filter(None, [on_screen(self._notice), *self._remarks()]))

    def _remarks(self) -> list[str]:
        return common.remarks(self._failures, self._notes)

    def _table(self) -> pd.DataFrame:
        raise NotImplementedError

    def _blocks(self) -> list[Block]:
        raise NotImplementedError

    def _html(self) -> str:
        return markup.render("text", text=terminal.plain(self._blocks()))


class Table(Result):
    """A frame, shown by a few chosen rows under a headline."""

    def __init__(
        self,
        table: pd.DataFrame,
        failures: Failures,
        headline: str,
        header: Sequence[str],
        rows: common.Cells,
        odd: Sequence[bool] = (),
    ) -> None:
        super().__init__(failures)
        self.df = table
        self._headline, self._header, self._rows, self._odd = headline, header, rows, odd

    def _blocks(self) -> list[Block]:
        rows = terminal.table(self._header, self._rows, self._odd) if self._rows else ""
        return [terminal.styled(self._headline, terminal.HEADLINE), rows]

    def _html(self) -> str:
        return common.table_html(self._header, self._rows, self._headline, self._odd)


def plain(value: object) -> object:
    """As strict JSON has it: no NaN, and no types of numpy or pandas."""
    if isinstance(value, (np.generic, np.ndarray)):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    return (
        value if isinstance(value, (str, int)) else value.isoformat() if isinstance(value, pd.Timestamp) else str(value)
    )
