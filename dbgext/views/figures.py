"""What all plotly figures share: safe labels, and the page's theme."""

import html
import json
from typing import TYPE_CHECKING

from dbgext.protocol.text import one_line

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

GREY = "#777"  # Legible on white and on black, where a page has no theme to follow.
_CLEAR = "rgba(0,0,0,0)"
# Without its button that uploads the chart, and with it a job's paths and host names.
PLOTLY_CONFIG = {"displaylogo": False, "showSendToCloud": False}
THEME: dict[str, object] = {
    "template": "none",
    "font": {"color": GREY},
    "paper_bgcolor": _CLEAR,
    "plot_bgcolor": _CLEAR,
    "modebar": {"bgcolor": _CLEAR, "color": GREY, "activecolor": "#0072b2"},
    "hoverlabel": {"align": "left", "bgcolor": "#222", "bordercolor": GREY, "font": {"color": "#fff"}},
}


def plotly_bundle(figure: "Figure") -> dict[str, object]:
    return {"application/vnd.plotly.v1+json": json.loads(figure.to_json()) | {"config": PLOTLY_CONFIG}}


def plotly_text(text: str) -> str:
    """plotly reads a little HTML in its labels, and `$…$` as a formula."""
    return html.escape(one_line(text, 400), quote=False).replace("$", "&#36;")


def inked(label: str, colour: str = f"var(--jp-content-font-color1,{GREY})") -> str:
    """A layout's colours cannot be CSS variables, but those in a label can. So it follows a change of theme."""
    return f'<span style="fill:{colour}">{label}</span>'


def title_of(lines: list[str], size: int) -> dict[str, object]:
    text = "<br>".join(map(inked, lines))
    return {"text": text, "font": {"size": size}, "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 26}}


def stepped_scale(colours: list[str]) -> dict[str, object]:
    """For a heatmap whose values are indices into `colours`."""
    steps = [[(index + edge) / len(colours), colour] for index, colour in enumerate(colours) for edge in (0, 1)]
    return {"colorscale": steps, "zmin": -0.5, "zmax": len(colours) - 0.5, "showscale": False}
