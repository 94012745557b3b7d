"""How cells, rows and columns are marked. Each stage has a sign, so that colour is never the only cue."""

from typing import NamedTuple

from dbgext.analysis.heatmap.grid import Column, Grid, Row
from dbgext.protocol.text import one_line

# Okabe and Ito's colours. Only what is at fault is opaque, so the rest stays quiet on a light page and on a dark one.
FAULT_COLOUR = "#d55e00"
_BY_STAGE = {
    "completed": ("✓", "rgba(128,128,128,0.16)"),
    "issued": ("○", "rgba(86,180,233,0.3)"),
    "started": ("●", "rgba(0,114,178,0.5)"),
    "missing": ("?", "rgba(230,159,0,0.35)"),
    "mismatched": ("✕", "rgba(204,121,167,0.6)"),
    "not seen": ("~", "rgba(128,128,128,0.5)"),
    "no part": ("", "rgba(0,0,0,0)"),
}
_ROLE_SIGNS = {"culprit": "▶", "suspect": "▷"}
DISTANCES = "±0 is the collective at which each group stands, and -1 the one before."


class Style(NamedTuple):
    stage: str
    is_at_fault: bool

    @property
    def sign(self) -> str:
        return _BY_STAGE[self.stage][0]

    @property
    def colour(self) -> str:
        return FAULT_COLOUR if self.is_at_fault else _BY_STAGE[self.stage][1]

    @property
    def meaning(self) -> str:
        return self.stage + ", at fault" * self.is_at_fault


ALL = [Style(stage, is_at_fault) for is_at_fault in (True, False) for stage in _BY_STAGE]


def of_row(row: Row) -> list[Style]:
    return [Style(cell.stage, is_at_fault) for cell, is_at_fault in zip(row.cells, row.at_fault, strict=True)]


def legend(grid: Grid) -> list[Style]:
    used = {style for row in grid.rows for style in of_row(row)}
    return [style for style in ALL if style in used and style.sign]


def row_label(row: Row) -> str:
    return f"{row.role} {_ROLE_SIGNS[row.role]} {row.label}" if row.role else row.label


def column_name(column: Column) -> str:
    """A selection refers to a column by this."""
    return one_line(f"{column.call} in group {column.group}", 120)


def has_distances(grid: Grid) -> bool:
    return any(column.seq is None and column.distance is not None for column in grid.columns)
