"""The heatmap as a plain table, which needs no script and takes the page's theme."""

from dataclasses import dataclass

import numpy as np

from dbgext.analysis.differences.heatmap import Cell, Column, Grid
from dbgext.protocol.text import duration, one_line
from dbgext.views.heatmap import _STYLES as STYLES
from dbgext.views.markup import render


@dataclass
class _Cell:
    sign: str
    style: str
    lines: list[str]


def column_name(column: Column) -> str:
    """It stays the same while the job moves on, so a selection can refer to it."""
    name = column.op if column.seq is None else f"{column.op} #{column.seq} in group {column.title}"
    return one_line(name, 120)


def as_html(grid: Grid, title: str, is_clickable: bool = False) -> str:
    worst = 0.0 if grid.lags is None else max(np.nanmax(grid.lags, initial=0), 1e-3)

    def cell(band: int, column: int) -> _Cell:
        row, lines = grid.bands[band][0], [one_line(line, 400) for line in grid.notes[band][column]]
        if grid.lags is not None:
            return _Cell(
                "", f"background: rgba(213, 94, 0, {np.nan_to_num(grid.lags[row, column]) / worst:.2f})", lines
            )
        state = Cell(grid.states[row, column])
        return _Cell("" if state == Cell.DONE else STYLES[state][1], _style(state), lines)

    table = [
        (int(grid.ranks[band[0]]), grid.band_label(number), [cell(number, n) for n in range(len(grid.columns))])
        for number, band in enumerate(grid.bands)
    ]
    seen = [state for state in Cell if (grid.states == state).any()]
    legend = [_Cell("" if state == Cell.DONE else STYLES[state][1], _style(state), [state.label]) for state in seen]
    return render(
        "heatmap",
        title=one_line(title, 600),
        grid=grid,
        rows=table,
        names=[column_name(column) for column in grid.columns],
        has_groups=len({column.title for column in grid.columns if column.title}) > 1,
        legend=legend if grid.lags is None else [_Cell("", "background: #d55e00", [f"{duration(worst)} late"])],
        is_clickable=is_clickable,
    )


def _style(state: Cell) -> str:
    # The quiet states are translucent, so that they stay quiet on a dark page.
    colour = {Cell.DONE: "#0072b230", Cell.NOT_A_MEMBER: "none"}.get(state, STYLES[state][0])
    return f"background: {colour}; color: {'#111' if state in (Cell.MISSING, Cell.LOST) else '#fff'}"
