"""Reading recorder pickles, which hold only plain data."""

import io
import pickle
from typing import Any, NoReturn

from dbgext.protocol.collector import paused_collector


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and a dump holds no code")


def load_plain(data: bytes) -> Any:
    """Unpickle without any global, so that no code can run."""
    with paused_collector():
        # Without `peek`, which BytesIO lacks, the unpickler calls `read` for each opcode and takes three times as long.
        return _PlainUnpickler(io.BufferedReader(io.BytesIO(data))).load()
