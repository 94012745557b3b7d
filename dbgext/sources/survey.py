"""A look at a large job: a digest from every rank, then detail from a few ranks of each kind."""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from dbgext.protocol import digests
from dbgext.protocol.ranksets import pack_members, unpack_members
from dbgext.protocol.replies import Answer, Json, Replies

Ask = Callable[[str, Json, list[int] | None], Replies]

MOST_DETAILED = 512
NO_DETAIL = f"the job has over {MOST_DETAILED} kinds of ranks, and it is of a later one. Name it with --ranks"
_MOST_STACKS = 20_000
_RARE = 8  # A kind with no more ranks gives detail from all of them.
_MOST_MOVING = 128
_SMALL_GROUP = 16
_REFERENCES = 64


class _Seat(NamedTuple):
    """Ranks that have this group in the same slot, and made the same calls in it."""

    ranks: list[int]
    slot: str
    calls: str
    members: str
    name: str


def stacks(ask: Ask, params: Json) -> Replies:
    params = params | {"of": "stacks", "survey": os.urandom(8).hex()}
    replies = ask("digest", params, None)
    kinds = sorted((sorted(set(ranks)) for ranks in replies.facts.values()), key=len)
    replies.failures |= {rank: "its stacks are of a kind past the limit" for k in kinds[_MOST_STACKS:] for rank in k}
    kinds = kinds[:_MOST_STACKS]
    like: dict[int, list[int]] = {}
    for _ in range(3):  # The first of a kind may have gone since.
        details = ask("detail", params, [ranks[0] for ranks in kinds])
        replies.add(details)
        like |= {ranks[0]: ranks[1:] for ranks in kinds if ranks[0] not in details.failures}
        kinds = [ranks[1:] for ranks in kinds if ranks[0] in details.failures and ranks[1:]]
    replies.failures |= {rank: "no rank of its kind gave its stacks. Try again" for k in kinds for rank in k}
    replies.likeness = {"like": [[rank, pack_members(others)] for rank, others in like.items() if others]}
    return replies


def look(ask: Ask, params: Json) -> Replies:
    params = params | {"of": "look"}
    replies = ask("digest", params, None)
    facts = replies.facts
    kind_of = {rank: fact for fact, ranks in facts.items() if fact.startswith("kind ") for rank in ranks}
    groups = [_Seat(ranks, *fact.split(" ", 4)[1:]) for fact, ranks in facts.items() if fact.startswith("group ")]
    kinds = _kinds(kind_of, groups)
    moving = sorted(facts.get(digests.MOVING, []))

    idle = {rank: int(fact[5:]) for fact, ranks in facts.items() if fact.startswith("idle ") for rank in ranks}
    chosen = _spokesmen(kinds, idle)
    chosen += moving if len(moving) <= _MOST_MOVING else _late_and_usual(ask, params, moving)
    details = ask("detail", params, chosen)
    replies.add(details)
    replies.span = details.span  # The digests are older, but count only where a later look has borne them out.

    like, changed = _match(kinds, kind_of, details)
    accounted = {answer.rank for answer in details.answers}.union(replies.failures)
    replies.failures |= dict.fromkeys(kind_of.keys() - accounted.union(changed, *like.values()), NO_DETAIL)
    replies.likeness = {
        "like": [[rank, pack_members(sorted(others))] for rank, others in like.items()],
        "groups": [[int(g.slot), g.name, g.members, pack_members(sorted(g.ranks))] for g in groups],
        "moving": pack_members(sorted({*moving, *changed} - accounted)),
    }
    return replies


