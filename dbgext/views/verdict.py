"""The verdict: the answer first, the evidence under it, the next step last."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
from rich.text import Text

from dbgext.analysis.explain.arrows import Arrow
from dbgext.analysis.explain.findings import sentence
from dbgext.analysis.explain.judgement import Judgement
from dbgext.arrays.packed import as_sorted
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import one_line
from dbgext.views import terminal
from dbgext.views.markup import render
from dbgext.views.terminal import Block

_MOST_ARROWS = 12
_MOST_BOXES = 12
_MOST_FINDINGS = 6
_RANGES = 3  # At each end of an arrow.

_BOX_WIDTH, _BOX_HEIGHT, _GAP_X, _GAP_Y = 116, 30, 150, 30


def as_blocks(judgement: Judgement, next_step: str) -> list[Block]:
    blocks: list[Block] = [terminal.styled(one_line(judgement.summary, 1000), terminal.STYLE_BY_STATE[judgement.state])]
    arrows = judgement.arrows[:_MOST_ARROWS]
    ends = [
        f"{name_ranks(a.waiters, _RANGES)} → {name_ranks(a.awaited, _RANGES) if a.awaited else 'nobody'}"
        for a in arrows
    ]
    width = max(map(len, ends), default=0)
    blocks.append("\n".join(f"  {end:{width}}   {one_line(a.label)}" for end, a in zip(ends, arrows, strict=True)))
    for finding in judgement.findings[:_MOST_FINDINGS]:
        is_new = len(judgement.findings) > 1 or finding.summary not in judgement.summary
        said = [one_line(sentence(finding.summary), 600)] if is_new else []
        said += [f"  {one_line(line, 400)}" for line in finding.evidence]
        said += [f"  Remedy: {finding.remedy}"] if finding.remedy else []
        blocks.append("\n".join(said))
    last: list[str | Text] = [judgement.outlook] if judgement.outlook else []
    last += [terminal.styled(f"Next: {next_step}", terminal.HEADLINE)] if next_step else []
    return [*blocks, terminal.lines(last)]


def as_html(judgement: Judgement, next_step: str) -> str:
    findings = judgement.findings[:_MOST_FINDINGS]
    arrows = judgement.arrows[:_MOST_ARROWS]
    boxes, lines = _draw(arrows, judgement.culprits)
    size = (
        max((box.x for box in boxes), default=0) + _BOX_WIDTH + 130,
        max((box.y for box in boxes), default=0) + _BOX_HEIGHT + 14,
    )
    return render(
        "verdict",
        verdict=judgement,
        findings=findings,
        arrows=arrows,
        next_step=next_step,
        sentence=sentence,
        boxes=boxes,
        lines=lines,
        size=size,
        box_size=(_BOX_WIDTH, _BOX_HEIGHT),
    )


@dataclass
class _Box:
    mark: int
    label: str
    is_culprit: bool
    x: int
    y: int


@dataclass
class _Line:
    path: str
    head: str
    label: str
    title: str
    x: float
    y: float


def _draw(arrows: list[Arrow], culprits: Sequence[int]) -> tuple[list[_Box], list[_Line]]:
    """Those that wait stand to the left of those that they wait for."""
    arrows = [arrow for arrow in arrows if arrow.awaited]
    # A bit for each set. Ranks that are in the same ones share a box.
    sets = [*(ranks for arrow in arrows for ranks in (arrow.waiters, arrow.awaited)), culprits]
    marks = np.zeros(max((ranks[-1] for ranks in sets if ranks), default=0) + 1, np.int32)
    for bit, ranks in enumerate(sets):
        marks[np.asarray(ranks, int)] |= 1 << bit
    blamed = 1 << len(sets) - 1
    kinds = [mark for mark in pd.unique(marks).tolist() if mark & ~blamed]
    if len(kinds) > _MOST_BOXES:  # The list under it has the arrows that are further from a culprit.
        return _draw(arrows[:-1], culprits)

    def distance(mark: int) -> int:
        waits = [arrow.depth + 1 for number, arrow in enumerate(arrows) if mark >> 2 * number & 1]
        return 0 if mark & blamed else min(waits, default=0)

    deepest = max(map(distance, kinds), default=0)
    boxes: list[_Box] = []
    for mark in kinds:
        x = 2 + (deepest - distance(mark)) * (_BOX_WIDTH + _GAP_X)
        y = 10 + sum(box.x == x for box in boxes) * (_BOX_HEIGHT + _GAP_Y)
        ranks = as_sorted(np.flatnonzero(marks == mark))
        label = name_ranks(ranks) if len(name_ranks(ranks)) <= 15 else f"{len(ranks):,} ranks"
        boxes.append(_Box(mark, label, bool(mark & blamed), x, y))
    lines = [
        _line(start, end, arrow.label)
        for number, arrow in enumerate(arrows)
        for start in boxes
        for end in boxes
        if start is not end and start.mark >> 2 * number & 1 and end.mark >> 2 * number & 2
    ]
    for earlier, line in pairwise(lines):  # An arrow from several boxes needs its label once.
        line.label *= line.title != earlier.title
    return boxes, lines


def _line(start: _Box, end: _Box, title: str) -> _Line:
    label = one_line(title.partition(" in group")[0].partition(" [")[0], 22)
    x1, y1, y2 = start.x + _BOX_WIDTH, start.y + _BOX_HEIGHT / 2, end.y + _BOX_HEIGHT / 2
    if start.x < end.x:
        x2, middle = end.x - 8, (x1 + end.x) / 2
        path = f"M{x1} {y1} C{middle + 30} {y1} {middle + 30} {y2} {x2} {y2}"
        return _Line(path, f"M{x2} {y2 - 4} l8 4 l-8 4z", label, title, x1 + 6, y1 + 14 if y2 < y1 else y1 - 5)
    # Within a cycle, the way down and the way up bulge by different amounts.
    bulge = 30 if y1 < y2 else 70
    y1, y2 = y1 + 7, y2 - 7
    x2 = end.x + _BOX_WIDTH + 8
    path = f"M{x1} {y1} C{x1 + bulge} {y1} {x2 + bulge} {y2} {x2} {y2}"
    return _Line(path, f"M{x2} {y2 - 4} l-8 4 l8 4z", "", title, 0, 0)
