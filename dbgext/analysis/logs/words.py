"""Quoting logs, whose text is anybody's."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from dbgext.analysis.explain.findings import MOST_EXAMPLES, MOST_PLACES, Where, place
from dbgext.analysis.logs.facts import Facts, Trouble, headline, ranks_of
from dbgext.protocol.places import Stack, own_frame, short_place
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.redaction import redact_line
from dbgext.protocol.text import one_line
from dbgext.tables.logs.events import Exit, GiveUp, LastOutput, Quote

Item = TypeVar("Item")
RELAUNCH = "dbgext run -- <your launch command>, which keeps each rank's last stacks and collectives"
_MOST_NUMBERS = 8
_NUMBERS = re.compile(r"0x[0-9a-f]+|\d+")
_MODULES = re.compile(r"^(?:[\w<>]{1,80}\.){1,12}(?=\w+(?::|$))")


def plain(text: str, most: int = 160) -> str:
    """For a sentence, in which backticks would make code of it."""
    return _safe(text, most).replace("`", "'")


def _safe(text: str, most: int) -> str:
    return one_line(redact_line(text), most)


def error_words(trouble: Trouble) -> str:
    """Its type without the module, and its message, up to the end of the first sentence if it is long."""
    whole = _MODULES.sub("", headline(trouble.text))
    return plain(whole if len(whole) <= 120 else re.split(r"(?<=[a-z)]{2})\. ", whole)[0]).rstrip(".:")


def at_line(stack: Stack) -> str:
    frame = own_frame(stack)
    return f" ({plain(short_place(frame.file, frame.line))})" if frame else ""


def who(troubles: Sequence[Trouble]) -> str:
    if ranks := ranks_of(troubles):
        return name_ranks(ranks)
    return "a process" if len(troubles) == 1 else f"{len(troubles):,} processes"


def places(troubles: Iterable[Trouble]) -> list[Where]:
    ranked = [(each.rank, frame) for each in troubles if each.rank is not None and (frame := each.frame)]
    return [place(rank, frame) for rank, frame in ranked[:MOST_PLACES]]


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def likeness(trouble: Trouble) -> Hashable:
    """The same type of error from the same line. Of C++, which has neither, the same words."""
    if timeout := trouble.timeout:
        return trouble.group, timeout.number, timeout.op, timeout.elements
    if trouble.stack:
        return trouble.kind, trouble.text.partition(":")[0].strip(), trouble.frame
    return _NUMBERS.sub("", headline(trouble.text))


class Quoter:
    def __init__(self, has_several_files: bool) -> None:
        self._has_several_files = has_several_files

    def position(self, file: str, line: int) -> str:
        return f"{plain(file, 100)}, line {line}" if self._has_several_files else f"line {line}"

    def line(self, file: str, line: int, text: str) -> str:
        return f"{self.position(file, line)}: {_safe(text, 300)}"

    def quote(self, at: Quote) -> str:
        return self.line(at.file, at.line, at.text)

    def alike(self, quotes: Sequence[Quote]) -> list[str]:
        """The first in full, and where the others are."""
        first, *rest = {(at.file, at.line): at for at in quotes}.values()
        if not rest:
            return [self.quote(first)]
        if self._has_several_files:
            listed = "; ".join(self.position(at.file, at.line) for at in rest[:_MOST_NUMBERS])
        else:
            listed = f"line{'s' * (len(rest) > 1)} {', '.join(str(at.line) for at in rest[:_MOST_NUMBERS])}"
        more = f" and {len(rest) - _MOST_NUMBERS:,} more" if len(rest) > _MOST_NUMBERS else ""
        return [self.quote(first), f"also at {listed}{more}"]

    def last_output(self, facts: Facts, end: Quote) -> list[str]:
        """What the job had printed last when its end began, in the file that tells of it."""
        outputs = (each for each in facts.all(LastOutput) if each.at.file == end.file and each.at.order <= end.order)
        if not (first := next(outputs, None)):
            return []
        return [
            "the job's last lines before that:",
            *(self.line(end.file, number, text) for number, text in first.lines),
        ]

    def troubles(self, troubles: Iterable[Trouble], did: str) -> list[str]:
        """Each group of alike ones: who, where in the program, and its line."""
        groups = grouped(troubles, likeness)
        said = []
        for group in groups[:MOST_EXAMPLES]:
            said += [f"{who(group)} {did}{at_line(group[0].stack)}:", *self.alike([each.at for each in group])]
        if untold := [each for group in groups[MOST_EXAMPLES:] for each in group]:
            said.append(f"{who(untold)} {did} too, in {len(groups) - MOST_EXAMPLES:,} other ways")
        return said


def blind_spots(facts: Facts) -> list[str]:
    """Which ranks the logs cannot show."""
    identities = facts.identities
    unseen = facts.ranks - identities.shown - set(ranks_of(facts.troubles))
    said = [f"No line is known to be from {name_ranks(unseen)}."] if unseen else []
    if facts.ranks and not identities.is_size_stated and not (identities.is_size_known and identities.has_one_node):
        said.append(f"The log does not say whether the job has ranks above {max(facts.ranks)}.")
    if any(each.launcher is not None for each in facts.all(Exit)) and not facts.all(GiveUp):
        said.append("torchrun's summary is missing: the log is cut, or torchrun restarted the job.")
    if facts.lacks_a_beginning:
        said.append("The log begins after the trouble did. If it was cut, the first failure may be missing.")
    if facts.is_merged:
        said.append("Ray has merged the lines of several ranks. RAY_DEDUP_LOGS=0 would show each.")
    return said
