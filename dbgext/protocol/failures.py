"""Why a rank or a file gave no answer: a code for programs, and words for people. No program reads the words."""

from enum import Enum
from typing import NamedTuple, TypeAlias

from dbgext.protocol.errors import DbgextError


class Code(str, Enum):
    # On the way to a sidecar.
    REFUSED = "refused"  # Nothing listens there.
    DROPPED = "dropped"  # Connecting got no answer.
    UNREACHABLE = "unreachable"
    SILENT = "silent"  # It took the request, and did not answer in time.
    BROKEN = "broken"
    FOREIGN = "foreign"  # What answers is not what was looked for.
    # At its door.
    WRONG_SECRET = "wrong_secret"
    OTHER_PROCESS = "other_process"
    CLOCK = "clock"
    BAD_REQUEST = "bad_request"
    BUSY = "busy"
    NO_HANDLER = "no_handler"
    FORBIDDEN = "forbidden"
    # In the rank.
    GIL_HELD = "gil_held"
    STOPPED = "stopped"
    EXITING = "exiting"
    EXITED = "exited"
    CONSOLE_CLOSED = "console_closed"
    UNABLE = "unable"  # It could not do what was asked.
    RAISED = "raised"  # The user's own code did.
    # In the client.
    NOT_REGISTERED = "not_registered"
    NO_DETAIL = "no_detail"
    NO_RECORD = "no_record"  # No dump, or not in the snapshot.
    UNREADABLE = "unreadable"  # A file, or a reply.
    INTERRUPTED = "interrupted"
    OUR_FAULT = "our_fault"
    UNKNOWN = "unknown"  # From a snapshot, or from a release with no codes or other ones.

    @classmethod
    def _missing_(cls, value: object) -> "Code":
        return cls.UNKNOWN


NO_CONNECTION = (Code.REFUSED, Code.DROPPED, Code.UNREACHABLE)
NO_REPLY = (*NO_CONNECTION, Code.SILENT, Code.BROKEN)


class Failure(NamedTuple):
    code: Code
    text: str  # A clause about "it", the rank or file.

    def __str__(self) -> str:
        return self.text


Failures: TypeAlias = dict[int | str, Failure]  # By rank, or by path where a file has no rank.
INTERRUPTED = Failure(Code.INTERRUPTED, "interrupted before it answered")


class RankError(DbgextError):
    """A failure as an exception."""

    def __init__(self, code: Code, text: str) -> None:
        super().__init__(text)
        self.code = code


def failure_of(error: Exception, part: str = "dbgext") -> Failure:
    """Any exception but a DbgextError is a fault in this part of dbgext."""
    if not isinstance(error, DbgextError):
        return Failure(Code.OUR_FAULT, f"{part} failed: {error!r}")
    return Failure(error.code if isinstance(error, RankError) else Code.UNABLE, str(error))
