"""The heatmap in a terminal. Its columns are narrow, so long names are shortened, and spelt out below."""

import math
import re
from collections.abc import Iterable

from rich.text import Text

from dbgext.analysis.heatmap.grid import Grid, Row
from dbgext.protocol.text import duration, one_line
from dbgext.views import terminal
from dbgext.views.heatmap import styles
from dbgext.views.terminal import Block

_COLOUR_BY_STAGE = {"issued": "blue", "started": "bold blue", "missing": "yellow", "mismatched": "magenta"}
_LAG_SIGNS = "·▁▂▃▄▅▆▇█"
_LONGEST_GROUP = 7
_LONGEST_OP = 4


def as_blocks(grid: Grid, title: str) -> list[Block]:
    headline = terminal.styled(one_line(title, 600), terminal.HEADLINE)
    if not grid.columns:
        return [headline, "No rank gave a record of a collective."]
    groups = _shortened((column.group for column in grid.columns), _LONGEST_GROUP)
    ops = _shortened((column.op for column in grid.columns), _LONGEST_OP)
    only_group = grid.columns[0].group if len(groups) == 1 else ""
    header = [
        ["group", *(groups[column.group] for column in grid.columns)],
        ["op", *(ops[column.op] for column in grid.columns)],
        ["", *(column.position for column in grid.columns)],
    ]
    inks = [terminal.ASIDE, *(terminal.ODD if column.is_fault else terminal.ASIDE for column in grid.columns)]
    lines = [[*map(terminal.styled, titles, inks), Text()] for titles in header[bool(only_group) :] if any(titles)]
    lines += [_line(grid, row) for row in grid.rows]
    of_groups = f"All are in group {one_line(only_group, 80)}." if only_group else _spelt_out(groups)
    key = [_legend(grid), _spelt_out(ops), of_groups, styles.DISTANCES * styles.has_distances(grid)]
    return [headline, terminal.grid(lines), terminal.styled("\n".join(filter(None, key)), terminal.ASIDE)]


def _shortened(names: Iterable[str], longest: int) -> dict[str, str]:
    """To their initials, or else to their start."""
    short: dict[str, str] = {}
    for name in dict.fromkeys(names):
        words = re.findall(r"[^\W_]+", name)
        initials = "".join(word[0] for word in words) if len(words) > 1 else name
        chosen = one_line(name if len(name) <= longest else initials[:longest])
        while chosen in short.values():
            chosen += "'"
        short[name] = chosen
    return short


def _spelt_out(shortened: dict[str, str]) -> str:
    return "   ".join(f"{short}: {one_line(name, 80)}" for name, short in shortened.items() if short != name)


def _line(grid: Grid, row: Row) -> list[Text]:
    if grid.is_by_lag:
        signs = [terminal.styled(_lag_sign(lag / grid.worst_lag), "yellow") for lag in row.lags]
    else:
        signs = list(map(_sign, styles.of_row(row)))
    ink = terminal.ODD if row.role else ""
    return [terminal.styled(f"rank {row.label}", ink), *signs, terminal.styled(row.role and f" ◀ {row.role}", ink)]


def _lag_sign(share: float) -> str:
    return " " if math.isnan(share) else _LAG_SIGNS[round(share * (len(_LAG_SIGNS) - 1))]


def _sign(style: styles.Style) -> Text:
    if style.is_at_fault:
        return terminal.styled(f"[{style.sign}]", terminal.ODD)
    return terminal.styled(style.sign + " ", _COLOUR_BY_STAGE.get(style.stage, terminal.ASIDE))


def _legend(grid: Grid) -> str:
    if grid.is_by_lag:
        return f"· on time   █ {duration(grid.worst_lag)} late"
    return "   ".join(f"{_sign(style).plain.rstrip()} {style.meaning}" for style in styles.legend(grid))
