"""What each rank does over time: static bars, text, and a plotly figure to zoom in."""

import itertools
from typing import TYPE_CHECKING, NamedTuple

from dbgext.analysis.speed import breakdown
from dbgext.analysis.speed.breakdown import ACTIVITIES, RankTrace, Timeline
from dbgext.views.figures import THEME
from dbgext.views.markup import render, with_fallback

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

# In the order of ACTIVITIES, with Okabe and Ito's colours.
_LABELS = ("compute", "waiting in collectives", "data loading", "other", "device idle")
_COLOURS = ("#009e73", "#56b4e9", "#d55e00", "#f0e442", "#cccccc")
_SIGNS = "█·D▒_"
_SLICES_IN_TEXT, _SLICES_IN_HTML, _SLICES_IN_FIGURE = 80, 800, 4000


class _Bar(NamedTuple):
    activity: int
    first: int
    slices: int


def _bars(cells: list[int | None]) -> list[_Bar]:
    bars, at = [], 0
    for activity, run in itertools.groupby(cells):
        length = len(list(run))
        if activity is not None:
            bars.append(_Bar(activity, at, length))
        at += length
    return bars


def _used(timeline: Timeline) -> list[int]:
    return [activity for activity in range(len(ACTIVITIES)) if any(activity in cells for cells in timeline.cells)]


def as_html(traces: list[RankTrace]) -> str:
    timeline = breakdown.timeline(traces, _SLICES_IN_HTML)
    rows = [(rank, _bars(cells)) for rank, cells in zip(timeline.ranks, timeline.cells, strict=True)]
    drawing = render(
        "timeline", rows=rows, edges=timeline.edges_ms, used=_used(timeline), labels=_LABELS, colours=_COLOURS
    )
    return with_fallback(drawing, as_text(traces))


def as_text(traces: list[RankTrace]) -> str:
    timeline = breakdown.timeline(traces, _SLICES_IN_TEXT)
    width = len(str(max(timeline.ranks, default=0)))
    lines = [
        f"rank {rank:<{width}}  " + "".join(" " if cell is None else _SIGNS[cell] for cell in cells).rstrip()
        for rank, cells in zip(timeline.ranks, timeline.cells, strict=True)
    ]
    legend = "   ".join(f"{_SIGNS[activity]} {_LABELS[activity]}" for activity in _used(timeline))
    return "\n".join([*lines, f"{timeline.edges_ms[-1]:,.0f} ms in all.   {legend}"])


def as_figure(traces: list[RankTrace]) -> "Figure":
    import plotly.graph_objects as go

    timeline = breakdown.timeline(traces, _SLICES_IN_FIGURE)
    step = timeline.edges_ms[1]
    bars = [(rank, bar) for rank, cells in zip(timeline.ranks, timeline.cells, strict=True) for bar in _bars(cells)]
    series = [
        {
            "type": "bar",
            "orientation": "h",
            "name": _LABELS[activity],
            "marker": {"color": _COLOURS[activity], "line": {"width": 0}},
            "y": [f"rank {rank}" for rank, _ in own],
            "base": [bar.first * step for _, bar in own],
            "x": [bar.slices * step for _, bar in own],
            "hovertemplate": "%{y}: %{base:.1f} to %{x:.1f} ms",
        }
        for activity in _used(timeline)
        for own in [[(rank, bar) for rank, bar in bars if bar.activity == activity]]
    ]
    layout = {
        "barmode": "overlay",
        "height": 130 + 26 * len(timeline.ranks),
        "margin": {"t": 40, "b": 50, "l": 80, "r": 20},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0},
        "xaxis": {"title": {"text": "ms"}, "gridcolor": "rgba(128,128,128,0.25)"},
        "yaxis": {"categoryorder": "array", "categoryarray": [f"rank {rank}" for rank in reversed(timeline.ranks)]},
    }
    return go.Figure({"data": series, "layout": THEME | layout})
