"""Recordings of the zoo's jobs, and a source that plays one back on a made-up clock.

A recording has a line for each reply of all ranks: its time, its snapshot part, and that part's JSON. It holds a look
every quarter of a second, whatever a verdict asked for when it was made, so other rules can ask at other times.
"""

import functools
import json
import lzma
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from dbgext import DbgextError
from dbgext.job import Job
from dbgext.protocol import handlers
from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.replies import Answer, Replies
from dbgext.sidecar.digests import Digests
from dbgext.sidecar.routes import Routes
from dbgext.sources import survey
from dbgext.sources.checking import checked
from dbgext.sources.snapshot import part_name
from tests.clock import MadeUpClock

LENGTH_S = 11.0
EVERY_S = 0.25
_PARTS = {"status": (), "stacks": ("stacks",), "collectives": ("communication",), "look": ("stacks", "communication")}


def path_of(name):
    return Path(__file__).parent / f"{name}.xz"


@functools.lru_cache(maxsize=1)
def _lines(name):
    lines = lzma.decompress(path_of(name).read_bytes()).decode().splitlines()
    return [(float(time), part, text) for time, part, text in (line.split(" ", 2) for line in lines)]


def replayed(name, at, as_large=False):
    """The job, this many seconds after it printed READY. `as_large` asks for digests, as in a job of many ranks."""
    source = _Replay(name, as_large)
    source.clock.now = at
    return Job(source, 10, source.clock)


class _Replay:
    is_live = True

    def __init__(self, name, as_large):
        self.name, self.clock, self._as_large = name, MadeUpClock(), as_large

    def ask(self, query, ranks, timeout, progress=None):
        part = part_name(query)
        if part == "look" and self._as_large:
            return self._survey(query.params)
        replies = self._next_look(_PARTS[part]) if part in _PARTS else self._only(part, query.reply)
        if ranks is None:
            return replies
        answers = [answer for answer in replies.answers if answer.rank in ranks]
        failures = {rank: why for rank, why in replies.failures.items() if rank in ranks}
        return replace(replies, answers=answers, failures=failures, selected=set(ranks))

    def _next_look(self, parts):
        later = [(time, text) for time, part, text in _lines(self.name) if part == "look" and time >= self.clock.now]
        assert later, f"the recording of {self.name} ends before {self.clock.now:.1f} s"
        replies = _read(later[0][1], handlers.LOOK.reply)
        self.clock.now = later[0][0] + replies.span
        for answer in replies.answers:
            for unasked in {"stacks", "communication"}.difference(parts):
                answer.body.pop(unasked, None)
        return replies

    def _only(self, wanted, kind):
        for _, part, text in _lines(self.name):
            if part == wanted:
                return _read(text, kind)
        raise DbgextError(f"The recording has no {wanted}.")

    def _survey(self, params):
        """Digests of the look just past, and detail from the next, by the sidecar's own code."""
        self.clock.now -= EVERY_S
        looks = {name: self._next_look(_PARTS["look"]) for name in ("digest", "detail")}
        exited = [answer for answer in looks["detail"].answers if "idle" not in answer.body["status"]]

        def ask(query, ranks):
            look = looks.get(query.name, looks["detail"])
            replies = Replies(world_size=look.world_size, span=look.span, failures=dict(look.failures))
            for answer in look.answers:
                if answer.rank not in {each.rank for each in exited} and (ranks is None or answer.rank in ranks):
                    served = replace(answer, body=sidecar_with(answer).call(query.name, query.params))
                    replies.answers.append(served) if query.name == "detail" else replies.add_digest(served)
            return replies

        replies = survey.look(ask, params)
        replies.answers += exited
        replies.likeness |= {"hosts": ["node"] * replies.world_size, "pids": [1] * replies.world_size}
        return replies


def sidecar_with(answer):
    rank = SimpleNamespace(process=answer, communication=lambda *_: answer.body["communication"])
    rank.timeline = SimpleNamespace(facts=list)
    Digests(rank, lambda *_: answer.body).add_to(routes := Routes())
    return routes


def _read(text, kind):
    saved = json.loads(text)
    answers = [
        Answer(rank, host, pid, checked(body, kind), *clock) for rank, host, pid, body, *clock in saved["answers"]
    ]
    failures = {rank: Failure(Code.UNKNOWN, why) for rank, why in saved["failures"]}
    return Replies(answers, failures, saved["world_size"], span=saved["span"])
