"""Which rank this process is, if any."""

from dataclasses import dataclass

from dbgext.agent.link import Link
from dbgext.protocol.registry import Process


@dataclass
class Rank:
    process: Process
    link: Link


current: Rank | None = None  # None in a process that is no rank, such as a DataLoader worker.
