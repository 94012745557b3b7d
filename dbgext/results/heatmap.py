"""The result of `heatmap`."""

from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from dbgext.analysis.differences.heatmap import Grid
from dbgext.protocol.failures import Failures
from dbgext.results.files import OF_ANY_RESULT, Format, Formats
from dbgext.results.report import Savable
from dbgext.views import common, heatmap_table, markup
from dbgext.views import heatmap as view
from dbgext.views.terminal import Block

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Heatmap(Savable):
    formats = Formats("heatmap", OF_ANY_RESULT, otherwise=Format.HTML)

    def __init__(self, grid: Grid, title: str, failures: Failures) -> None:
        super().__init__(failures)
        self._grid, self._title = grid, title

    @cached_property
    def figure(self) -> "Figure":
        """The plotly figure."""
        return view.as_figure(self._grid, self._title)

    def _content(self, kind: Format) -> bytes:
        return self._html_page().encode() if kind == Format.HTML else super()._content(kind)

    def _html_page(self) -> str:
        """One page that needs no network."""
        page = self.figure.to_html(include_plotlyjs=True, config=view.PLOTLY_CONFIG)
        remarks = markup.styled(markup.render("remarks", remarks=self._remarks()))
        before, end, after = page.rpartition("</body>")
        return f"{before}{remarks}{end}{after}"

    def clickable_html(self) -> str:
        return heatmap_table.as_html(self._grid, "", is_clickable=True) + markup.render(
            "remarks", remarks=self._remarks()
        )

    def describe(self, rank: int, column: str) -> list[str]:
        """The column's name and the hover text of one cell, or nothing if it is not drawn."""
        grid, names = self._grid, list(map(heatmap_table.column_name, self._grid.columns))
        bands = [number for number, band in enumerate(grid.bands) if rank in grid.ranks[band]]
        return [column, *grid.notes[bands[0]][names.index(column)]] if bands and column in names else []

    def _html(self) -> str:
        return heatmap_table.as_html(self._grid, self._title)

    def _table(self) -> pd.DataFrame:
        return self._grid.table()

    def _blocks(self) -> list[Block]:
        return [*view.as_blocks(self._grid, self._title), common.wrote(self._saved_as)]

    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        # Front ends that cannot draw plotly fall back on the table.
        return view.plotly_bundle(self.figure) if self._grid.columns else {}
