"""Taking a snapshot: ask what each read-only verb would, the verdict's looks first, and keep the raw replies."""

import contextlib
import copy
import json
import os
import time
from dataclasses import replace
from datetime import datetime, timezone
from typing import cast

from dbgext.analysis.verdict import judge
from dbgext.gathering import diagnosis, history
from dbgext.gathering.asking import Asker
from dbgext.gathering.devices import read_devices
from dbgext.gathering.readings import read_store
from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.messages.network import NetworkReply
from dbgext.protocol.redaction import REDACTED, redact
from dbgext.protocol.replies import Answer, Replies
from dbgext.protocol.secret import load_secret, state_folder
from dbgext.protocol.version import __version__
from dbgext.results.files import write_file
from dbgext.results.saved import SNAPSHOT_FORMATS, Saved, SavedPart
from dbgext.sources import snapshot_file
from dbgext.sources.base import replies_to
from dbgext.sources.checking import checked
from dbgext.sources.snapshot import part_name
from dbgext.sources.snapshot_file import Manifest, OverLimitError, Part

_MOST_RAW = 16  # Ranks. A full ring in the recorder's own words is a megabyte.
_MOST_SUSPECTS = 8
_COUNTER_INTERVAL_S = 0.5
_STATUS = handlers.STATUS({"last": 1})
_LOCALS = handlers.STACKS({"locals": True})
_CHILDREN = handlers.STACKS({"children": True})
_SILENT = Failure(Code.SILENT, "it is silent")


class _Keeper(Asker):
    """An asker that keeps the replies, by the names of their parts."""

    def __init__(self, ask: Asker) -> None:
        super().__init__(ask.source, ask.timeout, ask.clock)
        self.parts: dict[str, Part] = {}
        self.replies: dict[str, Replies[object]] = {}

    def __call__(self, query: Query[Reply], ranks: list[int] | None = None, /) -> Replies[Reply]:
        name, part = part_name(query), Part(time.time())
        try:
            replies = self._ask_those_that_answer(query, ranks)
        except DbgextError as error:
            self.parts[name] = Part(part.time, str(error))
            self.replies.pop(name, None)
            raise
        if replies.interrupted:
            raise Interruption
        kept = cast(Replies[object], replies)
        if (earlier := self.replies.get(name)) and query.name == handlers.LOOK.name:
            earlier_name = handlers.EARLIER_LOOK.variant
            self.parts[earlier_name], self.replies[earlier_name] = self.parts[name], earlier
        elif earlier and query.name == handlers.PING.name:
            kept = kept.with_answers(earlier.answers + kept.answers)
        self.parts[name], self.replies[name] = part, kept
        return replies

    def within(self, timeout: float) -> Asker:
        hasty = copy.copy(self)  # It keeps its replies with ours.
        hasty.timeout = timeout
        return hasty

    def note(self, query: Query[Reply], ranks: list[int] | None) -> None:
        """Not every source has every handler. The reason is then saved instead."""
        with contextlib.suppress(DbgextError):
            self(query, ranks)

    def kept(self, query: Query[Reply]) -> Replies[Reply]:
        return replies_to(query, self.replies.get(part_name(query), Replies()))

    def _ask_those_that_answer(self, query: Query[Reply], ranks: list[int] | None) -> Replies[Reply]:
        """A host that was silent in the first look would cost a timeout for each further request."""
        look = self.kept(handlers.LOOK({}))
        silent = [answer for answer in look.answers if answer.body["status"]["state"] == "unreachable"]
        silent = [answer for answer in silent if ranks is None or answer.rank in ranks]
        others = sorted(set(ranks or range(look.world_size)) - {answer.rank for answer in silent}) if silent else []
        if query.name == handlers.PING.name or not others:
            return super().__call__(query, ranks)
        replies = super().__call__(query, others)
        replies.selected = None if ranks is None else set(ranks)
        replies.failures |= {answer.rank: look.failures.get(answer.rank, _SILENT) for answer in silent}
        if query.reply in (LookReply, NetworkReply):
            replies.answers += [Answer(a.rank, a.host, a.pid, checked(a.body, query.reply)) for a in silent]
        return replies


