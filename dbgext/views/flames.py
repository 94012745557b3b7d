"""Flame graphs as static HTML, outermost call on top, and as an indented tree of text."""

from collections.abc import Iterator
from typing import NamedTuple

from dbgext.analysis.phases import locate
from dbgext.analysis.speed.flames import Flame
from dbgext.protocol.places import Owner, owner_of
from dbgext.protocol.text import one_line
from dbgext.views.markup import render, with_fallback
from dbgext.views.surroundings import on_screen

_NARROWEST = 0.004
_NARROWEST_IN_TEXT = 0.03
_MOST_LINES = 40


class _Box(NamedTuple):
    depth: int
    left: float
    flame: Flame

    @property
    def label(self) -> str:
        frame = self.flame.frame
        return one_line(f"{frame.function} ({locate(frame)})" if frame.file else frame.function)

    @property
    def is_own(self) -> bool:
        return owner_of(self.flame.frame.file) == Owner.USER


def _boxes(root: Flame, narrowest: float) -> Iterator[_Box]:
    waiting = [_Box(0, 0.0, root)]
    while waiting:
        yield (box := waiting.pop())
        left, children = box.left, []
        for child in sorted(box.flame.children.values(), key=lambda child: -child.share):
            if child.share >= narrowest:
                children.append(_Box(box.depth + 1, left, child))
                left += child.share
        waiting += reversed(children)


def as_html(root: Flame, title: str, is_differential: bool) -> str:
    def colour(box: _Box) -> str:
        if not is_differential:
            return "#f5c66b" if box.is_own else "#cfe3f0"
        excess = box.flame.share - box.flame.usual
        strength = abs(excess) / max(box.flame.share, box.flame.usual, 0.05)
        return f"hsl({22 if excess > 0 else 202} {min(strength * 2, 0.85):.0%} {0.9 - 0.27 * strength:.0%})"

    boxes = list(_boxes(root, _NARROWEST))
    depth = max(box.depth for box in boxes) + 1
    drawing = render("flames", boxes=boxes, depth=depth, colour=colour, title=title, is_differential=is_differential)
    return with_fallback(drawing, as_text(root, title, is_differential))


def as_text(root: Flame, title: str, is_differential: bool) -> str:
    """The user's frames, and the innermost ones."""
    lines = [title]
    shown: list[int] = []  # The depths of the shown frames that enclose this one.
    for box in _boxes(root, _NARROWEST_IN_TEXT):
        flame = box.flame
        shown = [depth for depth in shown if depth < box.depth]
        if box.depth and (box.is_own or all(child.share < _NARROWEST_IN_TEXT for child in flame.children.values())):
            change = f" {round(100 * (flame.share - flame.usual)):+4d}%" * is_differential
            lines.append(f"{flame.share:5.0%}{change}  {'  ' * len(shown)}{box.label}")
            shown.append(box.depth)
    return "\n".join(lines[:_MOST_LINES] + [f"…{on_screen(' More is in .df.')}"] * (len(lines) > _MOST_LINES))
