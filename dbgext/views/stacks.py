"""Merged stacks."""

from collections.abc import Iterator

from rich.text import Text

from dbgext.analysis import frameworks
from dbgext.analysis.differences.stack_tree import Branch, Place, Step, Tree
from dbgext.protocol.places import short_place
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.text import one_line
from dbgext.views import terminal
from dbgext.views.markup import render
from dbgext.views.terminal import Block

_MOST_BRANCHES = 16
_MOST_VALUES = 4


def headline(places: list[Place]) -> str:
    def clause(place: Place) -> str:
        at = short_place(place.frame.file, place.frame.line)
        during = f", in {place.phase}" if place.phase else ""
        return f"{name_ranks(place.ranks)} {'is' if len(place.ranks) == 1 else 'are'} at {at}{during}"

    if not places:
        return "No rank gave a stack."
    if len(places) <= 3:
        text = "; ".join(map(clause, places))
    else:
        text = f"{clause(places[0])}; {clause(places[1])}; the others are at {len(places) - 2} more places"
    return one_line(f"{text[0].upper()}{text[1:]}.", 400)


def _place(step: Step) -> str:
    frame = step.frames[0]
    return frameworks.inside(frame) if step.is_parting else short_place(frame.file, frame.line)


def _folded(step: Step) -> str:
    last = step.frames[-1]
    first = next((frame for frame in step.frames if frame.function != "wrapper"), last)
    inner = f"{last.function[:70]} ({short_place(last.file, last.line)})"
    count = len(step.frames)
    return inner if first is last else f"{first.function[:40]} … {inner}, {count} frames"


def _variables(step: Step) -> Iterator[str]:
    """Those that differ between ranks first."""
    for name, values in sorted(step.variables.items(), key=lambda item: len(item[1]) == 1):
        ordered = sorted(values.items(), key=lambda item: len(item[1]))
        for value, ranks in ordered[:_MOST_VALUES]:
            yield f"{name} = {value}" + (f"  [{format_ranks(ranks, most=4)}]" if len(values) > 1 else "")
        if len(values) > _MOST_VALUES:
            yield f"{name}: {len(values) - _MOST_VALUES} more values are in .df"


def _shown(branches: list[Branch]) -> tuple[list[Branch], int]:
    hidden = max(len(branches) - _MOST_BRANCHES, 0)
    return (branches[: _MOST_BRANCHES - 1] + branches[-1:] if hidden else branches), hidden


def as_blocks(places: list[Place], trees: list[Tree], unfold: bool) -> list[Block]:
    blocks: list[Block] = [terminal.styled(headline(places), terminal.HEADLINE)]
    for tree in trees:
        title = [f"{one_line(tree.title)}:"] if tree.title else []
        blocks.append(terminal.lines([*title, *_branch_lines(tree.branches, "", unfold, is_root=True)]))
    return blocks


def _branch_lines(branches: list[Branch], indent: str, unfold: bool, is_root: bool = False) -> Iterator[str | Text]:
    shown, hidden = _shown(branches)
    for branch in shown:
        is_last = branch is shown[-1] and not hidden
        joint, inner = ("", "  ") if is_root else ("└─ ", "   ") if is_last else ("├─ ", "│  ")
        yield terminal.styled(f"{indent}{joint}") + terminal.styled(name_ranks(branch.ranks), "bold cyan")
        for step in branch.steps:
            frame = step.frames[0]
            if step.is_own or step.is_parting:
                code = frame.code and f": {frame.code}"
                yield indent + inner + one_line(f"{_place(step)} in {frame.function}{code}", 300)
                yield from (f"{indent}{inner}    {one_line(text, 400)}" for text in _variables(step))
            elif unfold:
                yield from (
                    f"{indent}{inner}  · " + one_line(f"{f.function[:100]} ({short_place(f.file, f.line)})")
                    for f in step.frames
                )
            else:
                yield terminal.styled(f"{indent}{inner}") + terminal.styled(
                    f"  · {one_line(_folded(step))}", terminal.ASIDE
                )
        yield from _branch_lines(branch.branches, indent + inner, unfold)
    if hidden:
        yield f"{indent}└─ {hidden} more; narrow them with --ranks"


def as_html(places: list[Place], trees: list[Tree]) -> str:
    return render(
        "stacks",
        headline=headline(places),
        trees=trees,
        place_of=_place,
        folded=_folded,
        variables=_variables,
        shown=_shown,
    )
