"""The result of `compare`."""

import math

import pandas as pd

from dbgext.analysis.explain.findings import verb
from dbgext.analysis.numerics.agreement import Agreement, Side, find_agreements, is_one_moment
from dbgext.protocol.failures import Code, Failure, Failures
from dbgext.protocol.messages.comparing import CompareReply
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.replies import Replies
from dbgext.protocol.text import duration, one_line
from dbgext.results.base import Table

_COLUMNS = ["name", "rank", "agrees", "distance", "norm", "value", "form", "digest", "step", "note"]
_MOST_ENTRIES, _MOST_SIDES = 10, 4
_LACKS = "it has no such entry"
_Cells = tuple[str, str, str]


class Comparison(Table):
    """`.df` has a row for each entry and rank. `agrees` is missing where a value could not be read."""

    def __init__(self, expression: str, replies: Replies[CompareReply]) -> None:
        self._expression = one_line(expression, 80)
        self._replies = {answer.rank: answer.body for answer in sorted(replies.answers, key=lambda each: each.rank)}
        self._agreements = find_agreements(self._replies)
        raised: Failures = {
            rank: Failure(Code.RAISED, reply["error"]) for rank, reply in self._replies.items() if "error" in reply
        }
        self._problems = dict(sorted((raised | replies.failures).items(), key=lambda item: str(item[0]).zfill(9)))
        self.is_one_step = is_one_moment(self._replies.values())
        self._differing = [each for each in self._agreements if each.differs]
        problems = self._problem_cells()
        cells = problems + [row for each in self._differing[:_MOST_ENTRIES] for row in self._cells(each)]
        headline = " ".join(filter(None, [self._on_values(), self._on_gaps(), self._on_moment()]))
        super().__init__(
            self._frame(), self._problems, headline, ("entry", "ranks", "seen"), cells, [True] * len(problems)
        )

    def _name(self, agreement: Agreement) -> str:
        return agreement.name or self._expression

    def _frame(self) -> pd.DataFrame:
        rows = [row for agreement in self._agreements for row in self._rows_of(agreement)]
        rows += [
            {"name": self._expression, "rank": rank, "note": failure.text}
            for rank, failure in self._problems.items()
            if isinstance(rank, int)
        ]
        table = pd.DataFrame(rows, columns=_COLUMNS)
        steps = {rank: reply.get("count") for rank, reply in self._replies.items() if reply.get("unit") == "step"}
        table = table.assign(step=table["rank"].map(steps), note=table["note"].astype(object).fillna(""))
        agrees = "boolean" if table["agrees"].isna().any() else "bool"
        return table.astype({"rank": int, "agrees": agrees, "distance": float, "norm": float, "step": "Int64"})

    def _rows_of(self, agreement: Agreement) -> list[dict[str, object]]:
        rows: dict[int, dict[str, object]] = {
            rank: {"form": entry["form"], "note": entry.get("unread")} for rank, entry in agreement.unread.items()
        }
        for side in agreement.sides:
            row: dict[str, object] = {"agrees": side is agreement.majority, "note": _LACKS}
            if entry := side.entry:
                row |= {"form": entry["form"], "digest": entry["digest"], "value": entry.get("shown")}
                row |= {"norm": float(entry.get("norm", "nan")), "distance": agreement.distance(side)}
                is_other_form = agreement.sides[0].entry and agreement.sides[0].entry["form"] != entry["form"]
                row["note"] = "its shape or type differs" if is_other_form else ""
            rows |= dict.fromkeys(side.ranks, row)
        return [{"name": self._name(agreement), "rank": rank, **rows[rank]} for rank in sorted(rows)]

    def _problem_cells(self) -> list[_Cells]:
        by_reason: dict[str, tuple[list[str], set[int]]] = {}
        for rank, failure in self._problems.items():
            if isinstance(rank, int):
                by_reason.setdefault(f"error: {failure.text}", ([self._expression], set()))[1].add(rank)
        for agreement in self._agreements:
            for rank, entry in agreement.unread.items():
                names, ranks = by_reason.setdefault(f"not read: {entry.get('unread')}", ([], set()))
                names += [] if self._name(agreement) in names[-1:] else [self._name(agreement)]
                ranks.add(rank)
        return [
            (names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1), format_ranks(ranks, most=6), reason)
            for reason, (names, ranks) in list(by_reason.items())[:_MOST_ENTRIES]
        ]

    def _cells(self, agreement: Agreement) -> list[_Cells]:
        name = self._name(agreement) + " (a buffer)" * agreement.is_buffer
        cells = [
            (name if number == 0 else "", format_ranks(side.ranks, most=6), _describe(agreement, side))
            for number, side in enumerate(agreement.sides[:_MOST_SIDES])
        ]
        rest = agreement.sides[_MOST_SIDES:]
        others = format_ranks((rank for side in rest for rank in side.ranks), most=6)
        return cells + [("", others, f"{len(rest):,} more values")] * bool(rest)

    def _on_values(self) -> str:
        compared = [each for each in self._agreements if each.sides and not each.is_alone]
        count, differing = (len({each.name for each in some}) for some in (compared, self._differing))
        if not compared:
            is_read = any(each.sides for each in self._agreements)
            return "Nothing is compared: no two ranks that were read should hold the same." if is_read else ""
        if not differing:
            ranks = {rank for each in compared for rank in each.sides[0].ranks}
            is_split = any(len(each.sides[0].ranks) + len(each.unread) < len(ranks) for each in compared)
            where = "among the ranks that should hold the same" if is_split else f"on {name_ranks(ranks)}"
            return (
                f"{self._name(compared[0])} is equal {where}."
                if count == 1
                else f"All {count:,} entries are equal {where}."
            )
        first = self._differing[0]
        which = f"{differing:,} of {count:,} entries {verb(range(differing), 'differs', 'differ')}, first " * (
            count > 1
        )
        return f"{which}{self._name(first)}{':' if count > 1 else ' differs:'} {_sides_in_words(first)}."

    def _on_gaps(self) -> str:
        unread = len({each.name for each in self._agreements if each.unread})
        alone = {each.name for each in self._agreements if each.is_alone and not each.unread}
        is_partly_alone = len(alone) < len({each.name for each in self._agreements}) and len(self._replies) > 1
        failed = [rank for rank in self._problems if isinstance(rank, int)]
        sentences = [
            f"{name_ranks(failed).capitalize()} gave no value." * bool(failed),
            f"{unread:,} {verb(range(unread), 'entry was', 'entries were')} not read." * bool(unread),
            f"{len(alone):,} more are shards that no other rank holds." * bool(alone and is_partly_alone),
        ]
        return " ".join(filter(None, sentences))

    def _on_moment(self) -> str:
        read = {rank: reply for rank, reply in self._replies.items() if "entries" in reply}
        if not read:
            return ""
        first = next(iter(read.values()))
        if not self.is_one_step:
            return f"The ranks could not be brought to one step ({_why_not(read)}), so a difference may be only timing."
        if paused := max(reply.get("paused", 0.0) for reply in read.values()):
            return (
                f"Read in {first.get('unit')} {first.get('count', 0):,}, which paused the job for {duration(paused)}."
            )
        place = f" in {first['unit']} {first.get('count', 0):,}" if first.get("unit") else ""
        return f"Read where the ranks stood{place}, with no pause."

    def _remarks(self) -> list[str]:
        hidden = len(self._differing) - _MOST_ENTRIES
        remarks = [f"{hidden:,} more differ. They are in .df and --json."] * (hidden > 0)
        if any(each.is_buffer for each in self._differing):
            remarks.append("Buffers, such as running statistics, follow each rank's own batches.")
        return remarks


