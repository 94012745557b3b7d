"""The results of `eval`, and of `pdb --command`."""

import pandas as pd

from dbgext.protocol.failures import Code, Failure, Failures
from dbgext.protocol.messages.code import ValueReply
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.replies import Replies
from dbgext.results.base import Result, Table
from dbgext.views.terminal import Block

_MOST_ROWS = 32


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

    alike: dict[str, list[int]] = {}
    for rank, value, error, printed in records:
        alike.setdefault(
            f"error: {error}" if error else printed.strip() if value is None and printed else _show(value), []
        ).append(rank)
    groups = sorted(alike.items(), key=lambda item: len(item[1]))
    most = len(groups[-1][1])
    odd = [rank for _, ranks in groups if len(ranks) < most for rank in ranks]
    if not replies.answers:
        headline = "No rank gave a value."
    elif len(groups) == 1:
        headline = f"The same on {name_ranks(groups[0][1])}."
    elif odd and len(groups[-2][1]) < most:
        headline = f"{name_ranks(odd).capitalize()} {'differs' if len(odd) == 1 else 'differ'} from the rest."
    else:
        headline = f"{len(groups):,} different values."
    shown = groups if len(groups) <= _MOST_ROWS else groups[: _MOST_ROWS - 1] + groups[-1:]
    cells = [(format_ranks(ranks, most=6), text) for text, ranks in shown]
    raised: Failures = {a.rank: Failure(Code.RAISED, error) for a in replies.answers if (error := a.body.get("error"))}
    failures = dict(sorted((raised | replies.failures).items()))
    return _Values(table, failures, headline, ("ranks", "value"), cells, [len(ranks) < most for _, ranks in shown])


def _show(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 1000 else f"{text[:1000]}… [cut: more is in .df]"


class _Values(Table):
    def _remarks(self) -> list[str]:
        return []  # Errors are rows.


class Transcript(Result):
    def __init__(self, rank: int, exchanges: list[tuple[str, str]]) -> None:
        super().__init__({})
        self._rank, self._exchanges = rank, exchanges

    def _table(self) -> pd.DataFrame:
        return pd.DataFrame(
            [(self._rank, *exchange) for exchange in self._exchanges], columns=["rank", "command", "output"]
        )

    def _blocks(self) -> list[Block]:
        exchanges = (f"(Pdb) {command}\n{output}" if command else output for command, output in self._exchanges)
        return ["".join(exchanges).rstrip()]