def save(path: str | os.PathLike[str], ask: Asker, ranks: list[int] | None, with_locals: bool) -> Saved:
    SNAPSHOT_FORMATS.choose(path)
    record, source = _Keeper(ask), ask.source
    if source.is_live:  # A proven fault needs no second look, but a reader may.
        record(handlers.LOOK({"last": diagnosis.ENTRIES}), ranks)
    evidence, look = diagnosis.gather(record, ranks)
    judgement = judge(evidence)
    detailed = sorted({answer.rank for answer in look.answers}) if look.likeness else ranks
    is_tiny = len(ranks or range(look.world_size)) <= _MOST_RAW
    suspects = judgement.culprits[:_MOST_SUSPECTS] or [answer.rank for answer in look.answers[:1]]

    if handlers.DEVICES.name not in record.parts:
        read_devices(record, evidence.look, judgement.culprits)
    record.note(handlers.EARLIER_COUNTERS({}), detailed)
    counted = ask.clock.monotonic()
    record.note(_STATUS, ranks)
    if with_locals:
        record(_LOCALS, detailed)  # If the job refuses that, so do we.
    record.note(handlers.STACKS({}), ranks)
    if part_name(_CHILDREN) not in record.replies:
        record.note(_CHILDREN, suspects)
    record.note(handlers.COLLECTIVES({}), ranks)
    record.note(handlers.COLLECTIVES({"raw": True}), ranks if is_tiny else suspects)
    record.note(handlers.ENV({}), detailed)
    with contextlib.suppress(DbgextError):
        history.read_whole(record, ranks, look)
    if is_tiny and handlers.PROBES.variant not in record.parts:
        record.note(handlers.PROBES({}), ranks)
    with contextlib.suppress(DbgextError):
        read_store(record, "")
    if handlers.EARLIER_COUNTERS.variant in record.replies:
        ask.clock.sleep(max(counted + _COUNTER_INTERVAL_S - ask.clock.monotonic(), 0))
        record.note(handlers.COUNTERS({}), detailed)

    parts = _encoded(record)
    manifest = Manifest(
        version=snapshot_file.version_for(record.replies.values()),
        dbgext=__version__,
        job=source.name,
        saved=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        is_live=source.is_live,
        has_locals=with_locals,
        summary=_without_secret(judgement.summary.encode(errors="replace")).decode(),
        parts=record.parts,
    )
    content = snapshot_file.pack(manifest, parts)
    listed = [SavedPart(name, part.time, part.error) for name, part in record.parts.items()]
    return Saved(write_file(path, content), len(content), listed, with_locals, manifest.summary, look.failures)


def _encoded(record: _Keeper) -> dict[str, bytes]:
    for answer in record.kept(_LOCALS).answers:
        threads = answer.body["stacks"]["threads"] if "stacks" in answer.body else []
        for frame in (frame for thread in threads for frame in thread["frames"] if frame.get("locals")):
            frame["locals"] = {name: redact(name, value) for name, value in frame["locals"].items()}
    status = record.kept(_STATUS)  # Only the looks need each rank's history, which is most of a status.
    status.answers = [_without_history(answer) for answer in status.answers]
    parts = {}
    for name, replies in record.replies.items():
        try:
            parts[name] = _without_secret(snapshot_file.encode(replies))
        except OverLimitError as error:
            record.parts[name].error = f"It was left out, since {error}. Save fewer ranks with --ranks."
    return parts


def _without_history(answer: Answer[LookReply]) -> Answer[LookReply]:
    body = answer.body.copy()
    body["status"] = {**body["status"], "pauses": []}
    return replace(answer, body=body)


def _without_secret(data: bytes) -> bytes:
    """The job has dbgext's secret too, and may have put it in a variable, the store or an exception."""
    with contextlib.suppress(DbgextError):
        secret = json.dumps(os.fsdecode(load_secret(state_folder())))[1:-1]
        return data.replace(secret.encode(), REDACTED.encode())
    return data
