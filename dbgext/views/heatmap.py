"""The rank-by-collective heatmap, as a plotly figure and as text."""

import html
import json
import textwrap
from typing import TYPE_CHECKING

import numpy as np
from rich.text import Text

from dbgext.analysis.differences.heatmap import Cell, Grid, States
from dbgext.protocol.text import duration, one_line
from dbgext.views import terminal
from dbgext.views.terminal import Block

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

# Okabe and Ito's colours. Each state has a sign too, so that colour is never the only cue.
_STYLES = {
    Cell.DONE: ("#cfe3f0", "·"),
    Cell.PENDING: ("#0072b2", "○"),
    Cell.MISSING: ("#f0e442", "?"),
    Cell.MISMATCHED: ("#d55e00", "✕"),
    Cell.NOT_A_MEMBER: ("#ffffff", " "),
    Cell.LOST: ("#c4c4c4", "~"),
    Cell.SILENT: ("#3a3a3a", "!"),
}
_IN_TERMINAL = {
    Cell.PENDING: "blue",
    Cell.MISSING: "bold yellow",
    Cell.MISMATCHED: terminal.ODD,
    Cell.SILENT: "reverse",
}
_LAG_SIGNS = "·▁▂▃▄▅▆▇█"
_TITLE_WIDTH = 100
# Without its button that uploads the chart, and with it a job's paths and host names.
PLOTLY_CONFIG = {"displaylogo": False, "showSendToCloud": False}


def plotly_bundle(figure: "Figure") -> dict[str, object]:
    return {"application/vnd.plotly.v1+json": json.loads(figure.to_json()) | {"config": PLOTLY_CONFIG}}


def plotly_text(text: str) -> str:
    """plotly reads a little HTML in its labels, and `$…$` as a formula."""
    return html.escape(one_line(text, 400), quote=False).replace("$", "&#36;")


def _row_labels(grid: Grid) -> list[str]:
    return [grid.band_label(band) for band in range(len(grid.bands))]


def _firsts(grid: Grid) -> list[int]:
    return [band[0] for band in grid.bands]


def as_figure(grid: Grid, title: str) -> "Figure":
    import plotly.graph_objects as go

    labels, states = _row_labels(grid), grid.states[_firsts(grid)]
    has_groups = len({column.title for column in grid.columns if column.title}) > 1
    names = [
        plotly_text(
            column.op
            if column.seq is None
            else f"{column.title[:14] if has_groups else ''} #{column.seq} {column.op[:16]}"
        )
        for column in grid.columns
    ]
    hover = [
        [
            "<br>".join([f"<b>rank {label}, {name}</b>", *map(plotly_text, lines)])
            for name, lines in zip(names, notes, strict=True)
        ]
        for label, notes in zip(labels, grid.notes, strict=True)
    ]
    cells: dict[str, object] = {"hovertext": hover, "hoverinfo": "text", "xgap": 2, "ygap": 2}
    traces = [_state_cells(states, cells), *_legend()] if grid.lags is None else [_lag_cells(grid, cells)]

    title_lines = [plotly_text(line) for line in textwrap.wrap(one_line(title, 400), _TITLE_WIDTH)]
    top = 68 + 19 * len(title_lines)
    rows = [f"<b>culprit ▶ {label}</b>" if band in grid.culprit_bands else label for band, label in enumerate(labels)]
    height = max(len(rows), 2) * (30 if len(rows) <= 12 else 18)
    axis = {"showgrid": False, "zeroline": False, "tickmode": "array", "automargin": True}
    outline = {"type": "rect", "line": {"color": "#000", "width": 2}}
    shapes = [outline | {"x0": -0.5, "x1": len(names) - 0.5, "y0": b - 0.5, "y1": b + 0.5} for b in grid.culprit_bands]
    if grid.centre is not None:
        names[grid.centre] = f"<b>{names[grid.centre]}</b>"
    layout = {
        "template": "none",
        "title": {
            "text": "<br>".join(title_lines),
            "font": {"size": 14},
            "x": 0.01,
            "y": 1,
            "yanchor": "top",
            "pad": {"t": 26},
        },
        "height": top + height + 130,
        "margin": {"t": top + 10, "b": 120, "l": 60, "r": 20},
        "font": {"color": "#222"},
        "paper_bgcolor": "#fff",
        "plot_bgcolor": "#fff",
        "xaxis": axis
        | {
            "tickvals": list(range(len(names))),
            "ticktext": names,
            "tickangle": -40,
            "range": [-0.55, len(names) - 0.45],
        },
        "yaxis": axis
        | {
            "tickvals": list(range(len(rows))),
            "ticktext": rows,
            "range": [len(rows) - 0.45, -0.55],
            "title": {"text": "rank"},
        },
        "legend": {
            "orientation": "h",
            "y": 1,
            "yanchor": "bottom",
            "x": 0,
            "itemclick": False,
            "itemdoubleclick": False,
        },
        "hoverlabel": {"align": "left"},
        "shapes": shapes,
    }
    return go.Figure({"data": traces, "layout": layout})


