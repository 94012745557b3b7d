"""Waiting, between two looks, until a standstill has lasted or its waiting rank has moved."""

from dbgext.analysis.hangs.assessment import Assessment, Question
from dbgext.gathering.asking import Asker
from dbgext.protocol.handlers import COLLECTIVES, STACKS, STATUS
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.recorder import CLOCK_TICK_S
from dbgext.tables.look import Look
from dbgext.tables.stacks import StackPool

_POLL_S = 0.05
_STREAM_POLL_S = 0.15  # That takes a dump of the rank's recorder.
_MOST_WATCHED = 16


def wait_or_see(ask: Asker, assessment: Assessment, questions: list[Question]) -> bool:
    """True if all the waiting ranks have moved. One that gives no answer has not."""
    began = ask.clock.monotonic()
    unmoved = {each.rank: each for each in sorted(questions, key=lambda each: each.seconds)[-_MOST_WATCHED:]}
    while unmoved and ask.clock.monotonic() - began < max(question.seconds for question in unmoved.values()):
        if assessment.facts.only_stacks_show_progress:
            pause, query, has_moved = _POLL_S, STACKS({}), _is_elsewhere
        elif any(question.queued is not None for question in unmoved.values()):
            pause, query, has_moved = _STREAM_POLL_S, COLLECTIVES({"last": 1}), _has_completed
        else:
            pause, query, has_moved = _POLL_S, STATUS({}), _has_issued
        ask.clock.sleep(pause)
        for answer in ask.whole(query, sorted(unmoved)).answers:
            if answer.rank in unmoved and has_moved(assessment.look, unmoved[answer.rank], answer.body):
                del unmoved[answer.rank]
    return not unmoved


def _has_issued(look: Look, question: Question, now: LookReply) -> bool:
    before = look.rank[question.rank].issued
    return now["status"].get("issued", before) != before


def _has_completed(look: Look, question: Question, now: LookReply) -> bool:
    if question.queued is None:
        return _has_issued(look, question, now)
    if not (communication := now.get("communication")):
        return False
    entries = (
        pair for each in communication["recorders"] for pair in zip(each["created_ns"], each["done"], strict=True)
    )
    return all(done or abs(created / 1e9 - question.queued) > CLOCK_TICK_S for created, done in entries)


def _is_elsewhere(look: Look, question: Question, now: LookReply) -> bool:
    threads = now["stacks"]["threads"] if "stacks" in now else []
    before = look.main_thread.get(question.rank)
    return any(before and StackPool().add(thread["frames"]) != before.stack for thread in threads if thread["main"])
