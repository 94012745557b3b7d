"""Reading recorder pickles, which hold only plain data."""

import io
import pickle
from typing import NoReturn

from dbgext.protocol.collector import without_collector


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and a dump holds no code")


@without_collector
def load_plain(data: bytes) -> object:
    """Unpickle without any global, so that no code can run."""
    # Without `peek`, which BytesIO lacks, the unpickler calls `read` for each opcode and takes three times as long.
    return _PlainUnpickler(io.BufferedReader(io.BytesIO(data))).load()
