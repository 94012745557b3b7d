"""The result of `heatmap`."""

import os
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from dbgext.analysis.differences.heatmap import Grid
from dbgext.protocol.failures import Failures
from dbgext.results.base import Result, write_file
from dbgext.views import heatmap as view
from dbgext.views import heatmap_table, markup
from dbgext.views.terminal import Block

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Heatmap(Result):
    def __init__(self, grid: Grid, title: str, failures: Failures) -> None:
        super().__init__(failures)
        self._grid, self._title = grid, title
        self._saved_as = ""

    @cached_property
    def figure(self) -> "Figure":
        """The plotly figure."""
        return view.as_figure(self._grid, self._title)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page that needs no network."""
        page = self.figure.to_html(include_plotlyjs=True, config=view.PLOTLY_CONFIG)
        remarks = markup.styled(markup.render("remarks", remarks=self._remarks()))
        before, end, after = page.rpartition("</body>")
        self._saved_as = str(write_file(path, f"{before}{remarks}{end}{after}".encode()))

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
        return [*view.as_blocks(self._grid, self._title), self._saved_as and f"Wrote {self._saved_as}"]

    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        # Front ends that cannot draw plotly fall back on the table.
        return view.plotly_bundle(self.figure) if self._grid.columns else {}
