"""Whose dump a file is. A dump does not hold its own rank: its name does, or its folder's.

A number after the word `rank` settles it. Otherwise a name may hold a host's number, a pid, a job's id and a time
beside the rank. Numbers at the same spot of all names are compared, and the spot that is most like a rank is taken.
"""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dbgext.sources.dump_files import MAX_RANKS

_EXTENSIONS = re.compile(r"(\.(gz|gzip|json|pkl|pickle|pt|bin|dump|dat|txt|fr|trace))+$", re.IGNORECASE)
_COPY_MARK = re.compile(r"( \(\d+\)| - Copy( \(\d+\))?| copy( \d+)?)$")
_LABELLED_RANK = re.compile(r"(local|node|group)?[_-]?rank[_.=-]?(\d{1,7})(?!\d)", re.IGNORECASE)
_DATE = re.compile(r"(?<!\d)20\d\d([_-]?)[01]\d\1[0-3]\d([T_. -]?[0-2]\d[:_.-]?[0-5]\d([:_.-]?[0-5]\d)?)?(?!\d)")
_IP_ADDRESS = re.compile(r"(?<!\d)(10|172|192)([.-]\d{1,3}){3}(?!\d)")
_WORD_OR_NUMBER = re.compile(r"[a-z]+|[0-9]+")
_WORDS_OF_DUMPS = re.compile(r".*(dump|trace|recorder)|fr")
_WORDS_OF_OTHER_THINGS = re.compile(
    r".*(node|host|machine|gpu|pid|job|jobid|step|epoch|iter|iteration|attempt|run|slurm|rank)|n|nid|cn|dgx|pod|v"
)


class _Spot(NamedTuple):
    word: str  # The last one before the number.
    nth: int  # Which of the numbers after that word.


_FOLDER = _Spot("/", 0)


class _Likeness(NamedTuple):
    """How much the numbers at one spot look like ranks. An earlier field outweighs all later ones."""

    is_unclaimed: bool  # No word says that it is something else.
    varies: bool
    is_small: bool  # Ranks count from 0. Pids and ids do not.
    distinct: int
    follows_prefix: bool  # torch puts the rank straight after the prefix that it is given.
    fills_range: bool  # Each of 0 to n - 1 occurs.


def ranks_of(paths: Iterable[Path]) -> dict[Path, int | str]:
    """Each file's rank, or why its name does not tell."""
    ranks: dict[Path, int | str] = {}
    unlabelled: dict[Path, dict[_Spot, int]] = {}
    for path in paths:
        stem = _COPY_MARK.sub("", _EXTENSIONS.sub("", path.name))
        if (rank := _labelled_rank(stem)) is not None:
            ranks[path] = rank
        else:
            unlabelled[path] = _numbers(stem, path.parent.name)
    values: dict[_Spot, set[int]] = {}
    for numbers in unlabelled.values():
        for spot, number in numbers.items():
            values.setdefault(spot, set()).add(number)
    likeness = {spot: _likeness(spot, seen, len(unlabelled)) for spot, seen in values.items()}
    return ranks | {path: _choose(numbers, likeness) for path, numbers in unlabelled.items()}


def pattern_of(path: Path) -> str:
    """What the names of one job's dumps have in common."""
    return re.sub(r"[0-9]+", "#", _EXTENSIONS.sub("", path.name))


def _labelled_rank(text: str) -> int | None:
    ranks = (int(number) for scope, number in _LABELLED_RANK.findall(text) if not scope)
    return next((rank for rank in ranks if rank < MAX_RANKS), None)


def _numbers(stem: str, folder: str) -> dict[_Spot, int]:
    found: dict[_Spot, int] = {}
    word, counts = "", Counter[str]()
    for token in _WORD_OR_NUMBER.findall(_IP_ADDRESS.sub("_", _DATE.sub("_", stem)).lower()):
        if token.isalpha():
            word = token
        elif int(token) < MAX_RANKS:
            found[_Spot(word, counts[word])] = int(token)
            counts[word] += 1
    if _LABELLED_RANK.fullmatch(folder) and (rank := _labelled_rank(folder)) is not None:
        found[_FOLDER] = rank
    return found


def _likeness(spot: _Spot, values: set[int], file_count: int) -> _Likeness:
    return _Likeness(
        is_unclaimed=not _WORDS_OF_OTHER_THINGS.fullmatch(spot.word),
        varies=len(values) > 1,
        is_small=spot == _FOLDER or max(values) < max(4 * file_count, 64),
        distinct=len(values),
        follows_prefix=spot == _FOLDER or bool(_WORDS_OF_DUMPS.fullmatch(spot.word)),
        fills_range=len(values) > 1 and max(values) == len(values) - 1,
    )


def _choose(numbers: dict[_Spot, int], likeness: dict[_Spot, _Likeness]) -> int | str:
    if not numbers:
        return "its name holds no rank. Rename it to end in its rank, like rank_3"
    best = max(likeness[spot] for spot in numbers)
    tied = {spot: number for spot, number in numbers.items() if likeness[spot] == best}
    if _FOLDER in tied:
        return tied[_FOLDER]
    first, *others = sorted(set(tied.values()))
    if others:
        return f"its rank may be {first} or {others[0]}, by its name. Rename it to end in its rank, like rank_{first}"
    return first
