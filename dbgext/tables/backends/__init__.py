"""What *issued*, *started* and *completed* mean for each back end.

|        | Issued                        | Started                 | Completed                                      |
|--------|-------------------------------|-------------------------|------------------------------------------------|
| `gloo` | A thread of the host runs it  | At once                 | Retired, which a timeout does too              |
| `nccl` | The host has put it in a queue | Known only with timing | Its event has fired, if a watchdog tracks that |
| `hook` | The same                      | Not known               | Not known: it is retired as it is issued       |

An adapter corrects the columns of one recorder, and says which entries stay. Where it cannot know whether an entry has
completed, it marks it done but not sure, and `completion.py` settles that from the other ranks' records.
"""

from dbgext.arrays import Bools
from dbgext.protocol.messages.communication import Recorded
from dbgext.tables.backends import gloo, hook, nccl
from dbgext.tables.columns import Call, Columns

HOST_BACKEND = "gloo"


def adapt(part: Columns, recorded: Recorded, calls: list[Call], is_live: bool) -> Bools:
    """`calls` stands beside the recorder's own list of calls."""
    if any(
        call.backend != HOST_BACKEND and not hook.wrote(raw) for call, raw in zip(calls, recorded["calls"], strict=True)
    ):
        return nccl.adapt(part, recorded, calls)
    if not is_live:  # A live rank would have raised.
        gloo.doubt_last(part)
    return hook.adapt(part, recorded)
