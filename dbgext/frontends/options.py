"""A verb's options are its method's parameters. These annotations make them flags of the magic and the command too."""

import ast
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated

from dbgext.protocol.errors import DbgextError
from dbgext.protocol.limits import checked_duration
from dbgext.protocol.ranksets import Ranks


@dataclass(frozen=True)
class Option:
    help: str
    metavar: str | None = None
    parse: Callable[[str], object] = str
    choices: tuple[str, ...] | None = None
    is_positional: bool = False
    repeats: bool = False
    flags: tuple[str, ...] = ()  # In place of the parameter's name.


def seconds(value: str | float) -> float:
    return _positive(value, "time span", "seconds")


def megabytes(value: str | float) -> float:
    return _positive(value, "size", "MB")


def _positive(value: str | float, quantity: str, unit: str) -> float:
    try:
        if 0 < float(value) < 1e7:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise DbgextError(f"{value!r} is no {quantity}. Give a number of {unit} above 0.")


def check_expression(expression: str) -> None:
    try:
        compile(expression.strip(), "<expression>", "eval")
    except (SyntaxError, ValueError) as error:
        raise DbgextError(f"SyntaxError in {expression!r}: {error.args[0]}. Statements need pdb.") from None


def keyword_arguments(pairs: Iterable[str], keywords: dict[str, object]) -> dict[str, object]:
    found: dict[str, object] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals):
            raise DbgextError(f"Cannot read the argument {pair!r}. Write it as key=value.")
        try:
            found[key] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            found[key] = text
    try:
        json.dumps(found | keywords)
    except (TypeError, ValueError) as error:
        raise DbgextError(f"A handler's arguments must be numbers, text, lists or dicts: {error}.") from None
    return found | keywords


VIA = Option("reach the whole job through this one rank, such as the near end of ssh -L", "HOST:PORT")
RanksOption = Annotated[Ranks | None, Option("only these ranks, like 0-3,7", "RANKS")]
ExpressionOption = Annotated[str, Option("a Python expression", "EXPR", is_positional=True)]
FrameOption = Annotated[str | None, Option("in this function, not your innermost one", "FUNCTION")]
DurationOption = Annotated[float, Option("seconds to measure for (default: 3, at most 60)", "S", checked_duration)]
TimeoutOption = Annotated[float | None, Option("seconds for each rank to answer (default: 10)", "S", seconds)]
_File = str | os.PathLike[str] | None
OutputOption = Annotated[_File, Option("also write a page (.html, .md, .txt) or the data (.json, .csv)", "FILE")]
ReportOption = Annotated[_File, Option("also write a report (.html, .md, .txt) or the verdict (.json, .csv)", "FILE")]
TraceOption = Annotated[
    _File,
    Option("also write the merged trace (.json, .json.gz), a report (.html, .md, .txt) or the events (.csv)", "FILE"),
]
