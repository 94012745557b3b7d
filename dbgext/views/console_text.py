"""The words of a console on several ranks."""

import re
from collections.abc import Mapping

from dbgext.protocol.messages.code import ConsoleView
from dbgext.protocol.messages.looks import Place
from dbgext.protocol.messages.walking import Whereabouts
from dbgext.protocol.places import short_place
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.text import one_line

HELP = """\
focus [RANKS | all]    send commands only to these ranks, or show where each is
diverge                run in step until the ranks take different lines; given again, that branch is harmless
break --group LINE     a breakpoint that stops all ranks when one hits it
"""
_DEFAULT_GROUP = "default_pg"
_MOST_SIDES = 8
_MOST_VALUES = 4


def alike(texts: Mapping[int, str], views: Mapping[int, ConsoleView] | None = None) -> dict[str, list[int]]:
    """Ranks by their text. Texts that differ only in that each names its rank's own GPU are one."""
    exact: dict[str, list[int]] = {}
    for rank, text in sorted(texts.items()):
        exact.setdefault(text, []).append(rank)
    by_pattern: dict[str, list[str]] = {}
    for text, ranks in exact.items():
        first, *others = {(views or {}).get(rank, {}).get("local_rank") for rank in ranks}
        by_pattern.setdefault(text if others else re.sub(rf"\bcuda:{first}\b", "cuda:*", text), []).append(text)
    return {
        pattern if len(same) > 1 else same[0]: sorted(rank for text in same for rank in exact[text])
        for pattern, same in by_pattern.items()
    }


def labelled(texts: Mapping[int, str], views: Mapping[int, ConsoleView] | None = None) -> str:
    """Each text once, after its ranks."""
    blocks = [(f"[{format_ranks(ranks)}] ", text) for text, ranks in alike(texts, views).items()]
    width = min(max((len(label) for label, _ in blocks), default=0), 16)
    indent = "\n" + " " * width
    return "".join(label.ljust(width) + text.removesuffix("\n").replace("\n", indent) + "\n" for label, text in blocks)


def place_in(view: ConsoleView) -> str:
    source = view.get("source")
    return one_line(short_place(source["file"], source["current"])) if source else "an unknown line"


def waiting(view: ConsoleView, for_ranks: list[int]) -> str:
    """`for_ranks` are known to hold it up."""
    awaits = view.get("awaits", {})
    if "op" not in awaits:
        return one_line(f"waiting at {place_in(view)}, in {awaits.get('call') or 'a native call'}")
    what = awaits["op"] + (f" #{awaits['number']}" if "number" in awaits else "")
    if (peer := awaits.get("peer")) is not None:
        what += f" {'to' if awaits['op'] == 'send' else 'from'} rank {peer}"
    elif "group" in awaits and awaits.get("description") != _DEFAULT_GROUP:
        description = awaits.get("description")
        what += f" in group {awaits['group'] if description in (None, '', 'undefined') else description}"
    if for_ranks and peer is None:
        what += f", which {name_ranks(for_ranks)} {'has' if len(for_ranks) == 1 else 'have'} not joined"
    return one_line(f"waiting at {place_in(view)} for {what}")


def divergence(branch: Place, sides: list[list[int]], reports: Mapping[int, Whereabouts]) -> str:
    """The smallest side comes first, and so do the variables that differ."""
    file, _, line = branch
    found = {rank: reports[rank].get("variables", {}) for side in sides for rank in side}
    names = list(dict.fromkeys(name for variables in found.values() for name in variables))
    names.sort(key=lambda name: len({variables.get(name) for variables in found.values()}) == 1)
    lines = [f"The ranks diverge at {short_place(file, line)}: {reports[sides[0][0]].get('code', '')}"]
    for side in sorted(sides, key=len)[:_MOST_SIDES]:
        to_file, _, to_line = reports[side[0]]["stack"][-1]
        where = f"line {to_line}" if to_file == file else short_place(to_file, to_line)
        lines.append(f"  {name_ranks(side)} {'goes' if len(side) == 1 else 'go'} to {where}")
        lines += [f"      {name} = {_values_on(side, name, found)}" for name in names]
    lines += [f"  and {len(sides) - _MOST_SIDES:,} further sides"] * (len(sides) > _MOST_SIDES)
    return "\n".join([*lines, "If that is harmless, give `diverge` again.", ""])


def _values_on(side: list[int], name: str, found: Mapping[int, Mapping[str, str]]) -> str:
    values = alike({rank: one_line(found[rank].get(name, "(not set)"), 300) for rank in side})
    if len(values) == 1:
        return next(iter(values))
    shown = [f"{value} [{format_ranks(ranks, most=4)}]" for value, ranks in list(values.items())[:_MOST_VALUES]]
    return ", ".join(shown + [f"and {len(values) - _MOST_VALUES:,} more"] * (len(values) > _MOST_VALUES))