def _kinds(kind_of: dict[int, str], groups: list[_Seat]) -> list[list[int]]:
    """Alike ranks, the rarest first. Within a group whose members' calls differ, each side is a kind of its own."""
    calls_seen: dict[tuple[str, str], set[str]] = {}
    for _, _, calls, members, name in groups:
        calls_seen.setdefault((name, members), set()).add(calls)
    sides: dict[int, list[int]] = {}
    for number, (ranks, _, _, members, name) in enumerate(groups):
        if len(calls_seen[name, members]) > 1:
            for rank in ranks:
                sides.setdefault(rank, []).append(number)
    found: dict[str, dict[tuple[int, ...], list[int]]] = {}
    for rank in sorted(kind_of):
        found.setdefault(kind_of[rank], {}).setdefault(tuple(sides.get(rank, ())), []).append(rank)
    families = sorted((sorted(each.values(), key=len) for each in found.values()), key=lambda f: sum(map(len, f)))
    # Each family's largest kind first: past the limit, it stands in for the rest of the family.
    return [family[-1] for family in families] + [kind for family in families for kind in family[:-1]]


def _spokesmen(kinds: list[list[int]], idle: dict[int, int]) -> list[int]:
    """One of each kind first, then more: the ranks that have waited least and longest bound the times of the rest."""
    firsts = [min(ranks, key=idle.__getitem__) for ranks in kinds[:MOST_DETAILED]]
    more = (
        rank
        for ranks in sorted(kinds[:MOST_DETAILED], key=len)
        for rank in (ranks if len(ranks) <= _RARE else [max(reversed(ranks), key=idle.__getitem__)])
    )
    return list(dict.fromkeys([*firsts, *more]))[:MOST_DETAILED]


def _match(kinds: list[list[int]], kind_of: dict[int, str], details: Replies) -> tuple[dict[int, list[int]], set[int]]:
    """For whom each answer speaks, and the ranks of kinds that have moved on since their digests."""
    now = {answer.rank: answer.body["own_facts"][0] for answer in details.answers if "own_facts" in answer.body}
    like: dict[int, list[int]] = {}
    changed: set[int] = set()
    of_family: dict[str, int] = {}
    moved_families = set()
    for ranks in kinds:
        kind = kind_of[ranks[0]]
        asked = [rank for rank in ranks if rank in now]
        others = [rank for rank in ranks if rank not in now and rank not in details.failures]
        if any(now[rank].partition("/")[0] != kind.partition("/")[0] for rank in asked):
            moved_families.add(kind)
        if kind in moved_families:
            changed.update(others)
        elif asked or kind in of_family:
            speaker = min(asked, key=lambda rank: now[rank] != kind) if asked else of_family[kind]
            of_family.setdefault(kind, speaker)
            like.setdefault(speaker, []).extend(others)
    return {rank: others for rank, others in like.items() if others}, changed


def _late_and_usual(ask: Ask, params: Json, moving: list[int]) -> list[int]:
    """Of a job that moves: the ranks that came latest to some recent collectives, a few others, and their partners."""
    usual = moving[:: len(moving) // 4][:4]
    first = next((a for a in ask("detail", params, usual[:1]).answers if a.body.get("communication")), None)
    if first is None:
        return usual
    references = [
        [recorded["calls"][call]["pg_id"], seq, created / 1e9 - first.clock_offset]
        for recorded in first.body["communication"]["recorders"]
        for call, seq, created, done in zip(*map(recorded.get, ("call", "seq", "created_ns", "done")), strict=True)
        if done and not recorded["calls"][call]["is_p2p"]
    ]
    latest = digests.latest(ask("lateness", {"references": references[-_REFERENCES:]}, None).lags)
    some = list(dict.fromkeys([*(rank for _, _, rank in latest), *usual]))
    # A rank may be late only because its partner in a small group is.
    partners = _partners(ask("detail", params | {"last": 0}, some).answers)
    return list(dict.fromkeys([*some, *partners]))[:MOST_DETAILED]


def _partners(answers: list[Answer]) -> Iterable[int]:
    packed = {g["members"] for answer in answers for g in (answer.body.get("communication") or {}).get("groups", [])}
    return sorted(rank for members in map(unpack_members, packed) if len(members) <= _SMALL_GROUP for rank in members)
