"""The bands of a history: as static charts, as text, and as a plotly figure to zoom in."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dbgext.analysis.numerics.bands import Band, Measure
from dbgext.protocol.text import byte_size, duration
from dbgext.tables.history import Floats
from dbgext.views.figures import THEME
from dbgext.views.markup import render, with_fallback

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

POINTS_IN_TEXT, POINTS_IN_HTML, POINTS_IN_FIGURE = 48, 240, 1500
_TITLES: dict[Measure, str] = {"seconds": "step time", "memory": "memory", "gpu_memory": "GPU memory", "loss": "loss"}
_COLOURS = ("#d55e00", "#cc79a7", "#e69f00", "#009e73")  # Okabe and Ito's.
_BAND_COLOUR = "#0072b2"
_BLOCKS = "▁▂▃▄▅▆▇█"
_WIDTH, _HEIGHT = 600, 100


def _seconds(value: float) -> str:
    return f"{value * 1000:.2g} ms" if 0 < value < 0.01 else duration(value)


_WORDS: dict[Measure, Callable[[float], str]] = {
    "seconds": _seconds,
    "memory": byte_size,
    "gpu_memory": byte_size,
    "loss": "{:.3g}".format,
}


class _Line(NamedTuple):
    label: str
    colour: str
    path: str


class _Chart(NamedTuple):
    title: str
    top: str
    bottom: str
    band: str
    lines: list[_Line]
    bad_x: float | None
    bad_label: str


def _range(band: Band) -> tuple[float, float]:
    """From 0, so that noise does not look like a trend."""
    values = np.concatenate([band.low, band.high, *band.outliers.values()])
    low, high = min(float(np.nanmin(values)), 0.0), float(np.nanmax(values))
    return low, high if high > low else low + 1


def _end(bands: list[Band]) -> float:
    return max(max(float(band.x[-1]), band.bad_from or 0) for band in bands) or 1.0


def _last(values: Floats) -> float:
    known = values[np.isfinite(values)]
    return float(known[-1]) if len(known) else math.nan


def _named_lines(band: Band, rank_count: int) -> list[tuple[str, str, Floats]]:
    others = "the other ranks" if band.outliers else "all ranks"
    usual = [] if len(band.outliers) == rank_count else [(others, _BAND_COLOUR, band.median)]
    lines = zip(band.outliers.items(), _COLOURS, strict=False)
    return usual + [(f"rank {rank}", colour, values) for (rank, values), colour in lines]


def _axis(bands: list[Band]) -> tuple[str, str]:
    return ("step 0", f"step {_end(bands):,.0f}") if bands[0].is_by_step else ("0 s", duration(_end(bands)))


def _chart(band: Band, end: float, rank_count: int) -> _Chart:
    (low, high), words = _range(band), _WORDS[band.measure]

    def points(values: Floats) -> list[str]:
        pairs = zip(band.x / end * _WIDTH, (high - values) / (high - low) * _HEIGHT, strict=True)
        return [f"{x:.1f} {y:.1f}" for x, y in pairs if math.isfinite(y)]

    lines = [
        _Line(f"{name}: {words(_last(values))}", colour, f"M{'L'.join(points(values))}h0")
        for name, colour, values in _named_lines(band, rank_count)
    ]
    outline = f"M{'L'.join(points(band.high) + points(band.low)[::-1])}z" if len(band.outliers) < rank_count else ""
    bad_x = None if band.bad_from is None else band.bad_from / end * _WIDTH
    return _Chart(_TITLES[band.measure], words(high), words(low), outline, lines, bad_x, _bad_label(band))


def _bad_label(band: Band) -> str:
    return "" if band.bad_from is None else f"not finite from step {band.bad_from:,}"


def as_html(bands: list[Band], in_text: list[Band], rank_count: int) -> str:
    charts = [_chart(band, _end(bands), rank_count) for band in bands]
    drawing = render("history", charts=charts, size=(_WIDTH, _HEIGHT), axis=_axis(bands))
    return with_fallback(drawing, as_text(in_text, rank_count))


def as_text(bands: list[Band], rank_count: int) -> str:
    rows = []
    width = max(len(band.x) for band in bands)
    for band in bands:
        (low, high), words = _range(band), _WORDS[band.measure]
        for number, (name, _, values) in enumerate(_named_lines(band, rank_count)):
            cells = [" "] * width
            for x, value in zip(band.x, values, strict=True):
                if math.isfinite(value):
                    level = min(int((value - low) / (high - low) * len(_BLOCKS)), len(_BLOCKS) - 1)
                    cells[round(x / _end(bands) * (width - 1))] = _BLOCKS[level]
            ends = f"{words(_last(values[::-1]))} → {words(_last(values))}"
            note = f", {_bad_label(band)}" if band.bad_from is not None and number == 0 else ""
            rows.append((_TITLES[band.measure] * (number == 0), name, "".join(cells), ends + note))
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"{title:{first}}  {name:{second}}  {cells}  {ends}" for title, name, cells, ends in rows]
    start, end = _axis(bands)
    return "\n".join([*lines, f"{'':{first + second + 4}}{start} {end:>{max(width - len(start) - 1, 0)}}"])


def as_figure(bands: list[Band], rank_count: int) -> "Figure":
    from plotly.subplots import make_subplots

    figure = make_subplots(rows=max(len(bands), 1), shared_xaxes=True, vertical_spacing=0.05)
    for row, band in enumerate(bands, 1):
        edge = {"x": band.x, "mode": "lines", "line": {"width": 0}, "showlegend": False, "hoverinfo": "skip"}
        figure.add_scatter(y=band.high, row=row, col=1, **edge)
        figure.add_scatter(y=band.low, fill="tonexty", fillcolor="rgba(0,114,178,0.25)", row=row, col=1, **edge)
        for name, colour, values in _named_lines(band, rank_count):
            label = f"{_TITLES[band.measure]}, {name}"
            figure.add_scatter(x=band.x, y=values, name=label, mode="lines", line={"color": colour}, row=row, col=1)
        unit = {"seconds": " (s)", "loss": ""}.get(band.measure, " (bytes)")
        figure.update_yaxes(title_text=_TITLES[band.measure] + unit, rangemode="tozero", exponentformat="SI", row=row)
    figure.update_xaxes(title_text="step" if bands and bands[0].is_by_step else "seconds", row=max(len(bands), 1))
    return figure.update_layout(THEME | {"height": 80 + 170 * len(bands), "margin": {"t": 30, "b": 50}})
