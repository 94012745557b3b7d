"""For each rank of a large job, the rank whose row describes it."""

import math
from dataclasses import replace

import numpy as np

from dbgext.arrays import Bools, Ints
from dbgext.arrays.packed import unpack
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.replies import Answer, Replies
from dbgext.tables.likeness import alike_pairs
from dbgext.tables.rows import RankRow

_NOBODY = -1


class Roll:
    def __init__(self, replies: Replies[LookReply]) -> None:
        self._silent = [answer for answer in replies.answers if _is_silent(answer)]
        self.replies = replace(replies, answers=[answer for answer in replies.answers if not _is_silent(answer)])

    def call(self, world_size: int) -> tuple[Ints, Bools, list[RankRow]]:
        """Each rank's source; whether it has answered itself; and rows for the sources that have not."""
        replies, likeness = self.replies, self.replies.likeness
        answered = np.array([answer.rank for answer in replies.answers], int)
        highest = max([answered.max(initial=0), *(answer.rank for answer in self._silent)])
        hosts = likeness.get("hosts", [])
        sources = np.full(max(world_size, len(hosts), highest + 1), _NOBODY)
        pairs = alike_pairs(likeness)
        sources[pairs["other"].to_numpy()] = pairs["rank"].to_numpy()
        sources[answered] = answered
        has_answered = np.zeros(len(sources), bool)
        has_answered[answered] = True
        blanks = []

        def describe(ranks: Ints, row: RankRow) -> None:
            if len(ranks := ranks[sources[ranks] == _NOBODY]):
                sources[ranks] = first = int(ranks.min())
                host, pid = (hosts[first], likeness["pids"][first]) if first < len(hosts) else (None, None)
                blanks.append(row._replace(rank=first, like=first, host=host or "", pid=pid))

        for state in ("unreachable", "not_asked"):
            silent = [answer.rank for answer in self._silent if answer.body["status"]["state"] == state]
            describe(np.array(silent, int), RankRow(0, 0, state))
        describe(unpack(likeness.get("training", "")), RankRow(0, 0, "moving", idle=0.0))
        describe(unpack(likeness.get("moving", "")), RankRow(0, 0, "moving", idle=math.nan))
        if replies.selected is not None:
            describe(
                np.array([rank for rank in replies.selected if rank < len(sources)], int), RankRow(0, 0, "missing")
            )
        describe(
            np.flatnonzero(sources == _NOBODY), RankRow(0, 0, "missing" if replies.selected is None else "not_asked")
        )
        return sources, has_answered, blanks


def _is_silent(answer: Answer[LookReply]) -> bool:
    """It is no answer, and only says that none came."""
    body = answer.body
    return body["status"]["state"] in ("unreachable", "not_asked") and body.keys() <= {"status", "network"}
