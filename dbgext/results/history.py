"""The result of `history`."""

from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from dbgext.analysis.explain.findings import sentence
from dbgext.analysis.explain.trends import trend_findings
from dbgext.analysis.numerics.bands import Band, lay_out
from dbgext.protocol.messages.history import HistoryReply
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.replies import Replies
from dbgext.results.files import OF_ANY_RESULT, Format, Formats
from dbgext.results.report import Savable
from dbgext.tables.history import read_histories
from dbgext.views import common, history, terminal
from dbgext.views.terminal import Block

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class History(Savable):
    """In `.df`, `time` is when a step ended, in seconds since 1970, and `memory` and `gpu_memory` are bytes."""

    formats = Formats("history", OF_ANY_RESULT, otherwise=Format.HTML)

    def __init__(self, replies: Replies[HistoryReply], is_sample: bool, has_ended: bool) -> None:
        super().__init__(replies.failures)
        self._histories, self._is_sample, self._has_ended = read_histories(replies), is_sample, has_ended

    @cached_property
    def figure(self) -> "Figure":
        """The plotly figure."""
        return history.as_figure(self._bands(history.POINTS_IN_FIGURE), len(self._histories.of))

    def _bands(self, most_points: int) -> list[Band]:
        return lay_out(self._histories, most_points)

    def _table(self) -> pd.DataFrame:
        return self._histories.table()

    def _headline(self) -> str:
        histories = self._histories
        if not histories.of:
            return "No rank gave its history."
        who = f"A sample of {len(histories.of):,} ranks" if self._is_sample else name_ranks(histories.of).capitalize()
        counts = [int(each.step[-1]) + 1 if len(each.step) else 0 for each in histories.of.values()]
        made = f"{min(counts):,} to {max(counts):,}" if max(counts) > 1.1 * min(counts) + 1 else f"{max(counts):,}"
        steps = f"{made} steps" if histories.has_steps else "no optimizer step so far, so only memory is shown"
        trends = trend_findings(histories, self._has_ended)
        return " ".join([f"{who}: {steps}.", *(sentence(finding.summary) for finding in trends)])

    def _blocks(self) -> list[Block]:
        bands = self._bands(history.POINTS_IN_TEXT)
        drawn = history.as_text(bands, len(self._histories.of)) if bands else ""
        return [terminal.styled(self._headline(), terminal.HEADLINE), drawn, common.wrote(self._saved_as)]

    def _html(self) -> str:
        bands, in_text = self._bands(history.POINTS_IN_HTML), self._bands(history.POINTS_IN_TEXT)
        drawn = history.as_html(bands, in_text, len(self._histories.of)) if bands else ""
        return common.table_html((), (), self._headline()) + drawn + common.aside_html(common.wrote(self._saved_as))
