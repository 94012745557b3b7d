"""Words that both ends print."""

import re

# Control characters but newline and tab, overrides of writing direction, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BYTE_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1))


def printable(text: str) -> str:
    """Text from a rank or a file, with whatever could drive a terminal spelled out."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def encodable(text: str) -> str:
    """With pyarrow installed, a frame refuses the lone surrogates of a name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def one_line(text: str, most: int = 200) -> str:
    flat = printable(" ".join(text[: most * 4].split()))
    return flat if len(flat) <= most else flat[: most - 1] + "…"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    return f"{seconds // 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def byte_size(count: float) -> str:
    unit, size = next((unit, size) for unit, size in _BYTE_UNITS if abs(count) >= 0.9995 * size or size == 1)
    return f"{count / size:.3g} {unit}"
