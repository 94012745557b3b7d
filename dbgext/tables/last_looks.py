"""A job that has ended, as it stood just before: the ranks' kept looks, put together as one look at a live job."""

from dataclasses import replace

from dbgext.protocol.messages.communication import Communication
from dbgext.protocol.messages.looks import LookReply, Raised, State, Status
from dbgext.protocol.messages.stacks import ThreadStack
from dbgext.protocol.replies import Answer, Replies
from dbgext.tables.error_kinds import kind_of_chain
from dbgext.tables.look import Look
from dbgext.tables.reading import read_look

_OF_THE_GONE = ("exited", "unreachable")
_WHILE_WAITING = ("timeout", "lost_peer", "mismatch")


def is_over(replies: Replies[LookReply]) -> bool:
    """Whether the ranks speak through what they have left. That is so once all have ended, or one has timed out."""
    states = {answer.body["status"]["state"] for answer in replies.answers}
    return (states == {"exited"} and replies.selected is None) or any(
        "kept" in answer.body for answer in replies.answers
    )


def read_last_look(replies: Replies[LookReply], is_live: bool, may_fold: bool = False) -> Look:
    """Of any job. The looks that a black box keeps have lasted, so no second one need confirm them."""
    if not is_over(replies):
        return read_look(replies, is_live, may_fold)
    as_it_stood = replace(replies, answers=list(map(_before_its_end, replies.answers)))
    return replace(read_look(as_it_stood, is_live=True), is_confirmed=True)


def read_ends(replies: Replies[LookReply]) -> Look:
    """The ranks as they are now. Their entries, which take most of the time, are in the last look."""

    def without_entries(answer: Answer[LookReply]) -> Answer[LookReply]:
        if not (communication := answer.body.get("communication")):
            return answer
        return replace(answer, body={**answer.body, "communication": {**communication, "recorders": []}})

    return read_look(replace(replies, answers=list(map(without_entries, replies.answers))), is_live=True)


def _before_its_end(answer: Answer[LookReply]) -> Answer[LookReply]:
    body = answer.body
    status, kept = body["status"], body.get("kept")
    if status["state"] not in _OF_THE_GONE:
        return answer
    communication = body.get("communication")
    if kept and kept["occasion"] in ("stall", "failure"):
        then = kept["status"]
        return replace(answer, body={**body, "status": then, "communication": _as_of(communication, then)})
    raised = status.get("exception") or status.get("ending", {}).get("exit_call")
    if raised and communication and _was_waiting(raised):
        return replace(answer, body=_in_its_last_call(body, raised, communication))
    if status.get("exit_status") == 0 or (kept and kept["occasion"] == "exit"):
        return answer
    # It was ended along with the rest, at a place that nobody saw. If it could have kept a stall, it had none.
    has_dump = kept is not None and communication is not None
    had_no_stall = status["state"] == "exited" and "ending" in status
    state: State = "dumped" if has_dump else "moving" if had_no_stall else "unreachable"
    return replace(answer, body={"status": {"state": state}, "communication": communication if has_dump else None})


def _was_waiting(raised: Raised) -> bool:
    origin = raised["origin"]["text"] if "origin" in raised else None
    return kind_of_chain(raised["text"], origin) in _WHILE_WAITING


def _as_of(communication: Communication | None, status: Status) -> Communication | None:
    return {**communication, "time": status["time"]} if communication and "time" in status else communication


def _in_its_last_call(body: LookReply, raised: Raised, communication: Communication) -> LookReply:
    """The exception came from the call that began last. gloo retires that all the same."""
    status: Status = {"state": "running", "time": raised["time"], "issued": communication.get("issued", 0)}
    reopened, thread_id = _reopened(communication)
    thread: ThreadStack = {"name": "MainThread", "id": thread_id, "main": True, "frames": raised["frames"]}
    thread["awaits_handle"] = True
    return {
        "status": status,
        "stacks": {"threads": [thread], "source": "agent", "notes": []},
        "communication": _as_of(reopened, status),
    }


def _reopened(communication: Communication) -> tuple[Communication, int]:
    """With the last call pending, and the thread that made it."""
    recorded = next((each for each in communication["recorders"] if each["call"]), None)
    transfers = communication.get("transfers", [])
    creations, marks = communication.get("creations", []), communication.get("marks", [])
    began = {
        "init": communication.get("init", {}).get("started", 0.0),
        "collective": recorded["created_ns"][-1] / 1e9 if recorded else 0.0,
        "transfer": (transfers[-1]["waited"] or 0.0) if transfers else 0.0,
        "creation": creations[-1]["started"] if creations else 0.0,
        "barrier": marks[-1][3] if marks and marks[-1][1] == "monitored_barrier" else 0.0,
    }
    last, reopened = max(began, key=began.__getitem__), communication.copy()
    if last == "collective" and recorded:
        reopened["recorders"] = [{**recorded, "done": [*recorded["done"][:-1], False]}]
        return reopened, recorded["calls"][recorded["call"][-1]]["thread"]
    if last == "transfer":
        reopened["transfers"] = [*transfers[:-1], {**transfers[-1], "finished": None}]
        return reopened, transfers[-1]["waiter"] or 0
    if last == "creation":
        reopened["creations"] = [*creations[:-1], {**creations[-1], "finished": None}]
    elif last == "barrier":
        reopened["marks"] = [*marks[:-1], (*marks[-1][:4], None)]
    elif init := communication.get("init"):
        reopened["init"] = {**init, "finished": None}
    return reopened, 0
