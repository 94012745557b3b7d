"""What all results share: failures, notes and plain tables."""

from collections.abc import Mapping, Sequence

from dbgext.protocol.failures import Failures
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import one_line
from dbgext.views.markup import render
from dbgext.views.surroundings import on_screen

_MOST_REMARKS = 12
Cells = Sequence[Sequence[object]]


def remarks(failures: Failures, notes: Mapping[str, list[int]]) -> list[str]:
    """One line for each distinct reason."""
    by_reason: dict[str, list[int]] = {}
    files = []
    for subject, failure in failures.items():
        reason = failure.text
        if isinstance(subject, int):
            by_reason.setdefault(reason, []).append(subject)
        else:
            files.append(one_line(reason, 400))
    lines = [
        f"{name_ranks(ranks)}: {one_line(text, 400)}" for text, ranks in [*by_reason.items(), *notes.items()]
    ] + files
    if (hidden := len(lines) - _MOST_REMARKS) <= 0:
        return lines
    return [*lines[:_MOST_REMARKS], f"And {hidden:,} more.{on_screen(' They are in .failures and --json.')}"]


def wrote(path: str) -> str:
    return on_screen(f"Wrote {path}") if path else ""


def table_html(header: Sequence[str], rows: Cells, headline: str = "", odd: Sequence[bool] = ()) -> str:
    return render("table", header=header, rows=rows, headline=headline, odd=odd)


def aside_html(text: str) -> str:
    return render("aside", text=text)
