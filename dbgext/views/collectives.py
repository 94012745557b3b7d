"""Collectives side by side, around the first trouble."""

from dbgext.analysis.differences.alignment import Position
from dbgext.protocol.places import short_place
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.text import one_line
from dbgext.tables.look import Look
from dbgext.views import terminal
from dbgext.views.common import table_html
from dbgext.views.terminal import Block

_HEADER = ("group", "#", "call", "done", "pending", "missing", "call site", "")


def headline(look: Look, positions: list[Position], total: int) -> str:
    for position in positions:
        if position.sides[0].is_odd:
            calls = "; ".join(f"{name_ranks(side.ranks)} issued {side.call}" for side in position.sides[:3])
            return f"The ranks disagree at #{position.seq} of group {look.group_name(position.group)}: {calls}."
    for position in positions:
        if pending := [rank for side in position.sides for rank in side.pending]:
            what = position.sides[0].call if position.seq is None else f"{position.sides[0].entry.op} #{position.seq}"
            missing = f", and missing on {name_ranks(position.missing)}" if position.missing else ""
            return f"In group {look.group_name(position.group)}, {what} is pending on {name_ranks(pending)}{missing}."
    heard = look.ranks["has_record"]
    if not heard.any():
        return "No rank gave its collectives."
    who = "ranks" if (heard | (look.ranks["state"] == "moving")).all() else "ranks that gave theirs"
    if not total:
        return "No collective is on record." if who == "ranks" else f"No collective is on record in the {who}."
    return f"The {who} agree on all {total:,} recorded collectives, and none is pending."


def _rows(look: Look, positions: list[Position]) -> list[tuple[str, ...]]:
    return [
        (
            look.group_label(position.group),
            "" if position.seq is None else str(position.seq),
            side.call,
            format_ranks(set(side.ranks) - set(side.pending), most=4),
            format_ranks(side.pending, most=4),
            format_ranks(position.missing, most=4) if side is position.sides[-1] else "",
            short_place(side.site.file, side.site.line) if side.site else "",
            "◀ differs" if side.is_odd else "",
        )
        for position in positions
        for side in position.sides[:8]
    ]


def _more(positions: list[Position], total: int) -> str:
    shown = sum(position.seq is not None for position in positions)
    return f" {shown} of {total:,} are shown; all are in .df." if shown < total else ""


def as_blocks(look: Look, positions: list[Position], total: int) -> list[Block]:
    top = one_line(headline(look, positions, total), 600) + _more(positions, total)
    rows = _rows(look, positions)
    table = terminal.table(_HEADER, rows, [bool(row[-1]) for row in rows]) if rows else ""
    return [terminal.styled(top, terminal.HEADLINE), table]


def as_html(look: Look, positions: list[Position], total: int) -> str:
    rows = _rows(look, positions)
    return table_html(
        _HEADER, rows, headline(look, positions, total) + _more(positions, total), [bool(row[-1]) for row in rows]
    )
