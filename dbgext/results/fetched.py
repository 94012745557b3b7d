"""The result of `eval --fetch`."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from dbgext.protocol.messages.code import ValueReply
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.replies import Replies
from dbgext.protocol.text import one_line
from dbgext.results.values import MOST_ROWS, Values, raised_in
from dbgext.tables.fetched import Shard
from dbgext.views.markup import without_backticks

_MOST_ITEMS = 4


class Fetched(Values, Mapping[int, object]):
    """The values by rank: `fetched[2]`, `fetched.items()`. A rank that gave none is in `failures`."""

    def __init__(self, replies: Replies[ValueReply]) -> None:
        self._values = {answer.rank: answer.body["value"] for answer in replies.answers if "value" in answer.body}
        failures = dict(sorted((raised_in(replies) | replies.failures).items()))
        errors = {int(rank): failure.text for rank, failure in failures.items()}
        printed = {answer.rank: answer.body.get("printed", "") for answer in replies.answers}
        records = [
            (rank, self._values.get(rank), errors.get(rank), printed.get(rank, ""), _placement(self._values.get(rank)))
            for rank in sorted({*self._values, *errors})
        ]
        table = pd.DataFrame(records, columns=["rank", "value", "error", "printed", "placement"], dtype=object)
        texts = {rank: f"error: {without_backticks(error)}" for rank, error in errors.items()}
        texts |= {rank: one_line(_describe(value), 400) for rank, value in self._values.items()}
        alike: dict[str, list[int]] = {}
        for rank, text in texts.items():
            alike.setdefault(text, []).append(rank)
        shown = list(alike.items())[:MOST_ROWS]
        cells = [(format_ranks(ranks, most=6), text) for text, ranks in shown]
        odd = [ranks[0] in errors for _, ranks in shown]
        super().__init__(table.astype({"rank": int}), failures, self._summary(errors), ("ranks", "value"), cells, odd)

    def __getitem__(self, rank: int) -> object:
        if rank not in self._values and rank in self.failures:
            raise KeyError(f"rank {rank} gave no value: {self.failures[rank]}")
        return self._values[rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def _summary(self, errors: dict[int, str]) -> str:
        if not self._values:
            return "No rank gave a value."
        lacking = f" {name_ranks(errors).capitalize()} gave none." if errors else ""
        return f"Fetched from {name_ranks(self._values)}.{lacking} Index the result by rank."


def _placement(value: object) -> str | None:
    return ", ".join(value.placements) if isinstance(value, Shard) else None


def _describe(value: object, depth: int = 0) -> str:
    if isinstance(value, np.ndarray):
        shard = f", {_placement(value)} of {list(value.global_shape)}" if isinstance(value, Shard) else ""
        return f"array({value.dtype}, shape={list(value.shape)}{_range_of(value)}{shard})"
    if not isinstance(value, (dict, list, tuple)):
        return repr(value[:80] if isinstance(value, (str, bytes)) else value)
    first = itertools.islice(value, _MOST_ITEMS if depth < 2 else 0)
    items = [
        f"{key!r}: {_describe(value[key], depth + 1)}" if isinstance(value, dict) else _describe(key, depth + 1)
        for key in first
    ]
    items += [f"… {len(value):,} items"] * (len(value) > len(items))
    brackets = "{}" if isinstance(value, dict) else "[]" if isinstance(value, list) else "()"
    return brackets[0] + ", ".join(items) + brackets[1]


def _range_of(array: np.ndarray[tuple[int, ...], np.dtype[np.generic]]) -> str:
    if not array.size or array.dtype.kind in "bc":
        return ""
    least, most = float(array.min()), float(array.max())
    if np.isnan(least):
        return f", {np.count_nonzero(np.isnan(array)):,} NaN"
    return f", {least:.5g}" if least == most else f", {least:.5g} to {most:.5g}"
