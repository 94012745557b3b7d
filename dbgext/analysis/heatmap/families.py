"""Sibling groups, like all tensor-parallel ones, share their columns. They have one role and no member in common."""

from collections import Counter
from dataclasses import dataclass, field

from dbgext.protocol.errors import DbgextError
from dbgext.tables.look import Look

_MOST_NAMED = 4


@dataclass(eq=False)
class Family:
    title: str = ""
    groups: list[str] = field(default_factory=list)
    members: set[int] = field(default_factory=set)


def is_description(look: Look, wanted: str) -> bool:
    """Unlike a name, it takes in whole families."""
    return any(
        wanted in (group.desc, look.group_name(key)) and wanted != group.name for key, group in look.group.items()
    )


def select_groups(look: Look, wanted: str | None) -> set[str]:
    names = {key: {key, group.name, group.desc, look.group_name(key)} for key, group in look.group.items()}
    if wanted is None or (found := {key for key, own in names.items() if wanted in own}):
        return set(names) if wanted is None else found
    known = ", ".join(list(dict.fromkeys(look.group_name(key) for key in names))[:12]) or "none yet"
    raise DbgextError(f"There is no group {wanted!r}. The job's groups: {known}.")


def find_families(look: Look, groups: set[str]) -> list[Family]:
    """Groups without a description are told apart by their order: a program makes siblings one after the other."""
    by_role: dict[tuple[str, int, str], list[Family]] = {}
    for group in sorted((look.group[key] for key in groups), key=lambda group: (len(group.name), group.name)):
        # In dumps, the members of a group may be known only in part.
        size = 0 if look.group_name(group.group) == group.desc else len(look.members_of(group.group))
        alike = by_role.setdefault((group.desc, size, group.backend), [])
        family = next((each for each in reversed(alike) if each.members.isdisjoint(group.members)), None)
        if family is None:
            alike.append(family := Family())
        family.groups.append(group.group)
        family.members.update(group.members)
    used = set(look.entries["group"].unique())
    families = [family for alike in by_role.values() for family in alike if not used.isdisjoint(family.groups)]
    _give_titles(look, families)
    return families


def _give_titles(look: Look, families: list[Family]) -> None:
    for family in families:
        names = list(dict.fromkeys(look.group_name(key) for key in family.groups))
        family.title = ", ".join(names) if len(names) <= _MOST_NAMED else f"{names[0]}, {names[1]}, …, {names[-1]}"
    uses = Counter(family.title for family in families)
    for family in (each for each in families if uses[each.title] > 1):
        first = family.groups[0]
        others = ", …" * (len(family.groups) > 1 and look.siblings(first) == 1)
        family.title = f"{look.group_label(first)}{others} on {look.group[first].backend}"
