"""What every source returns: an answer or a reason for each rank."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

Json: TypeAlias = dict[str, Any]
Failures: TypeAlias = dict[int | str, str]  # By rank, or by path where a file has no rank.
Lag: TypeAlias = tuple[float, float, int]  # The two measures of `digests.lateness`, and the rank.


class Answer(NamedTuple):
    rank: int
    host: str
    pid: int | None
    body: Json
    clock_offset: float = 0.0  # The rank's clock minus the client's, in seconds.
    clock_error: float = 0.0  # The most that the offset can be wrong by: half the round trip.


@dataclass
class Replies:
    """A rank can have both: an answer with the state of its process, and the reason why the rest is missing."""

    answers: list[Answer] = field(default_factory=list)
    failures: Failures = field(default_factory=dict)
    world_size: int = 0
    selected: set[int] | None = None  # The ranks that were asked, unless all were.
    span: float = 0.0  # Seconds from the first request to the last answer.
    refusals: int = 0  # How many failures are a rank's no to the key or to this kind of request.
    interrupted: bool = False
    # In a large job, ranks without an answer of their own: whom they are `like`, their `groups`, which are `moving`,
    # and the `hosts` and `pids` by rank. Plain JSON.
    likeness: Json = field(default_factory=dict)
    # Digests, which are merged as they come in.
    digested: list[int] = field(default_factory=list)
    facts: dict[str, list[int]] = field(default_factory=dict)
    lags: list[Lag] = field(default_factory=list)

    def add_answer(self, answer: Answer) -> None:
        if "facts" not in answer.body:
            self.answers.append(answer)
            return
        self.digested.append(answer.rank)
        for fact in answer.body["facts"]:
            self.facts.setdefault(fact, []).append(answer.rank)
        if late := answer.body.get("lateness"):
            self.lags.append((late[0] - answer.clock_offset - answer.clock_error, late[1], answer.rank))

    def add(self, other: "Replies") -> None:
        self.answers += other.answers
        self.failures |= other.failures
        self.refusals += other.refusals
        self.interrupted |= other.interrupted
        self.digested += other.digested
        self.lags += other.lags
        for fact, ranks in other.facts.items():
            self.facts.setdefault(fact, []).extend(ranks)
