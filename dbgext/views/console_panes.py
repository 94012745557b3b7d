"""What the pdb widget shows beside the transcript. console.js draws it."""

from collections.abc import Mapping
from typing import TypedDict, cast

from dbgext.protocol.messages.code import ConsoleView
from dbgext.protocol.ranksets import format_ranks
from dbgext.views.console_text import alike

_MOST_SETS = 16


class RankSet(TypedDict):
    ranks: str
    words: str
    line: int | None  # In the file on view.
    is_in_focus: bool


class Differing(TypedDict):
    name: str
    values: list[tuple[str, str]]  # Ranks, and what they have.


class Panes(ConsoleView, total=False):
    """In a group, `locals` has only the variables that are the same on the ranks in focus."""

    sets: list[RankSet]
    differing: list[Differing]


def of_one(view: ConsoleView) -> Panes:
    return cast(Panes, view)


def of_group(
    shown: ConsoleView, paused: Mapping[int, ConsoleView], words: Mapping[int, str], focus: list[int]
) -> Panes:
    if "source" not in shown:
        return {}
    in_file = {rank: view for rank, view in paused.items() if _place(view)[0] == _place(shown)[0]}
    in_function = {rank: view for rank, view in in_file.items() if rank in focus and _place(view) == _place(shown)}
    same, differing = _variables(in_function) if in_function else (shown["locals"], [])
    return {
        **shown,
        "breakpoints": sorted({line for view in [shown, *in_file.values()] for line in view["breakpoints"]}),
        "sets": _sets(words, in_file, set(focus)),
        "locals": same,
        "differing": differing,
    }


def _place(view: ConsoleView) -> tuple[str, str]:
    """The name of the file, whose folder may differ between hosts, and the function."""
    frames = view.get("stack", [])[view.get("selected", 0) :]
    return (frames[0]["file"].rpartition("/")[2], frames[0]["function"]) if frames else ("", "")


def _sets(words: Mapping[int, str], in_file: Mapping[int, ConsoleView], focus: set[int]) -> list[RankSet]:
    sets: list[RankSet] = []
    for is_in_focus in (True, False):
        for text, ranks in alike(
            {rank: text for rank, text in words.items() if (rank in focus) == is_in_focus}
        ).items():
            line = in_file[ranks[0]]["source"]["current"] if ranks[0] in in_file else None
            sets.append({"ranks": format_ranks(ranks), "words": text, "line": line, "is_in_focus": is_in_focus})
    return sets[:_MOST_SETS]


def _variables(views: Mapping[int, ConsoleView]) -> tuple[dict[str, str], list[Differing]]:
    same: dict[str, str] = {}
    differing: list[Differing] = []
    for name in dict.fromkeys(name for view in views.values() for name in view["locals"]):
        values = alike({rank: view["locals"].get(name, "(not set)") for rank, view in views.items()}, views)
        if len(values) == 1:
            same[name] = next(iter(values))
            continue
        rarest_first = sorted(values.items(), key=lambda item: len(item[1]))
        shown = [(format_ranks(ranks, most=4), value) for value, ranks in rarest_first[:_MOST_SETS]]
        more = [("…", f"{len(values) - _MOST_SETS:,} more values")] * (len(values) > _MOST_SETS)
        differing.append({"name": name, "values": shown + more})
    # What sets a few ranks apart says more than what each has of its own, such as `rank`.
    return same, sorted(differing, key=lambda variable: len(variable["values"]))
