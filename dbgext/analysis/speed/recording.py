"""The traces of several ranks, on one clock."""

from collections.abc import Callable
from dataclasses import dataclass, field

from dbgext.analysis.speed.breakdown import RankTrace
from dbgext.protocol.failures import Failures


@dataclass
class Original:
    """A trace as it came, for Perfetto, which shows more of it than the frames hold."""

    rank: int
    host: str
    read: Callable[[], bytearray]
    shift_us: float  # From its time stamps to the common clock.


@dataclass
class Recording:
    failures: Failures
    traces: list[RankTrace] = field(default_factory=list)
    originals: list[Original] = field(default_factory=list)
    notes: dict[str, list[int]] = field(default_factory=dict)
    alignment: str = ""  # The method and its error, in words.
    source: object = None  # The originals are read late, and an archive's files last only as long as this does.
