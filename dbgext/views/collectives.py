"""Collectives side by side, where the job stands."""

from collections.abc import Iterator

from dbgext.analysis.explain.listing import Listing, Position, Tally
from dbgext.protocol.places import short_place
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.text import one_line
from dbgext.tables.look import Look
from dbgext.views import terminal
from dbgext.views.common import aside_html, table_html
from dbgext.views.surroundings import on_screen
from dbgext.views.terminal import Block

_HEADER = ("group", "#", "call", "done", "pending", "missing", "call site", "")
_MOST_SIDES = 8


def headline(look: Look, listing: Listing) -> str:
    if listing.first:
        return one_line(_trouble(look, listing.first), 600)
    heard = look.ranks["has_record"]
    if not heard.any():
        return "No rank gave its collectives."
    who = "ranks" if (heard | (look.ranks["state"] == "moving")).all() else "ranks that gave theirs"
    if not (total := listing.collectives.recorded):
        return "No collective is on record." if who == "ranks" else f"No collective is on record in the {who}."
    return f"The {who} agree on all {total:,} recorded collectives, and none is pending."


def _trouble(look: Look, position: Position) -> str:
    group, first = look.group_name(position.group), position.sides[0]
    if first.is_odd:
        calls = "; ".join(f"{name_ranks(side.ranks)} issued {side.call}" for side in position.sides[:3])
        return f"The ranks disagree at #{position.seq} of group {group}: {calls}."
    what = first.call if position.seq is None else f"{first.entry.op} #{position.seq}"
    its_end = "its other end is " * (position.seq is None)
    missing = f", and {its_end}missing on {name_ranks(position.missing)}" if position.missing else ""
    return f"In group {group}, {what} is pending on {name_ranks(position.pending)}{missing}."


def _rows(look: Look, position: Position) -> Iterator[tuple[str, ...]]:
    place = look.group_label(position.group), "" if position.seq is None else str(position.seq)
    *odd, commonest = position.sides
    for side in [*odd[: _MOST_SIDES - 1], commonest]:
        yield (
            *place,
            side.call if position.count == 1 else f"{position.count:,} × {side.call}",
            format_ranks(set(side.ranks) - set(side.pending), most=4),
            format_ranks(side.pending, most=4),
            format_ranks(position.missing, most=4) if side is commonest else "",
            short_place(side.site.file, side.site.line) if side.site else "",
            "◀ differs" if side.is_odd else "",
        )
    if hidden := odd[_MOST_SIDES - 1 :]:
        ranks = name_ranks(rank for side in hidden for rank in side.ranks)
        yield (*place, f"{len(hidden):,} more calls, on {ranks}", "", "", "", "", "◀ differs")


def _table(look: Look, listing: Listing) -> tuple[list[tuple[str, ...]], list[bool]]:
    rows = [row for position in listing.positions for row in _rows(look, position)]
    return rows, [bool(row[-1]) for row in rows]


def _what_is_left_out(listing: Listing) -> str:
    tallies: dict[str, Tally] = {"collectives": listing.collectives, "sends and receives": listing.transfers}
    if all(tally.shown == tally.recorded for tally in tallies.values()):
        return ""
    shown = [f"{tally.shown:,} of {tally.recorded:,} {noun}" for noun, tally in tallies.items() if tally.recorded]
    pending = sum(tally.pending_left_out for tally in tallies.values())
    rest = f"Of the rest, {pending:,} {'is' if pending == 1 else 'are'} pending." if pending else "The rest are done."
    return f"Shown: {', and '.join(shown)}. {rest}{on_screen(' All are in .df.')}"


def as_blocks(look: Look, listing: Listing) -> list[Block]:
    rows, odd = _table(look, listing)
    table = terminal.table(_HEADER, rows, odd) if rows else ""
    return [terminal.styled(headline(look, listing), terminal.HEADLINE), table, _what_is_left_out(listing)]


def as_html(look: Look, listing: Listing) -> str:
    rows, odd = _table(look, listing)
    return table_html(_HEADER, rows, headline(look, listing), odd) + aside_html(_what_is_left_out(listing))
