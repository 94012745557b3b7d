"""How much may be measured at once. Both ends check, since a rank must not rely on its client."""

from dbgext.protocol.errors import DbgextError

MAX_DURATION_S = 60.0
MAX_MEASURED_RANKS = 256
MAX_RATE_HZ = 1000
MAX_LIVE_TRACE_BYTES = 512 << 20
MAX_TRACE_BYTES = 2 << 30
MAX_PAUSE_S = 5.0  # Of the training thread, for `compare`.
MAX_COMPARED_ENTRIES = 10_000
MAX_CONSOLE_RANKS = 256
FETCH_LIMIT_MB = 256.0  # In all, unless the user gives another.
MAX_FETCHED_ITEMS = 100_000
MAX_FETCHED_DEPTH = 32
MAX_FETCHED_PART_BYTES = 4 << 20


def checked_duration(value: float | str) -> float:
    try:
        if 0 < float(value) <= MAX_DURATION_S:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise DbgextError(
        f"Cannot measure for {value!r} seconds. Give over 0, and at most the limit of {MAX_DURATION_S:g}."
    )


def checked_rate(value: int | str) -> int:
    if str(value).isdecimal() and 0 < int(value) <= MAX_RATE_HZ:
        return int(value)
    raise DbgextError(f"Cannot take {value!r} samples a second. Give a whole number from 1 to {MAX_RATE_HZ}.")
