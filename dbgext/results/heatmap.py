"""The result of `heatmap`."""

from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from dbgext.analysis.heatmap.grid import Grid
from dbgext.protocol.failures import Failures
from dbgext.results.files import OF_ANY_RESULT, Format, Formats
from dbgext.results.report import Savable
from dbgext.views import common, figures, markup
from dbgext.views.heatmap import figure, styles, table, text
from dbgext.views.terminal import Block

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_NO_ROOM = "not drawn, for lack of room. --ranks chooses the rows"


class Heatmap(Savable):
    formats = Formats("heatmap", OF_ANY_RESULT, otherwise=Format.HTML)

    def __init__(self, grid: Grid, title: str, failures: Failures, live_job: str | None = None) -> None:
        undrawn = grid.undrawn
        super().__init__(failures, {_NO_ROOM: undrawn} if undrawn else {})
        self._grid, self._title, self._live_job = grid, title, live_job

    @cached_property
    def figure(self) -> "Figure":
        """The plotly figure."""
        return figure.as_figure(self._grid, self._title, self._live_job, self._remarks())

    def _content(self, kind: Format) -> bytes:
        return self._html_page().encode() if kind == Format.HTML else super()._content(kind)

    def _html_page(self) -> str:
        """One page that needs no network."""
        remarks = markup.styled(markup.render("remarks", remarks=self._remarks()))
        style, script = markup.asset("heatmap.css"), markup.asset("heatmap.js")
        page = markup.render("heatmap_page", style=style, script=script, remarks=remarks)
        bare = figure.as_figure(self._grid, self._title, None, [])
        # Not through the template, which would clean megabytes of plotly's own script.
        drawn = bare.to_html(include_plotlyjs=True, full_html=False, config=figures.PLOTLY_CONFIG)
        return page.replace("<!-- figure -->", drawn, 1)

    def clickable_html(self) -> str:
        return table.as_html(self._grid, "", is_clickable=True) + markup.render("remarks", remarks=self._remarks())

    def describe(self, rank: int, column: str) -> list[str]:
        """The column's name and the hover text of one cell, or nothing if it is not drawn."""
        row, names = self._grid.row_of(rank), list(map(styles.column_name, self._grid.columns))
        return [column, *row.notes[names.index(column)]] if row and column in names else []

    def _html(self) -> str:
        return table.as_html(self._grid, self._title)

    def _table(self) -> pd.DataFrame:
        return self._grid.table()

    def _blocks(self) -> list[Block]:
        return [*text.as_blocks(self._grid, self._title), common.wrote(self._saved_as)]

    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        # Front ends that cannot draw plotly fall back on the table.
        return figures.plotly_bundle(self.figure) if self._grid.columns else {}
