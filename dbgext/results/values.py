"""The results of `eval`, and of `pdb --command`."""

import pandas as pd

from dbgext.protocol.failures import Code, Failure, Failures
from dbgext.protocol.messages.code import ValueReply
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.replies import Replies
from dbgext.protocol.text import one_line
from dbgext.results.base import Result, Table
from dbgext.views.markup import without_backticks
from dbgext.views.terminal import Block

MOST_ROWS = 32
_Alike = dict[str, list[int]]  # Ranks by what is shown for them.


def values_result(replies: Replies[ValueReply], spread: bool = False) -> Table:
    """With `spread`, the keys of a dict become columns too."""
    records = [(a.rank, a.body.get("value"), a.body.get("error"), a.body.get("printed", "")) for a in replies.answers]
    records += [(rank, None, failure.text, "") for rank, failure in replies.failures.items() if isinstance(rank, int)]
    records.sort(key=lambda record: record[0])
    table = pd.DataFrame(records, columns=["rank", "value", "error", "printed"], dtype=object).astype({"rank": int})
    if len({type(value) for _, value, _, _ in records}) == 1:
        table = table.assign(value=table["value"].infer_objects())
    if spread:
        columns = pd.DataFrame([value if isinstance(value, dict) else {} for _, value, _, _ in records])
        table = table.drop(columns="printed").join(columns.drop(columns=["rank", "value", "error"], errors="ignore"))

    raised = raised_in(replies)
    failures = dict(sorted((raised | replies.failures).items()))
    values: _Alike = {}
    errors: _Alike = {}
    for rank, value, error, printed in records:
        if error:
            errors.setdefault(f"error: {error if rank in raised else without_backticks(error)}", []).append(rank)
        else:
            values.setdefault(printed.strip() if value is None and printed else _show(value), []).append(rank)
    # Errors come first, and the commonest value last, where a long table keeps it.
    groups = [*_rarest_first(errors), *_rarest_first(values)]
    shown = groups if len(groups) <= MOST_ROWS else groups[: MOST_ROWS - 1] + groups[-1:]
    cells = [(format_ranks(ranks, most=6), text) for text, ranks in shown]
    odd = [text in errors for text, _ in shown]  # A rare value may be the right one.
    sentences = [_on_errors(raised), _on_silence(replies, bool(values or raised)), _on_values(values)]
    return Values(table, failures, " ".join(filter(None, sentences)), ("ranks", "value"), cells, odd)


def raised_in(replies: Replies[ValueReply]) -> Failures:
    return {a.rank: Failure(Code.RAISED, error) for a in replies.answers if (error := a.body.get("error"))}


def _rarest_first(alike: _Alike) -> list[tuple[str, list[int]]]:
    return sorted(alike.items(), key=lambda item: len(item[1]))


def _on_errors(raised: Failures) -> str:
    if not raised:
        return ""
    ranks = name_ranks(map(int, raised)).capitalize()
    texts = {failure.text for failure in raised.values()}
    kinds = sorted({one_line(text.partition(":")[0], 60) for text in texts})
    what = kinds[0] if len(kinds) == 1 else f"{len(kinds):,} kinds of error"
    return f"{ranks} raised {what}."


def _on_silence(replies: Replies[ValueReply], has_others: bool) -> str:
    if not has_others:
        return "No rank gave a value."
    silent = [rank for rank in replies.failures if isinstance(rank, int)]
    return f"{name_ranks(silent).capitalize()} gave no value." if silent else ""


def _on_values(values: _Alike) -> str:
    if not values:
        return ""
    *rarer, (_, commonest) = _rarest_first(values)
    if not rarer:
        return f"The same on {name_ranks(commonest)}." if len(commonest) > 1 else f"Rank {commonest[0]} gave a value."
    if len(rarer) > 1:
        return f"{len(values):,} different values."
    return f"2 different values: one on {name_ranks(rarer[0][1])}, another on {name_ranks(commonest)}."


def _show(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 1000 else f"{text[:1000]}… [cut: more is in .df]"


class Values(Table):
    def _remarks(self) -> list[str]:
        return []  # Errors are rows.


class Transcript(Result):
    def __init__(self, ranks: list[int], exchanges: list[tuple[str, str]]) -> None:
        super().__init__({})
        self._rank, self._exchanges = ranks[0] if len(ranks) == 1 else format_ranks(ranks), exchanges

    def _table(self) -> pd.DataFrame:
        return pd.DataFrame(
            [(self._rank, *exchange) for exchange in self._exchanges], columns=["rank", "command", "output"]
        )

    def _blocks(self) -> list[Block]:
        exchanges = (f"(Pdb) {command}\n{output}" if command else output for command, output in self._exchanges)
        return ["".join(exchanges).rstrip()]
