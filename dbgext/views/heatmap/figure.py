"""The heatmap as a plotly figure."""

import math
import textwrap
from typing import TYPE_CHECKING
from urllib.parse import quote

from dbgext.analysis.heatmap.grid import Column, Grid, Row
from dbgext.protocol.places import short_place
from dbgext.protocol.text import one_line
from dbgext.views import figures
from dbgext.views.figures import inked, plotly_text
from dbgext.views.heatmap import styles
from dbgext.views.markup import without_backticks

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_TITLE_WIDTH = 100
_LONGEST_GROUP = 48
_LABEL_DEGREES = 60
_LETTER_PX = 8
_KEYS_IN_A_LINE = 6
_MOST_REMARKS = 3
_LONGEST_REMARK = 140
_MOST_FRAMES = 40
_FEWEST_SLOTS = 10  # A few columns do not stretch over the whole width.
_MOST_TALL_ROWS = 12
# Only where `heatmap.js` answers a click does a style define the variable.
_CLICK_HINT = '<span style="display:var(--dbgext-click-hint,none)">Click a cell for the stack of its rank. </span>'


def as_figure(grid: Grid, title: str, live_job: str | None, remarks: list[str]) -> "Figure":
    import plotly.graph_objects as go

    cells: dict[str, object] = {"type": "heatmap", "hovertext": _hover(grid), "hoverinfo": "text", "xgap": 2, "ygap": 2}
    cells |= _lag_cells(grid) if grid.is_by_lag else _stage_cells(grid)
    title_lines = [plotly_text(line) for line in textwrap.wrap(one_line(without_backticks(title), 400), _TITLE_WIDTH)]
    caption = _CLICK_HINT + styles.DISTANCES * styles.has_distances(grid)
    told = [plotly_text(one_line(without_backticks(remark), _LONGEST_REMARK)) for remark in remarks[:_MOST_REMARKS]]
    title_lines += [f'<span style="font-size:12px">{line}</span>' for line in [*told, *_legend(grid), caption]]
    top = 24 + 19 * len(title_lines)
    left = 50 + _LETTER_PX * max((len(styles.row_label(row)) for row in grid.rows), default=0)
    bottom, right = _room_for_labels(grid.columns)
    row_height = 28 if len(grid.rows) <= _MOST_TALL_ROWS else 20
    slots = max(len(grid.columns), _FEWEST_SLOTS)
    layout = {
        "title": figures.title_of(title_lines, size=14),
        "height": top + max(len(grid.rows), 2) * row_height + bottom,
        "margin": {"t": top, "b": bottom, "l": left, "r": right},
        "xaxis": _axis(list(map(_column_label, grid.columns)), -0.55, slots - 0.45) | {"tickangle": _LABEL_DEGREES},
        "yaxis": _axis(list(map(_row_label, grid.rows)), len(grid.rows) - 0.45, -0.55) | {"title": {"text": "rank"}},
        "shapes": _outlines(grid),
        "meta": {"dbgext": {"job": live_job, "rows": list(map(_on_click, grid.rows))}},
    }
    return go.Figure({"data": [cells], "layout": figures.THEME | layout})


def _axis(labels: list[str], start: float, end: float) -> dict[str, object]:
    ticks = {"tickmode": "array", "tickvals": list(range(len(labels))), "ticktext": labels}
    return ticks | {"range": [start, end], "showgrid": False, "zeroline": False, "automargin": True}


def _row_label(row: Row) -> str:
    label = styles.row_label(row)
    return inked(f"<b>{label}</b>", styles.FAULT_COLOUR) if row.role else inked(label)


def _column_label(column: Column) -> str:
    call, group = plotly_text(column.call), plotly_text(one_line(column.group, _LONGEST_GROUP))
    first = inked(f"<b>{call}</b>", styles.FAULT_COLOUR) if column.is_fault else inked(call)
    second = inked(f"group {group}", f"var(--jp-content-font-color2,{figures.GREY})")
    return f'{first}<br><span style="font-size:10px">{second}</span>'


def _room_for_labels(columns: list[Column]) -> tuple[int, int]:
    """In pixels, below and to the right. plotly would find it too, but by drawing the figure twice."""
    widths = (max(_LETTER_PX * len(each.call), 7 * min(len(each.group), _LONGEST_GROUP) + 36) for each in columns)
    longest, angle = max(widths, default=0), math.radians(_LABEL_DEGREES)
    return 30 + round(longest * math.sin(angle)), 10 + round(longest * math.cos(angle))


def _outlines(grid: Grid) -> list[dict[str, object]]:
    """Around the accused ranks' rows."""
    across = {"type": "rect", "x0": -0.5, "x1": len(grid.columns) - 0.5}
    return [
        across | {"y0": number - 0.5, "y1": number + 0.5, "line": _outline(row.role)}
        for number, row in enumerate(grid.rows)
        if row.role
    ]


def _outline(role: str) -> dict[str, object]:
    return {"color": styles.FAULT_COLOUR, "width": 2, "dash": "solid" if role == "culprit" else "dot"}


def _hover(grid: Grid) -> list[list[str]]:
    return [
        [
            "<br>".join([f"<b>rank {row.label}: {plotly_text(column.call)}</b>", *map(plotly_text, lines)])
            for column, lines in zip(grid.columns, row.notes, strict=True)
        ]
        for row in grid.rows
    ]


def _on_click(row: Row) -> dict[str, object]:
    frames = [
        one_line(f"{short_place(frame.file, frame.line)} in {frame.function}{frame.code and ': '}{frame.code}", 200)
        for frame in row.stack[-_MOST_FRAMES:]
    ]
    # Encoded, so that no markup from a rank is anywhere in a figure.
    return {"rank": row.rank, "title": quote(one_line(row.stack_title)), "stack": quote("\n".join(frames))}


def _stage_cells(grid: Grid) -> dict[str, object]:
    drawn = [styles.of_row(row) for row in grid.rows]
    return figures.stepped_scale([style.colour for style in styles.ALL]) | {
        "z": [[styles.ALL.index(style) for style in row] for row in drawn],
        "text": [list(map(_sign, row)) for row in drawn],
        "texttemplate": "%{text}",
        "textfont": {"size": 13, "color": figures.GREY},
    }


def _sign(style: styles.Style) -> str:
    if style.is_at_fault:
        return inked(f"<b>{style.sign}</b>", "#fff")
    return style.sign if style.stage in ("completed", "no part") else inked(style.sign)


def _legend(grid: Grid) -> list[str]:
    """As lines of the title. One of plotly's own needs a trace for each entry, and a sixth more time to draw."""
    keys = [f"{inked('██', style.colour)} {style.sign} {style.meaning}" for style in styles.legend(grid)]
    starts = [] if grid.is_by_lag else range(0, len(keys), _KEYS_IN_A_LINE)
    return ["\N{EM SPACE}".join(keys[start : start + _KEYS_IN_A_LINE]) for start in starts]


def _lag_cells(grid: Grid) -> dict[str, object]:
    return {
        "z": [[None if math.isnan(lag) else round(lag * 1000, 2) for lag in row.lags] for row in grid.rows],
        "zmin": 0,
        "zmax": grid.worst_lag * 1000,
        "colorscale": [[0, "rgba(213,94,0,0.08)"], [1, styles.FAULT_COLOUR]],
        "colorbar": {"title": {"text": inked("ms late")}, "thickness": 14, "outlinewidth": 0},
    }
