"""Taking a snapshot: ask what each read-only verb would, the verdict's looks first, and keep the raw replies."""

import contextlib
import json
import os
import time
from dataclasses import replace
from datetime import datetime, timezone

from dbgext.gathering import diagnosis
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.redaction import REDACTED, redact
from dbgext.protocol.replies import Answer, Json, Replies
from dbgext.protocol.secret import load_secret, state_folder
from dbgext.protocol.version import __version__
from dbgext.results.base import write_file
from dbgext.results.cluster import read_store
from dbgext.results.saved import Saved
from dbgext.sources import snapshot_file
from dbgext.sources.base import Source
from dbgext.sources.snapshot import part_name
from dbgext.sources.snapshot_file import Manifest, OverLimitError, Part

_MOST_RAW = 16  # Ranks. A full ring in the recorder's own words is a megabyte.
_MOST_SUSPECTS = 8
_COUNTER_INTERVAL_S = 0.5


class Recorder:
    """An `Ask` that remembers."""

    def __init__(self, ask: diagnosis.Ask) -> None:
        self.parts: dict[str, Part] = {}
        self.replies: dict[str, Replies] = {}
        self._ask = ask

    def __call__(self, handler: str, params: Json, ranks: list[int] | None) -> Replies:
        name, part = part_name(handler, params), Part(time.time())
        try:
            replies = self._ask_those_that_answer(handler, params, ranks)
        except DbgextError as error:
            self.parts[name] = Part(part.time, str(error))
            self.replies.pop(name, None)
            raise
        if replies.interrupted:
            raise KeyboardInterrupt
        earlier = self.replies.get(name)
        if earlier and name == "look":
            self.parts["look-earlier"], self.replies["look-earlier"] = self.parts[name], earlier
        kept = replace(replies, answers=earlier.answers + replies.answers) if earlier and name == "ping" else replies
        self.parts[name], self.replies[name] = part, kept
        return replies

    def note(self, handler: str, params: Json, ranks: list[int] | None) -> None:
        """Not every source has every handler. The reason is then saved instead."""
        with contextlib.suppress(DbgextError):
            self(handler, params, ranks)

    def _ask_those_that_answer(self, handler: str, params: Json, ranks: list[int] | None) -> Replies:
        """A host that was silent in the first look would cost a timeout for each further request."""
        look = self.replies.get("look", Replies())
        silent = [answer for answer in look.answers if answer.body["status"]["state"] == "unreachable"]
        silent = [answer for answer in silent if ranks is None or answer.rank in ranks]
        others = sorted(set(ranks or range(look.world_size)) - {answer.rank for answer in silent}) if silent else []
        if handler == "ping" or not others:
            return self._ask(handler, params, ranks)
        replies = self._ask(handler, params, others)
        replies.selected = None if ranks is None else set(ranks)
        replies.failures |= {answer.rank: look.failures.get(answer.rank, "it is silent") for answer in silent}
        if handler in ("look", "status", "stacks", "collectives", "network"):
            replies.answers += silent
        return replies


def save(
    path: str | os.PathLike[str], ask: diagnosis.Ask, source: Source, ranks: list[int] | None, with_locals: bool
) -> Saved:
    record, is_live = Recorder(ask), source.is_live
    if is_live:  # A proven fault needs no second look, but a reader may.
        record("look", {"last": diagnosis.ENTRIES}, ranks)
    assessment, look = diagnosis.assess(record, ranks, is_live)
    judgement = assessment.judge()
    detailed = sorted({answer.rank for answer in look.answers}) if look.likeness else ranks
    is_tiny = len(ranks or range(look.world_size)) <= _MOST_RAW
    suspects = judgement.culprits[:_MOST_SUSPECTS] or [answer.rank for answer in look.answers[:1]]

    record.note("counters", {"earlier": True}, detailed)
    counted = time.monotonic()
    record.note("status", {"last": 1}, ranks)
    if with_locals:
        record("stacks", {"locals": True}, detailed)  # If the job refuses that, so do we.
    record.note("stacks", {}, ranks)
    if "children" not in record.replies:
        record.note("stacks", {"children": True}, suspects)
    record.note("collectives", {}, ranks)
    record.note("collectives", {"raw": True}, ranks if is_tiny else suspects)
    record.note("env", {}, detailed)
    if is_tiny and "probes" not in record.parts:
        record.note("network", {"probe": True}, ranks)
    with contextlib.suppress(DbgextError):
        read_store(record, "")
    if "counters-earlier" in record.replies:
        time.sleep(max(counted + _COUNTER_INTERVAL_S - time.monotonic(), 0))
        record.note("counters", {}, detailed)

    parts = _encoded(record)
    manifest = Manifest(
        dbgext=__version__,
        job=source.name,
        saved=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        is_live=is_live,
        has_locals=with_locals,
        summary=_without_secret(judgement.summary.encode(errors="replace")).decode(),
        parts=record.parts,
    )
    content = snapshot_file.pack(manifest, parts)
    return Saved(write_file(path, content), len(content), manifest, look.failures)


def _encoded(record: Recorder) -> dict[str, bytes]:
    for answer in record.replies.get("locals", Replies()).answers:
        threads = answer.body.get("stacks", {}).get("threads", [])
        for frame in (frame for thread in threads for frame in thread["frames"] if frame.get("locals")):
            frame["locals"] = {name: redact(name, value) for name, value in frame["locals"].items()}
    if status := record.replies.get("status"):  # Only the looks need each rank's history, which is most of a status.
        status.answers = [_without_history(answer) for answer in status.answers]
    parts = {}
    for name, replies in record.replies.items():
        try:
            parts[name] = _without_secret(snapshot_file.encode(replies))
        except OverLimitError as error:
            record.parts[name].error = f"It was left out, since {error}. Save fewer ranks with --ranks."
    return parts


def _without_history(answer: Answer) -> Answer:
    return answer._replace(body=answer.body | {"status": answer.body["status"] | {"pauses": []}})


def _without_secret(data: bytes) -> bytes:
    """The job has dbgext's secret too, and may have put it in a variable, the store or an exception."""
    with contextlib.suppress(DbgextError):
        secret = json.dumps(os.fsdecode(load_secret(state_folder())))[1:-1]
        return data.replace(secret.encode(), REDACTED.encode())
    return data
