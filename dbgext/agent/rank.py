"""Which rank this process is, if any."""

import threading
from dataclasses import dataclass, field

from dbgext.agent.link import Link
from dbgext.protocol import channel
from dbgext.protocol.messages.looks import PauseReason
from dbgext.protocol.process import Process


@dataclass
class Rank:
    process: Process
    link: Link
    pause_changes: int = 0
    telling_steps: threading.Lock = field(default_factory=threading.Lock)  # So that they arrive in order.


current: Rank | None = None  # None in a process that is no rank, such as a DataLoader worker.


def tell_pause(reason: PauseReason | None) -> None:
    """Before the thread goes on: if it then exits or keeps the GIL, no heartbeat will correct the last one."""
    if current:
        current.pause_changes += 1
        current.link.tell(channel.PAUSE_CHANGED.encode({"paused": reason, "number": current.pause_changes}), wait=1.0)
