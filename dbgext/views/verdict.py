"""The verdict: the answer first, the evidence under it, the next step last."""

from dataclasses import dataclass
from itertools import pairwise

from rich.text import Text

from dbgext.analysis.explain.arrows import Arrow
from dbgext.analysis.explain.findings import sentence
from dbgext.analysis.explain.judgement import Judgement
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import one_line
from dbgext.views import terminal
from dbgext.views.markup import render
from dbgext.views.terminal import Block

_MOST_ARROWS = 12
_MOST_FINDINGS = 6

_BOX_WIDTH, _BOX_HEIGHT, _GAP_X, _GAP_Y = 116, 30, 150, 30


def as_blocks(judgement: Judgement, next_step: str) -> list[Block]:
    blocks: list[Block] = [terminal.styled(one_line(judgement.summary, 1000), terminal.STYLE_BY_STATE[judgement.state])]
    arrows = judgement.arrows[:_MOST_ARROWS]
    ends = [f"{name_ranks(a.waiters)} → {name_ranks(a.awaited) if a.awaited else 'nobody'}" for a in arrows]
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
    boxes, lines = _draw(arrows, set(judgement.culprits))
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
    ranks: frozenset[int]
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


def _draw(arrows: list[Arrow], culprits: set[int]) -> tuple[list[_Box], list[_Line]]:
    """Those that wait stand to the left of those that they wait for."""
    ends = [(set(arrow.waiters), set(arrow.awaited)) for arrow in arrows if arrow.awaited]
    arrows = [arrow for arrow in arrows if arrow.awaited]
    alike: dict[tuple[bool, ...], list[int]] = {}
    for rank in sorted({rank for pair in ends for ranks in pair for rank in ranks}):
        alike.setdefault((rank in culprits, *(rank in ranks for pair in ends for ranks in pair)), []).append(rank)

    def distance(rank: int) -> int:
        waits = [arrow.depth + 1 for arrow, (waiters, _) in zip(arrows, ends, strict=True) if rank in waiters]
        return 0 if rank in culprits else min(waits, default=0)

    deepest = max((distance(ranks[0]) for ranks in alike.values()), default=0)
    boxes: list[_Box] = []
    for ranks in alike.values():
        x = 2 + (deepest - distance(ranks[0])) * (_BOX_WIDTH + _GAP_X)
        y = 10 + sum(box.x == x for box in boxes) * (_BOX_HEIGHT + _GAP_Y)
        label = name_ranks(ranks) if len(name_ranks(ranks)) <= 15 else f"{len(ranks):,} ranks"
        boxes.append(_Box(frozenset(ranks), label, ranks[0] in culprits, x, y))
    lines = [
        _line(start, end, arrow.label)
        for arrow, (waiters, awaited) in zip(arrows, ends, strict=True)
        for start in boxes
        for end in boxes
        if start is not end and start.ranks <= waiters and end.ranks <= awaited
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
