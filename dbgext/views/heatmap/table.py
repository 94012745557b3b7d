"""The heatmap as a plain table, which needs no script."""

import math
from dataclasses import dataclass

from dbgext.analysis.heatmap.grid import Grid, Row
from dbgext.protocol.text import duration, one_line
from dbgext.views.heatmap import styles
from dbgext.views.markup import render


@dataclass
class _Cell:
    sign: str
    colour: str
    is_at_fault: bool
    lines: list[str]


def as_html(grid: Grid, title: str, is_clickable: bool = False) -> str:
    if grid.is_by_lag:
        legend = [_Cell("", styles.FAULT_COLOUR, False, [f"{duration(grid.worst_lag)} late"])]
    else:
        legend = [_Cell(each.sign, each.colour, each.is_at_fault, [each.meaning]) for each in styles.legend(grid)]
    return render(
        "heatmap",
        title=one_line(title, 600),
        columns=[(column, styles.column_name(column)) for column in grid.columns],
        rows=[(row, styles.row_label(row), _cells(grid, row)) for row in grid.rows],
        legend=legend,
        caption=styles.DISTANCES * styles.has_distances(grid),
        is_clickable=is_clickable,
    )


def _cells(grid: Grid, row: Row) -> list[_Cell]:
    notes = [[one_line(line, 400) for line in lines] for lines in row.notes]
    if grid.is_by_lag:
        shares = [0.0 if math.isnan(lag) else max(lag / grid.worst_lag, 0.08) for lag in row.lags]
        return [
            _Cell("", f"rgba(213,94,0,{share:.2f})", False, lines) for share, lines in zip(shares, notes, strict=True)
        ]
    drawn = zip(styles.of_row(row), notes, strict=True)
    return [_Cell(style.sign, style.colour, style.is_at_fault, lines) for style, lines in drawn]
