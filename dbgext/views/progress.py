"""A job's pace over time, as a small chart."""

from collections.abc import Sequence

from dbgext.protocol.text import duration
from dbgext.views.markup import render

_WIDTH, _HEIGHT = 300, 50


def as_html(rates: Sequence[tuple[float, float, float]]) -> str:
    """Each item is the start and end of a time span, and the operations that a rank issued per second in it."""
    if not rates:
        return render("progress", path="")
    began, span = rates[0][0], rates[-1][1] - rates[0][0]
    top = max(rate for _, _, rate in rates)
    steps = "".join(
        f"V{_HEIGHT * (1 - rate / (top or 1)):.1f}H{_WIDTH * (end - began) / span:.1f}" for _, end, rate in rates
    )
    path = f"M0 {_HEIGHT}{steps}V{_HEIGHT}z"
    return render("progress", path=path, size=(_WIDTH, _HEIGHT), top=top, now=rates[-1][2], span=duration(span))
