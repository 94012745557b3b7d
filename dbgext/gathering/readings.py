"""What the verbs that need more than one plain request ask."""

import contextlib

from dbgext.gathering.asking import Asker
from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.replies import Replies
from dbgext.results.base import Table
from dbgext.results.cluster import StoreContents
from dbgext.results.counters import counters_result
from dbgext.results.jobs import JobRow
from dbgext.sources.discovery import list_jobs


def read_jobs() -> list[JobRow]:
    return [
        JobRow(
            listing.name,
            listing.state,
            script=listing.processes[0].script,
            ranks=sum(process.may_be_alive() for process in listing.processes),
            world_size=max(process.world_size for process in listing.processes),
            hosts=len({process.host for process in listing.processes}),
            attempt=max(process.attempt for process in listing.processes),
            started=listing.started,
        )
        for listing in list_jobs()
    ]


def read_counters(ask: Asker, ranks: list[int] | None, interval: float) -> Table:
    first = ask(handlers.EARLIER_COUNTERS({}), ranks)
    if first.interrupted or not first.answers:
        return counters_result(first, first)
    if ask.is_running:
        ask.clock.sleep(interval)
    return counters_result(first, ask(handlers.COUNTERS({}), [answer.rank for answer in first.answers]))


def read_store(ask: Asker, containing: str) -> StoreContents:
    """Through the first rank that can read it. A rank with a connection to the store has joined, key or not."""
    connected: set[int] = set()
    readers = [0]
    with contextlib.suppress(DbgextError):  # Only sidecars know of connections.
        seen = ask.whole(handlers.NETWORK({}))
        views = {answer.rank: view for answer in seen.answers if (view := answer.body.get("network"))}
        connected = {rank for rank, view in views.items() if view["has_store"]}
        readers = sorted(views, key=lambda rank: (rank in seen.failures, views[rank]["store"] != "ok"))[:1] or [0]
    replies = ask.whole(handlers.STORE({"filter": containing}), readers)
    if not replies.answers:
        why = replies.failures.get(readers[0], "gave no answer")
        raise DbgextError(f"Rank {readers[0]} was asked for the store, but {why}.")
    return StoreContents(replies.answers[0].body, connected, replies.world_size)


def with_recorders(replies: Replies[LookReply]) -> Replies[LookReply]:
    if replies.answers and all(answer.body["status"].get("attached") for answer in replies.answers):
        raise DbgextError(
            "Ranks that were attached to have no agent to read the recorder. Start the job with `dbgext run`."
        )
    return not_ended(replies)


def not_ended(replies: Replies[LookReply]) -> Replies[LookReply]:
    """A job that has ended without black boxes has nothing to show but how it ended."""
    states = {answer.body["status"]["state"] for answer in replies.answers}
    if replies.selected is None and states == {"exited"} and not any("kept" in each.body for each in replies.answers):
        first = min(answer.rank for answer in replies.answers)
        reason = replies.failures.get(first, "it exited")
        raise DbgextError(f"The job has ended (rank {first}: {reason}). `diagnose` tells what is known of its end.")
    return replies
