"""The hook through which torch 2.14 records nccl2. It shares gloo's recorder, and sees only that a call was made."""

import numpy as np

from dbgext.arrays import Bools
from dbgext.protocol.messages.communication import Recorded, RecordedCall
from dbgext.tables.columns import Columns

PREFIX = "c10d"


def wrote(call: RecordedCall) -> bool:
    return call["name"].startswith(f"{PREFIX}:")


def adapt(part: Columns, recorded: Recorded) -> Bools:
    is_hooked = np.array([wrote(call) for call in recorded["calls"]], bool)[recorded["call"]]
    part.done |= is_hooked
    part.is_sure &= ~is_hooked
    # Its transfers name no peer. The agent's do.
    is_transfer = np.array([call["is_p2p"] for call in recorded["calls"]], bool)[recorded["call"]]
    keep: Bools = ~(is_hooked & is_transfer)
    return keep