def _state_cells(states: States, shared: dict[str, object]) -> dict[str, object]:
    scale = [[(cell + edge) / len(Cell), _STYLES[cell][0]] for cell in Cell for edge in (0, 1)]
    signs = [["" if state == Cell.DONE else _STYLES[Cell(state)][1] for state in row] for row in states]
    bounds: dict[str, object] = {"zmin": -0.5, "zmax": len(Cell) - 0.5, "colorscale": scale, "showscale": False}
    return (
        {"type": "heatmap", "z": states.tolist(), "text": signs, "texttemplate": "%{text}", "textfont": {"size": 13}}
        | bounds
        | shared
    )


def _legend() -> list[dict[str, object]]:
    return [
        {
            "type": "scatter",
            "x": [None],
            "y": [None],
            "mode": "markers",
            "name": cell.label if cell == Cell.DONE else f"{sign} {cell.label}".strip(),
            "marker": {"symbol": "square", "size": 13, "color": colour, "line": {"color": "#888", "width": 1}},
        }
        for cell, (colour, sign) in _STYLES.items()
    ]


def _lag_cells(grid: Grid, shared: dict[str, object]) -> dict[str, object]:
    assert grid.lags is not None
    lags = [[None if np.isnan(lag) else round(lag * 1000, 2) for lag in row] for row in grid.lags[_firsts(grid)]]
    return {
        "type": "heatmap",
        "z": lags,
        "zmin": 0,
        "colorscale": "Oranges",
        "colorbar": {"title": {"text": "ms late"}},
    } | shared


def as_blocks(grid: Grid, title: str) -> list[Block]:
    headline = terminal.styled(one_line(title, 600), terminal.HEADLINE)
    if not grid.columns:
        return [headline, "No rank gave a record of a collective."]
    if grid.lags is None:
        signs = [[_sign(Cell(state)) for state in row] for row in grid.states[_firsts(grid)]]
        legend = "   ".join(
            f"{sign if sign.strip() else '(blank)'} {cell.label}" for cell, (_, sign) in _STYLES.items()
        )
    else:
        worst = max(np.nanmax(grid.lags, initial=0), 1e-3)
        signs = [
            [terminal.styled(" " if np.isnan(lag) else _LAG_SIGNS[round(lag / worst * 8)], "yellow") for lag in row]
            for row in grid.lags[_firsts(grid)]
        ]
        legend = f"· on time   █ {duration(worst)} late"
    header = [["#", *(column.op if column.seq is None else str(column.seq) for column in grid.columns)]]
    if len({column.title for column in grid.columns if column.title}) > 1:
        short = (column.title.removeprefix("mesh_") for column in grid.columns)  # DeviceMesh's mesh_tp and mesh_dp.
        header.insert(0, ["group", *(one_line(title, 7) for title in short)])
    rows = [[terminal.styled(title, terminal.ASIDE) for title in [*titles, ""]] for titles in header]
    for band, (label, row) in enumerate(zip(_row_labels(grid), signs, strict=True)):
        style = terminal.ODD if band in grid.culprit_bands else ""
        rows.append([terminal.styled(f"rank {label}", style), *row, terminal.styled(" ◀ culprit" * bool(style), style)])
    return [headline, terminal.grid(rows), terminal.styled(legend, terminal.ASIDE)]


def _sign(cell: Cell) -> Text:
    return terminal.styled(_STYLES[cell][1], _IN_TERMINAL.get(cell, terminal.ASIDE))
