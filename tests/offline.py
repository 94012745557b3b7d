"""A simulated job without sockets. Its replies are JSON, merged as relays would, and read by the product's own code."""

import json
from typing import NamedTuple

from dbgext.protocol import relaying
from dbgext.protocol.collector import without_collector
from dbgext.protocol.failures import Code, Failure, RankError
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.messages.peers import DigestReply, RelayReply
from dbgext.protocol.replies import Answer, Replies
from dbgext.sources import survey
from dbgext.sources.checking import checked
from tests import large_jobs

_SILENCE = Failure(Code.SILENT, "no answer in 10 s")


class Texts(NamedTuple):
    of_relays: list[str]
    of_ranks: list[tuple[int, str]]
    failures: dict


def replies_of(job, query, ranks):
    ranks, texts = range(job.size) if ranks is None else ranks, Texts([], [], {})
    for first in range(0, len(ranks), relaying.MOST_BEHIND_A_RELAY):
        merged = Replies()
        for rank in ranks[first : first + relaying.MOST_BEHIND_A_RELAY]:
            try:
                if rank in job.silent:
                    texts.failures[rank] = _SILENCE
                elif query.reply is DigestReply:
                    merged.add_digest(Answer(rank, "", None, large_jobs.answer(job, rank, query.name, query.params)))
                else:
                    texts.of_ranks.append((rank, json.dumps(large_jobs.answer(job, rank, query.name, query.params))))
            except RankError as error:
                texts.failures[rank] = Failure(error.code, str(error))
        texts.of_relays.extend([json.dumps(relaying.pack(merged))] if merged.digested else [])
    return texts


class OfflineSource:
    """`texts_of(query, ranks)` stands for the network."""

    is_live, name = True, "large"

    def __init__(self, size, texts_of):
        self._size, self._texts_of = size, texts_of
        self._hosts = [host for first in range(0, size, 8) for host in [f"node{first // 8}"] * 8][:size]
        self._pids = list(range(1000, 1000 + size))

    @without_collector
    def ask(self, query, ranks, timeout, progress=None):
        is_surveyed = query.name in ("stacks", "collectives", "look")
        if not is_surveyed or len(range(self._size) if ranks is None else ranks) <= relaying.most_direct():
            replies = self._ask(query, ranks)
        else:
            options = {"last": 256, "names": query.name == "collectives", **query.params}
            replies = (
                survey.stacks(self._ask, query.params) if query.name == "stacks" else survey.look(self._ask, options)
            )
            replies.likeness |= {"hosts": self._hosts, "pids": self._pids}
        replies.selected = None if ranks is None else set(ranks)
        for rank, failure in replies.failures.items() if query.reply is LookReply else ():
            state = "not_asked" if failure == survey.NO_DETAIL else "unreachable"
            replies.answers.append(self._answer(rank, {"status": {"state": state}}))
        return replies

    def _ask(self, query, ranks):
        texts = self._texts_of(query, ranks)
        replies = Replies(failures=dict(texts.failures), world_size=self._size)
        for text in texts.of_relays:
            relaying.take(replies, self._answer(0, checked(json.loads(text), RelayReply)), query.reply, checked)
        replies.answers += [self._answer(rank, checked(json.loads(text), query.reply)) for rank, text in texts.of_ranks]
        return replies

    def _answer(self, rank, body):
        return Answer(rank, self._hosts[rank], self._pids[rank], body)
