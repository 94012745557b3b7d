"""Unpickling only the two ends of a dump, since a verdict needs only its newest entries and the pending ones.

All entries have the same keys, so the unpickler is in the same state at each one's `retired` key, and the bytes from
one such key to a later one can be left out. The first entries stay, because they define the strings and frames that
the rest refer to. Where anything is amiss, the caller reads the whole.
"""

import contextlib
import itertools
import re
from typing import cast

from dbgext.protocol.pickles import load_plain
from dbgext.protocol.recorder import TorchDump

_FIRST_KEPT = (128, 384)  # The second number is added if a step is longer.
_SPARE = 8  # A number's bytes may look like the key.
# In protocol 2, which torch writes, a key is stored with BINPUT at its first use, and fetched with BINGET from then on.
_DEFINITION = re.compile(rb"X\x07\0\0\0retired(q.|r....)", re.DOTALL)
_FETCH = {b"q": b"h", b"r": b"j"}
_TRUE, _FALSE = b"\x88", b"\x89"


def load_ends(data: bytes, last: int) -> TorchDump | None:
    """The dump without most of the completed entries before the `last` ones."""
    if not data.startswith(b"\x80\x02") or not (defined := _DEFINITION.search(data)):
        return None
    key = _FETCH[defined[1][:1]] + defined[1][1:]
    end = len(data)
    for _ in range(last + _SPARE):
        end = max(data.rfind(key + _TRUE, 0, end), 0)
    starts = re.finditer(re.escape(key + _TRUE), data)
    for passed_over in _FIRST_KEPT:
        start = next((match.start() for match in itertools.islice(starts, passed_over, None)), end)
        if end - start < len(data) / 3 or data.find(key + _FALSE, start, end) >= 0:
            return None
        with contextlib.suppress(Exception):  # Such as a reference to what was left out.
            dump = cast(TorchDump, load_plain(data[:start] + data[end:]))
            steps = [b["record_id"] - a["record_id"] for a, b in itertools.pairwise(dump["entries"])]
            if sum(step != 1 for step in steps) == 1 and set(steps[-last:]) == {1}:
                return dump
    return None
