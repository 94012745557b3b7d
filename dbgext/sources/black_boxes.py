"""What is left of a job that ran under dbgext: its ranks' black boxes, and the snapshot that a watcher saved."""

import contextlib
import zlib
from dataclasses import replace
from pathlib import Path

from dbgext.protocol import black_box, handlers
from dbgext.protocol.black_box import Box
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.messages.history import HistoryReply
from dbgext.protocol.messages.looks import KeptLook, LookReply, Status
from dbgext.protocol.process import Process
from dbgext.protocol.registry import LOST, WATCHED, Registry
from dbgext.protocol.replies import Answer, Replies
from dbgext.protocol.text import one_line
from dbgext.sources.checking import check_ending, checked
from dbgext.sources.snapshot import SnapshotSource

_WHEN = {
    "stall": "in the pause that it ended in",
    "failure": "when the job failed",
    "exit": "as it ended",
    "heartbeat": "at its last heartbeat, up to half a second before its end",
}
_LACKS = {
    "stacks": "it ended in order, so it has no last stack",
    "communication": "it neither stalled nor lived to tell its collectives",
}


class Remains:
    def __init__(self, registry: Registry, job: str) -> None:
        self._registry, self._job = registry, job
        self._read: dict[Path, tuple[float, Box]] = {}  # A live view asks every second.

    def has_timed_out(self, processes: list[Process]) -> bool:
        """Whether one of these ranks, which have exited, had waited until its timeout."""
        return any(isinstance(box := self._box(each), dict) and box["kept"]["was_overdue"] for each in processes)

    def add_to(self, replies: Replies[LookReply], silent: list[Process], handler: str) -> None:
        """Into the stand-ins of these ranks. Each says which parts are from when."""
        boxes = {process.rank: self._box(process) for process in silent}
        lost_at = self._when_a_box_was_lost()
        with_box = {process.rank for process in silent if process.box_keeper and process.started > lost_at}
        unheard = {process.rank for process in silent if process.may_be_alive()}
        answers = {answer.rank: answer for answer in replies.answers if answer.rank in boxes}
        for rank, answer in answers.items():
            if isinstance(box := boxes[rank], Failure):
                replies.failures[rank] = box
            elif box:
                _fill(answer.body, box)
            elif rank in with_box:
                answer.body["status"]["ending"] = {}
                if handler == handlers.LOOK.name and answer.body["status"]["state"] == "exited":
                    replies.failures.pop(rank, None)  # The verdict says how it ended.
        self._add_watchers_looks(replies, answers, has_boxes=bool(with_box))
        for answer in replies.answers:
            if "kept" in answer.body:
                replies.unheard -= answer.rank in unheard
                _serve(replies, answer, handler)

    def add_histories(self, replies: Replies[HistoryReply], silent: list[Process]) -> None:
        for process in silent:
            if isinstance(box := self._box(process), dict) and "history" in box:
                replies.answers.append(Answer(process.rank, process.host, process.pid, box["history"]))
                if not process.may_be_alive():
                    replies.failures.pop(process.rank, None)

    def _when_a_box_was_lost(self) -> float:
        """If that was in this run, the lack of one means nothing."""
        with contextlib.suppress(OSError):
            return (self._registry.folder_of(self._job) / LOST).stat().st_mtime
        return 0.0

    def _box(self, process: Process) -> Box | Failure | None:
        path = black_box.path_of(self._registry, process)
        try:
            written = path.stat().st_mtime
            if self._read.get(path, (None,))[0] != written:
                self._read[path] = written, _read_box(path)
        except FileNotFoundError:
            return None
        except (OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
            return Failure(Code.UNREADABLE, f"its black box {path} cannot be read: {one_line(str(error), 120)}")
        box = self._read[path][1]
        return box if box["started"] == process.started else None

    def _add_watchers_looks(
        self, replies: Replies[LookReply], answers: dict[int, Answer[LookReply]], has_boxes: bool
    ) -> None:
        """For ranks that left no look of their own, as those of a host that has another folder."""
        path, watched = self._watched()
        same = [each for each in watched if each.rank in answers and answers[each.rank].pid == each.pid]
        is_last_stall = any(_is_same_stall(answers[each.rank].body, each.body) for each in same)
        if not (is_last_stall if has_boxes else same):
            return
        answered = {answer.rank for answer in replies.answers}
        for seen in watched:
            if seen.rank not in answered and replies.selected is None:
                answers[seen.rank] = replace(seen, body={"status": {"state": "unreachable"}})
                replies.answers.append(answers[seen.rank])
            if seen.rank not in answers or "idle" not in seen.body["status"]:
                continue
            body = answers[seen.rank].body
            if not _is_same_stall(body, seen.body):
                kept: KeptLook = {"occasion": "stall", "has_moved": False, "was_overdue": False}
                _add_look(body, seen.body, kept)
            body["kept"]["snapshot"] = path

    def _watched(self) -> tuple[str, list[Answer[LookReply]]]:
        with contextlib.suppress(OSError, DbgextError):  # The user may have moved the snapshot.
            path = (self._registry.folder_of(self._job) / WATCHED).read_text(errors="surrogateescape")
            return path, SnapshotSource(path).ask(handlers.LOOK({}), None, 0).answers
        return "", []


def last_sign_of(registry: Registry, processes: list[Process]) -> float:
    """When a job was last heard of. One that was killed with its sidecars has noted no exit."""
    times = [process.exit["time"] if process.exit else process.started for process in processes]
    if unnoted := next((process for process in processes if not process.exit), None):
        with contextlib.suppress(OSError):
            times.append(black_box.path_of(registry, unnoted).parent.stat().st_mtime)
    return max(times)


def note_hang(registry: Registry, job: str, snapshot: str | None) -> None:
    """The watcher's snapshot of a hang that lasts, or None once it is over."""
    note = registry.folder_of(job) / WATCHED
    with contextlib.suppress(OSError):  # The job may be of another registry.
        if snapshot:
            note.write_text(str(Path(snapshot).absolute()), errors="surrogateescape")
        else:
            note.unlink()


def _read_box(path: Path) -> Box:
    parsed: object = black_box.read(path)
    version = parsed.get("version") if isinstance(parsed, dict) else None
    if isinstance(version, int) and version > black_box.VERSION:
        raise DbgextError(f"{path} is a black box of version {version}, from a newer dbgext. Upgrade dbgext here.")
    box = checked(parsed, Box)
    box["look"] = checked(box["look"], LookReply)
    if "history" in box:
        box["history"] = checked(box["history"], HistoryReply)
    check_ending({"state": "exited", "time": box["time"], "exception": box["exception"], "ending": box["ending"]})
    return box


def _fill(body: LookReply, box: Box) -> None:
    status: Status = body["status"]
    status["ending"] = {**box["ending"], "last_heard": box["time"]}
    status["exception"] = status.get("exception") or box["exception"]
    if "time" in box["ending"]:  # The registry's note may be lost.
        status |= {"state": "exited", "exit_time": box["ending"]["time"], "exit_status": box["ending"].get("status")}
    _add_look(body, box["look"], box["kept"])


def _add_look(body: LookReply, look: LookReply, kept: KeptLook) -> None:
    body["kept"] = {**kept, "status": look["status"]}
    body["communication"] = look.get("communication")
    body["problems"] = look.get("problems", {}).copy()
    if "stacks" in look:
        note = f"its stack is from its black box, {_WHEN[kept['occasion']]}"
        body["stacks"] = {**look["stacks"], "notes": [*look["stacks"]["notes"], note]}


def _is_same_stall(body: LookReply, watched: LookReply) -> bool:
    kept = body.get("kept")
    if not kept or kept["occasion"] != "stall":
        return False
    return kept["status"].get("issued") == watched["status"].get("issued")


def _serve(replies: Replies[LookReply], answer: Answer[LookReply], handler: str) -> None:
    """A rank that has ended is a failure only to `ranks`, which lists why. Otherwise, what it lacks is."""
    body = answer.body
    if handler != handlers.STATUS.name and body["status"]["state"] == "exited":
        replies.failures.pop(answer.rank, None)
    if "stacks" not in body:
        body["problems"].setdefault("stacks", _LACKS["stacks"])
    if not body.get("communication"):
        body["problems"].setdefault("communication", _LACKS["communication"])
    if handler in (handlers.STATUS.name, handlers.COLLECTIVES.name):
        body.pop("stacks", None)
    if handler in (handlers.STATUS.name, handlers.STACKS.name):
        body["communication"] = None
