"""What all requests share, and the framing of HTTP messages."""

from typing import TypeAlias, TypedDict

PackedRanks: TypeAlias = str  # From `ranksets.pack_members`.
ProcessRecord: TypeAlias = dict[str, object]  # The fields of `process.Process`.


class Params(TypedDict, total=False):
    timeout: float  # Seconds that the sidecar may take. The client adds it.
    rank: int  # The sidecar adds it to what it passes on to the agent.


class Empty(TypedDict):
    pass


class Envelope(TypedDict, total=False):
    """What a signature covers."""

    version: int
    sha256: str
    # Of a request.
    job: str
    attempt: str
    ranks: str
    process: str
    nonce: str
    expires: float
    # Of a reply.
    received: float
    sent: float
    attached: int  # The body ends with this many bytes that are no JSON.


class _Refusal(TypedDict):
    error: str


class Refusal(_Refusal, total=False):
    """The body of any reply but 200."""

    code: str  # Of `failures.Code`. The first release sends none.
    process: ProcessRecord  # Who is there, if the request named another.
    clock: bool  # Only the request's time was wrong.
