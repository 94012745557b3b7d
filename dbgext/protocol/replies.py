"""What every source returns: an answer or a failure for each rank."""

from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, Protocol, TypeVar, cast

from dbgext.protocol.failures import Failures
from dbgext.protocol.messages.common import PackedRanks
from dbgext.protocol.messages.peers import DigestReply, Kinds, Lag, PackedAnswer
from dbgext.protocol.ranksets import unpack_members

Body = TypeVar("Body")
OtherBody = TypeVar("OtherBody")


class Check(Protocol):
    """Makes a message of parsed JSON, or raises ValueError."""

    def __call__(self, parsed: object, kind: type[Body], /) -> Body: ...


def trusting(parsed: object, kind: type[Body], /) -> Body:
    """For a sidecar, which has no library to check with and hears only from holders of the secret."""
    return cast(Body, parsed)


class WithBytes(NamedTuple):
    """A handler's reply, and bytes to attach to it."""

    content: object
    attached: bytes


@dataclass(slots=True)
class Answer(Generic[Body]):
    rank: int
    host: str
    pid: int | None
    body: Body
    clock_offset: float = 0.0  # The rank's clock minus the client's, in seconds.
    clock_error: float = 0.0  # The most that the offset can be wrong by: half the round trip.
    attached: bytes | memoryview = b""

    def packed(self) -> PackedAnswer:
        return self.rank, self.host, self.pid, self.body, self.clock_offset, self.clock_error


@dataclass
class Replies(Generic[Body]):
    """A rank can have both: an answer with the state of its process, and the reason why the rest is missing."""

    answers: list[Answer[Body]] = field(default_factory=list)
    failures: Failures = field(default_factory=dict)
    world_size: int = 0
    selected: set[int] | None = None  # The ranks that were asked, unless all were.
    span: float = 0.0  # Seconds from the first request to the last answer.
    refusals: int = 0  # How many failures are a rank's no to the key or to this kind of request.
    unheard: int = 0  # How many answers only say that their rank could not be reached, or was not waited for.
    interrupted: bool = False
    likeness: Kinds = field(default_factory=lambda: Kinds())
    # Digests, which are merged as they come in. Each list is one set of ranks, in pieces.
    digested: list[PackedRanks] = field(default_factory=list)
    facts: dict[str, list[PackedRanks]] = field(default_factory=dict)
    lags: list[Lag] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        """Whether nothing was learned of any rank."""
        return len(self.answers) == self.unheard and not self.digested

    def digested_ranks(self) -> tuple[int, ...]:
        return unpack_members(",".join(self.digested))

    def add_digest(self, answer: Answer[DigestReply]) -> None:
        self.digested.append(packed := f"{answer.rank}:1:1")
        for fact in answer.body["facts"]:
            self.facts.setdefault(fact, []).append(packed)
        if late := answer.body.get("lateness"):
            self.lags.append((late[0] - answer.clock_offset - answer.clock_error, late[1], answer.rank))

    def add(self, other: "Replies[Body]") -> None:
        self.answers += other.answers
        self.failures |= other.failures
        self.refusals += other.refusals
        self.interrupted |= other.interrupted
        self.digested += other.digested
        self.lags += other.lags
        for fact, ranks in other.facts.items():
            self.facts.setdefault(fact, []).extend(ranks)

    def with_answers(self, answers: list[Answer[OtherBody]]) -> "Replies[OtherBody]":
        return replace(cast(Replies[OtherBody], self), answers=answers)
