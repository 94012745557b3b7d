"""A look at a large job: a digest from every rank, then detail from a few ranks of each kind."""

import os
from collections.abc import Iterable

import numpy as np

from dbgext.arrays import Ints
from dbgext.arrays.packed import pack
from dbgext.protocol import digests
from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.handlers import DETAIL, DIGEST, LATENESS
from dbgext.protocol.messages.looks import LookParams, LookReply
from dbgext.protocol.messages.peers import DigestParams, Kinds, Reference
from dbgext.protocol.ranksets import unpack_members
from dbgext.protocol.replies import Answer, Body, Replies
from dbgext.sources.base import Ask
from dbgext.sources.census import Census, ranks_that_state

NO_DETAIL = Failure(Code.NO_DETAIL, "no rank of its kind gave detail. Try again")
_PAST_THE_LIMIT = Failure(Code.NO_DETAIL, "its stacks are of a kind past the limit")
_NO_SPOKESMAN = Failure(Code.NO_DETAIL, "no rank of its kind gave its stacks. Try again")
_MOST_STACKS = 20_000
_TRIES = 3  # The first of a kind may have gone since its digest.
_MOST_MOVING = 128
_MOST_COMPARED = 512
_MOST_EXCHANGING = 256
_SAMPLED = 32
_SMALL_GROUP = 16
_REFERENCES = 64
_NOBODY, _MOVED = -1, -2


def stacks(ask: Ask, options: LookParams) -> Replies[LookReply]:
    params: DigestParams = {
        "of": "stacks",
        "survey": os.urandom(8).hex(),
        "by_shape": False,
        "closely": False,
        **options,
    }
    replies: Replies[LookReply] = ask(DIGEST(params), None).with_answers([])
    kinds = sorted((ranks_that_state(replies, fact) for fact in replies.facts), key=len)
    replies.failures |= {rank: _PAST_THE_LIMIT for k in kinds[_MOST_STACKS:] for rank in k.tolist()}
    kinds = kinds[:_MOST_STACKS]
    like: dict[int, Ints] = {}
    for _ in range(_TRIES):
        details = ask(DETAIL(params), [int(ranks[0]) for ranks in kinds])
        replies.add(details)
        like |= {int(ranks[0]): ranks[1:] for ranks in kinds if ranks[0] not in details.failures}
        kinds = [ranks[1:] for ranks in kinds if ranks[0] in details.failures and len(ranks) > 1]
    replies.failures |= {rank: _NO_SPOKESMAN for k in kinds for rank in k.tolist()}
    replies.likeness = {"like": [(rank, pack(others)) for rank, others in like.items() if len(others)]}
    return replies


def look(ask: Ask, options: LookParams) -> Replies[LookReply]:
    """With the option `names`, each group is stated by its name, and the cost follows their number."""
    by_shape = not options.get("names")
    params: DigestParams = {"of": "look", "survey": "", "by_shape": by_shape, "closely": False, **options}
    replies: Replies[LookReply] = ask(DIGEST(params), None).with_answers([])
    _look_closer(ask, params, replies)
    census = Census(replies)
    details = _details(ask, params, census)
    if by_shape and _count_groups_differently(details.answers):
        return look(ask, {**options, "names": True})
    replies.add(details)
    replies.span = details.span  # The digests are older, but count only where a later look has borne them out.
    replies.likeness = _match(census, replies)
    return replies


