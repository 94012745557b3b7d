"""Results in a terminal, through rich: in colour and at its width there, and as plain text anywhere else."""

import io
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from dbgext.protocol.text import one_line, printable

Block: TypeAlias = str | Text | Table  # A paragraph. An empty one is left out.

HEADLINE = "bold"
ODD = "bold red"
ASIDE = "dim"
REMARK = "yellow"
STYLE_BY_STATE = {
    "hung": ODD,
    "failed": ODD,
    "diverged": ODD,
    "slow": "bold yellow",
    "healthy": "bold green",
    "finished": "bold green",
    "unknown": HEADLINE,
}
_UNLIMITED = 1 << 20  # Columns.


def styled(text: str, style: str = "") -> Text:
    """rich reads markup in a plain string, but not in a Text."""
    return Text(printable(text), style)


def lines(parts: Iterable[str | Text]) -> Text:
    return Text("\n").join(styled(part) if isinstance(part, str) else part for part in parts)


def table(header: Sequence[str], rows: Sequence[Sequence[object]], odd: Sequence[bool] = ()) -> Table:
    """Long cells fold in a narrow terminal."""
    made = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style=HEADLINE)
    for title in header:
        made.add_column(styled(one_line(title, 2000)), overflow="fold")
    for number, row in enumerate(rows):
        is_odd = number < len(odd) and odd[number]
        made.add_row(*(styled(one_line(str(cell), 2000)) for cell in row), style=ODD if is_odd else None)
    return made


def grid(rows: Sequence[Sequence[Text]]) -> Table:
    """Labels, then narrow columns that never fold, then a note."""
    made = Table.grid(padding=(0, 1, 0, 0))
    for number in range(len(rows[0])):
        made.add_column(justify="left" if number in (0, len(rows[0]) - 1) else "right", no_wrap=True)
    for row in rows:
        made.add_row(*row)
    return made


def plain(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, map(_plain, blocks)))


def group(blocks: Iterable[Block]) -> Group:
    """With an empty line between the blocks."""
    shown = [styled(block) if isinstance(block, str) else block for block in blocks if block]
    return Group(*[part for block in shown for part in (Text(), block)][1:])


def show(result: Group) -> None:
    """Text is left for the terminal to wrap, so that a command in it can be copied."""
    console = Console(force_jupyter=False)
    for block in result.renderables:
        is_grid = isinstance(block, Table) and not block.show_header
        (Console(force_jupyter=False, width=_UNLIMITED) if is_grid else console).print(
            block, soft_wrap=isinstance(block, Text)
        )


def _plain(block: Block) -> str:
    if not isinstance(block, Table):
        return printable(block if isinstance(block, str) else block.plain)
    written = io.StringIO()
    Console(file=written, width=_UNLIMITED, height=1, color_system=None, force_jupyter=False).print(block)
    return "\n".join(line.rstrip() for line in written.getvalue().removesuffix("\n").split("\n"))