def _sides_in_words(agreement: Agreement) -> str:
    if len(agreement.sides) > 2:
        ranks = name_ranks(rank for side in agreement.sides for rank in side.ranks)
        return f"{ranks} have {len(agreement.sides):,} different values"
    one, other = agreement.sides
    if one.entry and other.entry:
        return f"one value on {name_ranks(one.ranks)}, another on {name_ranks(other.ranks)}"
    return f"it exists only on {name_ranks((one if one.entry else other).ranks)}"


def _describe(agreement: Agreement, side: Side) -> str:
    if not (entry := side.entry):
        return _LACKS
    has_one_form = len({each.entry["form"] for each in agreement.sides if each.entry}) == 1
    norm, distance = float(entry.get("norm", "nan")), agreement.distance(side)
    parts = [] if has_one_form else [entry["form"]]
    if "shown" in entry:
        return ", ".join([*parts, entry["shown"]])
    parts.append(f"norm {norm:.6g}" if math.isfinite(norm) else "holds NaN" if math.isnan(norm) else "holds infinities")
    if side is not agreement.sides[0] and math.isfinite(distance):
        share = f" ({distance / norm:.2g} of its norm)" if norm else ""
        parts.append(f"about {distance:.2g} away{share}" if distance else "differs by less than rounding")
    return ", ".join(parts)


def _why_not(read: dict[int, CompareReply]) -> str:
    if any(reply.get("unit") is None for reply in read.values()):
        return "not all of them make steps"
    counts = [reply.get("count", 0) for reply in read.values()]
    if min(counts) < max(counts):
        return f"they are at {min(counts):,} to {max(counts):,}"
    if any(reply.get("has_moved") for reply in read.values()):
        return "they moved while they were read"
    return f"at step {counts[0]:,}, they have issued different numbers of collectives"