def _look_closer(ask: Ask, params: DigestParams, replies: Replies[LookReply]) -> None:
    """Where some ranks stand still, the many that communicate may do so only in side groups."""
    moving = ranks_that_state(replies, digests.MOVING)
    if len(moving) <= _MOST_MOVING or replies.interrupted:
        return
    query = DIGEST({**params, "closely": True})
    sample = moving[:: max(len(moving) // _SAMPLED, 1)].tolist()
    if _has_kinds(replies) or _has_kinds(ask(query, sample)):
        closer = ask(query, moving.tolist())
        del replies.facts[digests.MOVING]
        replies.add(closer.with_answers([]))


def _has_kinds(replies: Replies[Body]) -> bool:
    return any(fact.startswith("kind ") for fact in replies.facts)


def _details(ask: Ask, params: DigestParams, census: Census) -> Replies[LookReply]:
    """From every kind, however many there are."""
    moving = census.moving.tolist()
    chosen = census.speakers()
    if len(moving) <= _MOST_MOVING:
        chosen += moving
    elif len(moving) > len(census.still) or not len(census.training):  # Where most stand still, nobody is just late.
        chosen += _late_and_usual(ask, params, moving)
    details = ask(DETAIL(params), list(dict.fromkeys(chosen)))
    _replace_the_gone(ask, params, census, details)
    if partners := _unasked_partners(census, details):
        details.add(ask(DETAIL(params), partners))
    return details


def _replace_the_gone(ask: Ask, params: DigestParams, census: Census, details: Replies[LookReply]) -> None:
    """Asks another rank of each kind that has given no detail."""
    for _ in range(_TRIES - 1):
        heard = {int(census.kind_of[answer.rank]) for answer in details.answers}
        if details.interrupted or heard.issuperset(range(census.count)):
            break
        unheard = census.still[~np.isin(census.kind_of[census.still], list(heard))]
        # The highest, since a host that has gone takes its neighbours with it.
        untried = np.setdiff1d(unheard, [rank for rank in details.failures if isinstance(rank, int)])[::-1]
        details.add(ask(DETAIL(params), untried[np.unique(census.kind_of[untried], return_index=True)[1]].tolist()))


def _unasked_partners(census: Census, details: Replies[LookReply]) -> list[int]:
    """In the all_to_all calls that speakers stand in, those of the rarest kinds first."""
    asked = {answer.rank for answer in details.answers} | details.failures.keys()
    by_rarity = sorted(details.answers, key=lambda answer: census.sizes[census.kind_of[answer.rank]])
    partners = dict.fromkeys(rank for answer in by_rarity for rank in _exchanges_with(answer) if rank not in asked)
    return [rank for rank in partners if census.fact_of(rank)][:_MOST_EXCHANGING]


def _exchanges_with(answer: Answer[LookReply]) -> tuple[int, ...]:
    """The members of the all_to_all that a rank stands in, if it has splits. No digest can show whether those fit."""
    if not (communication := answer.body.get("communication")):
        return ()
    with_splits = {splits["group"] for splits in communication.get("splits", [])}
    for recorded in communication["recorders"] if with_splits else []:
        head = recorded["calls"][recorded["call"][recorded["done"].index(False)]] if not all(recorded["done"]) else None
        if head and head["group"] in with_splits and digests.is_exchange(head):
            groups = communication.get("groups", [])
            return unpack_members(next((group["members"] for group in groups if group["name"] == head["group"]), ""))
    return ()


def _count_groups_differently(answers: list[Answer[LookReply]]) -> bool:
    """Then one set of members may have a group of another name on each of them."""
    communications = filter(None, (answer.body.get("communication") for answer in answers))
    numbered = (
        [(made["name"], made["members"]) for made in each.get("creations", []) if made["name"].isdecimal()]
        for each in communications
    )
    return len({made[-1] if made else None for made in numbered}) > 1


def _match(census: Census, replies: Replies[LookReply]) -> Kinds:
    """For whom each answer speaks. A kind that has changed since its digests moves."""
    now = {answer.rank: answer.body["own_facts"][0] for answer in replies.answers if "own_facts" in answer.body}
    then = {rank: fact for rank in now if (fact := census.fact_of(rank))}
    moved = {fact for rank, fact in then.items() if now[rank].partition("/")[0] != fact.partition("/")[0]}
    speaker_of = np.full(census.count, _NOBODY)
    # The last counts: one that is still in its place, and the lowest.
    for rank in sorted(then, key=lambda rank: (now[rank] == then[rank], -rank)):
        speaker_of[census.kind_of[rank]] = _MOVED if then[rank] in moved else rank
    is_open = np.ones(census.size, bool)
    is_open[[rank for rank in (*now, *replies.failures) if isinstance(rank, int) and rank < census.size]] = False
    others = census.still[is_open[census.still]]
    speakers = speaker_of[census.kind_of[others]]
    replies.failures |= dict.fromkeys(others[speakers == _NOBODY].tolist(), NO_DETAIL)
    moving = np.union1d(census.moving[is_open[census.moving]], others[speakers == _MOVED])
    others, speakers = others[speakers >= 0], speakers[speakers >= 0]
    order = np.argsort(speakers, kind="stable")
    starts = np.flatnonzero(np.diff(speakers[order], prepend=_NOBODY))
    alike = zip(speakers[order[starts]].tolist(), np.split(others[order], starts[1:]), strict=False)
    return {
        "like": [(speaker, pack(ranks)) for speaker, ranks in alike],
        "groups": census.seats,
        "same_calls": census.same_calls(others, speakers),
        "moving": pack(moving),
        "training": pack(census.training[is_open[census.training]]),
    }


def _late_and_usual(ask: Ask, params: DigestParams, moving: list[int]) -> list[int]:
    """Of a job that moves: the ranks that came latest to some recent collectives, a few others, and their partners."""
    usual = moving[:: len(moving) // 4][:4]
    references = [reference for answer in ask(DETAIL(params), usual[:1]).answers for reference in _references(answer)]
    if not references:
        return usual
    latest = digests.latest(ask(LATENESS({"references": references[-_REFERENCES:]}), moving).lags)
    some = list(dict.fromkeys([*(rank for _, _, rank in latest), *usual]))
    # A rank may be late only because its partner in a small group is.
    partners = _partners(ask(DETAIL({**params, "last": 0}), some).answers)
    return list(dict.fromkeys([*some, *partners]))[:_MOST_COMPARED]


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
