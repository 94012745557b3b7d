"""A look at a large job: a digest from every rank, then detail from a few ranks of each kind."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from dbgext.protocol import digests
from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.handlers import DETAIL, DIGEST, LATENESS
from dbgext.protocol.messages.looks import LookParams, LookReply
from dbgext.protocol.messages.peers import DigestParams, Reference
from dbgext.protocol.ranksets import pack_members, unpack_members
from dbgext.protocol.replies import Answer, Replies
from dbgext.sources.base import Ask

MOST_DETAILED = 512
NO_DETAIL = Failure(
    Code.NO_DETAIL, f"the job has over {MOST_DETAILED} kinds of ranks, and it is of a later one. Name it with --ranks"
)
_PAST_THE_LIMIT = Failure(Code.NO_DETAIL, "its stacks are of a kind past the limit")
_NO_SPOKESMAN = Failure(Code.NO_DETAIL, "no rank of its kind gave its stacks. Try again")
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


def stacks(ask: Ask, options: LookParams) -> Replies[LookReply]:
    params: DigestParams = {"of": "stacks", "survey": os.urandom(8).hex(), **options}
    replies: Replies[LookReply] = ask(DIGEST(params), None).with_answers([])
    kinds = sorted((sorted(set(ranks)) for ranks in replies.facts.values()), key=len)
    replies.failures |= {rank: _PAST_THE_LIMIT for k in kinds[_MOST_STACKS:] for rank in k}
    kinds = kinds[:_MOST_STACKS]
    like: dict[int, list[int]] = {}
    for _ in range(3):  # The first of a kind may have gone since.
        details = ask(DETAIL(params), [ranks[0] for ranks in kinds])
        replies.add(details)
        like |= {ranks[0]: ranks[1:] for ranks in kinds if ranks[0] not in details.failures}
        kinds = [ranks[1:] for ranks in kinds if ranks[0] in details.failures and ranks[1:]]
    replies.failures |= {rank: _NO_SPOKESMAN for k in kinds for rank in k}
    replies.likeness = {"like": [(rank, pack_members(others)) for rank, others in like.items() if others]}
    return replies


def look(ask: Ask, options: LookParams) -> Replies[LookReply]:
    params: DigestParams = {"of": "look", "survey": "", **options}
    replies: Replies[LookReply] = ask(DIGEST(params), None).with_answers([])
    facts = replies.facts
    kind_of = {rank: fact for fact, ranks in facts.items() if fact.startswith("kind ") for rank in ranks}
    groups = [_Seat(ranks, *fact.split(" ", 4)[1:]) for fact, ranks in facts.items() if fact.startswith("group ")]
    kinds = _kinds(kind_of, groups)
    moving = sorted(facts.get(digests.MOVING, []))

    idle = {rank: int(fact[5:]) for fact, ranks in facts.items() if fact.startswith("idle ") for rank in ranks}
    chosen = _spokesmen(kinds, idle)
    chosen += moving if len(moving) <= _MOST_MOVING else _late_and_usual(ask, params, moving)
    details = ask(DETAIL(params), chosen)
    replies.add(details)
    replies.span = details.span  # The digests are older, but count only where a later look has borne them out.

    like, changed = _match(kinds, kind_of, details)
    accounted = {answer.rank for answer in details.answers}.union(replies.failures)
    replies.failures |= dict.fromkeys(kind_of.keys() - accounted.union(changed, *like.values()), NO_DETAIL)
    replies.likeness = {
        "like": [(rank, pack_members(sorted(others))) for rank, others in like.items()],
        "groups": [(int(g.slot), g.name, g.members, pack_members(sorted(g.ranks))) for g in groups],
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


def _match(
    kinds: list[list[int]], kind_of: dict[int, str], details: Replies[LookReply]
) -> tuple[dict[int, list[int]], set[int]]:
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


def _late_and_usual(ask: Ask, params: DigestParams, moving: list[int]) -> list[int]:
    """Of a job that moves: the ranks that came latest to some recent collectives, a few others, and their partners."""
    usual = moving[:: len(moving) // 4][:4]
    references = [reference for answer in ask(DETAIL(params), usual[:1]).answers for reference in _references(answer)]
    if not references:
        return usual
    latest = digests.latest(ask(LATENESS({"references": references[-_REFERENCES:]}), None).lags)
    some = list(dict.fromkeys([*(rank for _, _, rank in latest), *usual]))
    # A rank may be late only because its partner in a small group is.
    partners = _partners(ask(DETAIL({**params, "last": 0}), some).answers)
    return list(dict.fromkeys([*some, *partners]))[:MOST_DETAILED]


def _references(answer: Answer[LookReply]) -> list[Reference]:
    """The collectives that this rank has completed, with the times at which it came to them, on our clock."""
    communication = answer.body.get("communication")
    return [
        (recorded["calls"][call]["pg_id"], seq, created / 1e9 - answer.clock_offset)
        for recorded in (communication["recorders"] if communication else [])
        for call, seq, created, done in zip(
            recorded["call"], recorded["seq"], recorded["created_ns"], recorded["done"], strict=True
        )
        if done and not recorded["calls"][call]["is_p2p"]
    ]


def _partners(answers: list[Answer[LookReply]]) -> Iterable[int]:
    communications = filter(None, (answer.body.get("communication") for answer in answers))
    packed = {group["members"] for communication in communications for group in communication.get("groups", [])}
    return sorted(rank for members in map(unpack_members, packed) if len(members) <= _SMALL_GROUP for rank in members)
